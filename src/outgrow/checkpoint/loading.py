"""`og.load`. All that can refuse a checkpoint comes before the first change."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import devices
from outgrow.checkpoint.base import on_every_rank, sources_in_base
from outgrow.checkpoint.context import BufferMemory, ranks_of, unwrapped
from outgrow.checkpoint.optimizers import NamedOptimizer, Optimizers, named_optimizers, saved_optimizers
from outgrow.checkpoint.randomness import set_random_state, usable
from outgrow.checkpoint.saving import history
from outgrow.checkpoint.shares import Fill, blank_like, fill_in_turn, holds, pieces_for, share_of
from outgrow.engine import engine_of
from outgrow.engine.base import is_compact
from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import READER_BYTES, Checkpoint, CheckpointTensor, PieceCopy
from outgrow.formats.manifest import PieceRecord
from outgrow.formats.tensors import LazyTensor
from outgrow.formats.values import Reference
from outgrow.formats.weights import exact_dtype, first_few
from outgrow.kernels.masters import master_dtype
from outgrow.optim.state import MASTER
from outgrow.parallel import Replicas, Replicated, local_part
from outgrow.params import Encoded, whole_source


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Puts a checkpoint into `model` and `optimizer`, however they are laid out, and returns its `extra`.

    Every rank calls it. Several optimizers go in a list, in the order in which they were saved. The random generators
    are restored too, unless `optimizer` is None and the checkpoint has one: that loads the weights alone.
    """
    model = unwrapped("og.load()", model)
    group, index = ranks_of("og.load()", model, reads_only=True)
    memory = BufferMemory("og.load()", model)
    replicas = engine.parallel.replicas if (engine := engine_of(model)) and engine.parallel else None
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        # Compare the checkpoint with the model and the optimizer.
        with group.together():
            history.finish_running_saves()
            named = named_optimizers("og.load()", model, optimizer)
            memory.begin(READER_BYTES)
            checkpoint = stack.enter_context(Checkpoint(path))
            in_base, unedited = sources_in_base(checkpoint, model, stack)
            with checkpoint.checking():
                weights = SavedModel(checkpoint, model, in_base)
                states = saved_optimizers(checkpoint, named, memory)
                for live, state in zip(named, states, strict=True):
                    weights.add(live.outside, state.outside)
                random = checkpoint.section("random")
                own = checkpoint.resolved(random[index % len(random)])
                random = usable(own)
            extra = checkpoint.resolved(checkpoint.section("extra"))
        if len(set(group.gather(checkpoint.identity))) > 1:
            raise InputError(f"og.load(): the ranks have opened different checkpoints, this one {checkpoint.folder}.")

        # A weight that is quantised, or read in place, stays so if it has its saved values already.
        with group.together():
            same = weights.already_held(unedited)
        weights.keep(on_every_rank(group, same))

        # Check every byte. A new optimizer takes its state in this pass; one with state would hold it twice.
        with group.together():
            needed = weights.names
            copies: list[PieceCopy] = []
            for state in (state for state in states if state.fresh):
                checkpoint.pieces.copy(copies)  # the one before's, since the store takes untouched pages for free ones
                copies = state.read()
                needed |= state.names
            untouched_bytes = sum(out.nbytes for _, out in copies if out is not None)
            checkpoint.pieces.copy(copies, weights.pieces(), memory.spare_bytes() - untouched_bytes, memory.borrow)
            others = [piece for name, t in checkpoint.tensors.items() if name not in needed for piece in t.pieces]
            checkpoint.pieces.check(others[group.index :: group.size])

        # Change the optimizer, then the weights.
        if replicas is not None:
            replicas.drop_prefetched()
        with group.together():
            for state in states:
                state.install()
            weights.load_extra_state()
        with group.together():
            weights.fill(named, replicas)
        if replicas is not None:
            weights.exchange(replicas)
        for prepared in (live.prepared for live in named if live.prepared):
            prepared.torn = False
        if named or checkpoint.state.get("optimizer") is None:
            set_random_state(random)
            devices.set_choices(own.get("kernels"))  # Other kernels would round differently.
    return extra


class SavedModel:
    """A saved model, checked against a live one. Making it changes nothing."""

    def __init__(self, checkpoint: Checkpoint, model: nn.Module, in_base: Mapping[str, LazyTensor]) -> None:
        self._checkpoint = checkpoint
        self._model = model
        saved: dict[str, Any] = {**checkpoint.section("model"), **in_base}
        state = model.state_dict(keep_vars=True)
        own = set(map(id, (*model.parameters(), *model.buffers())))
        self._tensors: dict[int, tuple[str, Tensor, LazyTensor]] = {}
        causes = []
        if lacking := [name for name in state if name not in saved]:
            causes.append(f"it lacks {first_few(lacking)}")
        left_out = checkpoint.base.keys if checkpoint.base else ()
        if surplus := [name for name in dict.fromkeys((*saved, *left_out)) if name not in state]:
            causes.append(f"it also has {first_few(surplus)}")
        if causes:
            raise self._mismatch("; ".join(causes))
        direct = {name: t for name, t in state.items() if id(t) in own and t.layout == torch.strided}
        self.add(direct, saved)
        # Extra state, and whatever a hook computes, goes back in through the model's own code.
        self._rest = OrderedDict((name, checkpoint.resolved(saved[name])) for name in state if name not in direct)
        self._rest._metadata = getattr(state, "_metadata", None)  # type: ignore[attr-defined]

    def _mismatch(self, cause: str) -> InputError:
        return InputError(
            f"og.load(): {self._checkpoint.folder} does not match the model: {cause}. Build the model that it was "
            "saved from."
        )

    def add(self, tensors: dict[str, Tensor], references: dict[str, Any]) -> None:
        """Pairs live tensors with the saved ones of the same names."""
        differing = []
        for name, tensor in tensors.items():
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                advice = "Pass weights= to og.prepare() first; a checkpoint will do."
                raise InputError(f"og.load(): {name} has no memory yet. {advice}")
            saved = references[name]
            if isinstance(saved, Reference):
                saved = self._checkpoint.source(saved.name)
            elif not isinstance(saved, LazyTensor):
                raise self._mismatch(f"its {name} is not a dense tensor")
            castable = saved.dtype == tensor.dtype or (saved.dtype.is_floating_point and tensor.is_floating_point())
            if saved.shape != tensor.shape or not castable:
                differing.append(f"{name} (saved {_shown(saved)}, expected {_shown(tensor)})")
            first, _, tied = self._tensors.setdefault(id(tensor), (name, tensor, saved))
            if _identity(tied) != _identity(saved):
                raise self._mismatch(f"the model ties {name} to {first}, and they were saved apart")
        if differing:
            raise self._mismatch(f"they differ in {first_few(differing)}")

    def already_held(self, unedited: Collection[str]) -> list[str]:
        """The frozen weights that are not worth filling, since this rank's boxes would stay as they are."""
        same = []
        for name, tensor, saved in self._tensors.values():
            if tensor.requires_grad:
                continue
            if name in unedited:
                same.append(name)
            elif is_compact(tensor):
                self._checkpoint.pieces.copy([])  # forgets what an unfinished comparison was reading ahead
                self._checkpoint.pieces.expect(pieces_for([Fill(share_of(tensor), saved)]))
                if holds(tensor, saved):
                    same.append(name)
        return same

    def keep(self, names: Collection[str]) -> None:
        """Leaves these tensors as they are."""
        self._tensors = {key: paired for key, paired in self._tensors.items() if paired[0] not in names}

    @property
    def names(self) -> set[str]:
        """The saved tensors of which every piece is needed by some rank."""
        return {saved.record.name for _, _, saved in self._tensors.values() if isinstance(saved, CheckpointTensor)}

    def pieces(self) -> Iterator[PieceRecord]:
        return pieces_for([Fill(share_of(tensor), saved) for _, tensor, saved in self._tensors.values()])

    def load_extra_state(self) -> None:
        if self._rest:
            self._model.load_state_dict(self._rest, strict=False)

    def fill(self, optimizers: Sequence[NamedOptimizer], replicas: Replicas | None) -> None:
        """Gives this rank's own boxes their saved values."""
        fills = []
        for _, tensor, saved in self._tensors.values():
            source = whole_source(local_part(tensor))
            if isinstance(source, Encoded) and source.stored.dtype != exact_dtype(saved):
                source.decode_for_good()
            master = None
            if optimizer := next((each for each in optimizers if each.keeps_master(tensor)), None):
                master = optimizer.inner.state[tensor][MASTER] = blank_like(tensor, master_dtype(tensor.dtype))
            fills.append(Fill(share_of(tensor, master), saved))
            torch.autograd.graph.increment_version(tensor)
        with replicas.trusting() if replicas else contextlib.nullcontext():
            self._checkpoint.pieces.copy(fill_in_turn(self._checkpoint, fills))

    def exchange(self, replicas: Replicas) -> None:
        """Completes the weights of which each rank keeps all and has read a part."""
        sources = (whole_source(local_part(tensor)) for _, tensor, _ in self._tensors.values())
        kept = [source.stored if isinstance(source, Encoded) else source for source in sources]
        slabs = (parts for weight in kept if isinstance(weight, Replicated) for parts in weight.slabs_to_exchange())
        replicas.exchange(slabs, "the loaded weights")


def _identity(saved: LazyTensor) -> object:
    """What is equal between two saved tensors if their values are."""
    return [piece[2:] for piece in saved.record.pieces] if isinstance(saved, CheckpointTensor) else saved


def _shown(tensor: Tensor | LazyTensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
