"""The life of a rank that `spawn` started."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from outgrow import system
from outgrow.comm import pickling
from outgrow.comm.stores import DEFAULT_TIMEOUT, open_store, private_store
from outgrow.comm.world import join, leave


def serve(pipe: Connection, lifeline: Connection, listener: int | bytes | None) -> None:
    """Join the job and run the launcher's tasks. Each answer is a traceback or `None`, and a pickled value."""
    system.keep_from_children(pipe.fileno())
    system.keep_from_children(lifeline.fileno())
    threading.Thread(target=_follow_launcher, args=(lifeline,), name="outgrow-lifeline", daemon=True).start()
    try:
        # Read before joining: the launcher cannot watch for a dead rank while it is stuck in a write.
        if task := _next_task(pipe):
            _join_job(None if listener is None else system.shared_socket(listener))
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
        join(private_store, rank, size, DEFAULT_TIMEOUT)
        return
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = functools.partial(open_store, host, port, serves=listener is not None, listener=listener)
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


def _follow_launcher(lifeline: Connection) -> None:
    """A message on the lifeline stands for SIGTERM. The lifeline closes when the launcher dies, and this rank too."""
    with suppress(EOFError, OSError):
        while lifeline.recv_bytes():
            signal.raise_signal(signal.SIGTERM)
    os._exit(1)
