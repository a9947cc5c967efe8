"""Train PyTorch models that are too big for the memory at hand.

Names load on first use, so that the command can answer `--help` and refuse bad input before PyTorch is imported.
"""

from typing import TYPE_CHECKING

from outgrow._lazy import lazy_names as _lazy_names

if TYPE_CHECKING:
    from outgrow import optim as optim
    from outgrow.comm import Mesh as Mesh
    from outgrow.comm import RankError as RankError
    from outgrow.comm import device as device
    from outgrow.comm import init as init
    from outgrow.comm import rank as rank
    from outgrow.comm import spawn as spawn
    from outgrow.comm import world_size as world_size
    from outgrow.errors import OutgrowError as OutgrowError
    from outgrow.finetune.trainer import Trainer as Trainer
    from outgrow.layout import Layout as Layout
    from outgrow.memory.moving import Block as Block
    from outgrow.memory.moving import move as move
    from outgrow.memory.moving import move_ as move_
    from outgrow.memory.tracing import MemoryTracer as MemoryTracer
    from outgrow.tensor import DTensor as DTensor
    from outgrow.tensor import distribute as distribute
    from outgrow.tensor import from_local as from_local
    from outgrow.tensor import from_torch as from_torch
    from outgrow.tensor import local_map as local_map
    from outgrow.tensor import register_rule as register_rule
    from outgrow.tensor import strict as strict
    from outgrow.tensor import trace as trace
    from outgrow.training import LossScaler as LossScaler
    from outgrow.training import empty as empty
    from outgrow.training import export as export
    from outgrow.training import gradients as gradients
    from outgrow.training import linear_cross_entropy as linear_cross_entropy
    from outgrow.training import plan as plan
    from outgrow.training import prepare as prepare
    from outgrow.training import state_dict as state_dict
    from outgrow.training.saving import load as load
    from outgrow.training.saving import save as save

_NAMES = {
    "comm": "Mesh RankError device init rank spawn world_size",
    "errors": "OutgrowError",
    "finetune.trainer": "Trainer",
    "layout": "Layout",
    "memory.moving": "Block move move_",
    "memory.tracing": "MemoryTracer",
    "optim": "optim",
    "tensor": "DTensor distribute from_local from_torch local_map register_rule strict trace",
    "training": "LossScaler empty export gradients linear_cross_entropy plan prepare state_dict",
    "training.saving": "load save",
}

if not TYPE_CHECKING:
    __all__, __getattr__ = _lazy_names(__name__, _NAMES)
    __all__.remove("Trainer")  # it needs transformers

    def __dir__() -> list[str]:
        return sorted(__all__)
