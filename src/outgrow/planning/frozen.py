"""How each frozen weight is kept: by which codec, and whether in its own file."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import nn

from outgrow._patterns import matches
from outgrow.errors import InputError
from outgrow.formats.nf4 import NF4_BLOCK
from outgrow.formats.quantised import FP8_BLOCK, MXFP4_BLOCK, QuantisedTensor, packed_block
from outgrow.formats.quantising import quantisable_weights
from outgrow.formats.tensors import LazyTensor
from outgrow.kernels.codecs import Scheme
from outgrow.params import BlockCodec
from outgrow.planning.inventory import Entry, Inventory
from outgrow.planning.options import Options

FileCodecs = Mapping[str, BlockCodec | None]
"""For each weight that the files hold quantised, the codec that keeps it so. With None it has to be kept decoded."""

_BLOCKS = {Scheme.NF4: NF4_BLOCK, Scheme.MXFP4: MXFP4_BLOCK, Scheme.FP8: FP8_BLOCK}


def codecs_of(sources: Mapping[str, LazyTensor]) -> FileCodecs:
    codecs: dict[str, BlockCodec | None] = {}
    for name, source in sources.items():
        if isinstance(source, QuantisedTensor):
            codecs[name] = None
            if (packing := source.packing) is not None and packing.axis >= -2:
                codecs[name] = BlockCodec(source.scheme, packing.block, source.shape[packing.axis], packing.axis == -2)
    return codecs


def usual_codecs(model: nn.Module, scheme: Scheme) -> FileCodecs:
    """What the files of a model in `scheme` hold as a rule, for a forecast that has only the config."""
    codecs = {}
    for name, transposed in quantisable_weights(model).items():
        shape = model.get_parameter(name).shape
        if scheme is not Scheme.MXFP4:
            codecs[name] = _codec(scheme, shape, transposed=transposed)
        elif len(shape) == 3:
            codecs[name] = _codec(scheme, shape, transposed=True)
    return codecs


def with_frozen_forms(
    inventory: Inventory, model: nn.Module, options: Options, file_codecs: FileCodecs, in_files: Collection[str]
) -> Inventory:
    """Sets `codec`, `quantized` and `in_place` of each frozen entry. `in_files` are those that can be read in place."""
    quantisable = quantisable_weights(model, options.quantize) if options.quantize else {}
    entries = []
    for entry in inventory.entries:
        name = entry.names[0]
        if not entry.trains and entry.obstacle is None:
            shape = model.get_parameter(name).shape
            codec = file_codecs.get(name)
            exempt = name in file_codecs or any(matches(each, p) for each in entry.names for p in options.keep_fp32)
            if name in quantisable and not exempt:
                scheme = Scheme.INT8 if options.quantize == "int8" else Scheme.NF4
                if scheme is Scheme.INT8 and entry.layout is not None:
                    raise InputError(
                        f"og.prepare(): quantize='int8' does not work with tensor parallelism, which cuts {name}. "
                        "Use data-parallel ranks alone, or quantize='nf4'."
                    )
                codec = _codec(scheme, shape, transposed=quantisable[name])
                entry = replace(entry, quantized=True, source_dtype=torch.float32)
            else:
                entry = replace(entry, in_place=options.weights_in_place and name in in_files)
            if codec is not None:
                entry = _encoded(entry, codec, shape, inventory.rank)
        entries.append(entry)
    if options.quantize and not any(e.quantized or (e.names[0] in file_codecs and not e.trains) for e in entries):
        raise InputError(
            f"og.prepare(): quantize={options.quantize!r} is for the frozen weights of linear layers and experts, and "
            "this model has none. Freeze them, as LoRA does, or leave it out."
        )
    return replace(inventory, entries=tuple(entries))


def _codec(scheme: Scheme, shape: torch.Size, *, transposed: bool) -> BlockCodec | None:
    width = shape[-2 if transposed else -1]
    block = packed_block(width if scheme is Scheme.INT8 else _BLOCKS[scheme], width)
    return None if block is None else BlockCodec(scheme, block, width, transposed)


def _encoded(entry: Entry, codec: BlockCodec, whole_shape: torch.Size, rank: int) -> Entry:
    """The entry with that codec, unless tensor parallelism cuts through its blocks."""
    axis = -2 if codec.transposed else -1
    width = entry.shape[axis]
    start = 0 if entry.layout is None else entry.layout.box(whole_shape, rank).start[axis]
    if 0 in entry.shape or width % codec.block or start % codec.block:
        return entry
    rows_last = torch.empty(entry.shape, device="meta").transpose(axis, -1).contiguous()
    return replace(entry, codec=replace(codec, width=width), stride=rows_last.transpose(axis, -1).stride())
