"""Each rank's random generators in a checkpoint, as JSON where the stock Trainer pickles them."""

import json
import random
from pathlib import Path

import numpy as np
import torch

import outgrow as og


def save(folder: Path, device: torch.device) -> None:
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        **{name: generator.get_state() for name, generator in _generators(device).items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    _file(folder).write_text(json.dumps(states, default=lambda array: array.tolist()))


def load(folder: Path, device: torch.device) -> None:
    if not _file(folder).exists():  # a rank that the saved run did not have
        return
    states = json.loads(_file(folder).read_text())
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(states["numpy"])
    for name, generator in _generators(device).items():
        if name in states:
            generator.set_state(torch.tensor(states[name], dtype=torch.uint8, device="cpu"))


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    gpu = {"cuda": torch.cuda.default_generators[device.index or 0]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **gpu}


def _file(folder: Path) -> Path:
    return folder / f"random_{og.rank()}.json"
