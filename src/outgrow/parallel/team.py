"""# SHIM: use `comm.Group` and `parallel.ParallelState`."""

from __future__ import annotations

import contextlib
import weakref

import torch
from torch import nn

from outgrow.comm import Communicator, Group, Mesh
from outgrow.parallel.state import ParallelState

_teams: weakref.WeakKeyDictionary[nn.Module, Team] = weakref.WeakKeyDictionary()


def team_of(model: nn.Module) -> Team | None:
    return next((_teams[module] for module in model.modules() if module in _teams), None)


def together(ranks: Communicator, what: str) -> contextlib.AbstractContextManager[None]:
    return Group(ranks.ranks).together(what)


class Team(ParallelState):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, torch.device("cpu"))
        self.everyone = self.group.communicator
        self.together = self.group.together
        self.check_same = self.group.check_same
        self.take_first_ranks = self.group.broadcast
        self.keep_first_ranks_buffers = self.broadcast_buffers
        self.hand_out = self.finish_forward

    def adopt(self, model: nn.Module, device: torch.device) -> None:
        _teams.update(dict.fromkeys(model.modules(), self))
        self.replicas.overlaps |= device.type == "cuda" and self.dp.size > 1
