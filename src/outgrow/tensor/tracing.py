"""`trace` and `strict`: seeing, and forbidding, what operators cost."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from outgrow import comm
from outgrow.errors import OutgrowError


class FallbackError(OutgrowError, RuntimeError):
    """An operator with no rule met `strict`."""


class Trace:
    """What happened on this rank inside one `with trace()` block."""

    def __init__(self) -> None:
        self._start = comm.bytes_sent()
        self._stop: int | None = None
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._bytes: Counter[tuple[str, bool]] = Counter()

    @property
    def fallbacks(self) -> list[str]:
        """The operators that gathered their inputs for want of a rule, each once, in order of first use."""
        return [name for name, fell_back in self._calls if fell_back]

    @property
    def bytes_sent(self) -> int:
        return (comm.bytes_sent() if self._stop is None else self._stop) - self._start

    def _uncredited_bytes(self) -> int:
        return self.bytes_sent - self._bytes.total()

    def __str__(self) -> str:
        rows = [("operator", "calls", "bytes sent", "by")]
        for (name, fell_back), calls in self._calls.items():
            rows.append((name, f"{calls:,}", f"{self._bytes[name, fell_back]:,}", "fallback" if fell_back else "rule"))
        if rest := self._uncredited_bytes():
            rows.append(("redistributions and gradients", "", f"{rest:,}", ""))
        rows.append(("total", f"{self._calls.total():,}", f"{self.bytes_sent:,}", ""))
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{row[0]:<{a}}  {row[1]:>{b}}  {row[2]:>{c}}  {row[3]}".rstrip() for row in rows)

    __repr__ = __str__


# Shared by all threads, since autograd runs a GPU's backward pass on a thread of its own.
TRACES: list[Trace] = []
_STRICT: list[None] = []


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Records the operators on distributed tensors, their fallbacks and this rank's traffic."""
    record = Trace()
    TRACES.append(record)
    try:
        yield record
    finally:
        TRACES.remove(record)
        record._stop = comm.bytes_sent()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Makes an operator raise instead of falling back to a gather."""
    _STRICT.append(None)
    try:
        yield
    finally:
        _STRICT.pop()


def allow_fallback(name: str) -> None:
    if _STRICT:
        raise FallbackError(
            f"strict(): {name} has no rule for these layouts and would gather its inputs. Give it one with "
            "og.register_rule, redistribute the inputs yourself, or run it outside strict()."
        )


@contextlib.contextmanager
def recording(name: str, fell_back: bool) -> Iterator[None]:
    """Credits the traffic inside to one operator, less that of the operators it is composed of."""
    before = {record: record._uncredited_bytes() for record in TRACES}
    yield
    for record, uncredited in before.items():
        record._calls[name, fell_back] += 1
        record._bytes[name, fell_back] += record._uncredited_bytes() - uncredited
