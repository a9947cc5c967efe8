"""Makes a call of a block a second time, as the first found things, and drops what the second changes.

Recorded are the arguments, the modules' attributes and buffers, the state of every random generator in reach, and
PyTorch's modes. So a list that grows, an attention cache, batch statistics and dropout behave as in a single call.
Whatever else the block depends on is not recorded; `recompute` finds out if that has changed.
"""

import contextlib
import gc
import io
import pickle
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from outgrow import _torch
from outgrow.activations.ambient import MODES, autocast_as_now, generator_state, is_generator, requires_grad_state
from outgrow.activations.saved import SavedTensor, hooks_in_force, is_plain
from outgrow.devices import interface_for, is_gpu
from outgrow.tensor import DTensor

# Tensors up to this size are copied before the call, so that it may change them: the counters of a cache, for one.
_LARGEST_COPIED_BYTES = 1024
_CONTAINERS = frozenset((list, set, dict, OrderedDict, defaultdict, deque))
_NOT_SEARCHED = frozenset((*vars(nn.Module()), "forward"))
_SEARCH_DEPTH = 5
_IS_ARGUMENT = "_outgrow_argument"


class NotReplayable(Exception):
    """The arguments cannot be copied."""


class Replay:
    """One call of `block`, recorded just before it is made."""

    def __init__(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump((args, kwargs))
        except Exception as error:  # an object's `__reduce__` may raise anything
            raise NotReplayable from error
        self._pickled = file.getvalue()
        self._uncopied = pickler.uncopied
        self._inputs = [_save_input(tensor) for tensor in pickler.tensors]
        self._attributes = {module: _copy_attributes(vars(module)) for module in block.modules()}

        own = [
            value
            for attributes in self._attributes.values()
            for name, value in attributes.items()
            if name not in _NOT_SEARCHED and not _is_copied(value)
        ]
        held = _search([*own, *self._uncopied])
        parameters = list(block.parameters())
        shared = [tensor for tensor in pickler.tensors if not _is_copied(tensor)]
        shared += [*parameters, *(item for item in held if isinstance(item, torch.Tensor))]
        self._versions = [(tensor, tensor._version) for tensor in shared if not tensor.is_inference()]

        devices = {tensor.device for tensor in (*pickler.tensors, *parameters[:1])}
        generators = [torch.default_generator, random, np.random, *filter(is_generator, held)]
        generators += [interface_for(device).generator() for device in devices if is_gpu(device)]
        self._draws = [(state, state.read()) for state in map(generator_state, generators)]
        self._modes = [(state, state.read()) for state in (*MODES, requires_grad_state(parameters))]
        self._autocasts = [autocast_as_now(kind) for kind in {"cpu", *(device.type for device in devices)}]
        self._sees_subclasses = _torch.is_torch_function_enabled()

    def seal(self) -> bool:
        """To be called after the first call. False if it wrote to a tensor of which there is no earlier copy."""
        unchanged = all(tensor._version == version for tensor, version in self._versions)
        self._versions = []
        return unchanged

    @contextlib.contextmanager
    def rewound(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Puts all that was recorded in place for a while, and yields copies of the arguments."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.enable_grad())
            if self._sees_subclasses:  # `autograd.grad` for stored weights runs with that turned off
                undo.enter_context(_torch.EnableTorchFunction())
            arguments = _Unpickler(self._pickled, [restore() for restore in self._inputs], self._uncopied).load()
            for module, attributes in self._attributes.items():
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", _copy_attributes(attributes))
            for state, recorded in self._draws:
                undo.callback(state.write, state.read())
                state.write(recorded)
            for state, recorded in self._modes:
                # Most modes belong to the whole process, so they are left alone where they can be.
                if (current := state.read()) != recorded:
                    undo.callback(state.write, current)
                    state.write(recorded)
            for autocast in self._autocasts:
                undo.enter_context(autocast())
            yield arguments


def save_outside(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Saves `tensor` through the hooks that are in force, such as those that spill. Returns the way to get it back."""
    if (hooks := hooks_in_force()) is None:
        return SavedTensor(tensor).unpack
    pack, unpack = hooks
    return partial(unpack, pack(tensor))


def is_argument(tensor: torch.Tensor) -> bool:
    """For a pack hook: whether a `Replay` is saving `tensor`, before its call."""
    return _IS_ARGUMENT in vars(tensor)


def _save_input(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A function that gives the second call its own version of an argument."""
    requires_grad = tensor.requires_grad
    if _is_copied(tensor):
        return tensor.detach().clone().requires_grad_(requires_grad).clone
    if isinstance(tensor, nn.Parameter) or tensor.is_inference():
        return lambda: tensor
    # `.data` has a version counter of its own. Other blocks may write to their parts of a cache that this one only
    # passes by, and a write to a tensor that it does use shows in the checksums.
    alias = tensor.detach() if isinstance(tensor, DTensor) else tensor.data
    vars(alias)[_IS_ARGUMENT] = True
    restore = save_outside(alias)
    return lambda: restore().detach().requires_grad_(requires_grad)


def _is_copied(value: Any) -> bool:
    return type(value) is torch.Tensor and is_plain(value) and value.nbytes <= _LARGEST_COPIED_BYTES


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copies a module's buffers and containers, also those of parameters and hooks, which a call may fill."""
    copies = dict(attributes)
    for name, value in attributes.items():
        if type(value) in _CONTAINERS:
            copies[name] = value.copy()
        elif _is_copied(value):
            copies[name] = value.clone()
    # Batch norm writes to its statistics without a trace, so all buffers are copied, whatever their size.
    copies["_buffers"] = {name: None if old is None else old.clone() for name, old in copies["_buffers"].items()}
    return copies


class _Pickler(pickle.Pickler):
    """Copies the objects around some tensors. Tensors, generators and all that is callable are only numbered."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[torch.Tensor, int] = {}
        self.uncopied: list[Any] = []

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, torch.Tensor):
            return self.tensors.setdefault(item, len(self.tensors))
        # A bare object is a sentinel, and a copy would not be the same one.
        if callable(item) or is_generator(item) or type(item) is object:
            self.uncopied.append(item)
            return -len(self.uncopied)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[torch.Tensor], uncopied: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._numbered = [*tensors, *reversed(uncopied)]

    def persistent_load(self, number: int) -> Any:
        return self._numbered[number]


def _search(level: list[Any]) -> list[Any]:
    """These objects, and what they hold a few references deep: in containers, attributes, methods and closures."""
    found: dict[int, Any] = {}
    for _ in range(_SEARCH_DEPTH):
        new = {id(item): item for item in level if id(item) not in found}
        found |= new
        level = []
        for item in filter(gc.is_tracked, new.values()):
            if isinstance(item, FunctionType):
                level += item.__closure__ or ()
            elif not isinstance(item, (type, ModuleType, nn.Module, torch.Tensor)):
                level += gc.get_referents(item)
    return list(found.values())
