"""What a run tells whoever is watching it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_RECENT_SECONDS = 10
_FEWEST_RECENT_STEPS = 3
_MOST_RECENT_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Started:
    steps: int
    done: int = 0
    """The steps that a resumed run has behind it."""
    memory_bytes: int


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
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
    """On the first rank. The next five are its parts."""
    data_seconds: float = 0.0
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    disk_seconds: float = 0.0
    """Spent waiting for the disk, in whichever part."""
    save_seconds: float = 0.0
    eval_seconds: float = 0.0
    input_tokens: int
    peak_memory_bytes: int
    """The sum of the peaks of the job's processes on the first rank's machine."""
    peak_host_bytes: int = 0
    """The same for the tensors that outgrow holds in RAM; on the GPU and on disk for the next two."""
    peak_device_bytes: int = 0
    peak_disk_bytes: int = 0
    eval_loss: float | None = None
    initial_eval_loss: float | None = None
    task_metrics: dict[str, float] = field(default_factory=dict)
    """What the task reports beside its loss. Those of the held-out data start with `eval_`."""

    def by_name(self) -> dict[str, float]:
        """Every number that this step has."""
        return {name: value for name, value in vars(self).items() if isinstance(value, int | float)} | self.task_metrics


class RecentSteps:
    """The pace of the last ten seconds or three steps, whichever is longer."""

    def __init__(self) -> None:
        self.last: StepMetrics | None = None
        self.tokens_per_second = 0.0
        self.seconds_per_step = 0.0
        self._steps: deque[StepMetrics] = deque(maxlen=_MOST_RECENT_STEPS)

    def add(self, step: StepMetrics) -> None:
        # The first step also loads and measures, so it counts only while there is no other.
        steps = self._steps if self.last else deque()
        steps.append(step)
        seconds = sum(each.seconds for each in steps)
        while len(steps) > _FEWEST_RECENT_STEPS and seconds - steps[0].seconds >= _RECENT_SECONDS:
            seconds -= steps.popleft().seconds
        self.last = step
        self.tokens_per_second = sum(each.input_tokens for each in steps) / seconds if seconds else 0.0
        self.seconds_per_step = seconds / len(steps)


@dataclass(frozen=True, kw_only=True)
class SampleReply:
    """What the model makes of one prompt, before and after training."""

    prompt: str
    expected: str
    before: str | None = None
    after: str


Watcher = Callable[[str | Started | StepMetrics], None]
"""A string is a remark for the user."""
