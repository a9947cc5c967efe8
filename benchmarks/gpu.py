"""A 3B Llama of random weights on one GPU, in device_memory="8GiB", against FSDP2 with its CPU offload.

Both compute in bf16 with fp32 AdamW, recompute each layer in backward, and run in a process of their own on the same
tokens. FSDP2 gets PyTorch's fused CPU AdamW, and all the GPU memory that it wants. Needs about 64 GiB of RAM.
`--device cpu --size tiny` runs the same code without a GPU, to check it; its figures mean nothing.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable

import torch
import transformers

import outgrow as og
from benchmarks.common import Samples, Target, report, table
from outgrow import system
from outgrow.memory import format_size, parse_size

# Width, MLP width, layers, heads, key-value heads, vocabulary.
SIZES = {"3B": (3072, 8192, 28, 24, 8, 32000), "1B": (2048, 8192, 16, 32, 8, 32000), "tiny": (64, 128, 2, 4, 2, 256)}
WARM_UP_STEPS = 3
Step = Callable[[torch.Tensor], torch.Tensor]


def llama(size: str) -> torch.nn.Module:
    width, inner, layers, heads, shared_heads, vocabulary = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=shared_heads,
        vocab_size=vocabulary,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def ours(model: torch.nn.Module, device: torch.device, device_memory: int) -> Step:
    limit = {"device_memory": device_memory} if device.type == "cuda" else {"host_cache": 0}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model, optimizer = og.prepare(model, optimizer, precision="bf16", device=device, activations="recompute", **limit)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        hidden = model.model(input_ids=tokens).last_hidden_state
        loss = og.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, tokens[:, 1:])
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def fsdp2(model: torch.nn.Module, device: torch.device, device_memory: int) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    model.gradient_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh(device.type, (1,))
    policies = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda"),
    }
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **policies)
    model.model.rotary_emb.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def measure(prepare: Callable[..., Step], options: argparse.Namespace) -> tuple[list[float], float, int, int]:
    """Seconds for each step, the last loss, and the peaks on the GPU and in RAM.

    Our host updates run within the next step, so every timed step holds exactly one step's worth.
    """
    device = og.device() if options.device == "cuda" else torch.device("cpu")
    step, seconds = prepare(llama(options.size), device, parse_size(options.device_memory)), []
    generator = torch.Generator().manual_seed(1)
    for _ in range(WARM_UP_STEPS + options.steps):
        tokens = torch.randint(SIZES[options.size][-1], (options.batch_size, options.seq_len), generator=generator)
        start = time.perf_counter()
        loss = step(tokens.to(device)).item()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    on_device = torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
    return seconds[WARM_UP_STEPS:], loss, on_device, system.peak_resident_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--size", choices=SIZES, default="3B")
    parser.add_argument("--device-memory", default="8GiB")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: this benchmark needs a CUDA GPU, and PyTorch finds none.")
        return 0
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    speeds, losses, peaks, rows = {}, {}, {}, []
    for name, prepare in (("outgrow", ours), ("FSDP2", fsdp2)):
        ((seconds, losses[name], peaks[name], resident),) = og.spawn(measure, 1, prepare, options)
        speeds[name] = Samples(tuple(options.batch_size * options.seq_len / each for each in seconds))
        rows.append(
            (name, f"{speeds[name]:.0f}", f"{losses[name]:.4f}", format_size(peaks[name]), format_size(resident))
        )
    print(torch.cuda.get_device_name() if options.device == "cuda" else "No GPU: a check of this script only.")
    print(table(("Trainer", "Tokens/s", "Last loss", "Peak on the GPU", "Peak RAM"), rows))
    drift, fullness = abs(losses["outgrow"] / losses["FSDP2"] - 1), peaks["outgrow"] / parse_size(options.device_memory)
    return report(
        [
            Target("Tokens/s", "FSDP2, CPU offload", speeds["outgrow"] / speeds["FSDP2"], 1.5),
            Target("Peak on the GPU", "device_memory", fullness, 1, at_most=True),
            Target("Difference in the last loss", "FSDP2's loss", drift, 0.01, at_most=True),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
