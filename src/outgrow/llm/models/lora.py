"""Low-rank adapters on an empty model, through peft, which is imported only when one is asked for."""

import difflib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, ADAPTER_FILE, split_revision
from outgrow.formats.tensors import LazyTensor, read_box
from outgrow.integrations.adapters import keeping_new_values
from outgrow.llm.models.hub import TOKENIZER_FILES, model_file, model_folder, weights_folder
from outgrow.llm.models.pretrained import adapter_targets, has_file, load_config, load_generation_config, same_values
from outgrow.llm.options import JobOptions, flag
from outgrow.memory import format_size

# Any other initialisation rewrites the base's weights as the adapter loads.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva")

Targets = dict[str, nn.Module | nn.Parameter]
"""What to adapt, by name: layers, and stacks of experts' weights."""


def with_new_adapter(model: Any, options: JobOptions, free_bytes: float) -> Any:
    """`model` with an adapter, whose values are those that peft draws after seeding with `options.seed`."""
    import peft

    assert options.lora is not None
    targets = _targets(model, options.lora_targets)
    layers = {name: target for name, target in targets.items() if isinstance(target, nn.Module)}
    stacks = {name: target for name, target in targets.items() if isinstance(target, nn.Parameter)}
    if stacks and options.lora_dropout:
        raise InputError("peft has no dropout for the adapters of experts. Leave out --lora-dropout, or the experts.")
    numel = sum(sum(layer.get_parameter("weight").shape) for layer in layers.values())
    numel += sum(len(stack) * sum(stack.shape[1:]) for stack in stacks.values())
    if (nbytes := 4 * options.lora * numel) > free_bytes:
        raise InputError(
            f"Adapters of rank {options.lora} take {format_size(nbytes)} as they are made, and "
            f"{format_size(int(free_bytes))} of memory is free. Pass a smaller --lora, or fewer --lora-targets."
        )
    alpha: Any = options.lora_alpha or 2 * options.lora
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=adapter_targets(model, layers),
        target_parameters=list(stacks) or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    revision = None if os.path.isdir(options.model) else split_revision(options.model)[1]
    torch.manual_seed(options.seed)
    try:
        with keeping_new_values(), _without_advice_on_settings():
            return peft.get_peft_model(model, config, revision=revision)
    except ValueError as error:
        cause = str(error).partition(". ")[0][:200]
        raise InputError(f"peft cannot adapt these layers: {cause}. Name others with --lora-targets.") from None


def resolve_adapter(options: JobOptions) -> JobOptions:
    """Where MODEL is an adapter: the options with that in `adapter`, its base in `model`, and its rank in `lora`."""
    name = options.model
    # A word without a slash may be a size to plan for, such as 70B. No adapter on the hub is named so.
    if not (os.path.isdir(name) or "/" in name) or not is_adapter(name):
        options.check_lora_flags()
        return options
    config = adapter_config(model_folder(name))
    for option, own in (("lora", config.r), ("lora_alpha", config.lora_alpha)):
        if getattr(options, option) not in (None, own):
            raise InputError(f"{name} is an adapter with {flag(option)} {own}, which it keeps. Leave the flag out.")
    try:
        load_config(base_of(config))
    except InputError as error:
        raise InputError(f"{name} is an adapter, and needs its base model. {error}") from None
    return replace(options, model=base_of(config), adapter=name, lora=config.r)


def tokenizer_source(options: JobOptions) -> str:
    """A starting adapter's tokenizer holds the chat template that it has learnt. Without one, the base's serves."""
    if options.adapter and any(has_file(options.adapter, name) for name in TOKENIZER_FILES):
        return options.adapter
    return options.model


def with_starting_adapter(model: Any, options: JobOptions) -> Any:
    """`model` with the adapter that the run trains further."""
    assert options.adapter is not None
    config = adapter_config(model_folder(options.adapter))
    if options.lora_dropout is not None:
        config.lora_dropout = options.lora_dropout
    asked = _targets(model, options.lora_targets) if options.lora_targets else None
    load_generation_config(options.adapter, model)
    adapted = with_saved_adapter(model, config, adapter_file(options.adapter))
    if asked and asked.keys() != {*adapted.targeted_module_names, *adapted.targeted_parameter_names}:
        raise InputError(f"{options.adapter} adapts other layers than --lora-targets names. Leave the flag out.")
    return adapted


def is_adapter(name: str) -> bool:
    return has_file(name, ADAPTER_CONFIG_FILE) and not has_file(name, "config.json")


def base_of(config: Any) -> str:
    """The base model that an adapter's config names, with its revision."""
    base = str(config.base_model_name_or_path)
    return f"{base}@{config.revision}" if config.revision and not os.path.isdir(base) else base


def adapter_file(name: str) -> Path:
    if (file := model_file(name, ADAPTER_FILE)) is None:
        raise InputError(f"{name} has no {ADAPTER_FILE}. Save the adapter as safetensors: pickles are never opened.")
    return file


def adapter_config(folder: Path) -> Any:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"Cannot use {folder / 'adapter_config.json'}: {error}. Export the adapter again.") from None
    if not isinstance(config, peft.LoraConfig) or config.init_lora_weights not in _PLAIN_INITIALISATIONS:
        raise InputError(f"{folder} is not a plain LoRA adapter. Merge it into its base model with peft first.")
    if not config.base_model_name_or_path:
        raise InputError(f"{folder / 'adapter_config.json'} names no base model. Set its base_model_name_or_path.")
    return config


def with_saved_adapter(model: Any, config: Any, file: Path) -> Any:
    """`model` with the adapter in `file`. Prepare it inside `keeping_trained_layers`."""
    import peft

    base = base_of(config)
    config.base_model_name_or_path = None  # peft warns if another spelling of it was saved
    config.inference_mode = False  # so that the adapter's parameters are those that want a gradient
    with open_weights(file) as saved:
        try:
            with _without_advice_on_settings():
                adapted = peft.get_peft_model(model, config)
            own = [name for name, parameter in adapted.named_parameters() if parameter.requires_grad]
            for name in own:
                owner, _, attribute = name.rpartition(".")
                blank = torch.empty_like(adapted.get_parameter(name), device="cpu")
                setattr(adapted.get_submodule(owner), attribute, nn.Parameter(blank))
            frozen = {name for name, p in adapted.named_parameters(remove_duplicate=False) if not p.requires_grad}
            values = {name: read_box(stored) for name, stored in saved.tensors.items() if name not in frozen}
            loaded: Any = peft.set_peft_model_state_dict(adapted, values)
        except (ValueError, RuntimeError, KeyError) as error:
            if isinstance(error, InputError):
                raise
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"{file} does not fit its base model: {cause}. Check adapter_config.json.") from None
        if missing := set(own) & set(loaded.missing_keys):
            raise InputError(f"{file} lacks {min(missing)}. Export the adapter again.")
        if extra := loaded.unexpected_keys:
            raise InputError(
                f"{file} holds {min(extra)}, for which adapter_config.json has no place. Check its targets."
            )
        # peft saves a copy of any embedding that it adapts or that was resized, and loads it over the base's.
        if copies := sorted(frozen & saved.tensors.keys()):
            with open_weights(weights_folder(base)) as weights:
                originals = weights.sources(adapted)
                if changed := [name for name in copies if not _same_values(saved.tensors[name], originals[name])]:
                    raise InputError(
                        f"{file} replaces its base model's {changed[0]} with other values. "
                        "Merge it into its base model with peft first."
                    )
    return adapted


@contextmanager
def keeping_trained_layers(model: nn.Module) -> Iterator[None]:
    """Around `og.prepare(weights=)`, which gives the base's values to biases and whole layers that an adapter holds."""
    trained = {
        name: parameter.detach().clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not parameter.is_meta and "lora_" not in name
    }
    yield
    if trained:
        model.load_state_dict(trained, strict=False)


def _same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether they are equal in the narrower of their dtypes."""
    return same_values(*sorted((first, second), key=lambda tensor: -tensor.dtype.itemsize))


def _targets(model: Any, names: str | None) -> Targets:
    """What --lora-targets names. A name is a group's, or the end of a linear layer's."""
    decoder = set(model.get_decoder().modules())
    output = model.get_output_embeddings()
    linear: Targets = {}
    groups: dict[str, Targets] = {"experts": {}, "embed_tokens": {}, "lm_head": {}}
    for name, module in model.named_modules():
        if module is output:
            groups["lm_head"][name] = module
        elif module is model.get_input_embeddings():
            groups["embed_tokens"][name] = module
        elif module in decoder and isinstance(module, nn.Linear | Conv1D):
            linear[name] = module
            if ".experts." in name:
                groups["experts"][name] = module
        elif module in decoder and type(module).__name__.endswith("Experts"):
            groups["experts"] |= {key: p for key, p in module.named_parameters(name, recurse=False) if p.ndim == 3}
    if not linear:
        raise InputError(f"{type(model).__name__} has no linear layers for --lora to adapt. Leave the flag out.")
    groups["all"] = groups["all-linear"] = linear

    names = "all" if names is None else names
    targets: Targets = {}
    for end in names.replace(",", " ").split() or [names]:
        found = groups.get(end) or {name: layer for name, layer in linear.items() if f".{name}".endswith(f".{end}")}
        if not found:
            known = sorted({name.rpartition(".")[2] for name in linear})
            others = [name for name, group in groups.items() if group and name != "all-linear"]
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(end, known + others, 1))
            raise InputError(
                f"--lora-targets {end!r} is none of the model's linear layers: {', '.join(known)}. "
                f"It also takes {', '.join(others)}.{guess}"
            )
        targets |= found
    return targets


@contextmanager
def _without_advice_on_settings() -> Iterator[None]:
    """peft warns of what it then does right by itself, in terms of settings that the command does not have."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings)")
        yield
