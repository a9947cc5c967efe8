"""The global random generators. A prepared model seeds each rank's dropout from them, so they cover that too."""

import random
from typing import Any

import numpy as np
import torch


def random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    version, words, spare = random.getstate()
    state["python"] = version, np.array(words, dtype=np.int64), spare
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_random_state(state: dict[str, Any]) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    # Of another kind of bit generator than this process has, there is nothing to go on from.
    if state["numpy"]["bit_generator"] == np.random.get_state(legacy=False)["bit_generator"]:
        np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def check_random_state(state: dict[str, Any]) -> None:
    if not 0 <= state["numpy"]["state"].get("pos", 0) <= 624:  # NumPy would read past its words
        raise ValueError("NumPy's position is out of range")
    before = random_state()
    try:
        set_random_state(state)
    except RuntimeError as error:
        raise ValueError(f"{error}") from None
    finally:
        set_random_state(before)
