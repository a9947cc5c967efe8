"""A gradient in the store, which never has to exist whole.

A layer's backward does not compute its weight's gradient. It returns a `Gradient` that only lists `LazyGrad`s, the
terms of a sum. When autograd adds that to `.grad`, each term is computed slab by slab, straight into the stored slabs.

With `master_bits=16` the slabs are stored in bf16. The gradient still reads as fp32, and its terms add up in that.
"""

from __future__ import annotations

import contextlib
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from outgrow._torch import queue_callback
from outgrow.kernels import gradients as kernels
from outgrow.memory import Access, Residency, Store
from outgrow.params.geometry import Geometry
from outgrow.params.slabs import Slabs, Stored

HALF = (torch.float16, torch.bfloat16)
# A pending term holds the activations that it is computed from, so a weight that is used in a loop must not pile them.
_MOST_PENDING_TERMS = 3


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """Gradients of 16-bit weights add up in fp32, where small ones are not lost and unscaled ones do not underflow."""
    return torch.promote_types(dtype, torch.float32)


def stored_gradient_dtype(weight: Slabs) -> torch.dtype:
    """The dtype in which the store keeps a weight's `.grad`."""
    return weight.dtype if weight.rounds_stochastically else gradient_dtype(weight.dtype)


def blend(out: torch.Tensor, value: torch.Tensor, alpha: float, beta: float) -> None:
    """`out = beta * out + alpha * value`. As in BLAS, `out` may hold anything when `beta` is 0."""
    if beta:
        (out if beta == 1 else out.mul_(beta)).add_(value, alpha=alpha)
    elif alpha == 1:
        out.copy_(value)
    else:
        out.copy_(value).mul_(alpha)


@dataclass(frozen=True)
class LazyGrad:
    """One term of a gradient, not yet computed. It is zero outside the slabs `indices`, if those are given.

    `add(index, out, alpha, beta)` sets `out`, a shaped slab, to `beta * out + alpha * term`.
    """

    add: Callable[[int, torch.Tensor, float, float], None]
    indices: Collection[int] | None = None
    alpha: float = 1.0

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor, geometry: Geometry) -> LazyGrad:
        return cls(lambda index, out, alpha, beta: blend(out, geometry.part(index, tensor), alpha, beta))

    @classmethod
    def of_slabs(cls, slabs: Slabs) -> LazyGrad:
        shaped = slabs.geometry.shaped
        return cls(lambda index, out, alpha, beta: blend(out, shaped(index, slabs.read(index)), alpha, beta))

    def times(self, factor: float) -> LazyGrad:
        return replace(self, alpha=self.alpha * factor)


class Sum(Slabs):
    """A gradient that autograd can add to: one rank's `Gradient`, or one that awaits its sum over ranks."""

    @abstractmethod
    def add(self, terms: Sequence[LazyGrad]) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...


class Gradient(Stored, Sum):
    """A weight's gradient on this rank.

    `in_flight` is true while autograd passes it between nodes, and false once it is a parameter's `.grad`.
    `fetch` gives a slab in `stored_dtype`. `read` and `edit` give it in `dtype`, which is at least fp32.
    """

    def __init__(self, store: Store, geometry: Geometry, stored_dtype: torch.dtype, key: Hashable = None) -> None:
        super().__init__(store, geometry, stored_dtype, "gradients", key)
        self.stored_dtype = stored_dtype
        self.dtype = gradient_dtype(stored_dtype)
        self.in_flight = False
        self.is_running_sum = False  # whether autograd's `a + b` may add to it in place
        self._pending: Sequence[LazyGrad] = ()
        self._factors = [1.0] * len(geometry)  # not yet multiplied into the slabs
        self._squares: list[float | torch.Tensor | None] = [0.0] * len(geometry)  # each slab's sum of them, if known

    @classmethod
    def lazy(cls, like: Slabs, terms: Sequence[LazyGrad]) -> Gradient:
        """The gradient of `like` that is the sum of `terms`, for a backward function to return."""
        gradient = cls(like.store, like.geometry, gradient_dtype(like.dtype), (like.key, "sum"))
        gradient.in_flight = True
        gradient._pending = terms
        if like.turn is not None and like.key not in like.turn.gradient_sums:
            # The next micro-batches add theirs to it. Left pending, it would keep its activations until then.
            like.turn.gradient_sums[like.key] = gradient
            gradient.is_running_sum = True
        if gradient.is_running_sum or len(terms) > _MOST_PENDING_TERMS:
            gradient._compute()
        reference = weakref.ref(gradient)

        def after_backward() -> None:
            # Somebody kept it, and after backward the tensors behind its terms may change.
            if (kept := reference()) is not None:
                kept._compute()
                kept.in_flight = False

        queue_callback(after_backward)
        return gradient

    @property
    def terms(self) -> Sequence[LazyGrad]:
        return self._pending or [LazyGrad.of_slabs(self)]

    def _compute(self) -> None:
        if self._pending:
            terms = self._pending
            self._pending = ()
            self.add(terms)

    def add(self, terms: Sequence[LazyGrad]) -> None:
        self._compute()
        for index, block in enumerate(self.blocks):
            touching = [term for term in terms if term.indices is None or index in term.indices]
            if not touching:
                continue
            self.finish_update(index)
            beta = 0.0 if block.residency is Residency.BLANK else self._factors[index]
            flat = self.store.fetch(block, Access.UPDATE if beta else Access.REPLACE)
            self._factors[index] = 1.0
            self._squares[index] = None
            with torch.no_grad(), torch.autocast(flat.device.type, enabled=False):
                total = flat if flat.dtype == self.dtype else self._scratch(index)
                if beta and total is not flat:
                    total.copy_(flat)
                for term in touching:
                    term.add(index, self.geometry.shaped(index, total), term.alpha, beta)
                    beta = 1.0
                if total is not flat:
                    flat.copy_(total)
            if self.store.has_evicted and not self.in_flight:
                # Now, while the slab is at hand: the step's norm then reads nothing from disk.
                self._squares[index] = self._sum_squares(flat)

    def clear(self) -> None:
        self._pending = ()
        for index in range(len(self.blocks)):
            self.fetch(index, Access.REPLACE).zero_()

    def empty_like(self, key: Hashable = None) -> Gradient:
        return Gradient(self.store, self.geometry, self.stored_dtype, key)

    def scale(self, factor: float) -> None:
        """Multiplies by a positive, finite `factor`, when each slab is next touched."""
        self._compute()
        for index in range(len(self.blocks)):
            self.finish_update(index)
            self._factors[index] *= factor

    def fetch(self, index: int, access: Access, *, to_host: bool = False) -> torch.Tensor:
        self._compute()
        if access is not Access.READ:  # a deferred update only reads the gradient
            self.finish_update(index)
        factor = 1.0 if access is Access.REPLACE else self._factors[index]
        fetch = self.store.fetch_to_host if to_host else self.store.fetch
        flat = fetch(self.blocks[index], access if factor == 1 else Access.UPDATE)
        known = self._squares[index]
        self._factors[index] = 1.0
        if access is not Access.READ:
            self._squares[index] = None
        elif known is not None and factor != 1:
            self._squares[index] = known * factor**2
        return flat if factor == 1 else flat.mul_(factor)

    def read(self, index: int) -> torch.Tensor:
        if self.stored_dtype == self.dtype:
            return self.fetch(index, Access.READ)
        self._compute()
        # The factor stays pending: in the stored slab it would round again.
        values = self._scratch(index).copy_(self.store.fetch(self.blocks[index], Access.READ))
        return values if self._factors[index] == 1 else values.mul_(self._factors[index])

    @contextlib.contextmanager
    def edit(self, index: int, access: Access = Access.UPDATE) -> Iterator[torch.Tensor]:
        if self.stored_dtype == self.dtype:
            yield self.fetch(index, access)
            return
        values = self._scratch(index) if access is Access.REPLACE else self.read(index)
        yield values
        self.fetch(index, Access.REPLACE).copy_(values)

    def sum_squares(self) -> float:
        return sum_squares([self])[0]

    def _sum_squares(self, flat: torch.Tensor) -> float | torch.Tensor:
        if self.store.accelerator is None:
            return kernels.sum_squares([flat])[0]
        # Left as a tensor, since reading a GPU's number waits for the GPU.
        return torch.linalg.vector_norm(flat, dtype=self.dtype).square_()  # type: ignore[no-any-return]


def sum_squares(grads: Sequence[Gradient | torch.Tensor]) -> list[float]:
    """Each gradient's sum of squares. A GPU is waited for once for all of them, not once for each."""
    plain = [grad for grad in grads if isinstance(grad, torch.Tensor)]
    stored = [grad for grad in grads if isinstance(grad, Gradient)]
    at_hand: dict[tuple[Gradient, int], torch.Tensor] = {}  # slabs that are all in memory anyway
    unread: dict[tuple[Gradient, int], torch.Tensor] = {}  # sums that are still on a GPU
    for gradient in stored:
        gradient._compute()
        for index, block in enumerate(gradient.blocks):
            if gradient._squares[index] is None and not gradient.store.has_evicted:
                at_hand[gradient, index] = gradient.store.fetch(block, Access.READ)
            elif gradient._squares[index] is None:
                gradient._squares[index] = gradient._sum_squares(gradient.store.fetch(block, Access.READ))
            if isinstance(known := gradient._squares[index], torch.Tensor):
                unread[gradient, index] = known

    sums = iter([*kernels.to_floats(list(unread.values())), *kernels.sum_squares([*at_hand.values(), *plain])])
    for gradient, index in (*unread, *at_hand):
        gradient._squares[index] = next(sums)

    def total(gradient: Gradient) -> float:
        slabs = zip(gradient._squares, gradient._factors, strict=True)
        return sum(float(known or 0) * factor**2 for known, factor in slabs)

    return [total(grad) if isinstance(grad, Gradient) else next(sums) for grad in grads]
