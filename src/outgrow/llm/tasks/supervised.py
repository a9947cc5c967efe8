"""Supervised fine-tuning: the model's own next-token loss on the tokens that count."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.data.examples import Tokens


class Supervised:
    lr = 5e-5
    lora_lr = 3e-4
    uses_dropout = True
    filler = Tokens([0, 0], [0, 0])
    reference_size = 0

    def sequences(self, row: Tokens) -> Sequence[Tokens]:
        return [row]

    def weight(self, rows: Sequence[Tokens]) -> int:
        return sum(row.targets for row in rows)

    def reference(self, model: CausalLoss, rows: Sequence[Tokens]) -> Tensor:
        return torch.empty(len(rows), 0)

    def loss(self, model: CausalLoss, rows: Sequence[Tokens], reference: Tensor) -> tuple[Tensor, dict[str, float]]:
        return model([row.input_ids for row in rows], [row.labels for row in rows]), {}
