"""A saved model, on its way into a live one."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from outgrow.checkpoint.filling import Fill, blank_like, fill_in_turn, pieces_for, some
from outgrow.checkpoint.optimizers import Named
from outgrow.checkpoint.shares import share_of
from outgrow.errors import InputError
from outgrow.formats.manifest import Piece, Saved
from outgrow.formats.reading import Checkpoint
from outgrow.formats.values import Reference
from outgrow.kernels.masters import master_dtype
from outgrow.optim.state import MASTER
from outgrow.parallel.layouts import local_part
from outgrow.parallel.shared import Replicated
from outgrow.parallel.team import Team
from outgrow.params import whole_source
from outgrow.params.widened import Widened


class SavedModel:
    """Making it checks that the two match, and changes nothing."""

    def __init__(self, checkpoint: Checkpoint, model: nn.Module) -> None:
        self._checkpoint, self._model = checkpoint, model
        self.saved: dict[str, Any] = dict(checkpoint.section("model"))
        state = model.state_dict(keep_vars=True)
        own = set(map(id, (*model.parameters(), *model.buffers())))
        self._tensors: dict[int, tuple[str, Tensor, Saved]] = {}
        causes = []
        if lacking := [name for name in state if name not in self.saved]:
            causes.append(f"it lacks {some(lacking)}")
        if surplus := [name for name in self.saved if name not in state]:
            causes.append(f"it also has {some(surplus)}")
        if causes:
            raise self._mismatch("; ".join(causes))
        direct = {name: t for name, t in state.items() if id(t) in own and t.layout == torch.strided}
        self.add(direct, self.saved)
        # Extra state, and whatever a hook computes, goes back in through the model's own code.
        self._rest = OrderedDict((name, checkpoint.resolved(self.saved[name])) for name in state if name not in direct)
        self._rest._metadata = getattr(state, "_metadata", None)  # type: ignore[attr-defined]

    def _mismatch(self, cause: str) -> InputError:
        return InputError(
            f"og.load(): {self._checkpoint.folder} does not match the model: {cause}. Build the model that it was "
            "saved from."
        )

    def add(self, tensors: dict[str, Tensor], references: dict[str, Any]) -> None:
        differing = []
        for name, tensor in tensors.items():
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                raise InputError(
                    f"og.load(): {name} has no memory yet. Pass weights= to og.prepare() first; a checkpoint will do."
                )
            if not isinstance(references[name], Reference):
                raise self._mismatch(f"its {name} is not a dense tensor")
            saved = self._checkpoint.tensors[references[name].name]
            castable = saved.dtype == tensor.dtype or (saved.dtype.is_floating_point and tensor.is_floating_point())
            if saved.shape != tensor.shape or not castable:
                differing.append(f"{name} (saved {_shown(saved)}, expected {_shown(tensor)})")
            first, _, tied = self._tensors.setdefault(id(tensor), (name, tensor, saved))
            if [piece[2:] for piece in tied.pieces] != [piece[2:] for piece in saved.pieces]:
                raise self._mismatch(f"the model ties {name} to {first}, and they were saved apart")
        if differing:
            raise self._mismatch(f"they differ in {some(differing)}")

    @property
    def names(self) -> set[str]:
        """The saved tensors of which every piece is needed by some rank."""
        return {saved.name for _, _, saved in self._tensors.values()}

    def pieces(self) -> Iterator[Piece]:
        return pieces_for([Fill(share_of(tensor), saved) for _, tensor, saved in self._tensors.values()])

    def load_extra_state(self) -> None:
        if self._rest:
            self._model.load_state_dict(self._rest, strict=False)

    def fill(self, optimizer: Named | None, team: Team | None) -> None:
        """This rank's own boxes."""
        fills = []
        for _, tensor, saved in self._tensors.values():
            if isinstance(source := whole_source(local_part(tensor)), Widened) and source.narrow.dtype != saved.dtype:
                source.widen()
            master = None
            if optimizer is not None and optimizer.keeps_master(tensor):
                master = optimizer.inner.state[tensor][MASTER] = blank_like(tensor, master_dtype(tensor.dtype))
            fills.append(Fill(share_of(tensor, master), saved))
            torch.autograd.graph.increment_version(tensor)
        with team.replicas.trusting() if team else contextlib.nullcontext():
            self._checkpoint.pieces.copy(fill_in_turn(self._checkpoint, fills))

    def exchange(self, team: Team) -> None:
        """Completes the weights of which each rank keeps all and has read a part."""
        sources = (whole_source(local_part(tensor)) for _, tensor, _ in self._tensors.values())
        kept = [source.narrow if isinstance(source, Widened) else source for source in sources]
        slabs = (parts for weight in kept if isinstance(weight, Replicated) for parts in weight.slabs_to_exchange())
        team.replicas.exchange(slabs, "the loaded weights")


def _shown(tensor: Tensor | Saved) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
