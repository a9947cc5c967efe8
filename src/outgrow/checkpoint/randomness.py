"""The global random generators. A prepared model seeds each rank's dropout from them, so they cover that too."""

import logging
import random
from typing import Any

import numpy as np
import torch

from outgrow import devices


def random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    version, words, spare = random.getstate()
    state["python"] = version, np.array(words, dtype=np.int64), spare
    return state | devices.gpu_random_state()


def set_random_state(state: dict[str, Any]) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    # Of another kind of bit generator than this process has, there is nothing to go on from.
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    devices.set_gpu_random_state(state)


def usable(state: dict[str, Any]) -> dict[str, Any]:
    """The saved state without the generators that this PyTorch refuses, whose layout it does not promise to keep."""
    if not 0 <= state["numpy"]["state"].get("pos", 0) <= 624:  # NumPy would read past its words
        raise ValueError("NumPy's position is out of range")
    before = random_state()
    kept = {key: state[key] for key in ("python", "numpy")}
    try:
        set_random_state(kept)
        for key in state.keys() & {"torch", *devices.ACCELERATORS}:
            try:
                set_random_state(kept | {key: state[key]})
                kept[key] = state[key]
            except RuntimeError as error:
                message = "og.load(): this PyTorch cannot take the saved %r generator, so dropout will differ: %s"
                logging.getLogger("outgrow").warning(message, key, error)
    finally:
        set_random_state(before)
    return kept
