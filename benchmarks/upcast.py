"""Forward and backward speed in 16 bits against fp32, on the CPU: python -m benchmarks.upcast [CASE ...]"""

import copy
import sys

import torch
from torch import nn

from benchmarks.common import Target, interleave, report
from outgrow.devices.upcast import upcast_kernels


def language_model():
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    ids = torch.randint(config.vocab_size, (1, 256))
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32), lambda model, _: model(ids, labels=ids).loss


def on_noise(model, *shape):
    noise = torch.randn(shape)

    def loss(model, dtype):
        output = model(noise.to(dtype))
        return (output[0] if isinstance(output, tuple) else output).float().square().sum()

    return model, loss


def convolutions():
    blocks = [(nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()) for _ in range(4)]
    return on_noise(nn.Sequential(*(layer for block in blocks for layer in block)), 16, 128, 28, 28)


CASES = {
    "smollm2": language_model,
    "conv": convolutions,
    "lstm": lambda: on_noise(nn.LSTM(256, 512, 2), 64, 16, 256),
    "gru": lambda: on_noise(nn.GRU(256, 512, 2), 64, 16, 256),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def measure(case: str) -> list[Target]:
    model, loss = CASES[case]()

    def runner(dtype):
        twin = copy.deepcopy(model).to(dtype)

        def run():
            with upcast_kernels(dtype):  # fp32 runs on PyTorch's own kernels, untouched
                loss(twin, dtype).backward()
            twin.zero_grad()

        return run

    seconds = interleave({name: runner(dtype) for name, dtype in DTYPES.items()}, repeats=3 if case == "smollm2" else 5)
    return [Target(f"{case} in {name}", "fp32", seconds["fp32"] / seconds[name], 0.8) for name in ("bf16", "fp16")]


if __name__ == "__main__":
    torch.manual_seed(0)
    sys.exit(report([target for case in sys.argv[1:] or CASES for target in measure(case)]))
