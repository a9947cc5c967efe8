"""The seam between a run and its objective."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.data.examples import Tokens


class Task(Protocol):
    """Turns tokenised rows into a loss. It holds only settings: the run batches, evaluates, saves and reports.

    A row is whatever `llm.data` makes for the task, such as one sequence or a pair of them.
    """

    lr: float
    """The default learning rate of a full fine-tune."""
    lora_lr: float
    """The default learning rate of adapters."""
    uses_dropout: bool
    """Whether steps run the model in training mode."""
    filler: Any
    """The cheapest row. A rank that has no rows runs it, with no weight, to keep in step with the others."""
    reference_size: int
    """How many numbers `reference` gives for a row. With 0, the run makes no pass over the data before training."""

    def sequences(self, row: Any) -> Sequence[Tokens]:
        """The sequences that the model reads for a row. The first is one to imitate, and serves as a sample."""

    def weight(self, rows: Sequence[Any]) -> int:
        """What `loss` is the mean over. Weighted by this, any split of a step into micro-batches gives one result."""

    def reference(self, model: CausalLoss, rows: Sequence[Any]) -> Tensor:
        """Numbers for each row from the model as the run begins. They are computed once, and kept in checkpoints."""

    def loss(self, model: CausalLoss, rows: Sequence[Any], reference: Tensor) -> tuple[Tensor, dict[str, float]]:
        """A micro-batch's mean loss, and any other means that the run should log, by name."""
