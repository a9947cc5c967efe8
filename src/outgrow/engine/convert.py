"""Turns a model's parameters into what the plan says, in place, so that whoever holds one keeps it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from outgrow import system
from outgrow.errors import InputError
from outgrow.formats import Reader
from outgrow.layout import Box
from outgrow.memory import Access, Store
from outgrow.parallel.joined import exact_source
from outgrow.parallel.partition import ZeroPartition
from outgrow.parallel.replicas import Replicas
from outgrow.parallel.shared import Replicated, Sharded
from outgrow.params import HALF, Geometry, Handle, Slabs, Stored, make_trainable, span
from outgrow.params.widened import Widened, held_here
from outgrow.planning.plans import Placement, Plan
from outgrow.tensor import distribute, from_local


def become(parameter: torch.Tensor, data: torch.Tensor) -> None:
    """Makes `parameter` the tensor `data`, keeping its identity, attributes and hooks.

    `torch.utils.swap_tensors` refuses a tensor that anything refers to, as recurrent layers and weight_norm do.
    """
    wanted, hooks = parameter.requires_grad, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    new = nn.Parameter(data, requires_grad=False) if type(data) is torch.Tensor else data
    if type(new) is not nn.Parameter:
        vars(parameter).update(vars(new), _is_param=True)
    if type(new) is not nn.Parameter or isinstance(parameter, Handle):
        parameter.__class__, new.__class__ = type(new), type(parameter)
    torch._C._swap_tensor_impl(parameter, new)
    if hooks[0]:
        parameter._backward_hooks = hooks[0]
    if hooks[1]:
        parameter._post_accumulate_grad_hooks = hooks[1]
    parameter.requires_grad_(wanted)


@contextlib.contextmanager
def empty() -> Iterator[None]:
    """Models built inside have parameters without memory, for `og.prepare(weights=...)` to fill. Buffers are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta and not nn.parameter.is_lazy(parameter):
            become(parameter, torch.empty_like(parameter.detach(), device="meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def check_values_exist(
    model: nn.Module, optimizer: torch.optim.Optimizer | None, readers: Mapping[str, Reader]
) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and name not in readers:
            raise InputError(
                f"og.prepare(): {name} has no values. Pass weights= with a file that holds it, or create it outside "
                "og.empty() and off the meta device."
            )
    for _, state, name in _state_entries(optimizer) if optimizer else ():
        if state[name].is_meta and not (isinstance(optimizer, torch.optim.Adagrad) and name == "sum"):
            raise InputError(
                f"og.prepare(): {type(optimizer).__name__} has made its {name!r} from parameters that have no values "
                "yet. Build the model outside og.empty(), or use an optimizer that makes its state in its first step."
            )


@torch.no_grad()
def convert_state(optimizer: torch.optim.Optimizer) -> None:
    """Has state from before `prepare` follow its parameter. The step's rule moves that of a stored one to the store."""
    for param, state, name in _state_entries(optimizer):
        value, source = state[name], exact_source(param)
        stored, dtype = source is not None and param.dim() > 0, (source or param).dtype
        if value.is_meta:
            start = optimizer.defaults["initial_accumulator_value"]
            value = torch.full((), start, dtype=dtype, device=param.device).expand(param.shape)
            state[name] = value if stored else value.contiguous()
        elif not stored:
            state[name] = value.to(param.device, dtype if value.dtype in HALF else None)


def _state_entries(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, dict[str, Any], str]]:
    """Where the state has a value for each element of a parameter."""
    for param, state in optimizer.state.items():
        if isinstance(param, torch.Tensor) and isinstance(state, dict):
            for name, value in state.items():
                if name != "step" and isinstance(value, torch.Tensor) and value.shape == param.shape:
                    yield param, state, name


def has_16_bit_weights(model: nn.Module) -> bool:
    return any(parameter.dtype in HALF for parameter in model.parameters())


def page_out_if_mapped(tensor: torch.Tensor, files: Sequence[range]) -> bool:
    """Drops the tensor's pages from resident memory if they belong to one of the mapped `files`."""
    address = tensor.data_ptr() if type(tensor) in (torch.Tensor, nn.Parameter) else 0
    if not address or not any(file.start <= address < file.stop for file in files):
        return False
    first, end = span(tensor)
    system.page_out(tensor.data_ptr(), (end - first) * tensor.dtype.itemsize)
    return True


class Converter:
    def __init__(
        self, plan: Plan, store: Store, readers: Mapping[str, Reader], replicas: Replicas | None, rank: int
    ) -> None:
        self._plan, self._store, self._readers, self._replicas, self._rank = plan, store, readers, replicas, rank
        self._loads = [0] * plan.dp_size
        self._files = system.file_mappings() if plan.memory_bytes else []

    @torch.no_grad()
    def convert(self, model: nn.Module) -> None:
        plan, readers = self._plan, self._readers
        widened = plan.precision == "fp32" and has_16_bit_weights(model)
        for parameter, placement in zip(model.parameters(), plan.placements, strict=True):
            grad = parameter.grad
            if placement.geometry is None:
                _in_memory(parameter, placement.dtype, plan.device, readers.get(placement.name))
                grad = None if grad is None else grad.to(parameter)
            else:
                data: torch.Tensor = Handle(self._stored(parameter, placement, placement.geometry))
                if placement.layout is not None:
                    data = from_local(data, placement.layout, parameter.shape)
                    grad = None if grad is None else distribute(grad.float(), placement.layout)
                become(parameter, data)
                make_trainable(parameter)
            parameter.grad = grad
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and any(isinstance(p, Handle) for p in module.parameters()):
                vars(module)["flatten_parameters"] = _leave_apart
        converted: dict[torch.Tensor, torch.Tensor] = {}
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if buffer not in converted:
                dtype = torch.float32 if widened and buffer.dtype in HALF else buffer.dtype
                converted[buffer] = _filled(buffer, dtype, plan.device, readers.get(name))
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner)._buffers[attribute] = converted[buffer]

    def _stored(self, parameter: torch.Tensor, placement: Placement, geometry: Geometry) -> Slabs:
        """Reads only what this rank keeps."""
        replicas, split, boxes = self._replicas, None, geometry.boxes
        if replicas is not None and placement.zero:
            split = ZeroPartition.balanced(geometry, self._loads, replicas.communicator.index)
        sharded = split is not None and placement.zero == 3
        if split is not None and sharded:
            boxes = tuple(map(split.box, range(len(geometry))))
        blank = functools.partial(_blank, self._store, replicas, split, placement.name, geometry, sharded=sharded)
        kept = held_here(source := blank(placement.stored_dtype))
        if placement.has_master:
            kept.add_master()
        origin = (
            placement.layout.box(parameter.shape, self._rank) if placement.layout else Box.whole(geometry.shape)
        ).start
        reader, given = self._readers.get(placement.name), _with_all_bits(parameter)
        with replicas.trusting() if replicas else contextlib.nullcontext():
            for index, box in enumerate(boxes):
                box = Box(tuple(map(operator.add, origin, box.start)), box.shape)
                with kept.exact.edit(index, Access.REPLACE) as flat:
                    if flat.numel() and reader is not None:
                        _read(reader, box, kept.geometry.shaped(index, flat))
                    elif flat.numel():
                        kept.geometry.shaped(index, flat).copy_(values := given[box.slices()])
                        page_out_if_mapped(values, self._files)
        if placement.stored_dtype == placement.dtype:
            return source
        return Widened(source, functools.partial(blank, placement.dtype))


def _with_all_bits(parameter: torch.Tensor) -> torch.Tensor:
    """A copy or a part of a prepared model has masters already. Those that other ranks hold are not gathered."""
    source = exact_source(parameter)
    return parameter if source is None or source.collective else Handle(source)


def _leave_apart() -> None:
    """On a GPU, `flatten_parameters` would move a layer's weights into one buffer. cuDNN can copy them at each call."""


def _blank(
    store: Store,
    replicas: Replicas | None,
    split: ZeroPartition | None,
    name: str,
    geometry: Geometry,
    dtype: torch.dtype,
    *,
    sharded: bool,
) -> Slabs:
    if replicas is None:
        return Stored(store, geometry, dtype, "weights")
    if split is None or not sharded:
        return Replicated(replicas, split, name, store, geometry, dtype)
    return Sharded(replicas, split, Stored(store, split.shard, dtype, "weights"), name)


def _in_memory(parameter: torch.Tensor, dtype: torch.dtype, device: torch.device, reader: Reader | None) -> None:
    data = _filled(parameter, dtype, device, reader)
    if data is not parameter:
        become(parameter, data)


def _filled(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, reader: Reader | None) -> torch.Tensor:
    """`tensor` itself wherever it already is what is asked for."""
    if isinstance(tensor, Handle):
        tensor = _with_all_bits(tensor).clone()
    result = torch.empty_like(tensor, dtype=dtype, device=device) if tensor.is_meta else tensor.to(device, dtype)
    if reader is not None:
        _read(reader, Box.whole(result.shape), result.detach())
    return result


def _read(reader: Reader, box: Box, out: torch.Tensor) -> None:
    staged = out if out.device.type == "cpu" else torch.empty_like(out, device="cpu")
    reader(box, staged)
    if staged is not out:
        out.copy_(staged)
