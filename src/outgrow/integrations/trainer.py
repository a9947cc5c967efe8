"""Hugging Face's `Trainer` on outgrow.

The stock loop runs unchanged. It reaches the model and the optimizer through its `Accelerator`, which here calls
outgrow. The methods that would pickle or hold whole state dicts are overridden.

The loop fetches all of a step's micro-batches, and then calls `training_step` for each. The first of these calls hands
them all to `optimizer.accumulate`, and the later ones return their losses.

A `checkpoint-N` folder is written in parts. The last is `trainer_state.json`, which shows that it is finished.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import outgrow as og
from outgrow.checkpoint.randomness import random_state, set_random_state
from outgrow.errors import InputError, OutgrowError
from outgrow.formats.staging import staged
from outgrow.planning.options import Options

try:
    import accelerate  # type: ignore[import-untyped]
    import transformers
except ImportError as error:
    raise OutgrowError(f"og.Trainer needs {error.name}. Run: pip install 'outgrow[finetune]'") from error

from outgrow.integrations import internals, trl_support
from outgrow.integrations.attention import use_tiled_attention
from outgrow.integrations.causal_loss import CausalLoss, shadowed

_STATE_FOLDER = "state"
_SAME_BATCH = "The Trainer gives each rank a batch of its own, so use zero=3, or og.prepare() in a loop of your own."
_REFERENCE_OPTIONS = ("precision", "keep_fp32", "device", "memory", "device_memory", "host_cache", "disk", "zero")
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
        for method in internals.TRAINER_METHODS:
            internals.require(transformers.Trainer, method)
        names = [field.name for field in dataclasses.fields(Options)]
        self._options = {name: kwargs.pop(name) for name in names if name in kwargs}
        _check_options(self._options)
        self._prepared: Any = None
        self._loss: CausalLoss | None = None
        self._reference: Any = None  # TRL's reference model, until it is prepared
        self._reference_weights: Any = None
        self._micro_batches: list[Any] = []  # of the step that is about to begin
        self._waiting_losses: list[Tensor] = []  # of those that are done, and that the loop has not yet asked for
        with trl_support.building(self, self._load_empty, self._prepare):
            super().__init__(*args, **kwargs)

    def _load_empty(self, name: str, options: dict[str, Any]) -> Any:
        """In place of a model that TRL loads by name: the one to train or, once that is there, its reference."""
        trained = getattr(self, "model", None)
        if trained is not None and self._options.get("weights") is not None:
            self._reference_weights = self._options["weights"]
            return trl_support.empty_twin(trained)
        model, weights = trl_support.empty_model(name, options)
        if trained is not None:
            self._reference_weights = weights
        elif weights is not None:
            self._options.setdefault("weights", weights)
        return model

    def create_accelerator_and_postprocess(self) -> None:
        _check_arguments(self.args, self._options.get("precision"))
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise InputError("og.Trainer was launched with DeepSpeed or FSDP. Start it with torchrun, and pass zero=.")
        _TrainerAccelerator.take_over(self.accelerator, self)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Does nothing: `og.prepare` moves the model, piece by piece."""

    def _prepare(self) -> None:
        """Prepares the model at its first use, since that happens once and subclasses may change it until then."""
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
        causal = issubclass(type(inner), transformers.GenerationMixin) and not inner.config.is_encoder_decoder
        self._loss = CausalLoss(inner) if causal else None
        use_tiled_attention(model)
        _, self.optimizer = og.prepare(model, self.optimizer, max_grad_norm=_clip_limit(self.args), **options)
        self._prepared = model
        if self._reference is not None:
            self._prepare_reference(options)
        self.accelerator.attach(self.optimizer, _clip_limit(self.args))

    def _prepare_reference(self, options: dict[str, Any]) -> None:
        """Freezes TRL's reference model, in the trained model's precision and budget."""
        reference = self._reference
        self._reference = None
        shared = {name: value for name, value in options.items() if name in _REFERENCE_OPTIONS}
        if any(parameter.is_meta for parameter in reference.parameters()):
            shared["weights"] = self._reference_weights or reference.config.name_or_path or None
        use_tiled_attention(reference)
        og.prepare(reference.eval(), None, **shared)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._micro_batches = list(batches) if len(batches) > 1 and self._can_take_turns() else []
        self._waiting_losses = []
        return batches, count

    def _can_take_turns(self) -> bool:
        """Only code that we know is sure not to depend on one micro-batch ending before the next begins."""
        if getattr(self.training_step, "__func__", None) is not Trainer.training_step:
            return False
        for name in ("training_step", "compute_loss", "_compute_loss", "_prepare_inputs", "_prepare_input"):
            method = getattr(super() if name == "training_step" else self, name, None)
            is_stock = getattr(method, "__func__", method) is getattr(transformers.Trainer, name, None)
            if not is_stock and not trl_support.can_take_turns(self, method):
                return False
        unused = transformers.TrainerCallback.on_substep_end
        return all(getattr(each.on_substep_end, "__func__", None) is unused for each in self.callback_handler.callbacks)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        batches = self._micro_batches
        self._micro_batches = []
        with self._without_logits("training_step"), trl_support.tiled_loss():
            if batches and batches[0] is inputs:
                self._waiting_losses = self._accumulate(model, batches, num_items_in_batch)
            if self._waiting_losses:
                return self._waiting_losses.pop(0)
            return super().training_step(model, inputs, num_items_in_batch)

    def _accumulate(self, model: nn.Module, batches: list[Any], num_items_in_batch: Any) -> list[Tensor]:
        """What the stock `training_step` returns for each batch, with their backward passes left to the optimizer."""
        stock_step = super().training_step
        optimizer: Any = self.optimizer
        losses: list[Tensor] = []
        logged: dict[int, Tensor] = {}
        metrics_before: list[dict[str, Any]] = []

        def loss_of(number: int) -> Tensor:
            if number < len(metrics_before):  # turns were given up, and it runs again
                vars(self).update(metrics_before[number])
                del metrics_before[number:]
            metrics_before.append(trl_support.metrics_so_far(self))
            logged[number] = stock_step(model, batches[number], num_items_in_batch)
            return losses.pop()

        # The stock step does this too, where it would look like a model that changes between micro-batches.
        model.train()
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()
        with self.accelerator.collecting_losses(losses):
            optimizer.accumulate(loss_of, range(len(batches)))
        return [logged[number] for number in range(len(batches))]

    def prediction_step(self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any) -> Any:
        logits = self._without_logits("prediction_step") if prediction_loss_only else contextlib.nullcontext()
        with logits, trl_support.tiled_loss():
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
        og.export(self._prepared, folder)
        if self.args.should_save:
            processor = self.processing_class
            if processor is None:
                processor = getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            (folder / "training_args.json").write_text(self.args.to_json_string(), encoding="utf-8")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _newest_finished(Path(self.args.output_dir or ".")) or True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _written_durably(self.state):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.lr_scheduler is not None
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        og.save(Path(output_dir, _STATE_FOLDER), self._prepared, self.optimizer, extra=extra)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights come with the optimizer's state, once the model is prepared."""
        if not _is_finished(Path(resume_from_checkpoint)):
            raise InputError(
                f"og.Trainer cannot resume from {resume_from_checkpoint}: it is not a whole checkpoint of og.Trainer. "
                "Name an earlier one, or pass it as weights= to start a new run from its model."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            assert self.lr_scheduler is not None
            extra = og.load(Path(checkpoint, _STATE_FOLDER), self._prepared, self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self._resumed_random_state = random_state()

    def _load_best_model(self) -> None:
        assert self.state.best_model_checkpoint is not None
        og.load(Path(self.state.best_model_checkpoint, _STATE_FOLDER), self._prepared, None)

    def _save_rng_state(self, output_dir: str) -> None:
        """Does nothing: `og.save` has saved the random state."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock loop calls this after it has skipped the batches that were done, which may draw numbers."""
        if checkpoint is not None:
            set_random_state(self._resumed_random_state)


class _TrainerAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Keeps the stock handling of data and metrics, and leaves the model and the optimizer to outgrow."""

    _trainer: Trainer
    _collected: list[Tensor] | None = None

    @classmethod
    def take_over(cls, accelerator: Any, trainer: Trainer) -> None:
        """The Trainer offers no way to name the class, and keeps bound methods of the instance."""
        accelerator.__class__ = cls
        accelerator._trainer = trainer
        accelerator.scaler = None

    def attach(self, optimizer: Any, clip_limit: float | None) -> None:
        self._optimizer = optimizer
        self._clip_limit = clip_limit
        self._grad_norm = torch.tensor(math.nan)
        if optimizer is not None:
            optimizer.register_step_post_hook(self._note_grad_norm)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if model is getattr(self._trainer, "ref_model", None):
            self._trainer._reference = model
            return model
        if model is not self._trainer.model:
            return super().prepare_model(model, *args, **kwargs)
        self._trainer._prepare()
        internals.register_model(self, model)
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
        if self._collected is None:
            self._optimizer.backward(loss, **kwargs)
        else:
            self._collected.append(loss)

    @contextlib.contextmanager
    def collecting_losses(self, losses: list[Tensor]) -> Iterator[None]:
        """Inside, `backward` only adds its loss to `losses`."""
        self._collected = losses
        try:
            yield
        finally:
            self._collected = None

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


def _is_finished(folder: Path) -> bool:
    return all((folder / name).exists() for name in (_STATE_FOLDER, "trainer_state.json"))


def _newest_finished(run: Path) -> str | None:
    steps = {path: path.name.removeprefix("checkpoint-") for path in run.glob("checkpoint-*")}
    for folder in sorted((path for path in steps if steps[path].isdecimal()), key=lambda path: -int(steps[path])):
        if _is_finished(folder):
            return str(folder)
        logging.getLogger("outgrow").warning("Passing over %s, which is not a whole checkpoint of og.Trainer.", folder)
    return None


def _written_durably(state: Any) -> contextlib.AbstractContextManager[None]:
    """The stock code deletes older checkpoints next, while a power cut could still leave this file empty."""
    stock = state.save_to_json

    def save_to_json(path: str) -> None:
        with staged(Path(path).parent, 0) as stage:
            stock(str(stage / Path(path).name))

    return shadowed(state, "save_to_json", save_to_json)


def _precision(args: Any) -> str | None:
    return "bf16" if args.bf16 else "fp16" if args.fp16 else None


def _clip_limit(args: Any) -> float | None:
    return args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None


def _check_options(options: dict[str, Any]) -> None:
    for name, way_out in _REFUSED_OPTIONS.items():
        if name in options:
            raise InputError(f"og.Trainer does not take {name}=. {way_out}")
    Options.parse(options)


def _check_arguments(args: Any, option: str | None) -> None:
    for name, way_out in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise InputError(f"og.Trainer cannot run with TrainingArguments({name}=...). {way_out}")
    optim = getattr(args.optim, "value", args.optim)
    if "lomo" in optim or "layerwise" in optim:
        raise InputError(f"og.Trainer cannot run optim={optim!r}, which steps inside backward. Pass memory= instead.")
    if args.save_only_model and args.load_best_model_at_end:
        raise InputError("og.Trainer loads the best model from a whole checkpoint. Leave save_only_model out.")
    if option is not None and _precision(args) not in (None, option):
        raise InputError(f"og.Trainer got precision={option!r} and {_precision(args)}=True. Keep one of them.")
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
