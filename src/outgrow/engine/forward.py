"""What happens around a call into a prepared model: casts, saved activations, and telling the store.

Any module can be the way in: a loss may call the backbone, and `generate` the encoder. So every module's `forward` is
wrapped, and the outermost call does the work. A model that needs none of it is not wrapped at all.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from typing import Any

import torch
from torch import nn

from outgrow._nested import lent, tensors_in
from outgrow.activations import recompute
from outgrow.activations.spill import Activations
from outgrow.devices.upcast import upcast_slow_kernels
from outgrow.errors import OutgrowError
from outgrow.fused import fuse_modules, use_native_operators
from outgrow.fused.stand_in import StandIn
from outgrow.memory import MIB, Store, reuse_tensor_memory
from outgrow.parallel.team import Team
from outgrow.params import HALF, new_key
from outgrow.precision.casts import cast, converter

_ROOMY_BYTES = 64 * MIB
# Nothing else holds them for a frozen model that is not wrapped.
_tokens: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()


class ForwardContext:
    """`dtype` and `device`, where not None, are what inputs are converted to."""

    def __init__(
        self, store: Store, activations: str, dtype: torch.dtype | None, device: torch.device | None, team: Team | None
    ) -> None:
        self.team = team
        self.store, self.activations, self.dtype, self.device = store, activations, dtype, device
        self.inside = threading.local()
        self.stepped = self._storing = False
        self._saved = Activations(store)
        self._heap = reuse_tensor_memory() if store.device.type == "cpu" else None
        self._native: object = None
        self._widened = upcast_slow_kernels(dtype) if dtype in HALF and store.device.type == "cpu" else None

    def __deepcopy__(self, memo: dict[int, Any]) -> ForwardContext:
        return ForwardContext(self.store, self.activations, self.dtype, self.device, self.team)

    def __reduce__(self) -> Any:
        raise OutgrowError("A prepared model cannot be pickled. Use og.export(), or save its state_dict().")

    def install(self, model: nn.Module) -> None:
        if self.store.device.type == "cpu":
            fuse_modules(model)
            self._native = use_native_operators(model)
        _tokens[model] = self._heap, self._native
        if self.activations == "keep" and not any((self.store.spills, self.dtype, self.device, self.team)):
            return
        blocks = set(recompute.choose_blocks(model)) if self.activations == "recompute" else set()
        for module in model.modules():
            if type(module).forward is not nn.Module.forward and not isinstance(module, torch.jit.ScriptModule):
                weights = [p.dtype for p in module.parameters() if p.is_floating_point()]
                in_fp32 = self.dtype in HALF and set(weights) == {torch.float32}
                vars(module)["forward"] = _Forward(module, self, in_fp32=in_fp32, recomputed=module in blocks)

    def run(self, entry: _Forward, args: tuple[Any, ...], kwargs: dict[str, Any], *, again: bool) -> Any:
        """`again` is for a checkpoint's second run, in backward."""
        with contextlib.ExitStack() as stack:
            if self.store.spills and not again:
                self._announce(entry.key, (args, kwargs))
                if torch.is_grad_enabled() and self._should_store_activations():
                    stack.enter_context(self._saved.storing())
            if self.dtype is not None or self.device is not None:
                convert = converter(torch.float32 if entry.in_fp32 else self.dtype, self.device)
                args, kwargs = stack.enter_context(lent(convert, (args, kwargs)))
            if self.dtype in HALF:
                stack.enter_context(torch.autocast(self.store.device.type, self.dtype))
            if self.team is not None:
                self.team.check_same_batch((args, kwargs))
                stack.enter_context(self.team.random_stream(self.store.device))
            self.inside.value = True
            try:
                result = entry.call(args, kwargs)
            finally:
                self.inside.value = False
            result = cast(result, torch.float32) if self.dtype in HALF else result
            for budget in self.store.budgets:
                budget.check_peak()
            return result if self.team is None else self.team.hand_out(result)

    def _announce(self, key: int, inputs: Any) -> None:
        store, training = self.store, torch.is_grad_enabled()
        graph_alive = store.usage(None, "activations") > 0
        for budget in store.budgets:
            if not graph_alive:
                budget.end_survey()
            tensors = [tensor for tensor in tensors_in(inputs) if not tensor.is_nested]
            longest = max((size for tensor in tensors for size in tensor.shape), default=0)
            budget.expect((key, training), (sum(tensor.numel() for tensor in tensors), longest))
        # The first call after a step also does the deferred updates, so its order is a different one.
        store.begin((key, training, self.stepped, graph_alive))
        self.stepped = False

    def _should_store_activations(self) -> bool:
        store = self.store
        if self.activations in ("keep", "spill"):
            return self.activations == "spill"
        unknown = not self._saved.most_bytes or any(budget.surveying for budget in store.budgets)
        tight = store.has_evicted or store.spare_bytes < 2 * self._saved.most_bytes + _ROOMY_BYTES
        stored, self._storing = self._storing, unknown or tight
        if stored and not self._storing:
            store.drop_idle_buffers()
        return self._storing


class _Forward(StandIn):
    """Stands in for one module's `forward`."""

    def __init__(self, module: nn.Module, scope: ForwardContext, *, in_fp32: bool, recomputed: bool) -> None:
        inner = module.forward
        self.__wrapped__ = inner.__wrapped__ if isinstance(inner, _Forward) else inner
        self.module, self.scope, self.in_fp32, self.recomputed = module, scope, in_fp32, recomputed
        self.key = new_key()
        self._was_outermost = False

    def __deepcopy__(self, memo: dict[int, Any]) -> _Forward:
        twin = memo[id(self)] = object.__new__(_Forward)
        vars(twin).update(copy.deepcopy(vars(self), memo), key=new_key())
        return twin

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.scope.inside, "value", False):
            self._was_outermost = False
            return self.call(args, kwargs)
        again = torch._C._current_graph_task_id() != -1
        if again and not self._was_outermost:
            return self.call(args, kwargs)
        self._was_outermost = True
        return self.scope.run(self, args, kwargs, again=again)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as stack:
            if self.in_fp32:
                args, kwargs = stack.enter_context(lent(converter(torch.float32), (args, kwargs)))
                stack.enter_context(torch.autocast(self.scope.store.device.type, enabled=False))
            if any(budget.surveying for budget in self.scope.store.budgets):
                self.scope.store.settle()
            if self.recomputed:
                return recompute.recomputed(self.module, self.__wrapped__, args, kwargs)
            return self.__wrapped__(*args, **kwargs)
