"""What the folders of transformers and PEFT models need, beyond plain safetensors.

Neither library is imported here. Whoever holds one of their models has loaded them already, and their tables of
names, which change with each release, are borrowed from the loaded modules.
"""

import contextlib
import copy
import re
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.errors import InputError
from outgrow.formats.adapters import terms_of
from outgrow.formats.arrangement import Arrangement, trace
from outgrow.formats.sources import ADAPTER_FILE, MODEL_FILE
from outgrow.formats.tensors import LazyTensor

# Constants that earlier versions of transformers stored, and that models now compute.
OLD_BUFFERS = re.compile(r"(^|\.)(inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$")
_PEFT_PARTS = re.compile(
    r"^base_model\.(model\.)?|(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)


class AbsentTower(nn.Module):
    """Stands where a vision or audio tower was. Its weights stay in the model's files, and are never read."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise InputError("This model was opened for text alone. Load it with transformers to give it images or sound.")


def absent_towers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, AbsentTower)]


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
        as_adapter = re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", as_adapter)
        if tensor := stored.get(key) or stored.get(as_adapter) or converted.get(_base_name(key)):
            found[key] = tensor
        unplaced.pop(key, None)
        unplaced.pop(as_adapter, None)
    return found, unplaced


def sort_unplaced(model: Any, unplaced: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Of stored names without a place: weights that this class leaves out by design, and those that nothing explains.

    Buffers that the model computes itself are in neither list, nor are the weights of an `AbsentTower`.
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
    towers = tuple(f"{name.removeprefix(prefix)}." for name in absent_towers(base))
    by_design = []
    unexplained = []
    for name, renamed in weights.items():
        inner = renamed.removeprefix(prefix)
        if OLD_BUFFERS.search(name) or {inner, prefix + inner} & buffers or inner.startswith(towers):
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


def arrangement_of(model: Any, shapes: Mapping[str, Sequence[int]]) -> Arrangement:
    """How the tensors of a transformers model lie in files that hold tensors of these names and shapes."""
    keys = [_base_name(key) for key in model.state_dict(keep_vars=True)]

    def convert(stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        found, _ = _converted(model, set(keys), stored)
        return {key: found[key] for key in keys if key in found}

    return trace(shapes, convert)


def published_arrangement(model: Any, tensors: Mapping[str, Tensor]) -> Arrangement | None:
    """How `save_pretrained` would store the tensors. None if as they are, or if a stream cannot do so."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not is_transformers(model):
        return None
    blanks = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    try:
        published = loading.revert_weight_conversion(model, blanks)
        if published is blanks:
            return None
        arrangement = arrangement_of(model, {name: blank.shape for name, blank in published.items()})
    except Exception:  # Each family has conversions of its own, and `from_pretrained` also takes the model's names.
        return None
    parts = ([[entry]] if isinstance(entry, str) else entry[1] for entry in arrangement.values())
    is_whole = arrangement.keys() == published.keys() and {part[0] for each in parts for part in each} == tensors.keys()
    return arrangement if is_whole and any(name != entry for name, entry in arrangement.items()) else None


def tensors_by_file(
    model: Any, state: Mapping[str, Tensor], adapters: Collection[str] | None = None, **peft_options: Any
) -> dict[str, dict[str, Tensor]]:
    """The safetensors files of the model's folder, each with its tensors under the model's names for them."""
    if is_peft(model):
        select = sys.modules["peft"].get_peft_model_state_dict
        return {
            (_adapter_folder(name) / ADAPTER_FILE).as_posix(): select(model, dict(state), name, **peft_options)
            for name in adapters or model.peft_config
        }
    dropped = _never_saved(model) | {a for a, origin in ties_of(model).items() if state.get(a) is state.get(origin)}
    return {MODEL_FILE: {name: tensor for name, tensor in state.items() if name not in dropped}}


def ties_of(model: Any) -> dict[str, str]:
    """The names that `from_pretrained` ties to another, and that files therefore leave out."""
    ties = getattr(model, "all_tied_weights_keys", None) if is_transformers(model) else None
    return {alias: origin for alias, origin in (ties or {}).items() if alias != origin}


def _never_saved(model: Any) -> set[str]:
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ()) if is_transformers(model) else set()


def untie(config: Any) -> None:
    """Has a config give the output layer a weight of its own."""
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False


def _adapter_folder(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def config_files(model: Any, adapters: Collection[str] | None = None, *, untied: bool = False) -> dict[str, bytes]:
    """The files of the model's folder that hold no weights. They say fp32, until an export sets its dtype."""
    if not is_peft(model) and not is_transformers(model):
        return {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if is_peft(model):
            for adapter in adapters or model.peft_config:
                config = copy.deepcopy(model.peft_config[adapter])
                config.inference_mode = True
                base = model.get_base_model()
                if absent_towers(base):  # Given a task, peft's Auto classes would build the text model alone.
                    config.task_type = None
                own_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
                auto_mapping = None if config.task_type else own_class
                config.save_pretrained(str(folder / _adapter_folder(adapter)), auto_mapping_dict=auto_mapping)
        else:
            config = copy.deepcopy(model.config)
            config.architectures = [type(model).__name__]
            if untied:
                untie(config)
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
    description: dict[str, Any] = {"parameters": [key for key, tensor in tensors.items() if id(tensor) in parameters]}
    adapted: Any = model
    for name, describe in (("own", own_folder), ("merged", merged_folder)):
        description[name] = None
        with contextlib.suppress(Exception):  # in another library's code, as a rule, and never worth the checkpoint
            description[name] = folder = describe(model, tensors)
            if folder is not None and MODEL_FILE in folder["weights"]:
                whole = adapted.get_base_model() if is_peft(model) else model
                named = {name: tensors[key] for name, key in folder["weights"][MODEL_FILE].items()}
                if arrangement := published_arrangement(whole, named):
                    folder["arrangement"] = arrangement
                if towers := absent_towers(whole):
                    folder["lacks"] = towers
    return description


def own_folder(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    keys = {id(tensor): key for key, tensor in state.items()}
    # Left to itself, PEFT would ask the hub about the base model at each save.
    weights = tensors_by_file(model, state, save_embedding_layers=False)
    named = {file: {name: keys[id(tensor)] for name, tensor in tensors.items()} for file, tensors in weights.items()}
    return {"files": config_files(model), "weights": named, "products": {}}


def merged_folder(model: Any, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """The base model's folder, with the terms that its adapters add. None if they do more than weights can."""
    if not is_peft(model) or any(config.peft_type != "LORA" for config in model.peft_config.values()):
        return None
    terms = terms_of(model, {id(tensor): key for key, tensor in state.items()})
    if terms is None:
        return None
    base = model.get_base_model()
    kept = [key for key in state if not re.search(r"\.(lora_|trainable_tokens_)", key)]
    active = [f".modules_to_save.{adapter}." for adapter in model.active_adapters]
    keys = {_base_name(key): key for key in kept if ".modules_to_save." not in key}
    keys |= {_base_name(key): key for key in kept if any(part in key for part in active)}
    untied = False
    for alias, origin in ties_of(base).items():
        if state[keys[alias]] is state[keys[origin]] and terms.get(keys[alias]) == terms.get(keys[origin]):
            terms.pop(keys.pop(alias), None)
        else:
            untied = True
    named = {name: key for name, key in keys.items() if name not in _never_saved(base)}
    return {"files": config_files(base, untied=untied), "weights": {MODEL_FILE: named}, "products": terms}


def _base_name(key: str) -> str:
    """What the base model calls a key of a PEFT model's state dict."""
    return _PEFT_PARTS.sub("", key)
