"""The bytes that cross between a cache and the tier below it in one step, when what is needed last is evicted first.

A pass has two moments at which most is held: the turn from forward to backward, and the end of backward. Whatever
exceeds the cache at one of them is below it then. The optimizer's state goes first, because one trip takes it past
every such moment of a step. Gradients go next, because one trip takes them past two.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Held:
    """A rank's bytes, by kind. `activations` are those of one pass."""

    trained: int
    frozen: int
    gradients: int
    state: int
    activations: int

    @property
    def weights(self) -> int:
        return self.trained + self.frozen

    @property
    def model(self) -> int:
        return self.weights + self.gradients + self.state


@dataclass(frozen=True)
class Flow:
    read: float = 0.0
    written: float = 0.0

    def __add__(self, other: "Flow") -> "Flow":
        return Flow(self.read + other.read, self.written + other.written)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """`update` comes on top of the first forward pass, and `accumulation` of each backward pass but the first."""

    passes: int
    forward: Flow
    backward: Flow
    update: Flow
    accumulation: Flow
    state_share: float
    """Of the optimizer's state, how much lives below the cache."""

    @property
    def total(self) -> Flow:
        each, again = self.forward + self.backward, self.passes - 1
        return self.update + Flow(
            self.passes * each.read + again * self.accumulation.read,
            self.passes * each.written + again * self.accumulation.written,
        )


def traffic(held: Held, cache_bytes: float, passes: int) -> Traffic:
    accumulates = passes > 1
    at_turn = held.weights + held.state + held.activations + held.gradients * accumulates - cache_bytes
    at_end = held.model - cache_bytes
    state = _within(max(at_turn, at_end), held.state)
    gradients = _within(max(at_end, at_turn * accumulates) - state, held.gradients)
    # Early layers' weights and activations are needed last alike.
    passing = held.weights + held.activations
    share = _within(at_turn - state - gradients * accumulates, passing) / max(passing, 1)
    activations, weights_at_turn = share * held.activations, share * held.weights
    weights_at_end = _within(at_end - state - gradients, held.weights)
    updated = _within(weights_at_turn + weights_at_end, held.weights) * held.trained / max(held.weights, 1)
    return Traffic(
        passes=passes,
        forward=Flow(weights_at_end, activations),
        backward=Flow(weights_at_turn + activations, gradients),
        update=Flow(state + gradients, state + updated),
        accumulation=Flow(gradients),
        state_share=state / max(held.state, 1),
    )


def _within(value: float, most: float) -> float:
    return min(max(value, 0), most)
