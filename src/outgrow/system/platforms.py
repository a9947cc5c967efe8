"""Which system this is. Tests clear `LINUX` here to force the portable fallbacks."""

import sys

LINUX = sys.platform == "linux"
