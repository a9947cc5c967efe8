"""The model as it will train, still without weights, and the options that it will be prepared with."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

import outgrow as og
from outgrow import devices
from outgrow.errors import InputError
from outgrow.formats.huggingface import merged_folder
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.models.lora import adapter_file, with_new_adapter, with_starting_adapter
from outgrow.llm.models.pretrained import empty_model, saved_names
from outgrow.llm.options import JobOptions


@dataclass(frozen=True, kw_only=True)
class TrainableModel:
    model: Any
    """With --lora, peft's wrapper."""
    loss: CausalLoss
    optimizer: Any
    """The run sets its rate before every step."""


def prepare_options(options: JobOptions) -> dict[str, Any]:
    """The options of `og.prepare` that follow from the flags alone."""
    return {
        "precision": options.precision,
        "master_bits": options.master_bits,
        "quantize": options.quantize,
        "weights_in_place": True,
        "activations": options.activations,
        "max_grad_norm": options.max_grad_norm or None,
        "zero": options.zero if options.zero == "auto" else int(options.zero),
        "tensor_parallel": "auto" if options.tp > 1 else None,
    }


def empty_trainable_model(
    options: JobOptions, config: Any, free_bytes: float = math.inf, names: Collection[str] = ()
) -> TrainableModel:
    """`names` are those of the tensors in a checkpoint that the model must fit."""
    if options.adapter and not names:
        names = saved_names(adapter_file(options.adapter))
    body = empty_model(options.model, config, names)
    if options.tp > 1 and not config.get_text_config().base_model_tp_plan:
        raise InputError(f"--tp needs the model's own plan, and {type(body).__name__} has none. Use --nproc alone.")
    model = body
    if options.adapter:
        model = with_starting_adapter(body, options)
    elif options.lora:
        model = with_new_adapter(body, options, free_bytes)
    if options.merge and merged_folder(model, model.state_dict(keep_vars=True)) is None:
        raise InputError("This kind of adapter cannot be merged into its base model's weights. Leave out --merge.")
    groups = _parameter_groups(model, options.weight_decay)
    return TrainableModel(
        model=model,
        loss=CausalLoss(body),  # Adapters are put into the body itself.
        optimizer=og.optim.AdamW(groups, state_bits=options.state_bits),
    )


def choose_device(name: str | None, local_ranks: int = 1) -> torch.device:
    """The device that --device names, or by default a CUDA GPU if the machine has one for each rank."""
    name = name or (devices.GPU_TYPE if len(devices.gpus()) >= local_ranks else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", *devices.ACCELERATORS):
        raise InputError(f"--device is {name!r}. Pass cpu, cuda, cuda:N, mps or xpu.")
    if device.type == "cpu":
        return device
    gpus = len(devices.gpus(device.type))
    if (device.index or 0) >= gpus:
        raise InputError(f"--device is {name}, and PyTorch finds {gpus} GPUs. Pass --device cpu.")
    if device.type != devices.GPU_TYPE and local_ranks > 1:
        raise InputError(f"--device {name} runs one process, and this job has {local_ranks} ranks. Pass --nproc 1.")
    if name != devices.GPU_TYPE or og.world_size() == 1:
        return device
    if gpus < local_ranks:
        raise InputError(f"--device cuda needs a GPU for each of {local_ranks} ranks, and PyTorch finds {gpus}.")
    return og.device()


def use_device(name: str | None, local_ranks: int = 1) -> torch.device:
    """Chooses the device and makes it current: a wait or the random state would otherwise go to the first GPU."""
    device = choose_device(name, local_ranks)
    devices.interface_for(device).make_current()
    return device


def _parameter_groups(model: torch.nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    norms = (module for module in model.modules() if type(module).__name__.endswith("Norm"))
    exempt = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    groups: dict[bool, list[torch.nn.Parameter]] = {True: [], False: []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[parameter.ndim > 1 and not name.endswith("bias") and id(parameter) not in exempt].append(parameter)
    return [{"params": group, "weight_decay": weight_decay * decays} for decays, group in groups.items() if group]
