"""The CPU's choices of kernels (`kernels/choices.py`) as a whole: for checkpoints, other ranks and `outgrow doctor`."""

from collections.abc import Mapping

import torch

from outgrow.devices import overrides, upcast
from outgrow.kernels import choices, matmul, timing

_MACHINE = "machine"


def get_choices(*dtypes: torch.dtype) -> dict[str, str]:
    """The choices that this process has made, after it has made those for products in `dtypes`."""
    for dtype in dtypes:
        matmul.backend(dtype)
        upcast.is_slow(dtype)
    return {_MACHINE: timing.machine_key(), **choices.made}


def set_choices(saved: object) -> None:
    """Adopts what `get_choices` gave, also for models that are prepared already.

    Anything else is ignored, as are the choices of another kind of machine, whose bits this one cannot repeat.
    """
    if isinstance(saved, Mapping) and saved.get(_MACHINE) == timing.machine_key():
        choices.made.update({topic: each for topic, each in saved.items() if topic != _MACHINE and type(each) is str})
        overrides.refresh()


def remeasure_choices() -> bool:
    """Runs every race again and mends the cache. False if other programs kept it from that."""
    measured = [matmul.backend_choice(dtype).remeasure() for dtype in (torch.float32, torch.bfloat16)]
    measured += [upcast.speed_choice(dtype).remeasure() for dtype in (torch.bfloat16, torch.float16)]
    overrides.refresh()
    return all(measured)
