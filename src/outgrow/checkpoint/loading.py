"""`og.load`. All that can refuse a checkpoint comes before the first change."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
from torch import nn

from outgrow.checkpoint import pending
from outgrow.checkpoint.optimizers import Named
from outgrow.checkpoint.randomness import set_random_state, usable
from outgrow.checkpoint.setting import Setting, unwrapped
from outgrow.checkpoint.states import SavedOptimizer
from outgrow.checkpoint.weights import SavedModel
from outgrow.errors import InputError
from outgrow.formats.pieces import READER_BYTES
from outgrow.formats.reading import Checkpoint


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Puts a checkpoint into `model` and `optimizer`, however they are laid out, and returns its `extra`.

    Every rank calls it. It restores the random generators too, unless `optimizer` is None and the checkpoint has
    one: that loads the weights alone.
    """
    setting = Setting("og.load()", model := unwrapped(model), reads_only=True)
    with contextlib.ExitStack() as stack:
        with setting.together():
            pending.finish_earlier_saves()
            named = None if optimizer is None else Named("og.load()", model, optimizer)
            setting.begin(READER_BYTES)
            checkpoint = stack.enter_context(Checkpoint(path))
            with checkpoint.checking():
                weights, state = SavedModel(checkpoint, model), None
                if named is not None:
                    state = SavedOptimizer(checkpoint, named, setting, weights.saved)
                    weights.add(named.outside, state.outside)
                random = checkpoint.section("random")
                random = usable(checkpoint.resolved(random[setting.index % len(random)]))
            extra = checkpoint.resolved(checkpoint.section("extra"))
        if len(set(everyone := setting.gather(checkpoint.identity))) > 1:
            raise InputError(f"og.load(): the ranks have opened different checkpoints, this one {checkpoint.folder}.")
        # A new optimizer takes its state in the pass that checks it. One with state would hold it twice.
        fresh = named is not None and not any(named.inner.state.values())
        with setting.together():
            needed, copies = weights.names, []
            if state is not None and fresh:
                copies = state.read()
                needed |= state.names
            untouched_bytes = sum(out.nbytes for _, out in copies if out is not None)
            checkpoint.pieces.copy(copies, weights.pieces(), setting.spare_bytes() - untouched_bytes, setting.borrow)
            others = [
                piece for name, saved in checkpoint.tensors.items() if name not in needed for piece in saved.pieces
            ]
            checkpoint.pieces.check(others[setting.index % len(everyone) :: len(everyone)])
        if setting.team is not None:
            setting.team.replicas.drop_prefetched()
        with setting.together():
            if named is not None and state is not None:
                if not fresh:
                    named.inner.state.clear()
                    checkpoint.pieces.copy(state.read())
                state.install()
            weights.load_extra_state()
        with setting.together():
            weights.fill(named, setting.team)
        if setting.team is not None:
            weights.exchange(setting.team)
        if optimizer is not None or checkpoint.state.get("optimizer") is None:
            set_random_state(random)
    return extra
