"""Replaces some of PyTorch's CPU kernels, for one dtype, in the whole process, for as long as a token lives.

That is below autograd, so it covers every backward pass, recomputation and custom function.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Kernel = Callable[..., Any]
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class Replacement(NamedTuple):
    """`kernel(original, *args, **kwargs)` gets the calls whose floating operands agree in dtype, or all if `mixed`."""

    operator: str
    kernel: Kernel
    key: str = "CPU"
    mixed: bool = False


_lock = threading.Lock()
_overrides: "weakref.WeakValueDictionary[tuple[str, str], _Override]" = weakref.WeakValueDictionary()


class Token:
    def __init__(self, dtype: torch.dtype, replacements: Iterable[Replacement]) -> None:
        self._held = []
        with _lock:
            for replacement in replacements:
                place = replacement.operator, replacement.key
                override = _overrides[place] = _overrides.get(place) or _Override(*place)
                self._held.append(override)
                stack = override.replacements.setdefault(dtype, [])
                stack.append(replacement)
                weakref.finalize(self, stack.remove, replacement)

    def __deepcopy__(self, memo: object) -> "Token":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


# A garbage collection may end the last token while one of its kernels is running, which must then stay in memory.
_pinned: dict[tuple[str, str], object] = {}


class _Override:
    """One operator's kernel. Nothing that PyTorch holds refers to this object, and its death restores the original."""

    def __init__(self, operator: str, key: str) -> None:
        self.replacements: dict[torch.dtype, list[Replacement]] = {}
        original, replacements = torch.library.get_kernel(f"aten::{operator}", key).call_boxed, self.replacements

        def kernel(declined: torch.dtype | None, keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
            dtype = args[0].dtype
            for chosen in replacements.get(dtype, [])[:1] if dtype is not declined else ():
                if chosen.mixed or _all_of(dtype, (*args, *kwargs.values())):
                    with torch._C._DisableAutocast():
                        return chosen.kernel(functools.partial(kernel, dtype, keys), *args, **kwargs)
            return original(keys, *args, **kwargs)

        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(operator, functools.partial(kernel, None), key, with_keyset=True)
        _pinned[operator, key] = torch.library.get_kernel(f"aten::{operator}", key)
        weakref.finalize(self, library._destroy)


def _all_of(dtype: torch.dtype, values: Any) -> bool:
    return all(
        _all_of(dtype, value) if isinstance(value, (list, tuple)) else value.dtype is dtype
        for value in values
        if isinstance(value, (list, tuple)) or (isinstance(value, Tensor) and value.is_floating_point())
    )
