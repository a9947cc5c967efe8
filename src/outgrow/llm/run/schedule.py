"""The learning rate as a pure function of the step."""

import math

from outgrow.llm.options import Options

_DEFAULT_WARMUP_SHARE = 0.03


def learning_rate(options: Options, step: int, steps: int) -> float:
    """`step` counts from 0. No step has a rate of zero: warm-up starts, and decay ends, one step away from it."""
    warmup = int(_DEFAULT_WARMUP_SHARE * steps) if options.warmup is None else options.warmup
    if step < warmup:
        return options.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * shares[options.schedule]
