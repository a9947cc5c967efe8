"""Low-rank adapters on an empty model, through peft, which is imported only when one is asked for."""

import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from outgrow.errors import InputError
from outgrow.formats.sources import split_revision
from outgrow.llm.options import JobOptions
from outgrow.memory import format_size


def with_new_adapter(model: Any, options: JobOptions, free_bytes: float) -> Any:
    """`model` with an adapter, whose values are those that peft draws after seeding with `options.seed`."""
    import peft

    assert options.lora is not None
    layers = _targets(model, options.lora_targets)
    nbytes = 4 * options.lora * sum(sum(layer.get_parameter("weight").shape) for layer in layers.values())
    if nbytes > free_bytes:
        raise InputError(
            f"Adapters of rank {options.lora} take {format_size(nbytes)} as they are made, and "
            f"{format_size(int(free_bytes))} of memory is free. Pass a smaller --lora, or fewer --lora-targets."
        )
    alpha: Any = options.lora_alpha or 2 * options.lora
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=list(layers),
        fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    revision = None if os.path.isdir(options.model) else split_revision(options.model)[1]
    torch.manual_seed(options.seed)
    try:
        with _keeping_new_values():
            return peft.get_peft_model(model, config, revision=revision)
    except ValueError as error:
        cause = str(error).partition(". ")[0][:200]
        raise InputError(f"peft cannot adapt these layers: {cause}. Name others with --lora-targets.") from None


def adapter_config(folder: Path) -> Any:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"Cannot use {folder / 'adapter_config.json'}: {error}. Export the adapter again.") from None
    # Other initialisations rewrite the base's weights as the adapter loads.
    if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
        raise InputError(f"{folder} is not a plain LoRA adapter. Merge it into its base model with peft first.")
    if not config.base_model_name_or_path:
        raise InputError(f"{folder / 'adapter_config.json'} names no base model. Set its base_model_name_or_path.")
    return config


def with_saved_adapter(model: Any, config: Any, file: Path) -> Any:
    import peft

    config.base_model_name_or_path = None  # peft warns if another spelling of it was saved
    config.inference_mode = False  # so that the adapter's parameters are those that want a gradient
    try:
        adapted = peft.get_peft_model(model, config)
        own = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
        for name in own:
            owner, _, attribute = name.rpartition(".")
            blank = torch.empty_like(adapted.get_parameter(name), device="cpu")
            setattr(adapted.get_submodule(owner), attribute, nn.Parameter(blank))
        loaded: Any = peft.set_peft_model_state_dict(adapted, safetensors.torch.load_file(file))
    except (ValueError, RuntimeError, KeyError, safetensors.SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{file} does not fit its base model: {cause}. Check adapter_config.json.") from None
    if missing := set(own) & set(loaded.missing_keys):
        raise InputError(f"{file} lacks {min(missing)}. Export the adapter again.")
    if extra := loaded.unexpected_keys:
        raise InputError(f"{file} holds {min(extra)}, for which adapter_config.json has no place. Check its targets.")
    return adapted


def _targets(model: Any, names: str | None) -> dict[str, nn.Module]:
    """The linear layers, but for the output layer, whose names end in one of `names`."""
    linear = {module for module in model.get_decoder().modules() if isinstance(module, nn.Linear | Conv1D)}
    own = linear - {model.get_output_embeddings()}
    layers: dict[str, nn.Module] = {name: module for name, module in model.named_modules() if module in own}
    if not layers:
        raise InputError(f"{type(model).__name__} has no linear layers for --lora to adapt. Leave the flag out.")
    if names in (None, "all-linear"):
        return layers
    assert names is not None
    wanted = names.replace(",", " ").split() or [names]
    known = sorted({name.rpartition(".")[2] for name in layers})
    for end in wanted:
        if not any(f".{name}".endswith(f".{end}") for name in layers):
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(end, known, 1))
            raise InputError(f"--lora-targets {end!r} is none of the model's linear layers: {', '.join(known)}.{guess}")
    return {name: layer for name, layer in layers.items() if f".{name}".endswith(tuple(f".{end}" for end in wanted))}


@contextmanager
def _keeping_new_values() -> Iterator[None]:
    """peft moves an adapter to its layer's device, which for an empty model loses its values."""
    made: list[tuple[nn.Module, str, nn.Parameter]] = []
    with nn.modules.module.register_module_parameter_registration_hook(lambda *new: made.append(new)):
        yield
    for module, name, parameter in made:
        if not parameter.is_meta:
            setattr(module, name, parameter)
