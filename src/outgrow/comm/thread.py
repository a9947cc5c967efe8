"""Runs this process's collectives one at a time, in the order of the calls."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from outgrow import devices
from outgrow.errors import InputError


class Work:
    """A collective that was started. Keep its tensors alive, and leave them alone, until `wait` returns."""

    def __init__(self, future: Future[devices.Event] | None = None) -> None:
        self._future = future

    def done(self) -> bool:
        """Whether `wait` would return, or raise, without blocking."""
        return self._future is None or self._future.done()

    def wait(self) -> None:
        """Block until the collective is over, and raise its error. On a GPU it is the current stream that waits."""
        if self._future is not None:
            self._future.result().precede_compute()

    def wait_until_launched(self) -> None:
        """Block until all of its kernels are queued on the GPU. No stream waits, and an error is left for `wait`."""
        if self._future is not None:
            self._future.exception()


_DONE = Work()


class CommThread:
    """Work that can block on the network goes to one thread, so that the caller can compute or be interrupted."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queue: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._last = _DONE
        self._in_job = False

    @property
    def idle(self) -> bool:
        return self._last.done()

    def run(self, job: Callable[[], None], *, inline: bool, device: torch.device) -> Work:
        """Start `job`: on this thread if it is `inline` and nothing is ahead of it. Its tensors are on `device`."""
        with self._lock:
            if self._in_job:
                raise InputError(
                    "a collective was called in the middle of another, as from a signal handler. "
                    "Set a flag in the handler, and act on it between steps."
                )
            if inline and self.idle:
                self._in_job = True
                try:
                    job()
                finally:
                    self._in_job = False
                return _DONE
            if self._queue is None:
                self._queue = queue.SimpleQueue()
                # A daemon, because a wait for a lost rank must not hold up the exit.
                threading.Thread(target=_serve, args=(self._queue,), name="outgrow-collectives", daemon=True).start()
            future: Future[devices.Event] = Future()
            interface = devices.interface_for(device)
            ready = interface.record_event()
            inference = torch.is_inference_mode_enabled()
            jobs = [job]

            def task() -> None:
                try:
                    with torch.inference_mode(inference):
                        # Popped, so that nothing here refers to the caller's tensors once it is told of the end.
                        finished = interface.run_aside(jobs.pop(), after=ready)
                    future.set_result(finished)
                except BaseException as error:
                    future.set_exception(error)

            self._last = Work(future)
            self._queue.put(task)
            return self._last

    def close(self) -> None:
        if self._queue is not None:
            self._queue.put(None)
            self._queue = None


def _serve(tasks: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while task := tasks.get():
        task()
