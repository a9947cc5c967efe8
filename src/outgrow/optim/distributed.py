"""The kernels for tensors that may be distributed: they run on the local pieces. Call them with autograd off."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from outgrow import comm
from outgrow.errors import InputError
from outgrow.kernels import gradients
from outgrow.kernels import update as kernels
from outgrow.kernels.quantize import Blocks
from outgrow.kernels.rules import MOMENTS, Hyperparameters, Piece, dequantized, scale_name
from outgrow.kernels.table import PLAIN
from outgrow.kernels.update import as_real
from outgrow.optim.algorithms import Settings
from outgrow.optim.sharding import Sharding, SharedBlocks, sharding_of


def update(pieces: Sequence[Piece], grad_multiplier: float, *, follow_edits: bool = False) -> None:
    """`kernels.update`, for pieces that are whole parameters."""
    if all(map(_is_plain, pieces)):
        return kernels.update(pieces, grad_multiplier, follow_edits=follow_edits)
    with contextlib.ExitStack() as written:
        together = []
        for piece in pieces:
            sharding = state_sharding(piece.param, piece.state, piece.settings)
            state, blocks = written.enter_context(local_state(sharding, piece.state, piece.settings))
            local = piece._replace(
                param=written.enter_context(sharding.writing(piece.param)),
                grad=sharding.read(piece.grad),
                master=None if piece.master is None else written.enter_context(sharding.writing(piece.master)),
                state=state,
            )
            if blocks is None:
                together.append(local)
            else:
                _update_shared_blocks(local, blocks, grad_multiplier, follow_edits)
        kernels.update(together, grad_multiplier, follow_edits=follow_edits)


def state_sharding(param: Tensor, state: Mapping[str, Tensor], settings: Hyperparameters) -> Sharding:
    """How the work on a parameter is cut. 8-bit codes decide, since a rank keeps only their scales up to date."""
    moments = MOMENTS[settings.rule]
    return sharding_of(state[moments[0]] if settings.state_bits == 8 and moments else param)


@contextlib.contextmanager
def local_state(
    sharding: Sharding, state: Mapping[str, Tensor], settings: Hyperparameters
) -> Iterator[tuple[dict[str, Tensor], Blocks | None]]:
    """This rank's moments and scales, to be read or written, and their blocks if ranks share any."""
    moments = MOMENTS[settings.rule]
    with contextlib.ExitStack() as written:
        local = {name: as_real(written.enter_context(sharding.writing(state[name]))) for name in moments}
        blocks = None
        if settings.state_bits == 8 and moments:
            owned = sharding.block_range()
            local |= {name: state[name][owned or slice(None)] for name in map(scale_name, moments)}
            blocks = None if owned else SharedBlocks(sharding, local[moments[0]].device)
        yield local, blocks


def sum_squares(grads: Sequence[Tensor]) -> list[float]:
    """Each whole tensor's sum of squares, the same on every rank that holds any of them."""
    if PLAIN.issuperset(map(type, grads)):
        return gradients.sum_squares(grads)
    shardings = list(map(sharding_of, grads))
    pieces = [sharding.read(grad) for sharding, grad in zip(shardings, grads, strict=True)]
    sums, numels = _add_over_ranks("max_grad_norm", [gradients.sum_squares(pieces), _numels(pieces)], shardings)
    # An element was counted once for each of its replicas.
    return [total * (grad.numel() / max(numel, 1)) for total, numel, grad in zip(sums, numels, grads, strict=True)]


def unscale(grads: Sequence[Tensor], scale: float) -> bool:
    """Divides in place. Returns whether any result, on any rank, is not finite."""
    if PLAIN.issuperset(map(type, grads)):
        return gradients.unscale(grads, scale)
    shardings = list(map(sharding_of, grads))
    with contextlib.ExitStack() as written:
        pieces = [written.enter_context(sharding.writing(g)) for sharding, g in zip(shardings, grads, strict=True)]
        overflow = gradients.unscale(pieces, scale)
    return _add_over_ranks("unscale_()", [[float(overflow)]], shardings)[0][0] > 0


def _is_plain(piece: Piece) -> bool:
    others = piece.state.values() if piece.master is None else (*piece.state.values(), piece.master)
    return type(piece.param) in PLAIN and type(piece.grad) in PLAIN and PLAIN.issuperset(map(type, others))


def _numels(tensors: Sequence[Tensor]) -> list[float]:
    return [float(tensor.numel()) for tensor in tensors]


def _update_shared_blocks(piece: Piece, blocks: Blocks, grad_multiplier: float, follow_edits: bool) -> None:
    settings = piece.settings
    assert isinstance(settings, Settings)
    piece = piece._replace(param=as_real(piece.param), grad=as_real(piece.grad.resolve_conj()))
    with dequantized(piece, blocks) as moments:
        wide = piece._replace(state=moments, settings=dataclasses.replace(settings, state_bits=32))
        kernels.update([wide], grad_multiplier, follow_edits=follow_edits)


def _add_over_ranks(call: str, rows: list[list[float]], shardings: Sequence[Sharding]) -> list[list[float]]:
    meshes = list(dict.fromkeys(sharding.ranks for sharding in shardings if sharding.ranks))
    if not meshes:
        return rows
    union, rank = tuple(sorted(set(chain(*meshes)))), comm.rank()
    if rank not in union:
        if not all(sharding.ranks for sharding in shardings):
            raise InputError(
                f"{call}: needs the gradients that ranks {union} hold, and rank {rank} is not among them. "
                "Call it on those ranks only, or distribute a tensor over all ranks."
            )
        return rows
    # Lines of a larger mesh that cross at this rank have another union on every rank, so they are summed in turn.
    crossing = union not in meshes and all(rank in ranks for ranks in meshes)
    totals = torch.tensor(rows, dtype=torch.float64, device="cpu")
    for ranks in meshes if crossing else [union]:
        comm.communicator(ranks).all_reduce(totals, tag=call)
    results: list[list[float]] = totals.tolist()
    return results
