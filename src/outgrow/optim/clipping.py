"""The check before an update: clip by the global norm, or skip the step if that is not finite."""

import math
from collections.abc import Callable, Sequence

from outgrow.errors import OutgrowError


class GradientCheck:
    """One optimizer's norm and skipped steps. It gives up at `most_skips` of them in a row."""

    def __init__(self, most_skips: int) -> None:
        self.grad_norm: float | None = None
        self.skipped = False
        self._most_skips = most_skips
        self._skips = 0
        self._squares: Sequence[float] = ()

    def grad_multiplier(self, squares: Sequence[float], max_norm: float | None) -> float:
        """The factor that clips gradients with these sums of squares. Sets `grad_norm` and `skipped`."""
        self._squares = squares
        self.grad_norm = math.sqrt(sum(squares))
        self.skipped = not math.isfinite(self.grad_norm)
        if not self.skipped:
            self._skips = 0
        return 1.0 if max_norm is None else min(1.0, max_norm / (self.grad_norm + 1e-6))  # as clip_grad_norm_ has it

    def count_skip(self, name_of: Callable[[int], str], advice: str = "") -> None:
        """Counts a skip that will not mend itself. `name_of` names the parameter at a position in the squares."""
        self._skips += 1
        if self._skips >= self._most_skips:
            first = next((at for at, total in enumerate(self._squares) if not math.isfinite(total)), 0)
            raise OutgrowError(
                f"{self._skips} steps in a row were skipped because gradients were not finite, first in "
                f"{name_of(first)}. Check the data and the loss, or lower the learning rate.{advice}"
            )
