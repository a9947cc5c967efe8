"""What the folders of transformers and PEFT models need, beyond plain safetensors.

Neither library is imported here. Whoever holds one of their models has loaded them already, and their tables of
names, which change with each release, are borrowed from the loaded modules.
"""

import copy
import functools
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats.sources import ADAPTER_FILE, MODEL_FILE
from outgrow.formats.stored import Stored

_PEFT_PARTS = re.compile(r"^base_model\.(model\.)?|(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model") and hasattr(model, "peft_config")


def is_transformers(model: nn.Module) -> bool:
    return hasattr(type(model), "base_model_prefix") and hasattr(type(model), "save_pretrained")


def under_model_names(model: nn.Module, keys: list[str], stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The stored tensor for each of the model's `keys` that has one, as `from_pretrained` would pair them."""
    peft = is_peft(model)
    inner = _untyped(model).get_base_model() if peft else model
    plain = {key: base_name(key) if peft else key for key in keys}
    converted = _converted(inner, set(plain.values()), stored) if is_transformers(inner) else stored
    found = {}
    for key in keys:
        # An adapter's file leaves out the adapter's name.
        as_adapter = re.sub(r"\.(modules_to_save\.)?default(?=\.|$)", "", key) if peft else key
        if tensor := (peft and (stored.get(key) or stored.get(as_adapter))) or converted.get(plain[key]):
            found[key] = tensor
    return found


def _converted(model: Any, wanted: set[str], stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Runs the model's own renamings and fusions (of experts, for one) on tensors that stay on disk."""
    loading, mapping = (sys.modules.get(f"transformers.{n}") for n in ("core_model_loading", "conversion_mapping"))
    transforms = mapping.get_model_conversion_mapping(model) if loading and mapping else []
    converters = [transform for transform in transforms if hasattr(transform, "operations")]
    renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def placed(name: str) -> str | None:
        prefix = f"{model.base_model_prefix}."
        return next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in wanted), None)

    found: dict[str, Stored] = {}
    groups: dict[str, Any] = {}
    # Experts are stacked in the order of their numbers.
    for name in sorted(stored, key=lambda n: re.sub(r"\d+", lambda digits: digits[0].zfill(12), n)):
        renamed, pattern = loading.rename_source_key(name, renamings, converters) if loading else (name, None)
        target = placed(renamed)
        if target and pattern:
            if target not in groups:
                groups[target] = copy.deepcopy(by_pattern[pattern])
            groups[target].add_tensor(target, name, pattern, stored[name])
        elif target := target or placed(name):
            found[target] = stored[name]
    for target, converter in groups.items():
        try:
            results = converter.convert(target, model=model, config=model.config)
        except (TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{target} cannot be assembled from the stored weights in a stream ({error}). If the files are whole, "
                "load the model once and write it with save_pretrained(folder, save_original_format=False)."
            ) from error
        found |= {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
    return found


def tensors_by_file(model: nn.Module, state: Mapping[str, Tensor], **peft_options: Any) -> dict[str, dict[str, Tensor]]:
    """The safetensors files of the model's folder, each with its tensors under their names there."""
    if is_peft(model):
        select = functools.partial(sys.modules["peft"].get_peft_model_state_dict, model, **peft_options)
        return {
            (_adapter_folder(name) / ADAPTER_FILE).as_posix(): select(state_dict=dict(state), adapter_name=name)
            for name in _untyped(model).peft_config
        }
    return {MODEL_FILE: _without_declared_ties(model, state) if is_transformers(model) else dict(state)}


def _adapter_folder(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def _without_declared_ties(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops the names that `from_pretrained` will tie again, and those that the model never saves."""
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    dropped = {alias for alias, origin in declared.items() if alias != origin and state.get(alias) is state.get(origin)}
    dropped |= set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {name: tensor for name, tensor in state.items() if name not in dropped}


def save_descriptions(model: nn.Module, folder: Path, dtype: torch.dtype) -> None:
    """The other files of the model's folder."""
    if is_peft(model):
        for adapter, config in copy.deepcopy(_untyped(model).peft_config).items():
            config.inference_mode = True
            config.save_pretrained(str(folder / _adapter_folder(adapter)))
    elif is_transformers(model):
        config = copy.deepcopy(_untyped(model).config)
        config.architectures = [type(model).__name__]
        for part in (config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))):
            if part is not None:
                part.dtype = dtype
        config.save_pretrained(folder)
        if generation := getattr(model, "generation_config", None):
            # Its save_pretrained refuses settings that from_pretrained accepts, which must not cost a finished run.
            generation.to_json_file(folder / "generation_config.json")


def base_name(key: str) -> str:
    """What the base model calls a key of a PEFT model's state dict."""
    return _PEFT_PARTS.sub("", key)


def _untyped(model: nn.Module) -> Any:
    return model
