"""Hardware that the user describes to `outgrow plan`, in place of what this machine has."""

import math
from dataclasses import astuple, dataclass

from outgrow.errors import InputError

MAX_RANKS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Speeds are sizes that move in a second, such as "2GB". None leaves a figure to this machine or to a default."""

    ranks: int | None = None
    tflops: float | None = None
    disk_speed: str | None = None
    disk_space: str | None = None
    network_speed: str | None = None
    link_speed: str | None = None

    def __post_init__(self) -> None:
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS:
            raise InputError(f"--ranks is {self.ranks}. Pass a number from 1 to {MAX_RANKS:,}.")
        if self.tflops is not None and not 1e-6 <= self.tflops < math.inf:
            raise InputError(f"--tflops is {self.tflops:g}. Pass a rank's rate of matrix products, such as 150.")

    @property
    def described(self) -> bool:
        return any(value is not None for value in astuple(self))
