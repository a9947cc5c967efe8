"""A plain PyTorch loop, moved to outgrow. The marked lines are all that changed."""

import torch
from torch import nn

import outgrow as og  # new

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
model, optimizer = og.prepare(model, optimizer, memory="1GiB")  # new
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=40)

for step in range(40):
    inputs = torch.randn(64, 32)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin().sum(1, keepdim=True))
    optimizer.backward(loss)  # was: loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 10 == 9:
        print(f"step {step + 1}: loss {loss.item():.5f}")
