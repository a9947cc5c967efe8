"""Starting local ranks and running functions on them.

Each rank is a new interpreter that runs `worker.serve`. A pipe carries tasks to it and results back. Each also holds
the reading end of a *lifeline*, a pipe that closes when the launcher dies.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self, TypeVar

import psutil

from outgrow import system
from outgrow.comm import pickling
from outgrow.comm.failure import RankError
from outgrow.errors import InputError
from outgrow.layout.grid import is_integer

T = TypeVar("T")
MAX_LOCAL_RANKS = 1024
LAUNCHER_HAS_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_GRACE_SECONDS = 2.0
# Windows waits for at most 63 things at once.
_MOST_WATCHED_PIPES = 60 if system.WINDOWS else MAX_LOCAL_RANKS
# Ctrl-C is the launcher's to handle. The path comes first, because outgrow itself may be found only through it.
_BOOT = (
    "import signal; signal.signal(signal.SIGINT, lambda *_: None); "
    "import sys; from multiprocessing import connection; "
    "End = connection.PipeConnection if sys.platform == 'win32' else connection.Connection; "
    "pipe, lifeline = (End(int(handle)) for handle in sys.argv[1:]); "
    "sys.path[:], sys.argv[:], listener = pipe.recv(); "
    "from outgrow.comm.worker import serve; serve(pipe, lifeline, listener)"
)


def threads_per_rank(local_ranks: int) -> int:
    return max(system.usable_cores() // local_ranks, 1)


def spawn(fn: Callable[..., T], world_size: int, *args: object) -> list[T]:
    """Run `fn(*args)` on `world_size` new, initialised local ranks, and return each rank's result.

    The first failure ends all ranks and is raised as a `RankError` with the rank and its traceback; its `__cause__`
    is the rank's own exception. `fn` must be defined at the top level of a module or script.
    """
    task = pickling.dump_task(fn, args, last=True)
    with Ranks(world_size) as ranks:
        return ranks._perform(task)


class Ranks:
    """Local ranks that stay up for one `run` after another, until `close` or the first failure.

    They are new interpreters, not forks, and end by themselves if this process is killed. With `light`, rank 0
    serves the job's store, which spares this process PyTorch; a rank that outlives rank 0 can then form no new group.
    """

    def __init__(self, world_size: int, env: Mapping[str, str] | None = None, *, light: bool = False) -> None:
        if not is_integer(world_size) or not 1 <= world_size <= MAX_LOCAL_RANKS:
            raise InputError(f"spawn(): got world_size={world_size!r}. Pass a number from 1 to {MAX_LOCAL_RANKS}.")
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._lifelines: list[Connection] = []
        self._store: object = None
        self._running = False
        listener = None
        try:
            variables = _environment(world_size)
            if world_size > 1:
                # The store takes over a socket that is already bound, so nobody can take its port in between.
                listener = socket.create_server(("127.0.0.1", 0), backlog=world_size)
                host, port = listener.getsockname()
                variables.update({"MASTER_ADDR": host, "MASTER_PORT": str(port), LAUNCHER_HAS_STORE: "True"})
                if not light:
                    from outgrow.comm.stores import open_store

                    self._store = open_store(host, port, serves=True, listener=listener.detach())
            variables.update(env or {})
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            for rank in range(world_size):
                mine, theirs = Pipe()
                self._pipes.append(mine)
                lifeline, held = Pipe(duplex=False)
                self._lifelines.append(held)
                served = listener if light and rank == 0 else None
                with theirs, lifeline:
                    ends = [theirs.fileno(), lifeline.fileno()]
                    arguments = [*flags, "-P", "-c", _BOOT, *map(str, ends)]
                    own = variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                    self.processes.append(system.start_python(arguments, own, ends, served))
                with suppress(OSError):  # a dead rank is reported by the first run
                    mine.send((sys.path, sys.argv, served and system.share_socket(served, self.processes[-1].pid)))
        except BaseException:
            self._running = True
            self.close()
            raise
        finally:
            if listener is not None:
                listener.close()

    def run(self, fn: Callable[..., T], *args: object) -> list[T]:
        """`fn(*args)` on every rank; the results by rank."""
        return self._perform(pickling.dump_task(fn, args, last=False))

    def _perform(self, task: bytes) -> list[Any]:
        if not self._pipes:
            raise InputError("Ranks.run(): these ranks have ended. Start new ones.")
        self._running = True
        try:
            for pipe in self._pipes:
                with suppress(OSError):  # a dead rank is reported below
                    pipe.send_bytes(task)
            results: dict[int, Any] = {}
            while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in results}:
                ready = wait(list(waiting)[:_MOST_WATCHED_PIPES], timeout=0.2)
                errors = []
                for pipe, rank in waiting.items():
                    # A child of the rank can hold the pipe open after its death.
                    if pipe in ready or self.processes[rank].poll() is not None:
                        try:
                            results[rank] = self._receive(rank)
                        except RankError as error:
                            errors.append(error)
                if errors:
                    raise self._root_cause(errors, {rank for rank in waiting.values() if rank not in results})
            self._running = False
            return [results[rank] for rank in range(len(results))]
        except BaseException:
            self.close()
            raise

    def _receive(self, rank: int) -> Any:
        pipe = self._pipes[rank]
        try:
            if not pipe.poll():
                raise EOFError
            trace, payload = pipe.recv()
        except (EOFError, OSError):
            raise RankError(f"rank {rank} {_describe_exit(self.processes[rank])}", rank) from None
        if trace is None:
            return pickle.loads(payload)
        try:
            cause = pickle.loads(payload)
        except Exception:  # not every exception survives pickling; the traceback has its text
            cause = None
        raise RankError(f"rank {rank} failed:\n\n{trace}", rank) from cause

    def _root_cause(self, errors: list[RankError], unfinished: set[int]) -> RankError:
        """A rank that only reports the loss of another gives way to that rank's own failure."""
        error = next((e for e in errors if not isinstance(e.__cause__, RankError)), errors[0])
        blamed = error.__cause__.rank if isinstance(error.__cause__, RankError) else None
        if blamed in unfinished - {e.rank for e in errors} and self._pipes[blamed].poll(0.2):
            try:
                self._receive(blamed)
            except RankError as own:
                return error if isinstance(own.__cause__, RankError) else own
        return error

    def request_stop(self) -> None:
        """Send every rank SIGTERM, which it may handle."""
        for process, lifeline in zip(self.processes, self._lifelines, strict=False):
            if system.WINDOWS:  # where a signal from outside ends a process at once, so the rank raises it itself
                with suppress(OSError):
                    lifeline.send_bytes(b"stop")
            else:
                process.terminate()

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def close(self) -> None:
        """End the ranks: by letting them exit if they are idle, by signal if they are in mid-run."""
        try:
            for pipe in self._pipes:
                # Said outright, because a forked child of this process may hold the pipe open.
                if not self._running:
                    with suppress(OSError):
                        pipe.send_bytes(b"")
                pipe.close()
            if self._running:
                self.request_stop()
            # An idle rank may still be finishing its threads and exit handlers.
            deadline = time.monotonic() + (_GRACE_SECONDS if self._running else 600)
            for process in self.processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            self.kill()
            for process in self.processes:
                process.wait()
            for lifeline in self._lifelines:
                lifeline.close()
            self._pipes = []
            self._store = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _environment(world_size: int) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = str(world_size)
    if world_size > 1:
        variables.setdefault("OMP_NUM_THREADS", str(threads_per_rank(world_size)))
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == "127.0.0.1" for each in addresses):
                variables.setdefault("GLOO_SOCKET_IFNAME", interface)
    return variables


def _describe_exit(process: subprocess.Popen[bytes]) -> str:
    try:
        status = process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return "closed its connection to the launcher."
    if status >= 0:
        return f"exited with status {status} before it returned a result."
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}." + (" The usual cause is running out of memory." if name == "SIGKILL" else "")
