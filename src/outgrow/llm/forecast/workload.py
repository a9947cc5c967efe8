"""What a row of data costs a rank, in memory and in arithmetic, found by a dry run of the model on the longest one."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import outgrow as og
from outgrow import _torch, devices
from outgrow._nested import tensors_in
from outgrow.activations.recompute import choose_blocks
from outgrow.activations.remat import origin_of
from outgrow.activations.tiles import held_bytes, tile_rows
from outgrow.engine.forward import ForwardContext
from outgrow.fused import fuse_modules
from outgrow.fused.stand_in import StandIn
from outgrow.fused.tokenwise import is_tokenwise
from outgrow.llm.forecast.dry_run import DryRun, hollow, is_computed, meta_like
from outgrow.llm.forecast.routes import ModuleCosts, Route, find_routes
from outgrow.llm.forecast.sharing import Sharing
from outgrow.llm.models.trainable import TrainableModel
from outgrow.memory import Store
from outgrow.params.experts import is_stack_of_experts
from outgrow.params.layers import matmul_dtype
from outgrow.planning.options import DTYPES
from outgrow.planning.planner import storing_all
from outgrow.planning.plans import Plan

# A chunked loss costs the same for each token however many classes there are, so the model runs with this few.
_FEW_CLASSES = 256
# What a chunked loss takes for each element of its input: a copy, and two sums in fp32.
_LOSS_ROW_BYTES = 12


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """Of the sequences, in tokens. A row of the data has `per_row` of them, which run together."""

    longest: int
    mean: float
    per_row: int = 1
    sharing: Sharing = field(default_factory=Sharing)

    @property
    def row_tokens(self) -> int:
        """Of the longest row."""
        return self.per_row * self.longest

    def computed_tokens(self, rows: float, micro_batches: int) -> float:
        """What so many mean rows come to, when each micro-batch computes its shared prefixes once."""
        common, own = self._parts
        return min(micro_batches, rows) * common + rows * own

    def rows_in(self, room: int) -> int:
        """How many mean rows go into a micro-batch that has `room` for so many of the longest."""
        common, own = self._parts
        return max(room, int((room * self.row_tokens - common) / own))

    def room_for(self, rows: int) -> int:
        """How much room, in rows of the longest, any `rows` need as one micro-batch."""
        prefix = min(self.sharing.by_all, self.longest - 1)
        return math.ceil((prefix + rows * self.per_row * (self.longest - prefix)) / self.row_tokens)

    @property
    def _parts(self) -> tuple[float, float]:
        """The tokens that a mean row shares with the others of its micro-batch, and those that it adds."""
        packed = max(self.per_row * self.mean - self.sharing.within_row, self.mean)
        common = min(self.sharing.between_rows, packed - 1)
        return common, packed - common


@dataclass(frozen=True, kw_only=True)
class Head:
    """An output layer whose loss is computed in chunks."""

    shape: tuple[int, ...]
    trains: bool


@dataclass(kw_only=True)
class Workload:
    """The costs of one pass over the longest row. Those of a `head` come on top: see `loss_costs`."""

    lengths: Lengths
    head: Head | None
    whole_weight_bytes: int  # copies of the largest weight that is used whole, not slab by slab
    traced: bool = True  # False if the model's code could not be run, and the figures are a guess
    blocks: tuple[str, ...] = ()  # the names of those that ran, in that order
    modules: dict[str, ModuleCosts] = field(default_factory=dict)  # of those that ran, by name
    routes: tuple[Route, ...] = ()
    input_bytes: int = 0  # of the embedded tokens
    live_bytes: int = 0  # the most that must be in memory at one moment, with all that is saved spilled
    saved_bytes: int = 0  # for the backward pass
    spilled_bytes: int = 0  # what is left of them once the store drops what one cheap operator can make again
    forward_flops: float = 0
    backward_flops: float = 0
    attention_flops: float = 0  # forward, on top of the above
    upcasts: bool = False  # whether matrix products work on fp32 copies of 16-bit operands
    cuts_layers: bool = False  # whether a layer ran in tiles of tokens, or an expert at a time
    trace_whole: Callable[[], "Workload"] | None = None

    def whole(self) -> "Workload":
        """The costs where no layer is cut, as for ordinary tensors and for activations that PyTorch keeps."""
        return self.trace_whole() if self.trace_whole and self.cuts_layers else self

    @functools.cached_property
    def block_bytes(self) -> tuple[int, ...]:
        """What each block saves."""
        return tuple(self.modules[name].saved_bytes for name in self.blocks)

    def placed(self, model: nn.Module, plan: Plan) -> "Workload":
        """With the routes that `plan` gives it. They follow from the bytes of the weights, which nothing else does."""
        if not self.blocks:
            return self
        return replace(self, routes=find_routes(model, storing_all(plan), self.modules, self.blocks))


def trace_workload(trainee: TrainableModel, plan: Plan, lengths: Lengths) -> Workload:
    """Runs a hollow copy of the model forward and backward, with the shapes and dtypes that `plan` gives this rank."""
    work = _trace(trainee, plan, lengths, cuts_layers=plan.machine.tp_size == 1)
    work.trace_whole = functools.cache(lambda: _trace(trainee, plan, lengths, cuts_layers=False))
    return work


def _trace(trainee: TrainableModel, plan: Plan, lengths: Lengths, *, cuts_layers: bool) -> Workload:
    # Neither is written to, and copies of them would take memory.
    tensors = (*trainee.model.parameters(), *trainee.model.buffers())
    shared = {id(tensor): tensor for tensor in tensors if tensor.ndim}
    model, loss = copy.deepcopy((trainee.model, trainee.loss), shared)
    whole_weight_bytes = _make_hollow(model, plan, streams_experts=cuts_layers)
    head = None
    if loss.chunked:
        _, layer = _innermost("", model.get_output_embeddings())
        head = Head(shape=tuple(layer.weight.shape), trains=layer.weight.requires_grad)
        layer.weight = nn.Parameter(layer.weight[:_FEW_CLASSES], head.trains)
    devices.get_choices(torch.float32, DTYPES[plan.precision])  # A race of kernels must not run hollow.
    work = Workload(lengths=lengths, head=head, whole_weight_bytes=whole_weight_bytes)
    try:
        work = _traced(replace(work, modules={}), model, loss, plan, cuts_layers=cuts_layers)
    except Exception:  # A model's code may do anything, and may yet train.
        return _guessed(work, model)
    return work.placed(trainee.model, plan)


@functools.lru_cache(maxsize=256)
def loss_costs(head: Head | None, tokens: int, *, in_memory: bool) -> tuple[int, float, float]:
    """The chunked loss's peak bytes over so many tokens, and its forward and backward operations for one."""
    if head is None:
        return 0, 0, 0
    weight = hollow(torch.empty(head.shape, device="meta")).requires_grad_(head.trains)
    with DryRun() as run:
        hidden = torch.empty(tokens, head.shape[1], requires_grad=True)
        labels = torch.zeros(tokens, dtype=torch.long)
        # Only a reduced loss takes the way for a weight that is in memory.
        losses = og.linear_cross_entropy(hidden, weight, labels, "sum" if in_memory else "none")
        forward = run.product_flops
        losses.sum().backward()
    return run.peak_bytes(), forward / tokens, (run.product_flops - forward) / tokens


def _make_hollow(model: nn.Module, plan: Plan, *, streams_experts: bool) -> int:
    """Gives the model hollow parameters, and unties them. Returns `Workload.whole_weight_bytes`."""
    whole_bytes = 0
    for entry, placement in zip(plan.inventory.entries, plan.placements, strict=True):
        for name in entry.names:
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            values = hollow(torch.empty(entry.shape, dtype=placement.dtype, device="meta"))
            setattr(module, attribute, nn.Parameter(values, getattr(module, attribute).requires_grad))
            if not (isinstance(module, nn.Linear | nn.Embedding) or (streams_experts and is_stack_of_experts(module))):
                # The weight is joined from its slabs, and its gradient is made whole and then added up in fp32.
                whole_bytes = max(whole_bytes, values.nbytes + entry.trains * (values.nbytes + 4 * values.numel()))
    return whole_bytes


def _traced(work: Workload, model: Any, loss: Any, plan: Plan, *, cuts_layers: bool) -> Workload:
    dtype = DTYPES[plan.precision]
    on_cpu = not plan.machine.gpu
    is_slow = matmul_dtype(dtype, torch.device("cpu")) != dtype
    run = DryRun(upcasts_attention=on_cpu, upcasts_products=on_cpu and is_slow)
    counted: set[int] = set()

    def pack(tensor: Tensor) -> Tensor:
        """Counts a saved tensor and lets go of it, as the store does."""
        if (birth := run.birth(tensor)) is None:
            return tensor
        if birth not in counted:
            counted.add(birth)
            nbytes = tensor.untyped_storage().nbytes()
            work.saved_bytes += nbytes
            work.spilled_bytes += 0 if on_cpu and origin_of(tensor) else nbytes
        with _torch.DisableTorchDispatch():
            return tensor if is_computed(tensor) else meta_like(tensor)

    def unpack(saved: Tensor) -> Tensor:
        with _torch.DisableTorchDispatch():
            return run.track(hollow(saved)) if saved.is_meta else saved

    if on_cpu and plan.machine.tp_size == 1:
        fuse_modules(model, contextlib.ExitStack())
    context = ForwardContext(Store(), "spill", None, None, None, None)
    context.tiles = cuts_layers and plan.zero != 3  # Sharded weights are not held for tiles.
    if cuts_layers:
        context.install(model, contextlib.ExitStack())
    for name, module in model.named_modules():
        if type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None:
            vars(module)["forward"] = _Observer(module, name, work, run, tiles=context.tiles, streams=cuts_layers)
    model.train(on_cpu)  # Dropout keeps a CPU from fused attention, but not a GPU.
    tokens = [[token] * work.lengths.longest for token in range(work.lengths.per_row)]  # They share nothing.
    with run, torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack), torch.autocast("cpu", dtype, dtype.itemsize == 2):
            value = loss(tokens, tokens)
        work.forward_flops = run.product_flops
        gradients = torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    work.backward_flops = run.product_flops - work.forward_flops
    work.attention_flops = run.attention_flops
    work.upcasts = on_cpu and is_slow
    blocks = set(choose_blocks(model).values())
    work.blocks = tuple(name for name in work.modules if name in blocks)
    table = _innermost("", model.get_input_embeddings())[1].weight
    work.input_bytes = work.lengths.row_tokens * table.shape[1] * table.itemsize
    if work.head is not None:
        layer = model.get_output_embeddings()
        name, _ = _innermost(next(name for name, module in model.named_modules() if module is layer), layer)
        row_bytes = work.lengths.row_tokens * work.head.shape[1] * (_LOSS_ROW_BYTES + dtype.itemsize)
        work.modules[name] = ModuleCosts(row_bytes=row_bytes)
    # Gradients of weights go to the store.
    work.live_bytes = run.peak_bytes(leave_out=[gradient for gradient in gradients if gradient is not None])
    return work


class _Observer(StandIn):
    """Stands in for a module's `forward`, and notes its costs. A hook would keep it from being fused or tiled."""

    def __init__(
        self, module: nn.Module, name: str, work: Workload, run: DryRun, *, tiles: bool, streams: bool
    ) -> None:
        self.__wrapped__ = module.forward
        self._module = module
        self._name = name
        self._work = work
        self._run = run
        self._tiles = tiles
        self._streams_experts = streams and is_stack_of_experts(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _torch.in_backward():
            return self.__wrapped__(*args, **kwargs)
        module = self._module
        work = self._work
        costs = work.modules.setdefault(self._name, ModuleCosts())
        costs.waiting_bytes = max(costs.waiting_bytes, self._run.alive_bytes)
        costs.input_bytes += _first_bytes((args, kwargs))
        if self._tiles and len(args) == 1 and not kwargs and tile_rows(module, args[0]) and is_tokenwise(module):
            work.cuts_layers = True
            work.whole_weight_bytes = max(work.whole_weight_bytes, held_bytes(module))
        if self._streams_experts:
            work.cuts_layers = True
            name, experts = _innermost(self._name, module)
            work.modules[name] = costs
            costs.row_bytes = _experts_row_bytes(experts, *tensors_in((args, kwargs)))

        saved_before = work.saved_bytes
        flops_before = self._run.product_flops
        result = self.__wrapped__(*args, **kwargs)
        costs.output_bytes += _first_bytes(result)
        costs.saved_bytes += work.saved_bytes - saved_before
        costs.flops += self._run.product_flops - flops_before
        return result


def _experts_row_bytes(experts: nn.Module, hidden: Tensor, chosen: Tensor, weights: Tensor) -> int:
    """The operands, the result and its sum in fp32, and what the gradients of stacks that train are made from."""
    inner = sum(p[0].numel() for p in experts.parameters() if p.ndim == 3 and p.requires_grad) // hidden.shape[1]
    trained_bytes = chosen.numel() * inner * hidden.itemsize
    return 2 * hidden.nbytes + 4 * hidden.numel() + chosen.nbytes + weights.nbytes + trained_bytes


def _innermost(name: str, layer: Any) -> tuple[str, Any]:
    """The layer under peft's adapters, and its name."""
    while hasattr(layer, "base_layer"):
        name += ".base_layer"
        layer = layer.base_layer
    return name, layer


def _first_bytes(nested: Any) -> int:
    return next((tensor.nbytes for tensor in tensors_in(nested)), 0)


def _guessed(work: Workload, model: Any) -> Workload:
    """Takes each matrix to save its inputs and outputs twice over, in fp32."""
    tokens = work.lengths.row_tokens
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    matrices = [p.shape for layer in layers for p in layer.parameters(recurse=False) if p.ndim > 1]
    work.traced = False
    work.saved_bytes = work.spilled_bytes = 8 * tokens * sum(map(sum, matrices))
    work.live_bytes = 2 * work.saved_bytes // max(1, len(choose_blocks(model)))
    work.forward_flops = 2 * tokens * sum(map(math.prod, matrices))
    work.backward_flops = 2 * work.forward_flops
    return work
