"""Hugging Face's `Trainer` on outgrow.

The stock loop runs unchanged. It reaches the model and the optimizer through its `Accelerator`, which here calls
outgrow. The methods that would pickle or hold whole state dicts are overridden.
"""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import outgrow as og
from outgrow.checkpoint.randomness import random_state, set_random_state
from outgrow.errors import InputError, OutgrowError
from outgrow.planning.options import Options

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401
    import transformers
except ImportError as error:
    raise OutgrowError(f"og.Trainer needs {error.name}. Run: pip install 'outgrow[finetune]'") from error

from outgrow.integrations.causal_loss import CausalLoss
from outgrow.integrations.trainer import checkpoints, settings
from outgrow.integrations.trainer.accelerator import Accelerator
from outgrow.integrations.trainer.checkpoints import STATE_FOLDER


class Trainer(transformers.Trainer):
    """Takes the stock arguments, and the options of `og.prepare` by name. See docs/trainer.md."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = [field.name for field in dataclasses.fields(Options)]
        self._options = {name: kwargs.pop(name) for name in names if name in kwargs}
        settings.check_options(self._options)
        self._prepared: nn.Module | None = None
        self._loss: CausalLoss | None = None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        settings.check_arguments(self.args, self._options.get("precision"))
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise InputError("og.Trainer was launched with DeepSpeed or FSDP. Start it with torchrun, and pass zero=.")
        Accelerator.take_over(self.accelerator, self)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`prepare` does, piece by piece."""

    def _prepare(self) -> None:
        """Happens at the first use, since a model is prepared once and subclasses may change it until then."""
        model: Any = self.model
        if model is self._prepared:
            return
        options = {"precision": settings.precision(self.args) or "fp32", **self._options}
        if self.args.device.type != "cpu" or og.device().type != "cpu":
            options["device"] = self.args.device
        if self.train_dataset is not None or self.optimizer is not None:
            self.create_optimizer()
            settings.check_optimizer(model, self.optimizer)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        causal = issubclass(type(inner), transformers.GenerationMixin) and not inner.config.is_encoder_decoder
        self._loss = CausalLoss(inner) if causal else None
        _, self.optimizer = og.prepare(model, self.optimizer, max_grad_norm=settings.clip_limit(self.args), **options)
        self._prepared = model
        self.accelerator.attach(self.optimizer, settings.clip_limit(self.args))

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._without_logits("training_step"):
            return super().training_step(*args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any) -> Any:
        with self._without_logits("prediction_step") if prediction_loss_only else contextlib.nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)

    def _without_logits(self, step: str) -> contextlib.AbstractContextManager[None]:
        """Only the stock code is known to want nothing of a model but its loss."""
        methods = (self.compute_loss, getattr(super(), step))
        stock = all(
            getattr(method, "__func__", None) is getattr(transformers.Trainer, name)
            for name, method in zip(("compute_loss", step), methods, strict=True)
        )
        if self._loss is None or not stock or self.label_smoother or self.compute_loss_func:
            return contextlib.nullcontext()
        return self._loss.without_logits()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank must call it."""
        self._prepare()
        folder = Path(output_dir or self.args.output_dir or ".")
        og.export(self._model(), folder)
        if self.args.should_save:
            processor = self.processing_class
            if (
                processor := getattr(self.data_collator, "tokenizer", None) if processor is None else processor
            ) is not None:
                processor.save_pretrained(folder)
            (folder / "training_args.json").write_text(self.args.to_json_string(), encoding="utf-8")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _model(self) -> nn.Module:
        assert self._prepared is not None
        return self._prepared

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.newest_finished(Path(self.args.output_dir or ".")) or True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with checkpoints.written_durably(self.state):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler is not None
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        og.save(Path(output_dir, STATE_FOLDER), self._model(), self.optimizer, extra=extra)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights come with the optimizer's state, once the model is prepared."""
        if not checkpoints.is_finished(Path(resume_from_checkpoint)):
            raise InputError(
                f"og.Trainer cannot resume from {resume_from_checkpoint}: it is not a whole checkpoint of og.Trainer. "
                "Name an earlier one, or pass it as weights= to start a new run from its model."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            assert self.lr_scheduler is not None
            extra = og.load(Path(checkpoint, STATE_FOLDER), self._model(), self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self._resumed_random_state = random_state()

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        og.load(Path(self.state.best_model_checkpoint, STATE_FOLDER), self._model(), None)

    def _save_rng_state(self, output_dir: str) -> None:
        """`og.save` has."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock loop calls this after it has skipped the batches that were done, which may draw numbers."""
        if checkpoint is not None:
            set_random_state(self._resumed_random_state)
