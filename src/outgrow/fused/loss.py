"""The output layer and its cross-entropy, a few columns of logits at a time.

Forward makes one pass over the weight with a running softmax. The same pass gives the gradient of the hidden states
up to each token's factor, so backward reads the weight only if the weight itself trains.

That makes the logits twice. A weight that is in memory whole can be passed over many times, so there a few tokens at a
time get all of their logits, and both gradients come from the forward pass.

The labels are checked and searched on the host, so a GPU is waited for once a call, and not once a chunk.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from outgrow import comm
from outgrow.errors import InputError
from outgrow.kernels.int8 import Int8Matrix
from outgrow.kernels.layers import exp_shifted_, softmax_chunk_
from outgrow.memory import Store
from outgrow.parallel import made_whole
from outgrow.params import HALF, Gradient, Handle, LazyGrad, Plain, Slabs, gradient_dtype
from outgrow.params.layers import add_product, matmul_dtype, matrix_slab, matrix_source, upload_indices
from outgrow.params.turns import batcher_for
from outgrow.tensor import DTensor

IGNORED = -100
_CHUNK_NUMEL = 2 << 20  # stays in a CPU's cache
_DEVICE_CHUNK_NUMEL = 32 << 20  # keeps a GPU busy while the next chunk is launched
_FEWEST_COLUMNS = 256
_MOST_TOKENS = 4096  # in one chunk of logits
_ROWS_NUMEL = 16 << 20
_FEWEST_TOKENS = 128


def linear_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, reduction: str = "mean", *, cap: float = 0
) -> torch.Tensor:
    """`cross_entropy(linear(hidden, weight), labels)` without ever holding the logits, or all of a stored `weight`.

    `labels` has the shape of `hidden` less its last dim and is not shifted. Label -100 is ignored. With a `cap`, each
    logit becomes `cap * tanh(logit / cap)`, as in Gemma 2.
    """
    return extended_cross_entropy(hidden, weight, None, labels, reduction, cap)


def extended_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    extension: torch.Tensor | None,
    labels: torch.Tensor,
    reduction: str,
    cap: float,
    counts: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear_cross_entropy` for a weight with the columns of `extension` added, as a low-rank adapter adds them.

    `counts` says for each label, on the host, how many times it enters a mean or a sum.
    """
    call = "og.linear_cross_entropy()"
    added = 0 if extension is None else extension.shape[1]
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"{call}: got reduction={reduction!r}. Pass 'mean', 'sum' or 'none'.")
    if not 0 <= cap < math.inf:
        raise InputError(f"{call}: got cap={cap!r}. Pass a positive number, or 0 for none.")
    if weight.dim() != 2 or hidden.shape[-1:] != (weight.shape[1] + added,) or labels.shape != hidden.shape[:-1]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, weight, labels))
        raise InputError(f"{call}: got shapes {shapes}. Pass (..., width), (classes, width) and (...).")
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise InputError(f"{call}: labels are {labels.dtype}. Pass class indices as integers.")
    hidden, labels = made_whole((hidden, labels))
    flat = labels.to("cpu", torch.int64).flatten()
    counted = (flat != IGNORED).nonzero().squeeze(1)
    targets = flat[counted]
    if len(bad := targets[(targets < 0) | (targets >= len(weight))]):
        raise InputError(f"{call}: got label {int(bad[0])}. Labels are {IGNORED} or 0 to {len(weight) - 1}.")
    terms = len(counted)
    if counts is not None:
        counts = counts.flatten()[counted]
        terms = int(counts.sum())
        counts = upload_indices(counts, hidden.device)
    counted = upload_indices(counted, hidden.device)
    rows = hidden.reshape(-1, hidden.shape[-1]).index_select(0, counted)
    ranks = None
    layout = weight.dist_layout if isinstance(weight, DTensor) and extension is None else None
    if isinstance(weight, DTensor) and layout is not None and set(layout.shard) == {0} and not layout.partial:
        # Each rank keeps its own classes.
        assert isinstance(layout.mesh, comm.Mesh)
        ranks = layout.mesh.communicator(layout.shard[0])
        targets = targets - layout.box(weight.shape, comm.rank()).start[0]
        weight = weight.to_local()
    wants_grad = torch.is_grad_enabled() and rows.requires_grad
    batcher = batcher_for(matrix_source(weight, rows)) if ranks is None else None
    if (
        batcher is None
        and wants_grad
        and reduction != "none"
        and ranks is None
        and not cap
        and extension is None
        and _fits_whole(weight, rows)
    ):
        targets = upload_indices(targets, rows.device)
        total: torch.Tensor = _SummedLoss.apply(rows, weight, targets, counts)  # type: ignore[no-untyped-call]
        return total / terms if reduction == "mean" else total

    def losses_of(rows: torch.Tensor, targets: torch.Tensor) -> Any:
        return _Loss.apply(rows, *made_whole((weight, extension)), targets, wants_grad, ranks, cap)  # type: ignore[no-untyped-call]

    if batcher is None:
        losses = losses_of(rows, targets)
    else:  # a row takes its copy, and two fp32 sums of the weight's rows
        losses = batcher.run((_Loss, id(weight), id(extension), cap), losses_of, [rows, targets], 12 * rows.shape[1])
    if reduction == "none":
        return losses.new_zeros(len(flat)).index_put((counted,), losses).view(labels.shape)  # type: ignore[no-any-return]
    total = torch.sum(losses if counts is None else losses * counts)
    return total / terms if reduction == "mean" else total


def _fits_whole(weight: torch.Tensor, hidden: torch.Tensor) -> bool:
    """Whether `weight` trains and is in memory whole, so that it can be passed over many times."""
    if not (weight.requires_grad and type(hidden) is torch.Tensor and len(hidden)):
        return False
    if (stored := matrix_source(weight, hidden)) is None:
        return type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dtype == hidden.dtype == torch.float32
    # A target's error is scaled by the softmax's total, which fp16 may not hold.
    if len(stored.geometry) > 1 or stored.collective or weight.dtype != torch.bfloat16:
        return False
    if not weight.is_cpu:
        return stored.store.device_budget is None
    # A budget that holds a slab of this size has room for the logits too.
    return 2 * weight.numel() >= _ROWS_NUMEL


def _chunk_size(total: int, most: int) -> int:
    """The size that cuts `total` into the fewest equal chunks of at most `most`, so that the last is no sliver."""
    return math.ceil(total / math.ceil(total / most)) if total else 1


def _sum_and_gradients(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    weight = weight.fetched() if isinstance(weight, Handle) else weight
    dtype = matmul_dtype(weight.dtype, hidden.device)
    hidden = hidden.to(dtype)
    empty = functools.partial(hidden.new_empty, dtype=torch.float32)
    losses = empty(len(hidden))
    grad_hidden = empty(hidden.shape)
    grad_weight = empty(weight.shape)
    # Each chunk passes over the weight's gradient. A GPU hides that only behind logits of the same size.
    numel = _ROWS_NUMEL if hidden.is_cpu else max(_ROWS_NUMEL, weight.numel())
    step = _chunk_size(len(hidden), max(_FEWEST_TOKENS, numel // len(weight)))
    buffer = empty(step, len(weight))
    for first in range(0, len(hidden), step):
        part = slice(first, first + step)
        rows = hidden[part]
        logits = buffer[: len(rows)]
        at_targets = (torch.arange(len(rows), device=rows.device), targets[part])
        add_product(logits, rows, weight.T, 1, 0)
        chosen = logits[at_targets]
        top = torch.full_like(chosen, -torch.inf)
        total = torch.zeros_like(chosen)
        softmax_chunk_(logits, top, total)
        losses[part] = top + total.log() - chosen
        logits[at_targets] -= total
        if counts is not None:
            losses[part] *= counts[part]
            total /= counts[part]  # Both gradients are divided by it.
        errors = logits.to(dtype)
        add_product(grad_hidden[part], errors, weight, 1, 0)
        grad_hidden[part] /= total[:, None]
        add_product(grad_weight, errors.T, (rows / total[:, None]).to(dtype), 1, min(first, 1))
        del errors
    return losses.sum(), grad_hidden, grad_weight


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, counts: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, targets, counts)
        total, *ctx.gradients = _sum_and_gradients(hidden, weight, targets, counts)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        saved = ctx.saved_tensors
        gradients = ctx.gradients or _sum_and_gradients(*saved)[1:]
        ctx.gradients = None  # a retained graph makes them anew
        grad_hidden, grad_weight = (gradient.mul_(grad) for gradient in gradients)
        if (stored := matrix_source(saved[1])) is not None:  # autograd would round an ordinary tensor to 16 bits
            grad_weight = Handle(Gradient.lazy(stored, [LazyGrad.of_tensor(grad_weight, stored.geometry)]))
        return grad_hidden, grad_weight, None, None


class _Chunk(NamedTuple):
    tokens: slice
    classes: slice  # within the slab
    rows: torch.Tensor | Int8Matrix  # the weight's, for those classes
    logits: torch.Tensor
    at_targets: tuple[torch.Tensor, torch.Tensor]  # where in `logits` the targets are


class _Targets:
    """The target classes of some tokens, sorted on the host, so that finding those of a chunk waits for no GPU."""

    def __init__(self, targets: torch.Tensor, device: torch.device) -> None:
        classes, tokens = targets.sort()
        self._listed = classes.tolist()
        self._tokens, self._classes = upload_indices(torch.stack([tokens, classes]), device)

    def within(self, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens whose target is one of `count` classes from `first` on, and which of those it is."""
        found = slice(bisect.bisect_left(self._listed, first), bisect.bisect_left(self._listed, first + count))
        return self._tokens[found], self._classes[found] - first


class _Chunks:
    """The logits of `hidden`, slab by slab of the weight and in each slab some tokens and a few classes at a time."""

    def __init__(
        self, hidden: torch.Tensor, weight: torch.Tensor, extension: torch.Tensor | None, targets: torch.Tensor
    ) -> None:
        self.stored = matrix_source(weight, hidden)
        plain = weight.fetched() if isinstance(weight, Handle) and self.stored is None else weight
        self.source: Slabs = self.stored or Plain(Store(), plain.contiguous())
        narrow = weight.dtype if weight.dtype in HALF else torch.promote_types(hidden.dtype, weight.dtype)
        self.dtype = matmul_dtype(narrow, hidden.device)
        self.sum_dtype = gradient_dtype(narrow)
        self.hidden = hidden.detach()
        self._extension = extension.fetched() if isinstance(extension, Handle) else extension
        self._tokens = _chunk_size(len(hidden), _MOST_TOKENS)
        self._targets = [_Targets(tile, hidden.device) for tile in targets.split(self._tokens)]
        numel = _CHUNK_NUMEL if hidden.is_cpu else _DEVICE_CHUNK_NUMEL
        self._columns = max(_FEWEST_COLUMNS, numel // self._tokens)

    def of_slab(self, index: int) -> Iterator[_Chunk]:
        slab = matrix_slab(self.source, index, self.dtype)
        classes = self.source.geometry.rows(index)
        if self._extension is not None:
            slab = torch.cat([slab.to(self.dtype), self._extension[classes].detach().to(self.dtype)], dim=1)
        step = _chunk_size(len(slab), self._columns)
        buffer = self.hidden.new_empty(self._tokens * step, dtype=self.sum_dtype)
        for tile, targets in enumerate(self._targets):
            tokens = slice(tile * self._tokens, (tile + 1) * self._tokens)
            hidden = self.hidden[tokens].to(self.dtype)
            first = 0
            for rows in slab.split(step):
                out = buffer[: len(hidden) * len(rows)].view(len(hidden), len(rows))
                at_targets = targets.within(classes.start + first, len(rows))
                add_product(out, hidden, rows.T, 1, 0)
                yield _Chunk(tokens, slice(first, first + len(rows)), rows, out, at_targets)
                first += len(rows)


def _cap_(logits: torch.Tensor, cap: float) -> torch.Tensor | None:
    """Caps the logits in place, and returns the derivative of each."""
    if not cap:
        return None
    derivative = logits.div_(cap).tanh_().square().neg_().add_(1)
    logits.mul_(cap)
    return derivative


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        extension: torch.Tensor | None,
        targets: torch.Tensor,
        wants_grad: bool,
        ranks: comm.Communicator | None,
        cap: float,
    ) -> Any:
        ctx.cap = cap
        ctx.targets = targets  # a saved tensor might go to the store, and come back on the GPU
        chunks = _Chunks(hidden, weight, extension, targets)
        top = hidden.new_full((len(hidden),), -torch.inf, dtype=chunks.sum_dtype)
        total = torch.zeros_like(top)
        chosen = torch.zeros_like(top)
        expected = top.new_zeros(hidden.shape if wants_grad else 0)  # the weight's rows, averaged under the softmax
        actual = torch.zeros_like(expected)  # the target's row
        with torch.autocast(hidden.device.type, enabled=False):
            for index in range(len(chunks.source.geometry)):
                for tokens, _, rows, logits, (hits, columns) in chunks.of_slab(index):
                    derivative = _cap_(logits, cap)
                    chosen[tokens][hits] = logits[hits, columns]
                    shrink = softmax_chunk_(logits, top[tokens], total[tokens])
                    if wants_grad:
                        targets_rows = rows[columns].to(actual.dtype)
                        if derivative is not None:
                            logits.mul_(derivative)
                            targets_rows *= derivative[hits, columns, None]
                        actual[tokens][hits] = targets_rows
                        add_product(expected[tokens].mul_(shrink[:, None]), logits.to(chunks.dtype), rows, 1, 1)
        if ranks is not None:
            own = top.clone()
            ranks.all_reduce(top, "max", tag="og.linear_cross_entropy()")
            shrink = (own - top).exp_()
            sums = [total.mul_(shrink), chosen, *([expected.mul_(shrink[:, None]), actual] if wants_grad else [])]
            ranks.all_reduce(sums, tag="og.linear_cross_entropy()")
        log_total = top + total.log()
        slope = expected.div_(total[:, None]).sub_(actual) if wants_grad else None
        trains = any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(hidden if trains else None, weight, extension, log_total, slope)
        return log_total - chosen

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        hidden, weight, extension, log_total, slope = ctx.saved_tensors
        grad_hidden = None if slope is None else slope * grad[:, None]
        if hidden is None:
            return grad_hidden, None, None, None, None, None, None
        chunks = _Chunks(hidden, weight, extension, ctx.targets)
        geometry = chunks.source.geometry
        cap = ctx.cap  # `add` may outlive this node

        def add(columns: slice, index: int, out: torch.Tensor, alpha: float, beta: float) -> None:
            for tokens, classes, _, logits, at_targets in chunks.of_slab(index):
                if not classes.start:  # Made for each slab, since a tied weight's term waits for all of backward.
                    weighted = (hidden[tokens, columns] * grad[tokens, None]).to(chunks.dtype)
                derivative = _cap_(logits, cap)
                errors = exp_shifted_(logits, log_total[tokens])
                errors[at_targets] -= 1
                if derivative is not None:
                    errors.mul_(derivative)
                add_product(out[classes], errors.to(chunks.dtype).T, weighted, alpha, 1 if tokens.start else beta)

        def term(columns: slice) -> LazyGrad:
            return LazyGrad(functools.partial(add, columns))

        def computed(like: torch.Tensor, lazy: LazyGrad) -> torch.Tensor:
            result = torch.empty(like.shape, dtype=chunks.sum_dtype, device=like.device)
            with torch.autocast(like.device.type, enabled=False):
                for index in range(len(geometry)):
                    lazy.add(index, result[geometry.rows(index)], 1, 0)
            return result

        grad_weight = grad_extension = None
        if ctx.needs_input_grad[1]:
            lazy = term(slice(weight.shape[1]))
            grad_weight = Handle(Gradient.lazy(chunks.stored, [lazy])) if chunks.stored else computed(weight, lazy)
        if ctx.needs_input_grad[2]:
            grad_extension = computed(extension, term(slice(weight.shape[1], None)))
        return grad_hidden, grad_weight, grad_extension, None, None, None, None
