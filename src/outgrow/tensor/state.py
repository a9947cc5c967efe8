"""The data behind a distributed tensor, and how views reach it.

A *root* owns its piece. A view is a chain of steps from a root. While every step aliases the memory of the one before,
the view is *resident* and keeps its piece at hand. Otherwise it is *lazy*: it keeps nothing, each read replays the
steps and each write is carried back through them, so it cannot go stale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from outgrow.tensor.move import move, move_to_new
from outgrow.tensor.spec import Spec

Change = Callable[[Tensor], object]


@dataclass(frozen=True)
class CopyStep:
    """A step that cannot alias. `write(outer, inner)` stores what `read(outer)` gave, once it has been changed."""

    spec: Spec
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], object]

    def alias(self, outer: Tensor) -> None:
        return None

    def edit(self, outer: Tensor, change: Change) -> None:
        # A read may hand back `outer`'s memory on some ranks, and a write must not overlap its source.
        inner = self.read(outer).clone()
        change(inner)
        self.write(outer, inner)


@dataclass(frozen=True)
class ViewStep:
    """A step that applies a view operator to the piece, or to a copy where the piece's strides do not allow it."""

    spec: Spec
    apply: Callable[[Tensor], Tensor]

    def alias(self, outer: Tensor) -> Tensor | None:
        if not self.spec.present:
            return self.spec.new_piece(outer.device)
        try:
            return self.apply(outer)
        except RuntimeError:
            return None

    def read(self, outer: Tensor) -> Tensor:
        inner = self.alias(outer)
        return self.apply(outer.clone(memory_format=torch.contiguous_format)) if inner is None else inner

    def edit(self, outer: Tensor, change: Change) -> None:
        inner = self.alias(outer)
        if inner is not None:
            change(inner)
            return
        copy = outer.clone(memory_format=torch.contiguous_format)
        change(self.apply(copy))
        outer.copy_(copy)


Step = CopyStep | ViewStep


def moved(source: Spec, target: Spec) -> CopyStep:
    """The step to the same tensor in another layout."""
    return CopyStep(
        target, lambda outer: move(outer, source, target), lambda outer, inner: outer.copy_(move(inner, target, source))
    )


class State:
    """Holds no `DTensor`, so that a view saved for the backward pass closes no cycle through the autograd graph."""

    __slots__ = ("local", "parent", "root", "spec", "step")

    def __init__(self, spec: Spec, local: Tensor | None) -> None:
        self.spec = spec
        self.local = local
        self.parent: State | None = None
        self.step: Step | None = None
        self.root: State | None = None

    def resident(self) -> Tensor | None:
        """The piece, if writing to it changes the tensor."""
        if self.root is not None and self.root.local is None:
            self.local = None
        return self.local

    def read(self) -> Tensor:
        local = self.resident()
        if local is not None:
            return local
        assert self.parent is not None and self.step is not None
        if not (self.spec.present or self.parent.spec.present):
            return self.spec.new_piece(self.parent.read().device)
        return self.step.read(self.parent.read())

    def edit(self, change: Change) -> None:
        local, parent, step = self.resident(), self.parent, self.step
        if local is not None:
            change(local)
            return
        assert parent is not None and step is not None
        if self.spec.present or parent.spec.present:
            parent.edit(lambda outer: step.edit(outer, change))

    def mark_changed(self) -> None:
        """Lets autograd see a write, for the sake of the pieces that `exposed` gave out."""
        torch.autograd.graph.increment_version(self.owner().read())

    def exposed(self) -> Tensor:
        """The piece as a new tensor object, since autograd writes history into what a function returns."""
        local = self.read()
        if self.root is None or self.root.local is None or self.local is None or type(local) is not Tensor:
            return local.detach()
        # Views made during dispatch do not share their base's version counter, so borrow it.
        alias = self.root.local.detach()
        alias.data = local
        return alias

    def derive(self, step: Step) -> State:
        outer = self.resident()
        view = State(step.spec, None if outer is None else step.alias(outer))
        view.parent, view.step, view.root = self, step, self.root or self
        return view

    def relocate(self, target: Spec, local: Tensor) -> State:
        """Hands this root's data to a new root in another layout. It and its views live on as lazy views of that."""
        root = State(target, local)
        self.local, self.parent, self.step = None, root, moved(target, self.spec)
        return root

    def settled(self) -> State | None:
        """This tensor after its root has added up its pending sum for good, if it covers the root step by step."""
        if self.parent is None:
            target = self.spec.summed()
            return self.relocate(target, move_to_new(self.read(), self.spec, target))
        if not isinstance(self.step, ViewStep) or self.spec.numel != self.parent.spec.numel:
            return None
        parent = self.parent.settled()
        return parent and parent.derive(ViewStep(self.spec.summed(), self.step.apply))

    def owner(self) -> State:
        state = self
        while state.parent is not None:
            state = state.parent
        return state
