"""Which system this is. Tests set these names here, to force another system's branches."""

import ctypes
import functools
import sys

LINUX = sys.platform == "linux"
MACOS = sys.platform == "darwin"
WINDOWS = sys.platform == "win32"


@functools.cache
def libc() -> ctypes.CDLL:
    """The C library of Linux or macOS."""
    return ctypes.CDLL(None, use_errno=True)
