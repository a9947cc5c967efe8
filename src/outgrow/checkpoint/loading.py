"""`og.load`. All that can refuse a checkpoint comes before the first change."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from outgrow import devices
from outgrow.checkpoint.context import BufferMemory, ranks_of, unwrapped
from outgrow.checkpoint.optimizers import NamedOptimizer, Optimizers, named_optimizers, saved_optimizers
from outgrow.checkpoint.randomness import set_random_state, usable
from outgrow.checkpoint.saving import history
from outgrow.checkpoint.shares import Fill, blank_like, fill_in_turn, pieces_for, share_of
from outgrow.engine import engine_of
from outgrow.errors import InputError
from outgrow.formats.checkpoint_reader import READER_BYTES, Checkpoint, CheckpointTensor, PieceCopy
from outgrow.formats.manifest import PieceRecord
from outgrow.formats.values import Reference
from outgrow.formats.weights import first_few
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
            with checkpoint.checking():
                weights = SavedModel(checkpoint, model)
                states = saved_optimizers(checkpoint, named, memory)
                for live, state in zip(named, states, strict=True):
                    weights.add(live.outside, state.outside)
                random = checkpoint.section("random")
                own = checkpoint.resolved(random[index % len(random)])
                random = usable(own)
            extra = checkpoint.resolved(checkpoint.section("extra"))
        if len(set(group.gather(checkpoint.identity))) > 1:
            raise InputError(f"og.load(): the ranks have opened different checkpoints, this one {checkpoint.folder}.")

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

    def __init__(self, checkpoint: Checkpoint, model: nn.Module) -> None:
        self._checkpoint = checkpoint
        self._model = model
        saved: dict[str, Any] = dict(checkpoint.section("model"))
        state = model.state_dict(keep_vars=True)
        own = set(map(id, (*model.parameters(), *model.buffers())))
        self._tensors: dict[int, tuple[str, Tensor, CheckpointTensor]] = {}
        causes = []
        if lacking := [name for name in state if name not in saved]:
            causes.append(f"it lacks {first_few(lacking)}")
        if surplus := [name for name in saved if name not in state]:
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
            if not isinstance(references[name], Reference):
                raise self._mismatch(f"its {name} is not a dense tensor")
            saved = self._checkpoint.source(references[name].name)
            castable = saved.dtype == tensor.dtype or (saved.dtype.is_floating_point and tensor.is_floating_point())
            if saved.shape != tensor.shape or not castable:
                differing.append(f"{name} (saved {_shown(saved)}, expected {_shown(tensor)})")
            first, _, tied = self._tensors.setdefault(id(tensor), (name, tensor, saved))
            if [piece[2:] for piece in tied.record.pieces] != [piece[2:] for piece in saved.record.pieces]:
                raise self._mismatch(f"the model ties {name} to {first}, and they were saved apart")
        if differing:
            raise self._mismatch(f"they differ in {first_few(differing)}")

    @property
    def names(self) -> set[str]:
        """The saved tensors of which every piece is needed by some rank."""
        return {saved.record.name for _, _, saved in self._tensors.values()}

    def pieces(self) -> Iterator[PieceRecord]:
        return pieces_for([Fill(share_of(tensor), saved) for _, tensor, saved in self._tensors.values()])

    def load_extra_state(self) -> None:
        if self._rest:
            self._model.load_state_dict(self._rest, strict=False)

    def fill(self, optimizers: Sequence[NamedOptimizer], replicas: Replicas | None) -> None:
        """Gives this rank's own boxes their saved values."""
        fills = []
        for _, tensor, saved in self._tensors.values():
            if isinstance(source := whole_source(local_part(tensor)), Encoded) and source.stored.dtype != saved.dtype:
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


def _shown(tensor: Tensor | CheckpointTensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
