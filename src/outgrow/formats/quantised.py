"""Weights that are stored quantised, as sources of their decoded values.

Three schemes are read: bitsandbytes' NF4, MXFP4 as gpt-oss has it, and FP8 with a scale for each block. Each comes
down to flat codes and one scale for every so many values, from which `quantised_tensor` makes a `QuantisedTensor`.
That reads like any other source. It also hands out its codes and scales row by row, so that a frozen weight can stay
in them, and it keeps them through the stacking and joining by which transformers fuses experts.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.sources import CONFIG_FILE
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, cut, flattened, read_box, unflattened
from outgrow.formats.weight_file import WeightFile
from outgrow.kernels.codecs import VECTOR, Scheme, decode
from outgrow.layout import Box

MXFP4_BLOCK = 32
FP8_BLOCK = 128
_BNB_STATE = ".quant_state.bitsandbytes__"
_MOST_STATE_BYTES = 1 << 16


@dataclass(frozen=True)
class Packing:
    """A tensor's codes and scales. Both have its dims, but are shorter along `axis`, which counts from the end."""

    codes: LazyTensor
    scales: LazyTensor
    block: int
    axis: int = -1

    def apply(self, change: Callable[[LazyTensor], LazyTensor], axis: int) -> Packing:
        return Packing(change(self.codes), change(self.scales), self.block, axis)


@dataclass(frozen=True)
class QuantisedTensor(LazyTensor):
    """Decoded values, which a read rounds once, to the dtype that it asks for. `dtype` is the 16 bits of an export.

    `packing` is None where blocks do not follow the rows, or have been cut through.
    """

    scheme: Scheme
    packing: Packing | None

    def _with(self, values: LazyTensor, packing: Packing | None) -> QuantisedTensor:
        return QuantisedTensor(values.shape, values.dtype, values.fill, self.scheme, packing)

    def _from_end(self, dim: int) -> int:
        return dim % len(self.shape) - len(self.shape)

    def unsqueeze(self, dim: int) -> QuantisedTensor:
        packing = self.packing
        if packing is not None:
            comes_after = dim % (len(self.shape) + 1) > len(self.shape) + packing.axis
            packing = packing.apply(lambda part: part.unsqueeze(dim), packing.axis - comes_after)
        return self._with(super().unsqueeze(dim), packing)

    def transpose(self, dim0: int, dim1: int) -> QuantisedTensor:
        packing = self.packing
        if packing is not None:
            first = self._from_end(dim0)
            second = self._from_end(dim1)
            axis = {first: second, second: first}.get(packing.axis, packing.axis)
            packing = packing.apply(lambda part: part.transpose(dim0, dim1), axis)
        return self._with(super().transpose(dim0, dim1), packing)

    def narrow(self, dim: int, start: int, length: int) -> QuantisedTensor:
        packing = None
        if self.packing is not None and self._from_end(dim) != self.packing.axis:
            packing = self.packing.apply(lambda part: part.narrow(dim, start, length), self.packing.axis)
        return self._with(super().narrow(dim, start, length), packing)

    @staticmethod
    def cat(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
        values = LazyTensor.cat(parts, dim)
        quantised = [part for part in parts if isinstance(part, QuantisedTensor)]
        packings = [part.packing for part in quantised if part.packing and part.scheme is quantised[0].scheme]
        packing = None
        if len(packings) == len(parts) and len({(each.block, each.axis) for each in packings}) == 1:
            codes = LazyTensor.cat([each.codes for each in packings], dim)
            packing = replace(packings[0], codes=codes, scales=LazyTensor.cat([each.scales for each in packings], dim))
        return quantised[0]._with(values, packing)

    @staticmethod
    def stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
        return QuantisedTensor.cat([part.unsqueeze(dim) for part in parts], dim)


def packed_block(block: int, width: int) -> int | None:
    """How many values of a row share a scale, if blocks of `block` run on from row to row. None if too few to pay."""
    shared = math.gcd(block, width)
    return None if shared % VECTOR else shared


def quantised_tensor(
    scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype, codes: LazyTensor, scales: LazyTensor, block: int
) -> QuantisedTensor:
    """From the flat bytes of its codes, and a flat scale for each `block` values. The last block may be short."""
    *rows, width = shape
    if (shared := packed_block(block, width)) is None:
        flat = LazyTensor((math.prod(shape),), dtype, functools.partial(_decode_flat, scheme, codes, scales, block))
        return QuantisedTensor(shape, dtype, unflattened(flat, shape).fill, scheme, None)
    row_codes = unflattened(codes, (*rows, width // scheme.values_per_byte))
    row_scales = unflattened(_repeated(scales, block // shared), (*rows, width // shared))
    packing = Packing(row_codes, row_scales, shared)
    return QuantisedTensor(shape, dtype, functools.partial(_decode_rows, scheme, packing), scheme, packing)


def _decode_rows(scheme: Scheme, packing: Packing, box: Box, out: Tensor) -> None:
    block_bytes = packing.block // scheme.values_per_byte
    for part in cut(box, SCRATCH_BYTES // 4):
        blocks = covering_blocks(part, packing.block)
        count = blocks.shape[-1]
        in_bytes = Box((*part.start[:-1], blocks.start[-1] * block_bytes), (*part.shape[:-1], count * block_bytes))
        codes = read_box(packing.codes, in_bytes).flatten(0, -2)
        values = torch.empty((*part.shape[:-1], count * packing.block), dtype=out.dtype, device="cpu")
        decode(scheme, codes, read_box(packing.scales, blocks).flatten(0, -2), values.flatten(0, -2))
        out[part.slices(box)].copy_(values.narrow(-1, part.start[-1] % packing.block, part.shape[-1]))


def _decode_flat(scheme: Scheme, codes: LazyTensor, scales: LazyTensor, block: int, box: Box, out: Tensor) -> None:
    block_bytes = block // scheme.values_per_byte
    blocks = covering_blocks(box, block)
    first_byte = blocks.start[0] * block_bytes
    some_codes = torch.empty(blocks.numel * block_bytes, dtype=torch.uint8, device="cpu")
    present = some_codes[: codes.shape[0] - first_byte]
    codes.read(Box((first_byte,), (len(present),)), present)
    values = torch.empty((blocks.numel, block), dtype=out.dtype, device="cpu")
    decode(scheme, some_codes.view(-1, block_bytes), read_box(scales, blocks)[:, None], values)
    out.copy_(values.view(-1).narrow(0, box.start[0] % block, box.numel))


def covering_blocks(box: Box, block: int) -> Box:
    """The box with its last dim counted in the blocks that it reaches."""
    first = box.start[-1] // block
    end = math.ceil((box.start[-1] + box.shape[-1]) / block)
    return Box((*box.start[:-1], first), (*box.shape[:-1], end - first))


def _repeated(source: LazyTensor, times: int, dim: int = 0, length: int | None = None) -> LazyTensor:
    """As `repeat_interleave` along `dim`, and cut to `length`."""
    if times == 1:
        return source
    shape = Box.whole(source.shape).narrow(dim, 0, length or source.shape[dim] * times).shape

    def fill(box: Box, out: Tensor) -> None:
        wanted = torch.arange(box.start[dim], box.start[dim] + box.shape[dim], device="cpu") // times
        first = int(wanted[0])
        few = read_box(source, box.narrow(dim, first - box.start[dim], int(wanted[-1]) + 1 - first))
        out.copy_(few.index_select(dim, wanted - first))

    return LazyTensor(shape, source.dtype, fill)


def nested_scales(codes: LazyTensor, levels: Tensor, outer: LazyTensor, block: int, offset: float) -> LazyTensor:
    """Scales that are themselves quantised: 8-bit codes for `levels`, times an `outer` scale, plus `offset`."""
    spread = _repeated(outer, block)

    def fill(box: Box, out: Tensor) -> None:
        out.copy_(levels[read_box(codes, box).int()] * read_box(spread, box, torch.float32) + offset)

    return LazyTensor(codes.shape, torch.float32, fill)


def settings_beside(path: Path) -> dict[str, Any]:
    """The `quantization_config` in the config beside a file of weights, if there is one."""
    try:
        return dict(json.loads(path.with_name(CONFIG_FILE).read_bytes())["quantization_config"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


def check_scheme(model: str, settings: Any) -> Scheme:
    """The scheme that a `quantization_config` names. Refuses any that cannot be read."""
    settings = settings if isinstance(settings, Mapping) else vars(settings)
    older = "bitsandbytes" if settings.keys() & {"load_in_4bit", "load_in_8bit"} else "an unnamed method"
    method = settings.get("quant_method", older)
    method = str(getattr(method, "value", method))
    if method == "bitsandbytes":
        kind = "int8" if settings.get("load_in_8bit") else settings.get("bnb_4bit_quant_type", "fp4")
        method = f"bitsandbytes' {kind}"
    schemes = {"bitsandbytes' nf4": Scheme.NF4, "mxfp4": Scheme.MXFP4, "fp8": Scheme.FP8}
    if method not in schemes:
        raise _unreadable(model, method)
    return schemes[method]


def _unreadable(model: str, method: str) -> InputError:
    return InputError(
        f"{model} is quantised with {method:.60}, which outgrow cannot read: it reads bitsandbytes' NF4, MXFP4 and "
        "block FP8. Name the model that it was made from."
    )


def decoded_tensors(source: str, files: Sequence[WeightFile], settings: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """The files' tensors by name, with the parts of each quantised weight replaced by that weight."""
    parts = _Parts(files)
    for name in list(parts.tensors):
        try:
            if _BNB_STATE in name:
                weight, _, kind = name.partition(_BNB_STATE)
                if kind != "nf4":
                    raise _unreadable(source, f"bitsandbytes' {kind}")
                parts.tensors[weight] = _nf4(parts, weight)
            elif name.endswith("_blocks") and parts.has(name, torch.uint8):
                weight = name.removesuffix("_blocks")
                if parts.has(f"{weight}_scales", torch.uint8):
                    parts.tensors[weight] = _mxfp4(parts, weight)
            elif parts.has(name, torch.float8_e4m3fn) and f"{name}_scale_inv" in parts.tensors:
                parts.tensors[name] = _fp8(parts, name, settings.get("weight_block_size"))
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            raise InputError(
                f"{source} has a quantised weight that is not whole, at {name:.200}: {error}. Download it again."
            ) from None
    return parts.tensors


class _Parts:
    """The tensors that have not yet been taken as parts of a quantised weight."""

    def __init__(self, files: Sequence[WeightFile]) -> None:
        self._files = {name: file for file in files for name in file.entries}
        self.tensors = {name: file.source(name) for name, file in self._files.items()}

    def has(self, name: str, dtype: torch.dtype) -> bool:
        return name in self.tensors and self.tensors[name].dtype == dtype

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
        if name not in self.tensors:
            raise ValueError(f"{name} is missing")
        if shape is not None and self.tensors[name].shape != shape:
            raise ValueError(f"{name} has the shape {list(self.tensors[name].shape)} instead of {list(shape)}")
        return self.tensors.pop(name)

    def take_bytes(self, name: str) -> LazyTensor:
        self.take(name)
        return self._files[name].raw(name)


def _nf4(parts: _Parts, name: str) -> QuantisedTensor:
    text = parts.take_bytes(f"{name}{_BNB_STATE}nf4")
    state = json.loads(bytes(read_box(text.narrow(0, 0, min(text.shape[0], _MOST_STATE_BYTES))).tolist()))
    shape = tuple(state["shape"])
    block = state["blocksize"]
    if len(shape) < 2 or not all(type(n) is int and n > 0 for n in (*shape, block)) or block % VECTOR or block > 4096:
        raise ValueError(f"it has the shape {list(shape)}, in blocks of {block}")
    codes = parts.take_bytes(name)  # of any dtype, and padded to a whole element of that
    if not 0 <= codes.shape[0] - math.ceil(math.prod(shape) / 2) < 4:
        raise ValueError(f"{codes.shape[0]:,} bytes are not the codes of the shape {list(shape)}")
    blocks = math.ceil(math.prod(shape) / block)
    scales = parts.take(f"{name}.absmax", (blocks,))
    parts.take(f"{name}.quant_map")  # always NF4's levels
    if "nested_blocksize" in state:
        outer_block = int(state["nested_blocksize"])
        outer = parts.take(f"{name}.nested_absmax", (math.ceil(blocks / outer_block),))
        levels = read_box(parts.take(f"{name}.nested_quant_map", (256,)), dtype=torch.float32)
        scales = nested_scales(scales, levels, outer, outer_block, float(state["nested_offset"]))
    dtype = torch.float16 if state["dtype"] == "float16" else torch.bfloat16
    return quantised_tensor(Scheme.NF4, shape, dtype, codes, replace(scales, dtype=torch.float32), block)


def _mxfp4(parts: _Parts, name: str) -> QuantisedTensor:
    """The files have each expert's outputs as rows, and the model its inputs."""
    *rows, blocks, block_bytes = parts.tensors[f"{name}_blocks"].shape
    if not rows or block_bytes != MXFP4_BLOCK // 2:
        raise ValueError(f"its blocks are not rows of {MXFP4_BLOCK // 2} bytes")
    scales = flattened(parts.take(f"{name}_scales", (*rows, blocks)))
    codes = parts.take_bytes(f"{name}_blocks")
    shape = (*rows, blocks * MXFP4_BLOCK)
    return quantised_tensor(Scheme.MXFP4, shape, torch.bfloat16, codes, scales, MXFP4_BLOCK).transpose(-1, -2)


def _fp8(parts: _Parts, name: str, configured: Sequence[int] | None) -> QuantisedTensor:
    """One scale covers a tile of the matrix, or all of it. The last tiles may be cut short."""
    shape = parts.tensors[name].shape
    codes = parts.take_bytes(name)
    scales = parts.take(f"{name}_scale_inv")
    for unused in ("activation_scale", "input_scale"):  # for kernels that also round their inputs to 8 bits
        parts.tensors.pop(name.removesuffix("weight") + unused, None)
        parts.tensors.pop(f"{name}_{unused}", None)
    while len(scales.shape) < len(shape):
        scales = scales.unsqueeze(-1)
    if len(shape) < 2 or scales.shape[:-2] != shape[:-2] or not scales.dtype.is_floating_point:
        raise ValueError(f"{scales.dtype} {list(scales.shape)} are not the scales of the shape {list(shape)}")
    height, width = (_tile(shape[dim], scales.shape[dim], configured[dim] if configured else None) for dim in (-2, -1))
    block = math.gcd(width, shape[-1], FP8_BLOCK)
    scales = _repeated(scales, height, len(shape) - 2, shape[-2])
    scales = _repeated(scales, width // block, len(shape) - 1, shape[-1] // block)
    flat = replace(flattened(scales), dtype=torch.float32)
    return quantised_tensor(Scheme.FP8, shape, torch.bfloat16, codes, flat, block)


def _tile(length: int, tiles: int, configured: int | None) -> int:
    """The side of a tile: as the config says, else an equal share, else the usual one."""
    for side in (configured, None if length % tiles else length // tiles, FP8_BLOCK):
        if side and math.ceil(length / side) == tiles:
            return side
    raise ValueError(f"{tiles} scales do not cover {length} values")
