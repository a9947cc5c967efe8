"""Starting child processes, and writing commands for the user's shell."""

from __future__ import annotations

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from outgrow.system import platforms


def start_python(
    arguments: Sequence[str], env: Mapping[str, str], handles: Sequence[int], listener: socket.socket | None
) -> subprocess.Popen[bytes]:
    """Starts this interpreter again, with no input. It inherits the pipes `handles` under their numbers.

    To let it use `listener` too, send it the result of `share_socket`.
    """
    if sys.platform != "win32":
        handles = [*handles, listener.fileno()] if listener else handles
        return subprocess.Popen([sys.executable, *arguments], stdin=subprocess.DEVNULL, env=env, pass_fds=handles)
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(handles)})
    python = sys._base_executable
    if python != sys.executable:
        # A virtual environment's python.exe only starts the real one, which would then not be our own child.
        env = {**env, "__PYVENV_LAUNCHER__": sys.executable}
    return subprocess.Popen([python, *arguments], stdin=subprocess.DEVNULL, env=env, startupinfo=inherited)


def share_socket(listener: socket.socket, pid: int) -> int | bytes:
    """What the child `pid` passes to `shared_socket`. On Windows a socket is duplicated for it, not inherited."""
    if sys.platform == "win32":
        return listener.share(pid)
    return listener.fileno()


def shared_socket(shared: int | bytes) -> int:
    """This process's descriptor for a socket that its parent has shared."""
    if sys.platform == "win32":
        return socket.fromshare(shared).detach()
    return int(shared)


def keep_from_children(handle: int) -> None:
    """Keeps a pipe that this process has inherited from the processes that it starts."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
    else:
        os.set_inheritable(handle, False)


def shell_word(text: str) -> str:
    """`text` as one argument, for the user to paste into a shell."""
    if not platforms.WINDOWS:
        return shlex.quote(text)
    # cmd.exe knows no single quotes.
    word = subprocess.list2cmdline([text])
    return f'"{word}"' if word == text and not set(text).isdisjoint("&()^;,='`") else word
