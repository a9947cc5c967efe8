"""The model of the committed checkpoint in `format-1/`. That folder is never written again: it is what users have."""

import math
from pathlib import Path

import torch
from torch import nn

import outgrow as og

FOLDER = Path(__file__).with_name("format-1")
EXTRA = {"step": 1, "pair": (-math.inf, b"\0\xff"), "keys": {3: {"x"}}, "dtype": torch.float16}


def built():
    model = nn.ModuleDict({"wide": nn.Linear(20, 32), "narrow": nn.Linear(32, 2), "frozen": nn.Linear(2, 2)})
    model.frozen.requires_grad_(False)
    model.tied = model.narrow.weight
    model.register_buffer("count", torch.tensor(0))
    groups = [{"params": model.wide.parameters(), "state_bits": 8}, {"params": model.narrow.parameters()}]
    return model, og.optim.AdamW(groups)


def value_of(parameter):
    """More bits than fp16 has."""
    return (torch.arange(parameter.numel()) / 64 + 1 + 2**-20).view(parameter.shape)


def gradient_of(parameter):
    return 2.0 ** -(torch.arange(parameter.numel()) % 5).view(parameter.shape)


def write(folder):
    """How it was made, with `og.spawn(write, 2, FOLDER)`. A rate of zero keeps the weights at their formula."""
    model, optimizer = built()
    for parameter in model.parameters():
        parameter.data.copy_(value_of(parameter))
    model.count += 7
    for group in optimizer.param_groups:
        group.update(lr=0.0, betas=(0.5, 0.75))
    model, optimizer = og.prepare(model, optimizer, precision="fp16", zero=1, scaler=og.LossScaler(initial_scale=8))
    optimizer.backward(sum((p.float() * gradient_of(p)).sum() for p in model.parameters()))
    optimizer.step()
    optimizer.param_groups[1]["lr"] = 0.25
    torch.manual_seed(5 + og.rank())
    og.save(folder, model, optimizer, EXTRA | {"tensor": torch.arange(3)})
