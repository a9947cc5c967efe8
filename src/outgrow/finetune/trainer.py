"""Hugging Face's `Trainer` on outgrow.

The stock loop runs unchanged. It reaches the model and the optimizer through its `Accelerator`, which here calls
outgrow. The methods that would pickle or hold whole state dicts are overridden.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import outgrow as og
from outgrow.errors import InputError, OutgrowError
from outgrow.training.options import Options

try:
    import accelerate
    import transformers
except ImportError as error:
    raise OutgrowError(f"og.Trainer needs {error.name}. Run: pip install 'outgrow[finetune]'") from error

from outgrow.finetune.loss import CausalLoss

STATE_FOLDER = "state"
_SAME_BATCH = "The Trainer gives each rank a batch of its own, so use zero=3, or og.prepare() in a loop of your own."
_REFUSED_OPTIONS = {
    "max_grad_norm": "Set it in TrainingArguments.",
    "device": "It computes on the device that TrainingArguments chooses; use_cpu=True picks the CPU.",
    "mesh": _SAME_BATCH,
    "tensor_parallel": _SAME_BATCH,
}
_REFUSED_ARGUMENTS = {
    "deepspeed": "Pass zero= and memory= to og.Trainer in its place.",
    "fsdp": "Pass zero=3 to og.Trainer in its place.",
    "parallelism_config": "Pass zero= to og.Trainer in its place.",
    "torch_compile": "Leave it out: a prepared model's modules run uncompiled.",
    "auto_find_batch_size": "Leave it out: a batch that does not fit gets an error that names the budget it needs.",
    "bf16_full_eval": "Set bf16=True, which covers evaluation too.",
    "fp16_full_eval": "Set fp16=True, which covers evaluation too.",
}


class Trainer(transformers.Trainer):
    """Takes the stock arguments, and the options of `og.prepare` by name. See docs/trainer.md."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = [field.name for field in dataclasses.fields(Options)]
        self._options = {name: kwargs.pop(name) for name in names if name in kwargs}
        for name, way_out in _REFUSED_OPTIONS.items():
            if name in self._options:
                raise InputError(f"og.Trainer does not take {name}=. {way_out}")
        Options.parse(self._options)
        self._prepared: nn.Module | None = None
        self._loss: CausalLoss | None = None
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _check_arguments(self.args, self._options.get("precision"))
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise InputError("og.Trainer was launched with DeepSpeed or FSDP. Start it with torchrun, and pass zero=.")
        _Accelerator.take_over(self.accelerator, self)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`prepare` does, piece by piece."""

    def _prepare(self) -> None:
        """Happens at the first use, since a model is prepared once and subclasses may change it until then."""
        model: Any = self.model
        if model is self._prepared:
            return
        options = {"precision": _precision(self.args) or "fp32", **self._options}
        if self.args.device.type != "cpu" or og.device().type != "cpu":
            options["device"] = self.args.device
        if self.train_dataset is not None or self.optimizer is not None:
            self.create_optimizer()
            _check_optimizer(model, self.optimizer)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        causal = isinstance(inner, transformers.GenerationMixin) and not inner.config.is_encoder_decoder
        self._loss = CausalLoss(inner) if causal else None
        _, self.optimizer = og.prepare(model, self.optimizer, max_grad_norm=_clip_limit(self.args), **options)
        self._prepared = model
        self.accelerator.attach(self.optimizer, _clip_limit(self.args))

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

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler is not None
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        og.save(Path(output_dir, STATE_FOLDER), self._model(), self.optimizer, extra=extra)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights come with the optimizer's state, once the model is prepared."""
        if not all(Path(resume_from_checkpoint, name).exists() for name in (STATE_FOLDER, "trainer_state.json")):
            raise InputError(
                f"og.Trainer cannot resume from {resume_from_checkpoint}: it is not a whole checkpoint of og.Trainer. "
                "Name an earlier one, or pass it as weights= to start a new run from its model."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            assert self.lr_scheduler is not None
            extra = og.load(Path(checkpoint, STATE_FOLDER), self._model(), self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        og.load(Path(self.state.best_model_checkpoint, STATE_FOLDER), self._model(), None)

    def _save_rng_state(self, output_dir: str) -> None:
        states = {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            **{name: generator.get_state() for name, generator in _generators(self.args.device).items()},
        }
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        _random_file(output_dir).write_text(json.dumps(states, default=lambda array: array.tolist()))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _random_file(checkpoint).exists():  # a rank that the saved run did not have
            return
        states = json.loads(_random_file(checkpoint).read_text())
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(states["numpy"])
        for name, generator in _generators(self.args.device).items():
            if name in states:
                generator.set_state(torch.tensor(states[name], dtype=torch.uint8, device="cpu"))


class _Accelerator(accelerate.Accelerator):  # type: ignore[misc]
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
        if self._optimizer is None or self._clip_limit != _clip_limit(self._trainer.args):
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


def _precision(args: Any) -> str | None:
    return "bf16" if args.bf16 else "fp16" if args.fp16 else None


def _clip_limit(args: Any) -> float | None:
    return args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None


def _check_arguments(args: Any, precision: str | None) -> None:
    for name, way_out in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise InputError(f"og.Trainer cannot run with TrainingArguments({name}=...). {way_out}")
    optim = getattr(args.optim, "value", args.optim)
    if "lomo" in optim or "layerwise" in optim:
        raise InputError(f"og.Trainer cannot run optim={optim!r}, which steps inside backward. Pass memory= instead.")
    if args.save_only_model and args.load_best_model_at_end:
        raise InputError("og.Trainer loads the best model from a whole checkpoint. Leave save_only_model out.")
    if precision is not None and _precision(args) not in (None, precision):
        raise InputError(f"og.Trainer got precision={precision!r} and {_precision(args)}=True. Keep one of them.")
    if args.n_gpu > 1:
        raise InputError("og.Trainer uses one GPU a process. Start it with torchrun, or set CUDA_VISIBLE_DEVICES.")
    if args.world_size != og.world_size():
        raise InputError(
            f"og.Trainer runs on {og.world_size()} ranks, but TrainingArguments sees {args.world_size}, so all would "
            "get the same batches. On CPUs, set use_cpu=True."
        )


def _check_optimizer(model: nn.Module, optimizer: Any) -> None:
    """The stock Trainer takes the norm over the model's parameters, and outgrow over the optimizer's."""
    covered = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in covered:
            raise InputError(
                f"og.Trainer: the optimizer lacks {name}. Add it, or freeze it with requires_grad_(False)."
            )


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    gpu = {"cuda": torch.cuda.default_generators[device.index or 0]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **gpu}


def _random_file(checkpoint: str) -> Path:
    return Path(checkpoint, f"random_{og.rank()}.json")
