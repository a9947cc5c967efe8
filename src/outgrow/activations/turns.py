"""Runs micro-batches through a model in lock-step, so that each weight is fetched once for all of them.

Each micro-batch runs the user's code in a greenlet of its own: a call stack that can be suspended anywhere. It waits in
front of every *stop*, which is a repeated block of the model, or a part of one where the block would not fit in the
memory that the store has for weights (its *cache*). When all are waiting, those at the earliest stop take their turns
at it. One backward pass over the sum of their losses then keeps the same order by itself, since autograd runs the
newest nodes first.

A linear layer, an embedding or a loss whose weight is too large to stay cached takes no turns. It runs once, on the
rows of all micro-batches together.

Greenlets share a thread, so PyTorch's thread-local modes are swapped at every switch.
"""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from greenlet import greenlet
from torch import Tensor, nn

from outgrow import _torch
from outgrow._nested import tensors_in
from outgrow.activations.modes import Modes
from outgrow.activations.recompute import choose_blocks
from outgrow.activations.saved import hooks_allowed, hooks_in_force
from outgrow.activations.spill import ActivationStore
from outgrow.activations.streams import RandomStream
from outgrow.memory import Store
from outgrow.params import Slabs, whole_source
from outgrow.params.experts import is_stack_of_experts
from outgrow.params.lookahead import UpdateLookahead
from outgrow.params.turns import GatheredWeights, ModuleTurn, RowFunction, row_batcher
from outgrow.tensor import DTensor, piece

_running: contextvars.ContextVar[MicroBatch | None] = contextvars.ContextVar("running", default=None)


def running_micro_batch(store: Store) -> MicroBatch | None:
    """The micro-batch that this code runs for, if it takes turns with others at the weights of `store`."""
    batch = _running.get()
    return batch if batch is not None and batch.wave.store is store and not _torch.in_backward() else None


def stored_weight(parameter: Tensor) -> Slabs | None:
    return whole_source(piece(parameter) if isinstance(parameter, DTensor) else parameter)


@dataclass(frozen=True)
class Stop:
    """A module in front of which the micro-batches wait for each other."""

    name: str
    position: int  # in the model's definition, which is the order that stragglers catch up in
    cached: bool  # whether its weights and their gradients fit in the cache
    is_leaf: bool


class BlockRoute:
    """The stops of `model`: its blocks, or their largest parts whose `turn_bytes` fit in `cache_bytes`.

    The blocks that `kept_blocks` names are never recomputed.
    """

    def __init__(
        self, model: nn.Module, cache_bytes: float, turn_bytes: Mapping[Tensor, int], kept_blocks: Collection[str] = ()
    ) -> None:
        self.stops: dict[nn.Module, Stop] = {}
        self.blocks = choose_blocks(model)
        self.kept = {part for block, name in self.blocks.items() if name in kept_blocks for part in block.modules()}
        self.weights = {weight for p in model.parameters() if (weight := stored_weight(p)) is not None}
        self._cache_bytes = cache_bytes
        self._turn_bytes = turn_bytes
        self._add_stops(model, "")
        # Inside a stop nobody waits, or a block would add up in another order when it is not recomputed.
        inside = (p for module, stop in self.stops.items() if not stop.is_leaf for p in module.parameters())
        self.weights -= {stored_weight(parameter) for parameter in inside}
        self._weights_at = {
            stop: [weight for p in module.parameters() if (weight := stored_weight(p)) is not None]
            for module, stop in self.stops.items()
        }

    @property
    def splits_blocks(self) -> bool:
        return any(block not in self.stops for block in self.blocks)

    def _add_stops(self, module: nn.Module, name: str) -> None:
        is_leaf = not any(next(child.parameters(), None) is not None for child in module.children())
        nbytes = sum(self._turn_bytes[parameter] for parameter in module.parameters())
        holds_blocks = any(inner in self.blocks for inner in module.modules() if inner is not module)
        is_callable = type(module).forward is not nn.Module.forward
        fits = nbytes <= self._cache_bytes
        if is_callable and (is_leaf or (fits and name and not holds_blocks)):
            if nbytes or module in self.blocks:
                # Linear layers and experts can do without the cache, and an embedding always does better without.
                streams = isinstance(module, nn.Linear) or is_stack_of_experts(module)
                cached = not isinstance(module, nn.Embedding) and (fits or not streams)
                self.stops.setdefault(module, Stop(name, len(self.stops), cached, is_leaf))
            return
        for child_name, child in module.named_children():
            self._add_stops(child, f"{name}.{child_name}".lstrip("."))

    def lookahead(self, key: Hashable, turns: int) -> UpdateLookahead:
        """For the turns at what `key` names. A weight that is not cached is updated between its own products."""
        if not (isinstance(key, Stop) and key.cached):
            return UpdateLookahead([], [], turns)
        later = itertools.islice(self._weights_at, key.position + 1, None)
        cached = itertools.takewhile(lambda stop: stop.cached, later)
        return UpdateLookahead(self._weights_at[key], (w for stop in cached for w in self._weights_at[stop]), turns)

    @contextlib.contextmanager
    def marking_weights(self) -> Iterator[None]:
        """Tells each cached weight its stop, for a forward and backward pass. One that two stops share has none."""
        gathered = GatheredWeights()
        users = Counter(weight for own in self._weights_at.values() for weight in set(own))
        try:
            for stop, own in self._weights_at.items():
                turn = ModuleTurn(gathered) if stop.cached else None
                for weight in own:
                    weight.turn = turn if users[weight] == 1 else None
            yield
        finally:
            for weight in users:
                weight.turn = None
            gathered.slabs.clear()


@dataclass(eq=False)
class _Rows:
    """A micro-batch's operands for a function that runs on the rows of several."""

    operands: Sequence[Tensor]
    nbytes: int
    partners: list[_Rows] = field(default_factory=list)  # all that go into the same call, this one included
    result: Tensor | None = None


class MicroBatch:
    """One call of `compute_loss`, which can be suspended. It is also the `RowBatcher` of the layers that it calls."""

    def __init__(self, wave: Wave, index: int, compute_loss: Callable[[], Tensor], stream: RandomStream) -> None:
        self.wave = wave
        self.index = index
        self.loss: Tensor | None = None
        self.waiting_bytes = 0  # about the size of its input to the first stop
        self.waits_for: Hashable = None
        # How often it has passed what it waits for, and where that lies in the model. The lowest goes first.
        self.progress: tuple[int, float] = (0, -1)
        self.rows: _Rows | None = None
        self._visits: Counter[Hashable] = Counter()
        self._stream = stream
        self._modes = wave.modes
        self._greenlet = greenlet(lambda: self._run(compute_loss))
        self._greenlet.gr_context = contextvars.copy_context()

    def _run(self, compute_loss: Callable[[], Tensor]) -> None:
        _running.set(self)
        row_batcher.set(self)
        self.loss = compute_loss()

    @property
    def finished(self) -> bool:
        return bool(self._greenlet.dead)

    def resume(self, *, abort: bool = False) -> None:
        """Runs it up to its next stop or its end. With `abort`, unwinds it."""
        self._modes.restore()
        try:
            with self._stream.active():
                if abort:
                    self._greenlet.throw()
                else:
                    self._greenlet.switch()
                self._modes = Modes(self.wave.store.device)
        finally:
            self.wave.modes.restore()
            torch.clear_autocast_cache()  # or two micro-batches would share a weight's cast, and its node

    def enter(self, module: nn.Module, inputs: Any, block_name: str | None) -> str | None:
        """Called in front of every module. At a stop it returns only when this micro-batch's turn has come.

        `block_name` is the name under which the module would be recomputed, if any, and so is the result.
        """
        wave = self.wave
        wave.on_module(module, self.index)
        if (stop := wave.route.stops.get(module)) is None:
            return None if module in wave.route.blocks else block_name  # such a block has stops inside
        if _can_switch():
            self.waiting_bytes = self.waiting_bytes or _activation_bytes(module, inputs)
            self._wait(stop, stop.position)
        return stop.name if wave.recomputes and not stop.is_leaf and module not in wave.route.kept else None

    def _wait(self, key: Hashable, position: float) -> None:
        """Hands control to the wave, which resumes together all micro-batches that wait for `key`."""
        self.waits_for = key
        self.progress = (self._visits[key], position)
        self._visits[key] += 1
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch()

    def takes(self, weight: Slabs) -> bool:
        # A checkpoint's second run would be on this micro-batch's rows alone, and would save other tensors.
        hooks = hooks_in_force()
        in_checkpoint = hooks is not None and not isinstance(getattr(hooks[0], "__self__", None), ActivationStore)
        return weight in self.wave.route.weights and _can_switch() and not in_checkpoint

    def run(self, key: Hashable, function: RowFunction, rows: Sequence[Tensor], row_bytes: int) -> Tensor:
        own = self.rows = _Rows(rows, len(rows[0]) * row_bytes + sum(operand.nbytes for operand in rows))
        kinds = tuple((operand.dtype, operand.shape[1:], operand.requires_grad) for operand in rows)
        self._wait((key, kinds, torch.is_grad_enabled()), self.progress[1] + 0.5)
        self.rows = None
        partners = own.partners
        own.partners = []
        if len(partners) == 1:
            return function(*rows)
        if own.result is None:
            together = [torch.cat(operands) for operands in zip(*(each.operands for each in partners), strict=True)]
            results = function(*together).split([len(each.operands[0]) for each in partners])
            for each, result in zip(partners, results, strict=True):
                each.result = result
        assert own.result is not None
        result = own.result.clone()  # memory of its own, which the caller may change in place
        own.result = None
        own.operands = ()
        if result.grad_fn is not None:
            self.wave.shortcuts[result.grad_fn] = [operand.grad_fn for operand in rows]
        return result


def _can_switch() -> bool:
    """False within modes that `Modes` cannot swap. The micro-batch then goes on, and meets the others later."""
    exotic = torch.is_inference_mode_enabled() or _torch.in_transform() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return hooks_allowed() and not exotic and not _torch.in_backward()


def _activation_bytes(module: nn.Module, inputs: Any) -> int:
    tensors = [tensor for tensor in tensors_in(inputs) if not tensor.is_nested]
    if isinstance(module, nn.Embedding):
        return sum(tensor.numel() for tensor in tensors) * module.embedding_dim * module.weight.dtype.itemsize
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors)


class Wave:
    """Micro-batches that go through the model together.

    `rows_bytes` bounds one call on the rows of several. `on_module(module, index)` sees every call of a module, and
    `on_switch()` each suspension of the first micro-batch. `gather` gives a value of each rank that must keep in step.
    """

    def __init__(
        self,
        route: BlockRoute,
        store: Store,
        rows_bytes: float,
        on_module: Callable[[nn.Module, int], None],
        on_switch: Callable[[], None],
        gather: Callable[[Any], list[Any]],
    ) -> None:
        self.route = route
        self.store = store
        self.on_module = on_module
        self.batches: list[MicroBatch] = []
        self.recomputes = True  # whether a stop's activations are computed again in backward
        self.modes = Modes(store.device)
        self.shortcuts: dict[Any, list[Any]] = {}  # from a result of shared rows to the micro-batch's own operands
        self._rows_bytes = rows_bytes
        self._on_switch = on_switch
        self._gather = gather
        # Autograd numbers its nodes as they are made, which tells whose each is.
        self._first_nodes: list[int] = []
        self._makers: list[MicroBatch] = []

    def add(self, compute_loss: Callable[[], Tensor], stream: RandomStream) -> MicroBatch:
        """Starts a micro-batch, and runs it up to its first stop."""
        self.batches.append(batch := MicroBatch(self, len(self.batches), compute_loss, stream))
        self._resume(batch)
        return batch

    def run(self) -> None:
        """Runs all micro-batches to their losses."""
        while waiting := [batch for batch in self.batches if not batch.finished]:
            key = min(waiting, key=lambda batch: batch.progress).waits_for
            group = [batch for batch in waiting if batch.waits_for == key]
            self._choose_partners([batch.rows for batch in group if batch.rows is not None])
            lookahead = self.route.lookahead(key, len(group))
            for batch in group:
                with lookahead.turn():
                    self._resume(batch)

    def abort(self) -> None:
        for batch in reversed(self.batches):
            if not batch.finished:
                with contextlib.suppress(Exception):  # the first error is the one to tell
                    batch.resume(abort=True)
        self.batches.clear()
        self._makers.clear()
        self.shortcuts.clear()

    def _resume(self, batch: MicroBatch) -> None:
        self._first_nodes.append(_torch.sequence_nr())
        self._makers.append(batch)
        batch.resume()
        if batch.index == 0:
            self._on_switch()

    def _choose_partners(self, group: Sequence[_Rows]) -> None:
        """Cuts `group` into calls. Ranks that gather a weight for each call must cut alike, whatever their lengths."""
        if not group:
            return
        sizes = map(max, itertools.zip_longest(*self._gather([rows.nbytes for rows in group]), fillvalue=0))
        partners: list[_Rows] = []
        total = 0
        for rows, nbytes in zip(group, sizes, strict=False):
            total += nbytes
            if total > self._rows_bytes:
                partners = []
                total = nbytes
            partners.append(rows)
            rows.partners = partners

    def mixes_graphs(self) -> bool:
        """Whether a loss depends on another micro-batch's tensor, as it would through a global list of extra losses."""
        for batch in self.batches:
            assert batch.loss is not None
            for number in node_numbers(batch.loss, self._first_nodes[0], self.shortcuts):
                if self._makers[bisect.bisect_right(self._first_nodes, number) - 1] is not batch:
                    return True
        return False


def node_numbers(loss: Tensor, first: int, shortcuts: dict[Any, list[Any]] | None = None) -> Iterator[int]:
    """The numbers of the autograd nodes behind `loss` that were made since the node numbered `first`."""
    end = _torch.sequence_nr()
    seen = {None}
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) in seen:
            continue
        seen.add(node)
        if first <= (number := node._sequence_nr()) < end:
            yield number
            if shortcuts and node in shortcuts:
                nodes += shortcuts[node]
            else:
                nodes += [following for following, _ in node.next_functions]
