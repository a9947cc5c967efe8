"""Updates on a GPU, by PyTorch's fused kernels. What they do not cover is left to the general update."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch

from outgrow import _torch
from outgrow.kernels import update as general
from outgrow.kernels.masters import read_weights, write_weights
from outgrow.kernels.rules import MOMENTS, Piece, memory_order
from outgrow.kernels.table import PLAIN
from outgrow.optim.algorithms import AdamSettings, SGDSettings

_BATCH_NUMEL = 4 << 20
_ROOMY_BATCH_NUMEL = 64 << 20  # a GPU ends a smaller batch before the next is launched
_TEMPORARIES = 6  # in fp32: the scaled gradient, and a bf16 weight's way to its master and back


def scratch_bytes(numel: int) -> int:
    """The most that updating `numel` elements allocates."""
    return min(numel, 2 * _BATCH_NUMEL) * 4 * _TEMPORARIES


@torch.no_grad()
def update(pieces: Iterable[Piece], grad_multiplier: float = 1.0, *, roomy: bool = False) -> None:
    """As `Algorithm.update`, for pieces that share no memory unless they are the same tensor.

    Where memory is `roomy`, batches are larger than `scratch_bytes` allows for.
    """
    batch_numel = _ROOMY_BATCH_NUMEL if roomy else _BATCH_NUMEL
    batches: dict[tuple[object, ...], list[Piece]] = {}
    others, seen = [], set()
    for piece in pieces:
        if not _is_covered(piece) or (memory := piece.param.untyped_storage()._cdata) in seen:
            others.append(piece)
        else:
            seen.add(memory)
            dtypes = (piece.param.dtype, None if piece.master is None else piece.master.dtype)
            kind = (id(piece.settings), piece.step, piece.param.device, dtypes)
            batches.setdefault(kind, []).extend(_runs(piece, batch_numel))
            torch.autograd.graph.increment_version(piece.param)
    for runs in batches.values():
        first = numel = 0
        for end, run in enumerate(runs, 1):
            numel += run.param.numel()
            if numel >= batch_numel or end == len(runs):
                _update_batch(runs[first:end], grad_multiplier)
                first, numel = end, 0
    general.update(others, grad_multiplier)


def _is_covered(piece: Piece) -> bool:
    param, settings = piece.param, piece.settings
    if not isinstance(settings, SGDSettings | AdamSettings) or getattr(settings, "beta_powers", None):
        return False
    wide = [piece.grad, *(piece.state[name] for name in MOMENTS[settings.rule])]
    tensors = [param, *wide, *([] if piece.master is None else [piece.master])]
    if not all(type(t) in PLAIN and t.layout is torch.strided and t.shape == param.shape for t in tensors):
        return False
    order = memory_order(param)
    return (
        all(tensor.dtype is torch.float32 for tensor in (*wide, *([param] if piece.master is None else [])))
        and (piece.master is None or piece.master.dtype in (torch.float32, torch.int16))
        and all(tensor.device == param.device and tensor.permute(order).is_contiguous() for tensor in tensors)
    )


def _runs(piece: Piece, most_numel: int) -> Iterator[Piece]:
    for start in range(0, piece.param.numel(), most_numel):

        def run(tensor: torch.Tensor, start: int = start) -> torch.Tensor:
            return tensor.as_strided((tensor.numel(),), (1,))[start : start + most_numel]

        master = None if piece.master is None else run(piece.master)
        state = {name: run(piece.state[name]) for name in MOMENTS[piece.settings.rule]}
        yield Piece(run(piece.param), run(piece.grad), master, state, piece.step, piece.settings)


def _update_batch(runs: Sequence[Piece], grad_multiplier: float) -> None:
    """Updates flat runs of one kind, with as many operators for all of them as for one."""
    params = [run.param for run in runs]
    masters = [run.master for run in runs if run.master is not None]
    if not masters:
        _launch(params, runs, grad_multiplier)
    elif masters[0].dtype is torch.float32:
        _launch(masters, runs, grad_multiplier)
        _torch.foreach_copy_(params, masters)
    else:
        lengths = [len(param) for param in params]
        high = torch.cat(params) if len(runs) > 1 else params[0]
        low = torch.cat(masters) if len(runs) > 1 else masters[0]
        values = read_weights(high, low)
        _launch(list(values.split(lengths)), runs, grad_multiplier)
        write_weights(values, high, low)
        if len(runs) > 1:
            _torch.foreach_copy_(params, high.split(lengths))
            _torch.foreach_copy_(masters, low.split(lengths))


def _launch(weights: list[torch.Tensor], runs: Sequence[Piece], grad_multiplier: float) -> None:
    """PyTorch's fused kernel, on `weights`, which hold the fp32 values of `runs`."""
    settings, step = runs[0].settings, runs[0].step
    grads = [run.grad for run in runs]
    if grad_multiplier != 1:  # the kernels' own `grad_scale` would write to the gradients
        grads = list(_torch.foreach_mul(grads, grad_multiplier))
    moments = [[run.state[name] for run in runs] for name in MOMENTS[settings.rule]]
    if isinstance(settings, AdamSettings):
        (_torch.fused_adamw_ if settings.decoupled else _torch.fused_adam_)(
            weights,
            grads,
            moments[0],
            moments[1],
            moments[2] if settings.amsgrad else [],
            [torch.full((), step, dtype=torch.float32, device=weights[0].device)] * len(runs),
            lr=settings.lr,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            amsgrad=settings.amsgrad,
            maximize=settings.maximize,
        )
    else:
        assert isinstance(settings, SGDSettings)
        _torch.fused_sgd_(
            weights,
            grads,
            moments[0] if moments else [],
            weight_decay=settings.weight_decay,
            momentum=settings.momentum,
            lr=settings.lr,
            dampening=settings.dampening,
            nesterov=settings.nesterov,
            maximize=settings.maximize,
            is_first_step=step == 1 and bool(moments),
        )
