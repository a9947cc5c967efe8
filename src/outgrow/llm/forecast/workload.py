"""What a sequence costs a rank, in memory and in arithmetic, found by a dry run of the model on the longest one."""

import contextlib
import copy
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import outgrow as og
from outgrow import _torch, devices
from outgrow.activations.recompute import choose_blocks
from outgrow.activations.remat import origin_of
from outgrow.fused import fuse_modules
from outgrow.llm.forecast.dry_run import DryRun, hollow, is_computed, meta_like
from outgrow.llm.models.trainable import TrainableModel
from outgrow.params.layers import matmul_dtype
from outgrow.planning.options import DTYPES
from outgrow.planning.plans import Plan

# A chunked loss costs the same for each token however many classes there are, so the model runs with this few.
_FEW_CLASSES = 256


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """Of the sequences, in tokens. A row of the data has `per_row` of them, which run together."""

    longest: int
    mean: float
    per_row: int = 1


@dataclass(frozen=True, kw_only=True)
class Head:
    """An output layer whose loss is computed in chunks."""

    shape: tuple[int, ...]
    trains: bool


@dataclass(kw_only=True)
class Workload:
    """The costs of one pass over the longest sequence. Those of a `head` come on top: see `loss_costs`."""

    lengths: Lengths
    head: Head | None
    whole_weight_bytes: int  # copies of the largest weight that is used whole, not slab by slab
    traced: bool = True  # False if the model's code could not be run, and the figures are a guess
    blocks: int = 0
    hidden_bytes: int = 0  # what one block hands to the next
    live_bytes: int = 0  # the most that must be in memory at one moment, with all that is saved spilled
    saved_bytes: int = 0  # for the backward pass
    block_bytes: int = 0  # the most of those that one block saves
    spilled_bytes: int = 0  # what is left of them once the store drops what one cheap operator can make again
    checkpointed_bytes: int = 0  # what is left of them when blocks are recomputed
    forward_flops: float = 0
    backward_flops: float = 0
    attention_flops: float = 0  # forward, on top of the above


def trace_workload(trainee: TrainableModel, plan: Plan, lengths: Lengths) -> Workload:
    """Runs a hollow copy of the model forward and backward, with the shapes and dtypes that `plan` gives this rank."""
    # Neither is written to, and copies of them would take memory.
    tensors = (*trainee.model.parameters(), *trainee.model.buffers())
    shared = {id(tensor): tensor for tensor in tensors if tensor.ndim}
    model, loss = copy.deepcopy((trainee.model, trainee.loss), shared)
    whole_weight_bytes = _make_hollow(model, plan)
    head = None
    if loss.chunked:
        layer = model.get_output_embeddings()
        head = Head(shape=tuple(layer.weight.shape), trains=layer.weight.requires_grad)
        layer.weight = nn.Parameter(layer.weight[:_FEW_CLASSES], head.trains)
    devices.get_choices(torch.float32, DTYPES[plan.precision])  # A race of kernels must not run hollow.
    work = Workload(lengths=lengths, head=head, whole_weight_bytes=whole_weight_bytes)
    try:
        return _traced(copy.copy(work), model, loss, plan)
    except Exception:  # A model's code may do anything, and may yet train.
        return _guessed(work, model)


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


def _make_hollow(model: nn.Module, plan: Plan) -> int:
    """Gives the model hollow parameters, and unties them. Returns `Workload.whole_weight_bytes`."""
    whole_bytes = 0
    for entry, placement in zip(plan.inventory.entries, plan.placements, strict=True):
        for name in entry.names:
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            values = hollow(torch.empty(entry.shape, dtype=placement.dtype, device="meta"))
            setattr(module, attribute, nn.Parameter(values, getattr(module, attribute).requires_grad))
            if not isinstance(module, nn.Linear | nn.Embedding):
                # The weight is joined from its slabs, and its gradient is made whole and then added up in fp32.
                whole_bytes = max(whole_bytes, values.nbytes + entry.trains * (values.nbytes + 4 * values.numel()))
    return whole_bytes


def _traced(work: Workload, model: Any, loss: Any, plan: Plan) -> Workload:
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

    before_block = [0]

    def enter_block(_: nn.Module, args: Any, kwargs: Any) -> None:
        before_block[0] = work.saved_bytes
        work.hidden_bytes = next(x.nbytes for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

    def leave_block(*_: Any) -> None:
        saved_bytes = work.saved_bytes - before_block[0]
        work.blocks += 1
        work.block_bytes = max(work.block_bytes, saved_bytes)
        work.checkpointed_bytes += work.hidden_bytes - saved_bytes

    for block in choose_blocks(model):
        block.register_forward_pre_hook(enter_block, with_kwargs=True)
        block.register_forward_hook(leave_block)
    if on_cpu and plan.machine.tp_size == 1:
        fuse_modules(model, contextlib.ExitStack())
    model.train(on_cpu)  # Dropout keeps a CPU from fused attention, but not a GPU.
    tokens = [[0] * work.lengths.longest] * work.lengths.per_row
    with run, torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack), torch.autocast("cpu", dtype, dtype.itemsize == 2):
            value = loss(tokens, tokens)
        work.forward_flops = run.product_flops
        gradients = torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    work.backward_flops = run.product_flops - work.forward_flops
    work.attention_flops = run.attention_flops
    work.checkpointed_bytes += work.saved_bytes
    # Gradients of weights go to the store.
    work.live_bytes = run.peak_bytes(leave_out=[gradient for gradient in gradients if gradient is not None])
    return work


def _guessed(work: Workload, model: Any) -> Workload:
    """Takes each matrix to save its inputs and outputs twice over, in fp32."""
    tokens = work.lengths.longest
    layers = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    matrices = [p.shape for layer in layers for p in layer.parameters(recurse=False) if p.ndim > 1]
    work.traced = False
    work.blocks = max(1, len(choose_blocks(model)))
    work.saved_bytes = work.spilled_bytes = work.checkpointed_bytes = 8 * tokens * sum(map(sum, matrices))
    work.live_bytes = 2 * work.saved_bytes // work.blocks
    work.forward_flops = 2 * tokens * sum(map(math.prod, matrices))
    work.backward_flops = 2 * work.forward_flops
    return work
