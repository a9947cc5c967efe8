"""peft's adapters on a model that has no values yet."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def keeping_new_values() -> Iterator[None]:
    """peft moves an adapter to its layer's device, which for an empty model loses its values. This puts them back."""
    made: list[tuple[nn.Module, str, nn.Parameter]] = []
    with nn.modules.module.register_module_parameter_registration_hook(lambda *new: made.append(new)):
        yield
    for module, name, parameter in made:
        if not parameter.is_meta and getattr(getattr(module, name, None), "is_meta", False):
            setattr(module, name, parameter)
