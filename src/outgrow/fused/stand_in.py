"""What a replacement for a module's `forward` must show to those who inspect it."""

import inspect
from collections.abc import Callable
from typing import Any


class StandIn:
    __wrapped__: Callable[..., Any]

    def __getattr__(self, name: str) -> Any:
        # Libraries read a forward method's name, annotations and code. They must not find a way to copy or call it.
        if name not in ("__name__", "__qualname__", "__annotations__", "__code__", "__globals__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)
