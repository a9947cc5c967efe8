"""A base model with its adapter folded in.

Training may keep frozen weights in a narrower dtype than their files have. A merge therefore reads them from the base
model's own files, whether the adapter is in a live model or in a checkpoint, and both give the same bytes.
"""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import outgrow as og
from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.export import described_folder
from outgrow.formats.huggingface import description_of
from outgrow.formats.sources import ADAPTER_CONFIG_FILE, MODEL_FILE
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, cut, in_memory, read_box
from outgrow.formats.weights import open_weights
from outgrow.layout import Box
from outgrow.llm.models.hub import model_folder, weights_folder
from outgrow.llm.models.pretrained import empty_model, load_config


def export_merged(adapted: Any, base: str, path: Path, dtype: torch.dtype) -> None:
    """Merges a live PEFT model. Every rank calls this, and the first writes."""
    state = adapted.state_dict(keep_vars=True)
    frozen = {key for key, p in adapted.named_parameters(remove_duplicate=False) if not p.requires_grad}
    trained = og.state_dict(adapted, [key for key in state if key not in frozen])
    if og.rank() == 0:
        with open_weights(weights_folder(base)) as weights:
            tensors = weights.sources(adapted) | {key: in_memory(tensor) for key, tensor in trained.items()}
            described_folder(description_of(adapted, state), "merged", tensors, dtype, {}).write(path)


def unrounded_base(checkpoint: Checkpoint, resources: ExitStack) -> dict[str, LazyTensor]:
    """The base model's weights that a checkpoint has in another dtype, by its keys. Refuses a base that has changed."""
    description = checkpoint.section("export")
    if description["merged"] is None:
        return {}
    adapter = json.loads(description["own"]["files"][ADAPTER_CONFIG_FILE])
    base = "@".join(filter(None, (adapter["base_model_name_or_path"], adapter.get("revision"))))
    keys = description["merged"]["weights"][MODEL_FILE]
    model = empty_model(base, load_config(base))
    sources = resources.enter_context(open_weights(model_folder(base))).sources(model)  # downloads no weights
    saved = checkpoint.model_sources(in_order=True)
    found = {keys[name]: sources[name] for name, _ in model.named_parameters() if name in keys}
    exact = {key: source for key, source in found.items() if source.dtype != saved[key].dtype}
    for key, source in exact.items():
        boxes = cut(Box.whole(source.shape), SCRATCH_BYTES // 4)
        alike = (read_box(source, box, saved[key].dtype).equal(read_box(saved[key], box)) for box in boxes)
        if source.shape != saved[key].shape or not all(alike):
            raise InputError(f"{base} has other weights than the run was trained on.")
    return exact
