"""Turns a model's tensors into what the plan says, and back. Parameters change in place, so optimizers keep theirs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext

import torch
from torch import nn

from outgrow import system
from outgrow.errors import InputError
from outgrow.formats.nf4 import quantising_bytes
from outgrow.formats.quantised import QuantisedTensor
from outgrow.formats.quantising import quantise, stores_transposed
from outgrow.formats.tensors import LazyTensor
from outgrow.layout import Box
from outgrow.memory import Access, Home, Store
from outgrow.parallel import Replicas, Replicated, Sharded, ZeroPartition, exact_source, made_whole
from outgrow.params import (
    HALF,
    BlockCodec,
    Codec,
    Encoded,
    Geometry,
    Handle,
    PlainCodec,
    Slabs,
    Stored,
    gradient_dtype,
    held_here,
    make_trainable,
    page_out_if_mapped,
    replace_data,
)
from outgrow.planning.plans import Placement, Plan
from outgrow.step.preparation import elementwise_state
from outgrow.tensor import distribute, from_local


def check_values_exist(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], sources: Mapping[str, LazyTensor]
) -> None:
    """Refuses a tensor on the meta device that `sources` cannot fill."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and name not in sources:
            raise InputError(
                f"og.prepare(): {name} has no values. Pass weights= with a file that holds it, or create it outside "
                "og.empty() and off the meta device."
            )
    for optimizer in optimizers:
        for _, state, name in elementwise_state(optimizer):
            if state[name].is_meta and not (isinstance(optimizer, torch.optim.Adagrad) and name == "sum"):
                raise InputError(
                    f"og.prepare(): {type(optimizer).__name__} has made its {name!r} from parameters that have no "
                    "values yet. Build the model outside og.empty(), or use an optimizer that makes its state in its "
                    "first step."
                )


def has_16_bit_weights(model: nn.Module) -> bool:
    return any(parameter.dtype in HALF for parameter in model.parameters())


@torch.no_grad()
def convert_model(
    model: nn.Module,
    plan: Plan,
    store: Store,
    sources: Mapping[str, LazyTensor],
    replicas: Replicas | None,
    undo: ExitStack,
) -> None:
    """Gives each parameter its placement, with its values from `sources` or else from itself."""
    buffer_dtypes = {}
    if plan.precision == "fp32" and has_16_bit_weights(model):
        buffer_dtypes = {name: torch.float32 for name, buffer in model.named_buffers() if buffer.dtype in HALF}
    loader = _Loader(plan, store, replicas)
    for parameter, placement, entry in zip(model.parameters(), plan.placements, plan.inventory.entries, strict=True):
        grad = parameter.grad
        source = sources.get(placement.name)
        if entry.quantized:
            store.make_room(quantising_bytes(parameter.numel()), f"Quantising {placement.name}")
            # An ordinary tensor takes its new values in its own memory, where the old ones are still being read.
            given = parameter.detach().clone() if placement.geometry is None else parameter
            values = source or loader.source_of(given)
            source = quantise(values, plan.options.quantize, transposed=stores_transposed(model, placement.name))
        if placement.geometry is None:
            if (data := _filled(parameter, placement.dtype, plan.device, source)) is not parameter:
                replace_data(parameter, data)
            if grad is not None:
                grad = grad.to(parameter)
        else:
            data = Handle(loader.load(parameter, placement, source or loader.source_of(parameter)))
            if placement.layout is not None:
                data = from_local(data, placement.layout, parameter.shape)
                if grad is not None:
                    grad = distribute(grad.float(), placement.layout)
            replace_data(parameter, data)
            make_trainable(parameter, undo)
        parameter.grad = grad
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and any(isinstance(p, Handle) for p in module.parameters()):
            vars(module)["flatten_parameters"] = _leave_apart
    _convert_buffers(model, plan.device, sources, buffer_dtypes)


@torch.no_grad()
def restore_model(
    model: nn.Module, device: torch.device, dtypes: Mapping[str, torch.dtype], transposed: Collection[str]
) -> None:
    """Makes each parameter an ordinary whole tensor on `device`. `dtypes` is by name, for buffers too.

    Those named in `transposed` have the strides of their codec, and become contiguous again.
    """
    for name, parameter in model.named_parameters():
        dtype = dtypes.get(name, parameter.dtype)
        values = parameter if exact_source(parameter) is None else whole_copy(parameter)
        if name in transposed:
            values = values.contiguous()
        if (values := values.to(device, dtype)) is not parameter:
            replace_data(parameter, values)
    for module in model.modules():
        if vars(module).get("flatten_parameters") is _leave_apart:
            del vars(module)["flatten_parameters"]
    _convert_buffers(model, device, {}, dtypes)


def whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy on the CPU, at the highest precision that is kept. A collective where ranks share the tensor."""
    if (source := exact_source(tensor)) is None:
        values = tensor.fetched() if isinstance(tensor, Handle) else tensor.detach()
        return made_whole(values).to("cpu", copy=True)  # type: ignore[no-any-return]
    geometry = source.geometry
    whole = torch.empty_strided(geometry.shape, geometry.stride, dtype=gradient_dtype(source.dtype), device="cpu")
    for index, box in enumerate(geometry.boxes):
        whole[box.slices()] = geometry.shaped(index, source.read(index))
    return whole


class _Loader:
    """Moves weights into the store, reading only what this rank keeps of each."""

    def __init__(self, plan: Plan, store: Store, replicas: Replicas | None) -> None:
        self._store = store
        self._replicas = replicas
        self._rank = plan.inventory.rank
        self._numel_by_rank = [0] * plan.dp_size  # what each rank owns so far, which keeps the shards even
        self._mapped_files = system.file_mappings() if plan.memory_bytes else []

    def load(self, parameter: torch.Tensor, placement: Placement, source: LazyTensor) -> Slabs:
        geometry = placement.geometry
        assert geometry is not None
        replicas = self._replicas
        partition = None
        if replicas is not None and placement.zero:
            partition = ZeroPartition.balanced(geometry, self._numel_by_rank, replicas.communicator.index)
        allocate = functools.partial(_allocate, self._store, replicas, partition, placement)
        codec: Codec | None = placement.codec
        if codec is None and placement.stored_dtype != placement.dtype:
            codec = PlainCodec(placement.stored_dtype)
        if codec is None:
            weight = stored = allocate(geometry, placement.dtype)
        else:
            weight = Encoded(codec, geometry, placement.dtype, allocate)
            stored = weight.stored
        held = held_here(stored)
        if placement.has_master:
            held.add_master()

        boxes = partition.boxes if partition is not None and placement.zero == 3 else geometry.boxes
        piece = placement.layout.box(parameter.shape, self._rank) if placement.layout else Box.whole(geometry.shape)
        # Only a store with a disk tier has threads to read with, and reason to wait until a slab is needed.
        lazily = placement.in_place and self._store.disk is not None
        with replicas.trusting() if replicas else nullcontext():
            for index, box in enumerate(box.inside(piece) for box in boxes):
                fill = _slab_reader(source, box, geometry.stride, placement.codec)
                if not lazily:
                    with held.exact.edit(index, Access.REPLACE) as flat:
                        fill(flat)
                if placement.in_place:
                    self._store.set_home(held.blocks[index], fill)
        return weight

    def source_of(self, parameter: torch.Tensor) -> LazyTensor:
        """The values that the parameter has now."""
        given = _with_all_bits(parameter)

        def fill(box: Box, out: torch.Tensor) -> None:
            values = given[box.slices()]
            out.copy_(values)
            page_out_if_mapped(values, self._mapped_files)

        return _InMemory(tuple(given.shape), given.dtype, fill)


class _InMemory(LazyTensor):
    """A source that can be read straight to any device."""


def _slab_reader(source: LazyTensor, box: Box, stride: tuple[int, ...], codec: BlockCodec | None) -> Home:
    """A function that fills a flat slab with that box of the source, as the slab is stored."""

    def fill(flat: torch.Tensor) -> None:
        if not flat.numel():
            return
        if codec is None:
            _read(source, box, flat.as_strided(box.shape, stride))
            return
        assert isinstance(source, QuantisedTensor) and source.packing is not None
        staged = flat if flat.is_cpu else torch.empty_like(flat, device="cpu")
        codec.pack(source.packing, box, staged)
        if staged is not flat:
            flat.copy_(staged)

    return fill


def scaled_partition(partition: ZeroPartition, geometry: Geometry) -> ZeroPartition:
    """The same rows for each rank, of another form of the tensor: its values, or the bytes that encode them."""
    if geometry.numel == partition.geometry.numel:
        return partition
    edges = tuple(tuple(edge * geometry.numel // partition.geometry.numel for edge in slab) for slab in partition.edges)
    return ZeroPartition(geometry, edges, partition.index)


def _allocate(
    store: Store,
    replicas: Replicas | None,
    partition: ZeroPartition | None,
    placement: Placement,
    geometry: Geometry,
    dtype: torch.dtype,
) -> Slabs:
    """A blank weight, which the data-parallel ranks share as its ZeRO stage says."""
    if replicas is None:
        return Stored(store, geometry, dtype, "weights")
    if partition is not None:
        partition = scaled_partition(partition, geometry)
    if partition is None or placement.zero < 3:
        return Replicated(replicas, partition, placement.name, store, geometry, dtype)
    return Sharded(replicas, partition, Stored(store, partition.shard, dtype, "weights"), placement.name)


def _convert_buffers(
    model: nn.Module, device: torch.device, sources: Mapping[str, LazyTensor], dtypes: Mapping[str, torch.dtype]
) -> None:
    converted: dict[torch.Tensor, torch.Tensor] = {}  # so that a shared buffer stays one
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer not in converted:
            dtype = dtypes.get(name, buffer.dtype)
            converted[buffer] = _filled(buffer, dtype, device, sources.get(name))
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._buffers[attribute] = converted[buffer]


def _with_all_bits(parameter: torch.Tensor) -> torch.Tensor:
    """The parameter's master, if it is of a copy or a part of a prepared model. Other ranks' are not gathered."""
    source = exact_source(parameter)
    return parameter if source is None or source.collective else Handle(source)


def _leave_apart() -> None:
    """On a GPU, `flatten_parameters` would move a layer's weights into one buffer. cuDNN can copy them at each call."""


def _filled(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, source: LazyTensor | None) -> torch.Tensor:
    """An ordinary tensor with the values of `source`, or else of `tensor`. That is `tensor` itself where it can be."""
    if isinstance(tensor, Handle):
        tensor = _with_all_bits(tensor).clone()
    result = torch.empty_like(tensor, dtype=dtype, device=device) if tensor.is_meta else tensor.to(device, dtype)
    if source is not None:
        _read(source, Box.whole(result.shape), result.detach())
    return result


def _read(source: LazyTensor, box: Box, out: torch.Tensor) -> None:
    staged = out if out.is_cpu or isinstance(source, _InMemory) else torch.empty_like(out, device="cpu")
    source.read(box, staged)
    if staged is not out:
        out.copy_(staged)
