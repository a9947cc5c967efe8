"""What `outgrow export` writes for a model, an adapter or a checkpoint that has a source model.

Each function gives a folder that has yet to be written, and leaves the files that it reads from open in `resources`.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

import outgrow as og
from outgrow.errors import InputError
from outgrow.formats import huggingface
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.export import ModelFolder, cast, checkpoint_folder, described_folder, described_tensors
from outgrow.formats.manifest import BaseRecord, DamagedCheckpointError
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, ADAPTER_FILE, MODEL_FILE
from outgrow.formats.tensors import LazyTensor, TensorSource, in_memory
from outgrow.formats.weights import PretrainedWeights, open_base, open_weights
from outgrow.llm.export.tuned import GENERATION_FILE, TEMPLATE_FILE, source_with, with_source_files, without_source
from outgrow.llm.models.hub import model_folder, serving_files, weights_folder
from outgrow.llm.models.lora import adapter_config, adapter_file, base_of, with_saved_adapter
from outgrow.llm.models.pretrained import empty_model, load_config, same_values
from outgrow.llm.options import CHECKPOINTS_FOLDER

# Each of these, left over from the base, would overrule the tokenizer that an adapter brings.
_TOKENIZER_SETTINGS = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)


def of_model(name: str, dtype: torch.dtype | None, resources: ExitStack) -> ModelFolder:
    """The model as it is, decoded if it is quantised."""
    model = empty_model(name, load_config(name))
    weights = resources.enter_context(open_weights(weights_folder(name)))
    ties = huggingface.ties_of(model)
    values = {key: tensor for key, tensor in weights.sources(model).items() if key not in ties}
    return source_with(values, name, weights, dtype, serving_files(name))


def of_adapter(name: str, dtype: torch.dtype | None, resources: ExitStack, *, merge: bool) -> ModelFolder:
    """A peft LoRA adapter as it is, or its base model with the adapter folded in."""
    file = adapter_file(name)
    saved = resources.enter_context(open_weights(file)).tensors
    files = serving_files(name)
    if not merge:
        files[ADAPTER_CONFIG_FILE] = (model_folder(name) / ADAPTER_CONFIG_FILE).read_bytes()
        return ModelFolder({ADAPTER_FILE: {key: cast(key, tensor, dtype) for key, tensor in saved.items()}}, files)

    base = base_of(adapter_config(model_folder(name)))
    try:
        config = load_config(base)
    except InputError as error:
        raise InputError(f"{name} is an adapter, and needs its base model. {error}") from None
    adapted, own = _placed(name, empty_model(base, config, saved.keys()), saved)
    if own is None:  # peft can rename and rearrange what earlier versions saved, and says what does not fit.
        adapted = with_saved_adapter(empty_model(base, config, saved.keys()), adapter_config(model_folder(name)), file)
        own = {key: in_memory(p.detach()) for key, p in adapted.named_parameters(remove_duplicate=False) if p.is_cpu}
    described = huggingface.merged_folder(adapted, adapted.state_dict(keep_vars=True))
    if described is None:
        raise InputError(f"{name} is a kind of LoRA that cannot be merged into weights. Serve it with peft.")
    weights = resources.enter_context(open_weights(weights_folder(base)))
    in_base = weights.sources(empty_model(base, config, saved.keys()))
    tensors = {key: in_base[plain] for plain, key in described["weights"][MODEL_FILE].items() if plain in in_base}
    values = described_tensors(described, tensors | own)[MODEL_FILE]
    return source_with(values, base, weights, dtype, _with_base_files(files, base))


def _placed(name: str, model: Any, saved: Mapping[str, LazyTensor]) -> tuple[Any, dict[str, LazyTensor] | None]:
    """The empty model with an empty adapter, and the saved tensors by its keys, if all have a place as they are."""
    import peft

    config = adapter_config(model_folder(name))
    config.base_model_name_or_path = None  # peft warns if another spelling of it was saved
    config.inference_mode = False  # so that the adapter's parameters are those that want a gradient
    try:
        with og.empty():
            adapted = peft.get_peft_model(model, config)
    except (ValueError, RuntimeError, KeyError):
        return None, None
    state = adapted.state_dict(keep_vars=True)
    found, unplaced = huggingface.under_model_names(adapted, list(state), saved)
    by_id = {id(state[key]): tensor for key, tensor in found.items()}
    trained = {key: by_id.get(id(p)) for key, p in adapted.named_parameters(remove_duplicate=False) if p.requires_grad}
    if unplaced or None in trained.values() or any(t.shape != state[key].shape for key, t in found.items()):
        return None, None
    return adapted, {key: tensor for key, tensor in trained.items() if tensor} | found


def _with_base_files(files: dict[str, bytes], base: str) -> dict[str, bytes]:
    together = with_source_files(files, base)
    stale = _TOKENIZER_SETTINGS if "tokenizer_config.json" in files else ()
    return {name: data for name, data in together.items() if name in files or name not in stale}


def of_checkpoint(
    checkpoint: Checkpoint,
    dtype: torch.dtype | None,
    resources: ExitStack,
    *,
    merge: bool,
    files: Mapping[str, bytes],
    notify: Callable[[str], None],
) -> ModelFolder:
    """The whole model in a checkpoint that names its source. If that is gone, what the checkpoint alone gives."""
    with checkpoint.checking():
        described = described_folder(checkpoint, merge=merge)
        keys = described["weights"][MODEL_FILE]
        source = _source_of(checkpoint, merge=merge)
        own_files = {name: data for name, data in described["files"].items() if name == GENERATION_FILE} | dict(files)
        saved = checkpoint.model_sources(in_order=True)

    def with_source(weights: PretrainedWeights, frozen: Callable[[Any], Mapping[str, LazyTensor]]) -> ModelFolder:
        tensors = {**saved, **frozen(empty_model(source, load_config(source), keys.keys()))}
        with checkpoint.checking():
            values = described_tensors(described, tensors)[MODEL_FILE]
        return source_with(values, source, weights, dtype, with_source_files(own_files, source))

    if (record := checkpoint.base) is not None:
        base = resources.enter_context(open_base(record, checkpoint.folder, None if source == record.path else source))
        return with_source(base, lambda model: _left_out(model, base, record, keys))
    try:
        weights = resources.enter_context(open_weights(model_folder(source)))  # downloads no weights
        return with_source(weights, lambda model: _unrounded(source, model, weights, keys, saved, all_frozen=merge))
    except DamagedCheckpointError:
        raise
    except InputError as error:
        if merge and checkpoint.section("extra")["outgrow.run"].get("precision") != "fp32":
            notify("Merging into the checkpoint's 16-bit copy of the base model.")
        notify(without_source(error, described.get("lacks", [])))
        return checkpoint_folder(checkpoint, dtype, merge=merge, files=files)


def _source_of(checkpoint: Checkpoint, *, merge: bool) -> str:
    record = checkpoint.base
    if record is not None and (os.path.isdir(record.path) or not merge):
        return record.path
    if not merge:
        return str(checkpoint.section("extra")["outgrow.run"]["identity"]["settings"]["MODEL"])
    # A run may have come from another machine, and its user can correct the base's name in the run's own adapter.
    file = checkpoint.folder.parent.parent / ADAPTER_CONFIG_FILE
    if record is not None and checkpoint.folder.parent.name == CHECKPOINTS_FOLDER and file.is_file():
        name = base_of(adapter_config(file.parent))
    else:
        adapter = json.loads(described_folder(checkpoint, merge=False)["files"][ADAPTER_CONFIG_FILE])
        name = base_of(SimpleNamespace(**{"revision": None} | adapter))
    if record is None:
        return name
    try:
        return str(weights_folder(name))
    except InputError as error:
        raise InputError(
            f"{checkpoint.folder} needs its base model, which was in {record.path}. Put it back, or name its new "
            f"place as base_model_name_or_path in the run's {ADAPTER_CONFIG_FILE}. {error}"
        ) from None


def _left_out(
    model: Any, weights: PretrainedWeights, record: BaseRecord, keys: Mapping[str, str]
) -> dict[str, LazyTensor]:
    """The weights that a checkpoint leaves to its base, by its keys. `keys` has those by the names of `model`."""
    names = {key: name for name, key in keys.items()}

    def named(listed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names[key] for key in listed if key in names)

    found = weights.left_out_by(replace(record, keys=named(record.keys), quantized=named(record.quantized)), model)
    return {keys[name]: tensor for name, tensor in found.items()}


def _unrounded(
    source: str,
    model: Any,
    weights: PretrainedWeights,
    keys: Mapping[str, str],
    saved: Mapping[str, TensorSource],
    *,
    all_frozen: bool,
) -> dict[str, LazyTensor]:
    """The source's frozen weights that a checkpoint has in another dtype, by its keys. Refuses a changed source."""
    stored = weights.sources(model)
    parameters = model.named_parameters(remove_duplicate=False)
    frozen = {keys[n]: stored[n] for n, p in parameters if n in keys and (all_frozen or not p.requires_grad)}
    # What an adapter trains, such as a bias, is kept in fp32.
    narrow = {key: tensor for key, tensor in frozen.items() if saved[key].dtype.itemsize < 4}
    exact = {key: tensor for key, tensor in narrow.items() if tensor.dtype != saved[key].dtype or weights.scheme}
    if not all(same_values(tensor, saved[key]) for key, tensor in exact.items()):
        raise InputError(f"{source} has other weights than the run was trained on.")
    return exact
