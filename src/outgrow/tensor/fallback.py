"""Any operator, by running it on whole tensors on every rank."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor

from outgrow import _torch
from outgrow._torch import pytree
from outgrow.errors import InputError
from outgrow.tensor.call import Args, Kwargs, OpCall, substitute
from outgrow.tensor.dtensor import DTensor, become, wrap
from outgrow.tensor.execute import store
from outgrow.tensor.move import move, move_to_new, same_random_numbers
from outgrow.tensor.spec import Spec, require_present
from outgrow.tensor.state import State
from outgrow.tensor.tracing import allow_fallback


class Fallback:
    """Results are split again like the first sharded operand, so one operator does not replicate all that follows."""

    def __init__(self, call: OpCall) -> None:
        self.op, self.schema, self.names, self.mesh = call.op, call.schema, call.names, call.mesh
        self.model = next((spec for spec in call.specs if spec.axes), call.specs[0])
        self.written = call.written
        self.gathers = any(spec.axes or spec.partial for spec in call.specs)
        self.random_axes = call.mesh.axes if torch.Tag.nondeterministic_seeded in call.op.tags else ()

    def __call__(self, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> Any:
        if self.gathers:
            allow_fallback(str(self.op))
        gathered: dict[int, Tensor] = {}
        for x in tensors:
            if id(x) not in gathered:
                gathered[id(x)] = self._whole(x, copy=any(tensors[i] is x for i in self.written))
        wholes = [gathered[id(x)] for x in tensors]
        args, kwargs = substitute(args, kwargs, wholes)
        generator = self.schema.bind(args, kwargs).get("generator") if self.random_axes else None
        with lazy_signs(), same_random_numbers(self.mesh, self.random_axes, wholes[0].device, generator):
            result = self.op(*args, **kwargs)
        for i in self.written:
            self._write(tensors[i], wholes[i])
        written = {id(wholes[i]): tensors[i] for i in self.written}
        if self.op is torch.ops.aten._pack_padded_sequence.default:
            return self._share(result[0]), result[1]  # Recurrent layers read the batch sizes straight from memory.
        return pytree.tree_map_only(Tensor, lambda t: written[id(t)] if id(t) in written else self._share(t), result)

    def _whole(self, x: Tensor, copy: bool) -> Tensor:
        if not isinstance(x, DTensor):
            return x
        spec = x._state.spec
        require_present(spec, str(self.op))
        whole = move(x._state.read(), spec, spec.whole())
        # Some kernels count on the strides that their callers saw, and random ones fill memory in its own order.
        if copy or whole.stride() != spec.dense().stride:
            return torch.empty_strided(spec.shape, spec.dense().stride, dtype=spec.dtype, device=x.device).copy_(whole)
        return whole

    def _write(self, x: Tensor, whole: Tensor) -> None:
        if not isinstance(x, DTensor):
            return
        if x.shape == whole.shape:
            store(x, whole, x._state.spec.whole())
        elif x._state.parent is None or not x.numel():
            resized = self._share(whole)
            assert isinstance(resized, DTensor)
            become(x, resized)
        else:
            raise InputError(f"{self.op}: cannot resize a view of a distributed tensor. Give it the result's shape.")

    def _share(self, whole: Tensor) -> Tensor:
        if whole.layout != torch.strided or whole.is_quantized or whole.is_nested:
            return whole
        spec = Spec.of(whole, self.mesh)
        model = zip(self.model.shape, self.model.cuts, strict=True)
        cuts = [cut if size == own else () for own, (size, cut) in zip(spec.shape, model, strict=False)]
        target = spec.placed(
            cuts + [()] * (spec.ndim - len(cuts)) if self.model.mesh == self.mesh else spec.cuts
        ).dense()
        with lazy_signs():
            return wrap(State(target, move_to_new(whole.resolve_conj().resolve_neg(), spec, target)), whole.device)


@contextlib.contextmanager
def lazy_signs() -> Iterator[None]:
    """Kernels conjugate and negate lazily, which needs dispatch keys that are off inside `__torch_dispatch__`."""
    with contextlib.ExitStack() as stack:
        for key in (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor):
            stack.enter_context(_torch.SetExcludeDispatchKeyGuard(key, False))
        yield
