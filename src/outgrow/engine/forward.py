"""What happens around a call into a prepared model: autocast, saved activations, and telling the store.

Any module can be the way in: a loss may call the backbone, and `generate` the encoder. So every module's `forward` is
wrapped, and the outermost call does the work. A model that needs none of it is not wrapped at all.

The wrapper of an inner module decides how that runs: in its turn, recomputed, in tiles of tokens, or expert by expert.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from outgrow._nested import mapped_arguments, tensors_in
from outgrow._torch import disable_dynamo, in_backward, in_transform
from outgrow.activations.recompute import choose_blocks, recompute
from outgrow.activations.spill import ActivationStore
from outgrow.activations.tiles import in_tiles, tile_rows
from outgrow.activations.turns import running_micro_batch
from outgrow.errors import OutgrowError
from outgrow.fused.stand_in import StandIn
from outgrow.fused.tokenwise import is_tokenwise
from outgrow.memory import MIB, Store
from outgrow.parallel import ParallelState
from outgrow.params import HALF, computing_in_16_bits, new_key
from outgrow.params.experts import is_stack_of_experts, stream_experts
from outgrow.precision.casts import cast, converter
from outgrow.precision.promotion import PromoteDtypes

_ROOMY_BYTES = 64 * MIB
# The contexts whose outermost call is under way, in this thread.
_entered: ContextVar[frozenset[ForwardContext]] = ContextVar("entered", default=frozenset())
# Inside a tile nothing is tiled again, and no micro-batch waits for the others.
_in_tile = ContextVar("in_tile", default=False)


class ForwardContext:
    """The setting in which one model's forward runs.

    `dtype` is what it computes in, or None for a model that came in fp32 and stays so. Inputs are moved to `device`,
    unless that is None. `patches` is held so that a deep copy of the model keeps its own in place. With
    "recompute", the blocks that `kept_blocks` names run only once.
    """

    def __init__(
        self,
        store: Store,
        activations: str,
        dtype: torch.dtype | None,
        device: torch.device | None,
        parallel: ParallelState | None,
        patches: object,
        kept_blocks: Collection[str] = (),
    ) -> None:
        self.store = store
        self.activations = activations
        self.dtype = dtype
        self.device = device
        self.parallel = parallel
        self.kept_blocks = kept_blocks
        # Tiles cost a second run, which only pays where memory is short.
        self.tiles = activations in ("spill", "recompute") or (activations == "auto" and store.spills)
        self._patches = patches
        self._saved = ActivationStore(store)
        self._stepped = False  # whether an optimizer has stepped since the last call
        self._storing = False  # whether the last call sent its saved activations to the store
        self._promotes = False  # whether a 16-bit call has ever had inputs of another floating dtype

    def __deepcopy__(self, memo: dict[int, Any]) -> ForwardContext:
        patches = copy.deepcopy(self._patches, memo)
        return ForwardContext(
            self.store, self.activations, self.dtype, self.device, self.parallel, patches, self.kept_blocks
        )

    def __reduce__(self) -> Any:
        raise OutgrowError(
            "A prepared model cannot be pickled. Use og.export(), save its state_dict(), or og.release() it first."
        )

    def after_step(self) -> None:
        self._stepped = True

    def install(self, model: nn.Module, undo: ExitStack) -> None:
        """Wraps each module's `forward`, until `undo` is closed."""
        if self.activations == "keep" and not any((self.store.spills, self.dtype, self.device, self.parallel)):
            return
        blocks = choose_blocks(model) if self.activations == "recompute" else {}
        blocks = {block: name for block, name in blocks.items() if name not in self.kept_blocks}
        for module in model.modules():
            if type(module).forward is nn.Module.forward or isinstance(module, torch.jit.ScriptModule):
                continue
            dtypes = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
            in_fp32 = self.dtype in HALF and dtypes == {torch.float32}
            wrapper = _Forward(module, self, in_fp32=in_fp32, block_name=blocks.get(module))
            vars(module)["forward"] = wrapper
            undo.callback(_unwrap, weakref.ref(wrapper))

    def run(self, entry: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An outermost call. In backward it is a checkpoint's second run."""
        with ExitStack() as stack:
            if self.store.spills and not in_backward():
                in_turns = running_micro_batch(self.store) is not None
                if not in_turns:  # a wave announces itself, once for all of its micro-batches
                    self._announce(entry.key, (args, kwargs))
                if torch.is_grad_enabled() and self._should_store_activations(in_turns=in_turns):
                    stack.enter_context(self._saved.storing())
            # A 16-bit model's inputs keep their bits: autocast rounds each where it has to.
            input_dtype = None if self.dtype in HALF else self.dtype
            if input_dtype is not None or self.device is not None:
                args, kwargs = stack.enter_context(
                    mapped_arguments(converter(input_dtype, self.device), (args, kwargs))
                )
            if self.parallel is not None:
                self.parallel.check_same_batch((args, kwargs))
                stack.enter_context(self.parallel.random_stream(self.store.device))
            stack.callback(_entered.reset, _entered.set(_entered.get() | {self}))
            result = self._call_in_16_bits(entry, args, kwargs) if self.dtype in HALF else entry.call(args, kwargs)
            for budget in self.store.budgets:
                budget.check_peak()
            return result if self.parallel is None else self.parallel.finish_forward(result)

    def _call_in_16_bits(self, entry: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        promotes = any(tensor.is_floating_point() and tensor.dtype != self.dtype for tensor in inputs)
        self._promotes |= promotes
        with torch.autocast(self.store.device.type, self.dtype), computing_in_16_bits():
            if promotes:
                with PromoteDtypes() as mode:
                    result = entry.call(args, kwargs)
                mode.cover_backward(inputs, result)
            else:
                result = entry.call(args, kwargs)
            return cast(result, torch.float32)

    def _announce(self, key: int, inputs: Any) -> None:
        """Tells the budgets how large this call is, and the store which earlier call it will resemble."""
        store = self.store
        training = torch.is_grad_enabled()
        graph_alive = store.usage(None, "activations") > 0
        for budget in store.budgets:
            if not graph_alive:
                budget.end_profiling()
            tensors = [tensor for tensor in tensors_in(inputs) if not tensor.is_nested]
            numel = sum(tensor.numel() for tensor in tensors)
            longest = max((size for tensor in tensors for size in tensor.shape), default=0)
            budget.expect((key, training), (numel, longest))
        # The first call after a step also does the deferred updates, so its order is a different one.
        store.begin((key, training, self._stepped, graph_alive))
        self._stepped = False

    def _should_store_activations(self, *, in_turns: bool) -> bool:
        """With "auto", saved activations go to the store until it is known that memory has room for them."""
        store = self.store
        if self.activations in ("keep", "spill"):
            return self.activations == "spill"
        unknown = in_turns or not self._saved.most_bytes or any(budget.profiling for budget in store.budgets)
        tight = store.has_evicted or store.spare_bytes < 2 * self._saved.most_bytes + _ROOMY_BYTES
        if self._storing and not (unknown or tight):
            store.drop_idle_buffers()
        self._storing = unknown or tight
        return self._storing


class _Forward(StandIn):
    """Stands in for one module's `forward`. A module `in_fp32` is one whose weights are all in `keep_fp32`."""

    def __init__(self, module: nn.Module, context: ForwardContext, *, in_fp32: bool, block_name: str | None) -> None:
        inner = module.forward
        self.__wrapped__ = inner.__wrapped__ if isinstance(inner, _Forward) else inner
        self.module = module
        self.context = context
        self.in_fp32 = in_fp32
        self.block_name = block_name  # None unless it is recomputed
        self.has_experts = is_stack_of_experts(module) and self._runs_own_code
        self.key = new_key()
        self._was_outermost = False  # in its last call, which a checkpoint may repeat in backward

    def __deepcopy__(self, memo: dict[int, Any]) -> _Forward:
        twin = memo[id(self)] = object.__new__(_Forward)
        vars(twin).update(copy.deepcopy(vars(self), memo), key=new_key())
        return twin

    @disable_dynamo  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.context in _entered.get():
            self._was_outermost = False
            return self.call(args, kwargs)
        if in_backward() and not self._was_outermost:  # the second run of a checkpoint inside the model
            return self.call(args, kwargs)
        self._was_outermost = True
        return self.context.run(self, args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Waits for the micro-batch's turn, if it takes turns. Then runs the module in tiles, recomputed or whole."""
        store = self.context.store
        block_name = self.block_name
        if not _in_tile.get() and (batch := running_micro_batch(store)) is not None:
            block_name = batch.enter(self.module, (args, kwargs), block_name)
        with ExitStack() as stack:
            if self.in_fp32:
                args, kwargs = stack.enter_context(mapped_arguments(converter(torch.float32), (args, kwargs)))
                stack.enter_context(torch.autocast(store.device.type, enabled=False))
            if any(budget.profiling for budget in store.budgets):
                store.settle()
            distributed = self.context.parallel is not None
            if self.context.tiles and len(args) == 1 and not kwargs and (rows := self._tile_rows(args[0])):
                name = block_name or "in tiles"
                return in_tiles(self.module, name, self._forward_tile, args[0], rows, distributed=distributed)
            if block_name is not None:
                return recompute(self.module, block_name, self._forward, args, kwargs, distributed=distributed)
            return self._forward(*args, **kwargs)

    @property
    def _runs_own_code(self) -> bool:
        """False if another library has replaced the module's `forward`, with one that may do more."""
        inner = self.__wrapped__
        return isinstance(inner, StandIn) or getattr(inner, "__func__", None) is type(self.module).forward

    def _tile_rows(self, x: Any) -> int | None:
        module = self.module
        if (rows := tile_rows(module, x)) is None or _in_tile.get() or in_transform():
            return None
        is_fused_norm = isinstance(self.__wrapped__, StandIn) and not module._modules  # it saves only its input anyway
        return rows if self._runs_own_code and not is_fused_norm and is_tokenwise(module) else None

    def _forward_tile(self, tile: torch.Tensor) -> Any:
        token = _in_tile.set(True)
        try:
            return self._forward(tile)
        finally:
            _in_tile.reset(token)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_experts:
            result = stream_experts(self.module, args, kwargs, short_of_memory=self.context.tiles)
            if result is not NotImplemented:
                return result
        if self.context._promotes and in_backward():  # the second run of a user's checkpoint
            with PromoteDtypes():
                return self.__wrapped__(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


def _unwrap(reference: weakref.ref[_Forward]) -> None:
    wrapper = reference()
    if wrapper is None:
        return
    module = wrapper.module
    is_outermost = vars(module).get("forward") is wrapper
    if not is_outermost:
        # Another library has wrapped it since, and goes on calling it.
        wrapper.__class__ = _PassThrough  # type: ignore[assignment]
        wrapper.__dict__ = {"__wrapped__": wrapper.__wrapped__}
    elif wrapper.__wrapped__ == type(module).forward.__get__(module):
        del vars(module)["forward"]
    else:
        vars(module)["forward"] = wrapper.__wrapped__


class _PassThrough(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
