"""A tuned model as its source with new values: the same tensor names and shapes, config, tokenizer and processor.

What training never held, such as a vision tower, is copied from the source's files. So are frozen weights, which
training may keep in a narrower dtype: a merge gives the same bytes from a live model, a checkpoint or an adapter.
"""

import functools
import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from outgrow.engine import engine_of
from outgrow.engine.exporting import SourceOf, write_from
from outgrow.errors import InputError
from outgrow.formats import huggingface
from outgrow.formats.arrangement import arranged
from outgrow.formats.export import ModelFolder, cast, described_tensors, export_model
from outgrow.formats.sources import CONFIG_FILE, MODEL_FILE
from outgrow.formats.tensors import TensorSource
from outgrow.formats.weights import PretrainedWeights, first_few, open_weights
from outgrow.llm.models.hub import model_folder, serving_files, weights_folder
from outgrow.llm.models.pretrained import empty_model, load_config

GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"


def export_tuned(
    model: Any, source: str, path: Path, dtype: torch.dtype, *, merge: bool, files: Mapping[str, bytes]
) -> None:
    """Writes a run's live model, with the run's `files`. Every rank calls this, and the first writes."""
    if huggingface.is_peft(model) and not merge:
        # peft would add a copy of any embedding that it adapts, though the run has left that as it was.
        write_from(model, functools.partial(export_model, model, path, dtype, save_embedding_layers=False))
        return
    state = model.state_dict(keep_vars=True)
    frozen = {key for key, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    engine = engine_of(model)
    quantize = engine.plan.options.quantize if engine else None

    def write(source_of: SourceOf) -> None:
        described = huggingface.merged_folder(model, state) if merge else huggingface.own_folder(model, state)
        if described is None:
            raise InputError("This kind of adapter cannot be merged into weights. Leave out --merge.")
        live = {key: source_of(tensor) for key, tensor in state.items() if key not in frozen}
        own_files = {GENERATION_FILE: described["files"][GENERATION_FILE], **files}
        with ExitStack() as resources:
            try:
                weights = resources.enter_context(open_weights(weights_folder(source)))
                values = described_tensors(described, weights.sources(model, quantize) | live)[MODEL_FILE]
                folder = source_with(values, source, weights, dtype, with_source_files(own_files, source))
            except InputError as error:
                if merge:
                    raise
                # The source has gone since the run began, which must not cost the run.
                logging.getLogger("outgrow").warning("%s", without_source(error, huggingface.absent_towers(model)))
                export_model(model, path, dtype, source_of)
            else:
                folder.write(path)

    write_from(model, write)


def without_source(error: InputError, towers: list[str]) -> str:
    """What to tell a user whose export cannot draw on its source."""
    lost = f"{first_few(towers)}, " if towers else ""
    return f"The export goes without {lost}the source's config and its processor files, if it has any. {error}"


def source_with(
    values: Mapping[str, TensorSource],
    source: str,
    weights: PretrainedWeights,
    dtype: torch.dtype | None,
    files: Mapping[str, bytes],
) -> ModelFolder:
    """The folder of `source`, whose open `weights` give way to `values`, and with `files` beside its config.

    `values` are all the model's tensors by its own names, with tied ones once. `dtype` replaces the source's main one.
    """
    config = load_config(source)
    is_tied = getattr(config, "tie_word_embeddings", False)
    model = empty_model(source, config, values.keys())
    unchanged = weights.sources(model)
    ties = huggingface.ties_of(model)
    tensors = {alias: values[origin] for alias, origin in ties.items() if origin in values} | dict(values)
    state = model.state_dict(keep_vars=True)
    if other := [key for key, tensor in values.items() if key not in state or tensor.shape != state[key].shape]:
        raise InputError(f"{source} is not the model that was tuned: they differ in {first_few(other)}.")

    arrangement = huggingface.arrangement_of(model, {name: tensor.shape for name, tensor in weights.tensors.items()})
    stored = arranged(arrangement, {**unchanged, **tensors})
    stored |= {name: tensor for name, tensor in weights.tensors.items() if name not in stored}
    apart = [pair for pair in ties.items() if set(pair) <= values.keys()]
    in_files = {entry for entry in arrangement.values() if isinstance(entry, str)}
    stored |= {key: values[key] for pair in apart for key in pair if key not in in_files}

    main = weights.dtype
    embeddings = next(key for key, tensor in state.items() if tensor is model.get_input_embeddings().weight)
    usual_bytes = max(main.itemsize, unchanged[embeddings].dtype.itemsize)
    if dtype is None and weights.scheme:
        dtype = main
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in stored.items():
        was = weights.tensors[name].dtype if name in weights.tensors else main
        is_buffer = str(arrangement.get(name)) in buffers or huggingface.OLD_BUFFERS.search(name)
        # What the source keeps in more bits than the rest, such as a state-space layer's decay, stays so.
        keeps_dtype = dtype is None or is_buffer or was.itemsize > usual_bytes
        stored[name] = cast(name, tensor, was if keeps_dtype else dtype)
    untied = bool(apart) or (is_tied and not config.tie_word_embeddings)
    return ModelFolder({MODEL_FILE: stored}, {**files, CONFIG_FILE: _config_file(source, untied=untied)})


def _config_file(source: str, *, untied: bool) -> bytes:
    """The source's own, which the versions of transformers and the servers that read the source can read."""
    config = json.loads((model_folder(source) / CONFIG_FILE).read_bytes())
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        if untied:
            part["tie_word_embeddings"] = False
    if not {"dtype", "torch_dtype"} & config.keys():
        config["dtype"] = None  # `ModelFolder` sets it.
    return json.dumps(config).encode()


def with_source_files(files: Mapping[str, bytes], source: str) -> dict[str, bytes]:
    """A run's own files, and those of its source that serving needs besides."""
    theirs = serving_files(source)
    template = files.get(TEMPLATE_FILE)
    if template is not None and _PROCESSOR_TEMPLATE_FILE in theirs:
        # A processor prefers this file, so it must not hide a template that the run was given.
        tokenizer = json.loads(theirs.get("tokenizer_config.json", "{}"))
        if template != theirs.get(TEMPLATE_FILE) and template.decode() != tokenizer.get("chat_template"):
            theirs[_PROCESSOR_TEMPLATE_FILE] = json.dumps({"chat_template": template.decode()}).encode()
    return theirs | dict(files)
