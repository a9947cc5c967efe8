"""The life of a rank that `spawn` started."""

from __future__ import annotations

import functools
import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection

from outgrow._torch import HashStore, TCPStore
from outgrow.comm import pickling
from outgrow.comm.world import DEFAULT_TIMEOUT, join, leave


def serve(pipe: Connection, lifeline: int, listener: int | None = None) -> None:
    """Join the job and run the launcher's tasks. Each answer is a traceback or `None`, and a pickled value."""
    os.set_inheritable(pipe.fileno(), False)
    os.set_inheritable(lifeline, False)
    threading.Thread(target=_die_with_launcher, args=(lifeline,), name="outgrow-lifeline", daemon=True).start()
    try:
        # Read before joining: the launcher cannot watch for a dead rank while it is stuck in a write.
        if task := _next_task(pipe):
            _join_job(listener)
        while task:
            fn, args, last = pickling.load_task(task)
            del task
            _answer(pipe, None, pickle.dumps(fn(*args)))
            task = None if last else _next_task(pipe)
    except BaseException as error:
        payload = b""
        with suppress(Exception):
            payload = pickle.dumps(error)
        # The launcher hears first, so that it blames this rank and not one that has noticed the loss.
        _answer(pipe, "".join(traceback.format_exception(error)), payload)
        leave(error)
        sys.exit(1)


def _join_job(listener: int | None) -> None:
    """Join from the launcher's variables. A rank that is given the socket `listener` serves the job's store."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        join(HashStore, rank, size, DEFAULT_TIMEOUT)
        return
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = listener is not None
    patience = timedelta(seconds=DEFAULT_TIMEOUT)
    store = functools.partial(TCPStore, host, port, None, serves, patience, False, master_listen_fd=listener)
    join(store, rank, size, DEFAULT_TIMEOUT)


def _next_task(pipe: Connection) -> bytes | None:
    try:
        return pipe.recv_bytes()
    except (EOFError, OSError):
        return None


def _answer(pipe: Connection, trace: str | None, payload: bytes) -> None:
    # After a failure the launcher ends the ranks by signal, which would lose buffered output.
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    with suppress(OSError):
        pipe.send((trace, payload))


def _die_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written: this returns when the launcher's end closes
    os._exit(1)
