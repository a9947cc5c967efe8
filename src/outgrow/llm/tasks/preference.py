"""Direct preference optimisation (DPO), with the sigmoid loss of TRL's `DPOTrainer`.

A reply's *reward* is beta times the rise of its log-probability since the run began. A pair's *margin* is the chosen
reply's reward less the rejected one's, and its loss is -log sigmoid(margin).
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.data.examples import TokenPair, Tokens


class DirectPreference:
    lr = 1e-6
    lora_lr = 1e-5
    uses_dropout = False  # Its noise would count as reward.
    filler = TokenPair(Tokens([0, 0], [0, 0]), Tokens([0, 0], [0, 0]))
    reference_size = 2

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def sequences(self, row: TokenPair) -> Sequence[Tokens]:
        return [row.chosen, row.rejected]

    def weight(self, rows: Sequence[TokenPair]) -> int:
        return len(rows)

    def reference(self, model: CausalLoss, rows: Sequence[TokenPair]) -> Tensor:
        """The log-probabilities of each pair's chosen and rejected reply."""
        return model.log_probs(*self._inputs(rows)).view(len(rows), 2)

    def loss(self, model: CausalLoss, rows: Sequence[TokenPair], reference: Tensor) -> tuple[Tensor, dict[str, float]]:
        log_probs, router_loss = model.log_probs_and_router_loss(*self._inputs(rows))
        rewards = self._beta * (log_probs.view(len(rows), 2) - reference.to(log_probs.device))
        margins = rewards[:, 0] - rewards[:, 1]
        metrics = {"reward_accuracy": (margins > 0).float().mean().item(), "reward_margin": margins.mean().item()}
        return router_loss - F.logsigmoid(margins).mean(), metrics

    def _inputs(self, rows: Sequence[TokenPair]) -> tuple[list[list[int]], list[list[int]]]:
        sequences = [sequence for row in rows for sequence in self.sequences(row)]
        return [each.input_ids for each in sequences], [each.labels for each in sequences]
