"""Gives a transformers model attention that builds no dense mask or score matrix (`fused/attention.py`).

transformers makes one mask for all layers of a kind, and each layer hands it to an attention function. Both come from
registries, under the name in the model's config. Our mask is a tensor without memory, which only says what it would
hold. Our attention function reads that. Whatever else uses the mask gets the model's own, which is built at that
moment, and whatever the tiles do not cover goes to the model's own attention.

Inside `packed_row`, the model's input is the one row of a `Forest`, and its masks are those of that forest.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils

from outgrow import _torch
from outgrow.fused.attention import CausalMask, PackedMask, is_too_long, tiled_attention
from outgrow.fused.forest import Forest, on_device
from outgrow.fused.unpacked import unpacked_attention
from outgrow.integrations import internals

aten = torch.ops.aten
_EAGER = "eager_attention_forward"
# Each micro-batch that takes turns has its own value.
_forest: ContextVar[Forest | None] = ContextVar("forest", default=None)


def use_tiled_attention(model: nn.Module) -> None:
    """Switches each transformers model in `model` that has its default attention. A saved config does not show it."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            own = internals.attention_implementation(part.config)
            if not isinstance(own, _Name) and (own == "sdpa" or (own == "eager" and _needs_eager(part))):
                internals.set_attention_implementation(part.config, _Name(f"outgrow_{own}"))


def has_tiled_attention(config: Any) -> bool:
    return isinstance(internals.attention_implementation(config), _Name)


@contextmanager
def packed_row(forest: Forest) -> Iterator[dict[str, Tensor]]:
    """Gives the model's inputs for `forest`. They are valid inside the block, for a model that has tiled attention."""
    token = _forest.set(forest)
    try:
        yield {
            "input_ids": torch.from_numpy(forest.tokens)[None],
            "position_ids": torch.from_numpy(forest.positions)[None],
            # Any mask keeps transformers from taking each jump of the positions for the start of a sequence.
            "attention_mask": torch.ones(1, 1, dtype=torch.bool),
        }
    finally:
        _forest.reset(token)


def _needs_eager(model: nn.Module) -> bool:
    """Whether eager attention was no choice, and does only what its arguments say, as with a cap or sinks."""
    classes = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    has_function = any(hasattr(sys.modules[kind.__module__], _EAGER) for kind in classes)
    return has_function and internals.supports(model, "flex_attn") and not internals.supports(model, "sdpa")


class _Name(str):
    """Our key in the registries. It also compares equal to the model's own, on which some models' code branches."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.removeprefix("outgrow_"))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _MaskSource:
    """What one mask says, if tiles can follow it, and the way to the model's own form of it."""

    def __init__(self, mask: CausalMask | None, build: Callable[[], Tensor]) -> None:
        self.mask = mask
        self._build = build
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = self._build()
        return self._dense

    def was_edited(self) -> bool:
        return self._dense is not None and not torch.equal(self._dense, self._build())


class _LazyMask(Tensor):
    """A (batch, 1, tokens, tokens) mask that has no memory until an operator reads it."""

    source: _MaskSource
    __torch_function__ = _torch.disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, source: _MaskSource, shape: Any, dtype: torch.dtype, device: Any) -> Any:
        mask = _torch.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.source = source
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # A block's arguments are detached for its second run, and Gemma 4 takes all rows of its masks by a slice.
        takes_all = (
            func is aten.slice.Tensor
            and func(torch.empty(args[0].shape, device="meta"), *args[1:]).shape == args[0].shape
        )
        if takes_all or func in (aten.detach.default, aten.alias.default):
            return cls(args[0].source, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = _torch.pytree.tree_map_only(cls, lambda mask: mask.source.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _mask(own: str, /, **settings: Any) -> Any:
    """Takes the arguments of transformers' `sdpa_mask`."""
    build = functools.partial(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[own], **settings)
    if (forest := _forest.get()) is not None:
        sees = functools.partial(_sees_in_forest, forest, settings["mask_function"])
        build = functools.partial(build, mask_function=sees, attention_mask=None, kv_length=len(forest))
        mask = _described(settings | {"kv_length": len(forest), "attention_mask": None})
        mask = mask and PackedMask(forest, mask.window)
    elif torch.compiler.is_compiling() or (mask := _described(settings)) is None:
        return build()
    elif own == "sdpa" and settings.get("allow_is_causal_skip", True) and not (mask.window or mask.has_padding):
        return None
    length = settings["q_length"]
    dtype = torch.bool if own == "sdpa" else settings["dtype"]
    source = _MaskSource(mask, functools.partial(build, allow_is_causal_skip=False))
    return _LazyMask(source, (settings["batch_size"], 1, length, length), dtype, settings["device"])


def _sees_in_forest(forest: Forest, sees: Any, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
    """A mask function of transformers for the packed row, from `sees`, which is the one for a single sequence."""
    ends, positions = (on_device(values, query.device) for values in (forest.ends, forest.positions))
    return (key <= query) & (query < ends[key]) & sees(row, head, positions[query], positions[key])


def _described(settings: dict[str, Any]) -> CausalMask | None:
    """The mask that these settings stand for, if it is causal and no cache holds earlier keys."""
    length = settings["kv_length"]
    offsets = (settings.get("q_offset", 0), settings.get("kv_offset", 0))
    if settings.get("q_length") != length or length < 2 or any(type(offset) is not int or offset for offset in offsets):
        return None
    window = settings.get("local_size")
    expected = masking_utils.causal_mask_function
    if window is not None:
        expected = masking_utils.sliding_window_causal_mask_function(window)
    if not _same_code(settings.get("mask_function"), expected) or (window is not None and window < 1):
        return None
    is_token = settings.get("attention_mask")
    if is_token is not None and (type(is_token) is not Tensor or is_token.shape != (settings["batch_size"], length)):
        return None
    if is_token is not None and is_token.is_meta:
        return None
    return CausalMask(window if window is not None and window < length else None, is_token)


def _same_code(a: Any, b: Any) -> bool:
    """Whether two functions have the same code, and close over equal functions and integers."""
    if inspect.isfunction(a) and inspect.isfunction(b):
        cells = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (a, b)]
        return a.__code__ is b.__code__ and _same_code(*cells)
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_same_code, a, b))
    return type(a) is type(b) is int and a == b


def _attention(
    own: str,
    /,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Takes the arguments of transformers' `sdpa_attention_forward`."""
    mask = None if args else _mask_for_tiles(own, module, (query, key, value), attention_mask, kwargs)
    if mask is None:
        dense = attention_mask.source.dense() if isinstance(attention_mask, _LazyMask) else attention_mask
        return _own_attention(own, module)(module, query, key, value, dense, *args, **kwargs)
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    if isinstance(mask, PackedMask) and own == "sdpa" and mask.window is None and not query.is_cpu:
        return unpacked_attention(query, key, value, mask.forest, scale), None
    cap = kwargs.get("softcap")
    return tiled_attention(query, key, value, mask, scale=scale, cap=cap, sinks=kwargs.get("s_aux")), None


def _own_attention(own: str, module: nn.Module) -> Any:
    if own == "sdpa":
        return transformers.AttentionInterface()[own]
    # The layer has passed this to the registry as its default, so it stands in the file of one of its classes.
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    return next(getattr(file, _EAGER) for file in files if hasattr(file, _EAGER))


def _mask_for_tiles(
    own: str, module: nn.Module, operands: tuple[Tensor, ...], given: Tensor | None, kwargs: dict[str, Any]
) -> CausalMask | None:
    """The mask with which tiles give what the model's own attention would. None where they would not, or not help."""
    query = operands[0]
    if isinstance(given, _LazyMask):
        mask = given.source.mask
        if mask is None or not _tiles_cover(own, module, operands, kwargs) or given.source.was_edited():
            return None
        # Padding on the left sees no key. Eager attention then averages all values, and the first token is predicted
        # from that.
        averages = own == "eager" and kwargs.get("s_aux") is None
        if averages and mask.is_token is not None and not mask.is_token[:, 0].all():
            return None
        return mask if (len(given), given.shape[2]) == (len(query), query.shape[2]) else None
    if given is not None or own != "sdpa" or not is_too_long(query) or not _tiles_cover(own, module, operands, kwargs):
        return None
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    return CausalMask() if is_causal else None


def _tiles_cover(own: str, module: nn.Module, operands: tuple[Tensor, ...], kwargs: dict[str, Any]) -> bool:
    query, key, value = operands
    if torch.compiler.is_compiling() or _torch.in_transform() or _torch.is_tracing():
        return False
    wants_weights = kwargs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", None))
    if wants_weights or kwargs.get("dropout") or kwargs.get("position_bias") is not None:
        return False
    if own == "sdpa" and (kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None):
        return False
    if any(type(tensor) is not Tensor or tensor.dim() != 4 or tensor.is_meta for tensor in operands):
        return False
    same_dtype = query.dtype == key.dtype == value.dtype or torch.is_autocast_enabled(query.device.type)
    same_tokens = (len(query), *query.shape[2:]) == (len(key), *key.shape[2:]) and key.shape[:3] == value.shape[:3]
    return same_dtype and same_tokens and query.shape[1] % key.shape[1] == 0


for _own in ("sdpa", "eager"):
    transformers.AttentionInterface.register(f"outgrow_{_own}", functools.partial(_attention, _own))
    transformers.AttentionMaskInterface.register(f"outgrow_{_own}", functools.partial(_mask, _own))
