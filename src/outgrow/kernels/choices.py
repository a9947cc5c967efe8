"""Choices between kernels that round differently, and of which the faster depends on the machine.

A choice is made once in a process: by the instruction set where that settles it, else by a race whose verdict is
cached. A checkpoint, or another rank, may impose its own (`devices.set_choices`), since a run's bits depend on them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from outgrow.kernels import timing

Option = TypeVar("Option", bound=str)

made: dict[str, Any] = {}
"""This process's choices so far, by topic."""


@dataclass(frozen=True)
class Choice(Generic[Option]):
    """`likely` holds if there is no `race`, and if other programs disturb it or its verdict could not be cached."""

    topic: str
    options: tuple[Option, ...]
    likely: Option
    race: Callable[[], Option] | None = None

    def get(self) -> Option:
        chosen: Option = made.get(self.topic)  # type: ignore[assignment]
        if chosen not in self.options:
            chosen = made[self.topic] = self._decide()
        return chosen

    def remeasure(self) -> bool:
        """Runs the race again, and replaces the cached verdict. False if the machine was too busy for that."""
        busy = self.race is not None and self._measure(self.race, afresh=True).busy
        made.pop(self.topic, None)
        return not busy

    def _decide(self) -> Option:
        if self.race is None or not timing.can_keep():
            return self.likely
        verdict = self._measure(self.race, afresh=False)
        return self.likely if verdict.busy else verdict.value

    def _measure(self, race: Callable[[], Option], *, afresh: bool) -> timing.Measurement[Option]:
        return timing.measure(self.topic, race, lambda kept: kept in self.options, afresh=afresh)
