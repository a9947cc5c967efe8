"""What a run tells whoever is watching it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Started:
    steps: int
    memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class Step:
    """One line of metrics.jsonl. The evaluation losses are there only on the steps that have them."""

    step: int
    """Counts from 1."""
    loss: float
    grad_norm: float
    """Before clipping. Not finite where the step was cancelled."""
    lr: float
    tokens: int
    """Targets: the tokens that the loss is the mean over."""
    seconds: float
    input_tokens: int
    peak_memory_bytes: int
    """The sum of the peaks of the job's processes on the first rank's machine."""
    eval_loss: float | None = None
    initial_eval_loss: float | None = None


Watcher = Callable[[str | Started | Step], None]
"""A string is a remark for the user."""
