"""The calls through which the stock training loop reaches its model and optimizer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import accelerate  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.integrations.trainer import settings

if TYPE_CHECKING:
    from outgrow.integrations.trainer import Trainer


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Keeps the stock handling of data and metrics, and leaves the model and the optimizer to outgrow."""

    _trainer: Trainer
    _grad_norm: Tensor

    @classmethod
    def take_over(cls, accelerator: Any, trainer: Trainer) -> None:
        """The Trainer offers no way to name the class, and keeps bound methods of the instance."""
        accelerator.__class__ = cls
        accelerator._trainer, accelerator.scaler = trainer, None

    def attach(self, optimizer: Any, clip_limit: float | None) -> None:
        self._optimizer, self._clip_limit, self._grad_norm = optimizer, clip_limit, torch.tensor(math.nan)
        if optimizer is not None:
            optimizer.register_step_post_hook(self._note_grad_norm)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if model is not self._trainer.model:
            return super().prepare_model(model, *args, **kwargs)
        self._trainer._prepare()
        self._models.append(model)
        return model

    def prepare_optimizer(self, *_: Any, **__: Any) -> Any:
        self._trainer._prepare()
        if self._optimizer is None or self._clip_limit != settings.clip_limit(self._trainer.args):
            raise InputError(
                "og.Trainer prepared its model before it had this train_dataset or max_grad_norm. Make a new model "
                "and a new Trainer that has them from the start."
            )
        return self._optimizer

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._optimizer.backward(loss, **kwargs)

    def clip_grad_norm_(self, *_: Any, **__: Any) -> Tensor:
        """The step clips and finds the norm. It fills in this tensor, which the Trainer reads only afterwards."""
        self._grad_norm = torch.tensor(math.nan)
        return self._grad_norm

    def _note_grad_norm(self, *_: Any) -> None:
        if self._optimizer.grad_norm is not None:
            self._grad_norm.fill_(self._optimizer.grad_norm)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return bool(self._optimizer.skipped)
