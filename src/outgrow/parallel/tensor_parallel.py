"""Tensor parallelism: which parameters become distributed tensors, and in what layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from outgrow._nested import map_tensors
from outgrow._patterns import matches
from outgrow.comm import Mesh
from outgrow.errors import InputError
from outgrow.layout import Layout
from outgrow.tensor import DTensor, from_local, piece

TensorParallel = str | Mapping[str, str | Layout] | None
# Any style that a Hugging Face plan names beyond these leaves its module whole, which is always right.
_HUGGING_FACE_STYLES = {
    "colwise": "column",
    "rowwise": "row",
    "embedding_rowwise": "row",
    "embedding_colwise": "column",
}


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's piece of a distributed tensor, or a plain tensor itself."""
    return piece(tensor) if isinstance(tensor, DTensor) else tensor


def shaped_like(param: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """`local` as this rank's piece of a tensor that is distributed as `param` is."""
    return from_local(local, param.dist_layout, param.shape) if isinstance(param, DTensor) else local


def made_whole(value: Any) -> Any:
    """`value` with every distributed tensor in it gathered."""
    return map_tensors(lambda tensor: tensor.to_global() if isinstance(tensor, DTensor) else tensor, value)


def choose_layouts(model: nn.Module, mesh: Mesh, given: TensorParallel) -> tuple[dict[str, Layout], list[nn.Module]]:
    """Each split parameter's layout on this rank's "tp" line, and the modules whose output is a sum to be completed."""
    size = mesh.size("tp") if "tp" in mesh.axes else 1
    if given is None and size > 1:
        raise InputError(f"og.prepare(): the mesh has {size} ranks along 'tp'. Pass tensor_parallel='auto', or a dict.")
    if given is not None and "tp" not in mesh.axes:
        raise InputError("og.prepare(): tensor_parallel needs a mesh with a 'tp' axis, such as og.Mesh({'tp': 2}).")
    if given is None:
        return {}, []
    dims: dict[torch.Tensor, int | None] = {}
    summing = []
    styles = _own_plan(model) if isinstance(given, str) else given
    for pattern, style in styles.items():
        if isinstance(style, Layout):
            chosen = [p for name, p in model.named_parameters(remove_duplicate=False) if matches(name, pattern)]
            dims.update({param: _dim_of(style, param, pattern) for param in chosen})
            found = bool(chosen)
        else:
            named = [(name, module) for name, module in model.named_modules() if matches(name, pattern)]
            layers = [m for name, m in named if _output_dim(m) is not None and not _stays_whole(name, style, pattern)]
            for layer in layers:
                dims.update(_dims_of(layer, style, pattern))
            if style == "row":
                summing += layers
            found = bool(layers)
        if not found and not isinstance(given, str):
            kind = "parameter" if isinstance(style, Layout) else "linear or embedding layer"
            raise InputError(f"og.prepare(): the tensor_parallel pattern {pattern!r} matches the name of no {kind}.")
    if size == 1:
        return {}, []
    split = ((name, dims.get(param)) for name, param in model.named_parameters())
    return {name: Layout(mesh["tp"], {dim: "tp"}) for name, dim in split if dim is not None}, summing


def _stays_whole(name: str, style: str, pattern: str) -> bool:
    """Whether `name` is the factor of a LoRA adapter that lacks its layer's split dim."""
    other = "lora_A" if style == "column" else "lora_B"
    return other in name.split(".") and other not in pattern


def _own_plan(model: nn.Module) -> dict[str, str]:
    plan = getattr(model, "_tp_plan", None)
    if not plan:
        raise InputError(
            f"og.prepare(): {type(model).__name__} has no plan of its own for tensor_parallel='auto'. Pass a dict such "
            "as {'*.up': 'column', '*.down': 'row'}."
        )
    styles = {name: style.removesuffix("_gather_output").removesuffix("_split_input") for name, style in plan.items()}
    return {name: _HUGGING_FACE_STYLES[style] for name, style in styles.items() if style in _HUGGING_FACE_STYLES}


def _output_dim(module: nn.Module) -> int | None:
    """The dim of the layer's weight that runs over its output features."""
    if isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D":  # GPT-2's transposed linear layer
        return 1
    return 0 if isinstance(module, nn.Linear) else None


def _dims_of(layer: nn.Module, style: str, pattern: str) -> dict[torch.Tensor, int | None]:
    if style not in ("column", "row"):
        raise InputError(
            f"og.prepare(): tensor_parallel maps {pattern!r} to {style!r}. Pass 'column', 'row' or a Layout."
        )
    output = _output_dim(layer) or 0
    dims = {"weight": output, "bias": 0} if style == "column" else {"weight": 1 - output}
    return {param: dims.get(name) for name, param in layer.named_parameters(recurse=False)}


def _dim_of(layout: Layout, param: torch.Tensor, pattern: str) -> int | None:
    shard = layout.resolved(param.dim()).shard
    if layout.partial or any(axes != ("tp",) for axes in shard.values()):
        raise InputError(f"og.prepare(): tensor_parallel maps {pattern!r} to {layout}. Shard along 'tp' alone.")
    return next(iter(shard), None)
