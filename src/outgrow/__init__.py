"""Train PyTorch models that are too big for the memory at hand.

Names load on first use, so that the command can answer `--help` and refuse bad input before PyTorch is imported.
"""

from typing import TYPE_CHECKING

from outgrow._lazy import lazy_names as _lazy_names

if TYPE_CHECKING:
    from outgrow import optim as optim
    from outgrow.checkpoint import load as load
    from outgrow.checkpoint import save as save
    from outgrow.checkpoint.access import export as export
    from outgrow.checkpoint.access import gradients as gradients
    from outgrow.checkpoint.access import state_dict as state_dict
    from outgrow.cli.function import finetune as finetune
    from outgrow.comm import Mesh as Mesh
    from outgrow.comm import RankError as RankError
    from outgrow.comm import device as device
    from outgrow.comm import init as init
    from outgrow.comm import rank as rank
    from outgrow.comm import spawn as spawn
    from outgrow.comm import world_size as world_size
    from outgrow.engine import plan as plan
    from outgrow.engine import prepare as prepare
    from outgrow.engine import release as release
    from outgrow.errors import OutgrowError as OutgrowError
    from outgrow.fused.loss import linear_cross_entropy as linear_cross_entropy
    from outgrow.integrations.trainer import Trainer as Trainer
    from outgrow.layout import Layout as Layout
    from outgrow.memory.moving import Block as Block
    from outgrow.memory.moving import move as move
    from outgrow.memory.moving import move_ as move_
    from outgrow.memory.tracing import MemoryTracer as MemoryTracer
    from outgrow.params import empty as empty
    from outgrow.precision.scaler import LossScaler as LossScaler
    from outgrow.tensor import DTensor as DTensor
    from outgrow.tensor import distribute as distribute
    from outgrow.tensor import from_local as from_local
    from outgrow.tensor import from_torch as from_torch
    from outgrow.tensor import local_map as local_map
    from outgrow.tensor import register_rule as register_rule
    from outgrow.tensor import strict as strict
    from outgrow.tensor import trace as trace

_NAMES = {
    "checkpoint": "load save",
    "checkpoint.access": "export gradients state_dict",
    "cli.function": "finetune",
    "comm": "Mesh RankError device init rank spawn world_size",
    "engine": "plan prepare release",
    "errors": "OutgrowError",
    "fused.loss": "linear_cross_entropy",
    "integrations.trainer": "Trainer",
    "layout": "Layout",
    "memory.moving": "Block move move_",
    "memory.tracing": "MemoryTracer",
    "optim": "optim",
    "params": "empty",
    "precision.scaler": "LossScaler",
    "tensor": "DTensor distribute from_local from_torch local_map register_rule strict trace",
}

if not TYPE_CHECKING:
    __all__, __getattr__ = _lazy_names(__name__, _NAMES)
    __all__.remove("Trainer")  # it needs transformers

    def __dir__() -> list[str]:
        return sorted(__all__)
