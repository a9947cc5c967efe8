"""Signals that ask a run to stop. A launcher uses this too, so it imports no PyTorch."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# `timeout` and other wrappers pass on a signal that the whole process group has had already.
_ECHO_SECONDS = 0.05


class StopRequest:
    """The first signal is noted, for the run to act on when it can. Ctrl-C after that raises KeyboardInterrupt.

    A second SIGTERM does not, since a scheduler sends one to every process and a launcher then passes its own on.
    """

    def __init__(self, on_first: Callable[[], None], on_second: Callable[[], None] = lambda: None) -> None:
        self.made = False
        self._on_first, self._on_second = on_first, on_second
        self._first, self._when = 0, 0.0

    @contextmanager
    def listening(self, numbers: Sequence[int]) -> Iterator[None]:
        earlier: dict[int, Any] = {}
        try:
            if threading.current_thread() is threading.main_thread():
                for number in numbers:
                    earlier[number] = signal.signal(number, self._note)
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if not self.made:
            self.made, self._first, self._when = True, number, time.monotonic()
            self._on_first()
        # torchrun passes a second Ctrl-C on as SIGTERM.
        elif signal.SIGINT in (number, self._first) and time.monotonic() - self._when > _ECHO_SECONDS:
            self._on_second()
            raise KeyboardInterrupt


def stop_signals(*, ctrl_c: bool = True) -> list[int]:
    """A terminal that closes counts too, unless nohup has said otherwise."""
    hangup = getattr(signal, "SIGHUP", None)
    numbers = [signal.SIGTERM, *([signal.SIGINT] if ctrl_c else [])]
    return [*numbers, *([hangup] if hangup and signal.getsignal(hangup) != signal.SIG_IGN else [])]
