"""Runs a model's repeated blocks again in backward, in place of keeping their activations.

The first run builds the graph as usual. When it ends, each activation that the graph has saved is dropped, and only its
checksum stays. When backward first asks for one of them, the block runs again (see `replay`), and what that run saves
takes their places, in order.

Gradients depend on nothing but the graph and its saved tensors. So where all checksums agree they are those of plain
PyTorch, whatever the block did in between, and where one differs backward raises. Comparing results would not do: a
layer that starts at zero returns zeros under any dropout mask.

All state belongs to one call. Calls may nest, interleave, and differ in whether they recompute.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from outgrow import _torch, comm
from outgrow._nested import tensors_in
from outgrow._torch import in_transform
from outgrow.activations.replay import NotReplayable, Replay, is_argument, save_outside
from outgrow.activations.saved import SavedShard, SavedTensor, checksum, hooks_allowed, is_plain
from outgrow.errors import OutgrowError
from outgrow.params.reruns import skipping
from outgrow.tensor import DTensor, taken_apart

# Attention on a GPU saves a seed of this size, which it leaves uninitialised unless there is dropout.
_LARGEST_KEPT_BYTES = 16
_PASSING_NODES = frozenset(f"{name}Backward0" for name in ("Add", "View", "UnsafeView", "ReshapeAlias", "ToCopy"))


def choose_blocks(module: nn.Module, prefix: str = "") -> dict[nn.Module, str]:
    """The blocks to recompute, with their names: the outermost members of lists and sequences that can run twice."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    blocks = {}
    for name, child in module.named_children():
        if listed and _is_block(child):
            blocks[child] = prefix + name
        else:
            blocks |= choose_blocks(child, f"{prefix}{name}.")
    return blocks


def _is_block(module: nn.Module) -> bool:
    layers = [layer for layer in module.modules() if layer is not module and next(layer.children(), None) is None]
    if not layers or isinstance(module, nn.ModuleList) or getattr(layers[0], "inplace", False):
        return False
    # TorchScript optimises after the first runs, and then saves other tensors.
    return not any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)


def recompute(
    block: nn.Module,
    name: str,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    distributed: bool = False,
) -> Any:
    """`forward(*args, **kwargs)`, which runs `block`, with its activations computed again in backward.

    A call that cannot be made twice saves its activations as any other code does. `name` is for the error if the second
    run differs from the first. With `distributed`, that error also stops the other ranks.
    """
    if not _can_recompute_here():
        return forward(*args, **kwargs)
    try:
        replay = Replay(block, args, kwargs)
    except NotReplayable:
        return forward(*args, **kwargs)
    return _first_run(block, name, forward, args, kwargs, replay, distributed)


def recompute_each(
    block: nn.Module, name: str, forward: Callable[..., Any], inputs: list[torch.Tensor], *, distributed: bool
) -> list[Any]:
    """`recompute` for each of `inputs`, of a block that keeps no state and draws no random numbers.

    All inputs are saved before the first call. So where this ends an outer block, its second run makes none of them.
    """
    if not _can_recompute_here():
        return [forward(x) for x in inputs]
    replays = [Replay(block, (x,), {}) for x in inputs]
    calls = zip(inputs, replays, strict=True)
    return [_first_run(block, name, forward, (x,), {}, replay, distributed) for x, replay in calls]


def _first_run(
    block: nn.Module,
    name: str,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    replay: Replay,
    distributed: bool,
) -> Any:
    slots = _Slots()
    first_node = _torch.sequence_nr()
    with saved_tensors_hooks(slots.pack, lambda saved: saved.unpack()), skipping(()) as layers:
        result = forward(*args, **kwargs)
    if replay.seal():
        unneeded = _unneeded_layers(block, layers, result, first_node)
        _Call(f"{name} ({type(block).__name__})", forward, replay, unneeded, distributed).take(slots.references, result)
    else:
        for slot in filter(None, (reference() for reference in slots.references)):
            slot.keep()
    return result


def _unneeded_layers(block: nn.Module, layers: list[Any], result: Any, first_node: int) -> set[int]:
    """The positions in `layers` of the nodes from which only sums, scalings and views lead to the block's result."""
    if not layers:
        return set()
    # A user's hook would see a skipped layer's zeros. Those of transformers collect nothing in a second run.
    inner = (module for module in block.modules() if module is not block)
    hooks = [
        hook for module in inner for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]
    if _torch.has_any_global_hook() or not all(
        str(getattr(h, "__module__", "")).startswith("transformers.") for h in hooks
    ):
        return set()
    is_needed: dict[Any, bool] = {}
    todo = [(tensor.grad_fn, False) for tensor in tensors_in(result)]
    while todo:
        node, needed = todo.pop()
        if node is None or node._sequence_nr() < first_node or is_needed.get(node) in (True, needed):
            continue
        is_needed[node] = needed
        inputs = [following for following, _ in node.next_functions]
        saves_nothing = node.name() in _PASSING_NODES or (node.name() == "MulBackward0" and None in inputs)
        todo += [(following, needed or not saves_nothing) for following in inputs]
    return {number for number, node in enumerate(layers) if is_needed.get(node) is False}


def _can_recompute_here() -> bool:
    """Transforms and tracers wrap or record tensors, and are over by the time that backward runs."""
    return torch.is_grad_enabled() and hooks_allowed() and not in_transform() and not _torch.is_tracing()


class _Slot(SavedTensor):
    """One tensor that the first run saved. It is either kept, or dropped with a `checksum` and refilled by `call`."""

    def __init__(self, tensor: torch.Tensor, *, is_weight: bool, is_argument: bool) -> None:
        super().__init__(tensor)
        self.is_weight = is_weight
        self.is_argument = is_argument  # of a recomputed call inside this one
        self.node = _torch.sequence_nr()  # equal for what one operator saves
        self.shape = tensor.shape if is_plain(tensor) else None
        self.call: _Call | None = None
        self.checksum: int | torch.Tensor | None = None
        self.is_filled = False
        self.recomputed: torch.Tensor | None = None
        self._restore: Callable[[], torch.Tensor] | None = None

    @property
    def can_be_dropped(self) -> bool:
        """Whether it is an activation, all of whose bits a second run must repeat."""
        if self.is_weight or self.shape is None or self.alias.nbytes <= _LARGEST_KEPT_BYTES:
            return False
        # The workspace of a recurrent layer is a run of bytes with uninitialised gaps.
        return not (self.alias.dtype == torch.uint8 and self.alias.dim() == 1)

    def keep(self) -> None:
        """Hands an activation to the hooks around the block, which may spill it."""
        if self.shape is not None and not self.is_weight:
            self._restore = save_outside(self.alias.data)
            self.drop_data()

    def unpack(self) -> torch.Tensor:
        self.check_version()
        # A kept tensor starts the second run too. Ranks then start it at the same point, whatever each has kept.
        if self.call is not None and not self.is_filled:
            self.call.refill()
        # A retained graph holds no activations either: its next backward runs the block once more.
        recomputed = self.recomputed
        self.recomputed = None
        self.is_filled = False
        if recomputed is not None:
            return recomputed
        return self.alias if self._restore is None else self._restore()


class _Slots:
    """What a first run saves, in order. The graph owns the slots, and frees each once backward has passed it."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[_Slot]] = []

    def pack(self, tensor: torch.Tensor) -> SavedTensor:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        parts = taken_apart(tensor) if isinstance(tensor, DTensor) else None
        slot = _Slot(tensor if parts is None else parts[1], is_weight=is_weight, is_argument=is_argument(tensor))
        self.references.append(weakref.ref(slot))
        return slot if parts is None else SavedShard(parts[0], slot, parts[2])


class _AllSaved(Exception):
    """Ends a second run that has nothing more to save."""


class _Differs(Exception):
    """Says how a second run differs from the first."""


class _Call:
    """One call of a block, from the end of its first run until its graph is freed."""

    def __init__(
        self, name: str, forward: Callable[..., Any], replay: Replay, unneeded: set[int], distributed: bool
    ) -> None:
        self._name = name
        self._forward = forward
        self._replay = replay
        self._unneeded = unneeded  # the layers that a second run skips
        self._distributed = distributed
        self._slots: list[weakref.ref[_Slot]] = []
        self._stops_early = False

    def take(self, references: list[weakref.ref[_Slot]], result: Any) -> None:
        """Drops the first run's activations. Until now they could still change: some operators fill what they saved."""
        self._slots = references
        slots = [slot for reference in references if (slot := reference()) is not None]
        # A product saves its operands first, as does a recomputed call, so a block's last one need not run again.
        last = [slot for slot in slots if slot.node == slots[-1].node]
        self._stops_early = any(slot.is_weight for slot in last) or (bool(last) and last[-1].is_argument)
        # What the block returns stays in memory anyway, and its caller may edit it through `.data`.
        returned = {tensor.untyped_storage()._cdata for tensor in tensors_in(result) if is_plain(tensor)}
        dropped = []
        for slot in slots:
            slot.call = self
            if slot.can_be_dropped and slot.alias.untyped_storage()._cdata not in returned:
                dropped.append(slot)
            else:
                slot.keep()
        for slot, value in zip(dropped, _checksums([slot.alias for slot in dropped]), strict=True):
            slot.checksum = value
            slot.drop_data()

    def refill(self) -> None:
        """Runs the block again, and gives each slot that is still alive its tensor."""
        try:
            if self._unneeded:
                # A result can also be used in ways that the graph does not show, as through `detach()`.
                with contextlib.suppress(_Differs):
                    return self._refill()
                self._unneeded = set()
            self._refill()
        except _Differs as difference:
            raise self._error(str(difference)) from difference.__cause__

    def _refill(self) -> None:
        saved = self._run_again()
        if len(saved) != len(self._slots):
            raise _Differs(f"saved {len(saved)} tensors in place of {len(self._slots)}")
        alive = [(slot, new) for reference, new in zip(self._slots, saved, strict=True) if (slot := reference())]
        dropped = {slot: new for slot, new in alive if slot.checksum is not None}
        for slot, new in dropped.items():
            if not is_plain(new) or (new.dtype, new.shape) != (slot.alias.dtype, slot.shape):
                raise _Differs(f"saved another tensor in place of a {slot.alias.dtype} {tuple(slot.shape or ())}")
        if _any_differ([slot.checksum for slot in dropped], _checksums(list(dropped.values()))):
            raise _Differs("computed other values")
        for slot, _ in alive:
            slot.recomputed = dropped.get(slot)
            slot.is_filled = True

    def _run_again(self) -> list[torch.Tensor]:
        saved: list[torch.Tensor] = []

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            parts = taken_apart(tensor) if isinstance(tensor, DTensor) else None
            saved.append((tensor if parts is None else parts[1]).detach())
            if self._stops_early and len(saved) >= len(self._slots):
                raise _AllSaved
            return tensor.detach()

        with self._replay.rewound() as (args, kwargs), skipping(self._unneeded):
            try:
                with contextlib.suppress(_AllSaved), saved_tensors_hooks(pack, lambda tensor: tensor):
                    self._forward(*args, **kwargs)
            except (OutgrowError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise _Differs(f"raised {error!r}") from error
        # The second graph holds `pack`, and may outlive this call in a list that a hook fills.
        result = saved[: len(self._slots)] if self._stops_early else saved.copy()
        saved.clear()
        return result

    def _error(self, difference: str) -> OutgrowError:
        error = OutgrowError(
            f"The block {self._name} does not repeat itself: run again in backward, it {difference}, so its gradients "
            "would be wrong. It depends on something that has changed since forward (a global variable or generator, "
            "its input or a weight), or on an operator that is not deterministic. Keep such state in the block or its "
            "arguments, or pass activations='spill' (--activations spill), which runs each block once."
        )
        if self._distributed:
            comm.abort(error)
        return error


def _checksums(tensors: list[torch.Tensor]) -> list[int | torch.Tensor]:
    """The checksum of each. Several layers often save the same input, which is read once."""
    views = [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    by_view = {view: checksum(tensor) for view, tensor in dict(zip(views, tensors, strict=True)).items()}
    return [by_view[view] for view in views]


def _any_differ(first: list[Any], second: list[Any]) -> bool:
    """Compares checksums, and waits for a GPU once, not for each."""
    differences = [old != new for old, new in zip(first, second, strict=True)]
    on_device = [difference for difference in differences if isinstance(difference, torch.Tensor)]
    if any(difference is True for difference in differences):
        return True
    return bool(on_device) and bool(torch.stack([each.to(on_device[0].device) for each in on_device]).any())
