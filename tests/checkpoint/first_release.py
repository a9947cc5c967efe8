"""The runs whose checkpoints the first release wrote into `first-release/`. Those are never written again."""

from pathlib import Path

import torch
from torch import nn

import outgrow as og

FOLDER = Path(__file__).with_name("first-release")
SETTINGS = {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-4}


def built(kind, phase=0):
    """No value is drawn at random, so that another PyTorch builds the same. `phase` gives other values."""
    model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 3))
    if kind == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))
    for at, parameter in enumerate(model.parameters()):
        parameter.data.copy_(waves(at + phase, *parameter.shape) / 4)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if kind == "8-bit":
        return model, og.optim.AdamW(trained, state_bits=8, **SETTINGS)
    return model, torch.optim.AdamW(trained, **SETTINGS)


def waves(phase, *shape):
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + phase).sin().view(shape)


def train(model, optimizer, steps):
    for step in steps:
        (model(waves(step, 5, 20)) - waves(-step, 5, 3)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def write(kind):
    """How they were made."""
    model, optimizer = og.prepare(*built(kind), precision="fp32", host_cache=0)
    train(model, optimizer, range(2))
    og.save(FOLDER / kind, model, optimizer, {"step": 2})
