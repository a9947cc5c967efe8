"""What the folders of transformers and PEFT models need, beyond plain safetensors.

Neither library is imported here. Whoever holds one of their models has loaded them already, and their tables of
names, which change with each release, are borrowed from the loaded modules.
"""

import contextlib
import copy
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats.sources import ADAPTER_FILE, MODEL_FILE
from outgrow.formats.tensors import LazyTensor

# Constants that earlier versions of transformers stored, and that models now compute.
_OLD_BUFFERS = re.compile(r"(^|\.)(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$")
_PEFT_PARTS = re.compile(r"^base_model\.(model\.)?|(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model") and hasattr(model, "peft_config")


def is_transformers(model: nn.Module) -> bool:
    return hasattr(type(model), "base_model_prefix") and hasattr(type(model), "save_pretrained")


def under_model_names(
    model: Any, keys: list[str], stored: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The stored tensor for each of the model's `keys` that has one, as `from_pretrained` would pair them.

    Also the stored names that found no place, each with what the model would call it.
    """
    if not is_peft(model):
        return _converted(model, set(keys), stored)
    converted, unplaced = _converted(model.get_base_model(), set(map(_base_name, keys)), stored)
    found = {}
    for key in keys:
        # An adapter's file leaves out the adapter's name.
        as_adapter = re.sub(r"\.(modules_to_save\.)?default(?=\.|$)", "", key)
        if tensor := stored.get(key) or stored.get(as_adapter) or converted.get(_base_name(key)):
            found[key] = tensor
        unplaced.pop(key, None)
        unplaced.pop(as_adapter, None)
    return found, unplaced


def sort_unplaced(model: Any, unplaced: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Of stored names without a place: weights that this class leaves out by design, and those that nothing explains.

    Buffers that the model computes itself are in neither list.
    """
    base = model.get_base_model() if is_peft(model) else model
    buffers = {_base_name(name) if is_peft(model) else name for name, _ in model.named_buffers(remove_duplicate=False)}
    weights = {name: renamed for name, renamed in unplaced.items() if renamed not in buffers}
    if not is_transformers(base):
        return [], list(weights)
    prefix = f"{base.base_model_prefix}."
    ignored = getattr(base, "_keys_to_ignore_on_load_unexpected", None) or ()
    # A file of another class may have a head or a tower beside the parts of this one.
    other_class = type(base).__name__ not in (base.config.architectures or ())
    parts = {
        name.removeprefix(prefix).partition(".")[0] for name, _ in (*base.named_modules(), *base.named_parameters())
    }
    by_design = []
    unexplained = []
    for name, renamed in weights.items():
        inner = renamed.removeprefix(prefix)
        if _OLD_BUFFERS.search(name) or {inner, prefix + inner} & buffers:
            continue
        expected = any(re.search(pattern, spelling) for pattern in ignored for spelling in (name, renamed))
        if expected or (other_class and inner.partition(".")[0] not in parts):
            by_design.append(name)
        else:
            unexplained.append(name)
    return by_design, unexplained


def _converted(
    model: Any, wanted: set[str], stored: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Runs the model's own renamings and fusions (of experts, for one) on tensors that stay on disk."""
    if not is_transformers(model):
        return {n: stored[n] for n in stored if n in wanted}, {n: n for n in stored if n not in wanted}
    loading, mapping = (sys.modules.get(f"transformers.{n}") for n in ("core_model_loading", "conversion_mapping"))
    transforms = mapping.get_model_conversion_mapping(model) if loading and mapping else []
    converters = [transform for transform in transforms if hasattr(transform, "operations")]
    renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def placed(name: str) -> str | None:
        prefix = f"{model.base_model_prefix}."
        return next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in wanted), None)

    found: dict[str, LazyTensor] = {}
    unplaced: dict[str, str] = {}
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
        else:
            unplaced[name] = renamed
    for target, converter in groups.items():
        try:
            results = converter.convert(target, model=model, config=model.config)
        except (TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{target} cannot be assembled from the stored weights in a stream ({error}). If the files are whole, "
                "load the model once and write it with save_pretrained(folder, save_original_format=False)."
            ) from error
        found |= {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
    return {key: tensor for key, tensor in found.items() if key in wanted}, unplaced


def tensors_by_file(model: Any, state: Mapping[str, Tensor], **peft_options: Any) -> dict[str, dict[str, Tensor]]:
    """The safetensors files of the model's folder, each with its tensors under their names there."""
    if is_peft(model):
        select = sys.modules["peft"].get_peft_model_state_dict
        return {
            (_adapter_folder(name) / ADAPTER_FILE).as_posix(): select(model, dict(state), name, **peft_options)
            for name in model.peft_config
        }
    dropped = set()
    if is_transformers(model):  # Left out are the names that `from_pretrained` ties again, and those never saved.
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        dropped = {alias for alias, origin in ties.items() if alias != origin and state.get(alias) is state.get(origin)}
        dropped |= set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {MODEL_FILE: {name: tensor for name, tensor in state.items() if name not in dropped}}


def _adapter_folder(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def config_files(model: Any) -> dict[str, bytes]:
    """The files of the model's folder that hold no weights. They say fp32, until an export sets its dtype."""
    if not is_peft(model) and not is_transformers(model):
        return {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if is_peft(model):
            for adapter, config in copy.deepcopy(model.peft_config).items():
                config.inference_mode = True
                config.save_pretrained(str(folder / _adapter_folder(adapter)))
        else:
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__]
            for part in (config, *(getattr(config, key, None) for key in getattr(config, "sub_configs", ()))):
                if part is not None:
                    part.dtype = torch.float32
            config.save_pretrained(folder)
            if generation := getattr(model, "generation_config", None):
                # Its save_pretrained refuses settings that from_pretrained accepts, which must not cost a finished run.
                generation.to_json_file(folder / "generation_config.json")
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def description_of(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """How to make the model's folder, and the merged model's, from the keys of `state` and without the model.

    This is the section `export` of a checkpoint. A folder that cannot be described is None.
    """
    parameters = set(map(id, model.parameters()))
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    keys = {id(tensor): key for key, tensor in tensors.items()}
    description: dict[str, Any] = {"parameters": [key for key, tensor in tensors.items() if id(tensor) in parameters]}
    for name, describe in (("own", _own_folder), ("merged", _merged_folder)):
        description[name] = None
        with contextlib.suppress(Exception):  # in another library's code, as a rule, and never worth the checkpoint
            description[name] = describe(model, tensors, keys)
    return description


def _own_folder(model: nn.Module, state: Mapping[str, Tensor], keys: Mapping[int, str]) -> dict[str, Any]:
    # Left to itself, PEFT would ask the hub about the base model at each save.
    weights = tensors_by_file(model, state, save_embedding_layers=False)
    named = {file: {name: keys[id(tensor)] for name, tensor in tensors.items()} for file, tensors in weights.items()}
    return {"files": config_files(model), "weights": named, "products": {}}


def _merged_folder(model: Any, state: Mapping[str, Tensor], keys: Mapping[int, str]) -> dict[str, Any] | None:
    """The base model's folder, if all that the adapters do is to add products of two factors to its weights."""
    if not is_peft(model) or any(config.peft_type != "LORA" for config in model.peft_config.values()):
        return None
    base = model.get_base_model()
    uses = [id(parameter) for _, parameter in base.named_parameters(remove_duplicate=False)]
    products: dict[str, list[Any]] = {}
    factors: set[int] = set()
    for layer in (module for module in base.modules() if hasattr(module, "lora_A")):
        weight = layer.get_base_layer().weight
        if layer.merged or getattr(layer, "lora_variant", None) or weight.dim() != 2 or uses.count(id(weight)) > 1:
            return None
        for adapter, scale in layer.scaling.items():
            embedding = adapter in layer.lora_embedding_A
            a = layer.lora_embedding_A[adapter] if embedding else layer.lora_A[adapter].weight
            b = layer.lora_embedding_B[adapter] if embedding else layer.lora_B[adapter].weight
            factors |= {id(a), id(b)}
            if adapter in layer.active_adapters:
                transposed = embedding or bool(layer.fan_in_fan_out)
                product = {"a": keys[id(a)], "b": keys[id(b)], "scale": float(scale), "transposed": transposed}
                products.setdefault(keys[id(weight)], []).append(product)
    kept = {key: tensor for key, tensor in state.items() if id(tensor) not in factors}
    if any("lora_" in key or "token_adapter" in key for key in kept):
        return None
    active = [f".modules_to_save.{adapter}." for adapter in model.active_adapters]
    plain = {_base_name(key): tensor for key, tensor in kept.items() if ".modules_to_save." not in key}
    copies = {_base_name(key): tensor for key, tensor in kept.items() if any(part in key for part in active)}
    # A trained copy of one of two tied weights unties them, which the base model's config would undo.
    if any(uses.count(id(plain[name])) > 1 for name in copies):
        return None
    return _own_folder(base, plain | copies, keys) | {"products": products}


def _base_name(key: str) -> str:
    """What the base model calls a key of a PEFT model's state dict."""
    return _PEFT_PARTS.sub("", key)
