"""Trains a convolutional network in bf16 to tell shapes apart, and opens the result in plain PyTorch."""

import safetensors.torch
import torch
from torch import nn

import outgrow as og


def draw(count):
    """Noisy 16 x 16 pictures of a disc, a ring or a cross, and which it is."""
    labels = torch.randint(3, (count,))
    y, x = torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij")
    across, down = x - torch.randint(5, 11, (count, 1, 1)), y - torch.randint(5, 11, (count, 1, 1))
    radius = torch.hypot(across, down)
    shapes = torch.stack([radius < 4, (radius - 4).abs() < 0.7, (across * down == 0) & (radius < 5)])
    return (shapes[labels, torch.arange(count)] + 0.2 * torch.randn(count, 16, 16)).unsqueeze(1), labels


def network():
    def stage(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(stage(1, 16), stage(16, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))


torch.manual_seed(0)
model = network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
model, optimizer = og.prepare(model, optimizer, precision="bf16", memory="1GiB", max_grad_norm=2.0)
print(optimizer.plan)

for step in range(1, 41):
    images, labels = draw(32)
    loss = nn.functional.cross_entropy(model(images), labels)  # images are cast to bf16, and logits back to fp32
    optimizer.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm:.2f}")

og.export(model, "run/shapes.safetensors")
plain = network().eval()
safetensors.torch.load_model(plain, "run/shapes.safetensors")
images, labels = draw(300)
print(f"held-out accuracy {(plain(images).argmax(1) == labels).float().mean():.3f}")
