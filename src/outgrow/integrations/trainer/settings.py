"""What `og.Trainer` reads from `TrainingArguments`, and what it refuses."""

from __future__ import annotations

from typing import Any

from torch import nn

import outgrow as og
from outgrow.errors import InputError
from outgrow.planning.options import Options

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


def precision(args: Any) -> str | None:
    return "bf16" if args.bf16 else "fp16" if args.fp16 else None


def clip_limit(args: Any) -> float | None:
    return args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None


def check_options(options: dict[str, Any]) -> None:
    for name, way_out in _REFUSED_OPTIONS.items():
        if name in options:
            raise InputError(f"og.Trainer does not take {name}=. {way_out}")
    Options.parse(options)


def check_arguments(args: Any, option: str | None) -> None:
    for name, way_out in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise InputError(f"og.Trainer cannot run with TrainingArguments({name}=...). {way_out}")
    optim = getattr(args.optim, "value", args.optim)
    if "lomo" in optim or "layerwise" in optim:
        raise InputError(f"og.Trainer cannot run optim={optim!r}, which steps inside backward. Pass memory= instead.")
    if args.save_only_model and args.load_best_model_at_end:
        raise InputError("og.Trainer loads the best model from a whole checkpoint. Leave save_only_model out.")
    if option is not None and precision(args) not in (None, option):
        raise InputError(f"og.Trainer got precision={option!r} and {precision(args)}=True. Keep one of them.")
    if args.n_gpu > 1:
        raise InputError("og.Trainer uses one GPU a process. Start it with torchrun, or set CUDA_VISIBLE_DEVICES.")
    if args.world_size != og.world_size():
        raise InputError(
            f"og.Trainer runs on {og.world_size()} ranks, but TrainingArguments sees {args.world_size}, so all would "
            "get the same batches. On CPUs, set use_cpu=True."
        )


def check_optimizer(model: nn.Module, optimizer: Any) -> None:
    """The stock Trainer takes the norm over the model's parameters, and outgrow over the optimizer's."""
    covered = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in covered:
            raise InputError(
                f"og.Trainer: the optimizer lacks {name}. Add it, or freeze it with requires_grad_(False)."
            )
