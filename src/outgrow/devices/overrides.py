"""Replaces some of PyTorch's CPU kernels, for one dtype, in the whole process.

That is below autograd, so it covers every backward pass, recomputation and custom function.
"""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outgrow import _torch

Kernel = Callable[..., Any]
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_Slot = tuple[str, str]  # an operator and a dispatch key


class Replacement(NamedTuple):
    """`kernel(original, *args, **kwargs)` gets the calls whose floating operands agree in dtype, or all if `mixed`.

    It is only installed while `when()` holds, which `refresh` asks again.
    """

    operator: str
    kernel: Kernel
    key: str = "CPU"
    mixed: bool = False
    when: Callable[[], bool] = lambda: True


class _Override:
    """The kernel that is registered for one slot. It picks a replacement by dtype, or calls PyTorch's."""

    def __init__(self, operator: str, key: str) -> None:
        self.replacements: dict[torch.dtype, Replacement] = {}
        self._original = torch.library.get_kernel(f"aten::{operator}", key).call_boxed
        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.library.impl(operator, functools.partial(self._call, None), key, with_keyset=True)
        _kept_alive[operator, key] = torch.library.get_kernel(f"aten::{operator}", key)

    def _call(self, declined: torch.dtype | None, keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        """A replacement's `original` comes back here, so that upcast operands reach the replacement for fp32."""
        dtype = args[0].dtype
        chosen = None if dtype is declined else self.replacements.get(dtype)
        if chosen is None or not (chosen.mixed or _all_of(dtype, (*args, *kwargs.values()))):
            return self._original(keys, *args, **kwargs)
        with _torch.DisableAutocast():
            return chosen.kernel(functools.partial(self._call, dtype, keys), *args, **kwargs)


_lock = threading.RLock()  # reentrant, because a garbage collection may end a use at any moment
_uses: list[tuple[torch.dtype, list[Replacement]]] = []  # of two for one slot and dtype, the earlier wins
_overrides: dict[_Slot, _Override] = {}
# An override may end while its kernel is running, which must then stay in memory.
_kept_alive: dict[_Slot, object] = {}


@contextlib.contextmanager
def override_kernels(dtype: torch.dtype, replacements: Iterable[Replacement]) -> Iterator[None]:
    use = (dtype, list(replacements))
    _uses.append(use)
    is_exiting = sys.is_finalizing  # a use that is never ended ends when this module's globals are gone
    try:
        refresh()
        yield
    finally:
        if not is_exiting():
            _uses.remove(use)
            refresh()


def refresh() -> None:
    """Makes PyTorch's registrations those that the running uses ask for."""
    with _lock:
        served = None
        while served != _uses:  # one may end meanwhile
            served = list(_uses)
            wanted: dict[_Slot, dict[torch.dtype, Replacement]] = {}
            for dtype, replacements in served:
                for each in replacements:
                    if each.when():
                        wanted.setdefault((each.operator, each.key), {}).setdefault(dtype, each)
            for slot in list(_overrides):
                if slot not in wanted and (override := _overrides.pop(slot, None)):
                    override.library._destroy()
            for slot, by_dtype in wanted.items():
                override = _overrides.get(slot) or _Override(*slot)
                override.replacements = by_dtype
                _overrides[slot] = override


def _all_of(dtype: torch.dtype, values: Any) -> bool:
    """Whether all floating tensors among the values, and in lists of them, are of `dtype`."""
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype is not dtype and value.is_floating_point():
                return False
        elif isinstance(value, (list, tuple)) and not _all_of(dtype, value):
            return False
    return True
