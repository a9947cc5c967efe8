"""ZeRO stage 3 on SmolLM2-135M against FSDP2 and DeepSpeed ZeRO-3: same ranks, threads, rows, precision and AdamW.

Each contender has ranks of its own, which stay up from loading to the last step, so a rank's peak memory covers both.
The contenders take turns, one whole step at a time. DeepSpeed takes part if it can be imported.
"""

import argparse
import importlib.util
import sys
from contextlib import ExitStack
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import outgrow as og
from benchmarks.common import Samples, Target, interleave, report, table
from outgrow import system
from outgrow.comm import Ranks
from outgrow.memory import GIB
from outgrow.planning.options import DTYPES

ADAMW, MAX_GRAD_NORM = {"lr": 1e-4, "weight_decay": 0.01}, 1.0
_rank = {}


def outgrow_stage_3(args):
    with og.empty():
        config = transformers.AutoConfig.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = og.optim.AdamW(model.parameters(), **ADAMW)
    options = {"precision": args.precision, "max_grad_norm": MAX_GRAD_NORM, "device": "cpu"}
    model, optimizer = og.prepare(model, optimizer, zero=3, weights=args.model, **options)

    def step(batch):
        hidden = model.model(input_ids=batch, use_cache=False).last_hidden_state
        loss = og.linear_cross_entropy(hidden[:, :-1], model.lm_head.weight, batch[:, 1:])
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def fsdp2(args):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=DTYPES[args.precision])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(batch):
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def deepspeed_zero_3(args):
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    config = {
        "train_micro_batch_size_per_gpu": args.rows,
        "train_batch_size": args.rows * args.ranks,
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},  # its own fused kernel
        "bf16": {"enabled": args.precision == "bf16"},
        "zero_optimization": {"stage": 3, **bucket_sizes(transformers.AutoConfig.from_pretrained(args.model))},
        "steps_per_print": 10**9,
    }
    deepspeed.init_distributed("gloo")
    _rank["loads in shards while this lives"] = HfDeepSpeedConfig(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.precision]).train()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def step(batch):
        loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def bucket_sizes(config):
    """What transformers' Trainer gives DeepSpeed for "auto"."""
    return {
        "reduce_bucket_size": config.hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * config.hidden_size**2),
        "stage3_param_persistence_threshold": 10 * config.hidden_size,
    }


CONTENDERS = {"outgrow": outgrow_stage_3, "FSDP2": fsdp2, "DeepSpeed": deepspeed_zero_3}


def set_up(name, args, batches):
    transformers.logging.disable_progress_bar()
    _rank.update(step=CONTENDERS[name](args), batches=iter(batches[:, og.rank()]))
    return torch.get_num_threads()


def take_step():
    return _rank["step"](next(_rank["batches"])).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rows", type=int, default=2, help="sequences on each rank in a step")
    for name, default in (("ranks", 2), ("seq-len", 256), ("warmup", 2), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if "DeepSpeed" in args.only and importlib.util.find_spec("deepspeed") is None:
        print("DeepSpeed is not installed, and is left out.")
        args.only.remove("DeepSpeed")

    tokens = transformers.AutoTokenizer.from_pretrained(args.model)("\n".join(topics.values()), verbose=False).input_ids
    shape = torch.Size((args.warmup + args.rounds, args.ranks, args.rows, args.seq_len))
    batches = torch.tensor(tokens)[torch.arange(shape.numel()) % len(tokens)].view(shape)
    losses = {name: [] for name in args.only}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(Ranks(args.ranks, {"DS_ACCELERATOR": "cpu"})) for name in args.only}
        threads = {name: pool.run(set_up, name, args, batches)[0] for name, pool in pools.items()}
        cases = {name: lambda n=name: losses[n].append(sum(pools[n].run(take_step)) / args.ranks) for name in pools}
        seconds = interleave(cases, args.rounds, args.warmup)
        peaks = {name: max(pool.run(system.peak_resident_bytes)) for name, pool in pools.items()}

    speeds = {name: Samples(tuple(batches[0].numel() / each for each in seconds[name].values)) for name in pools}
    print(f"{args.precision}, {args.ranks} ranks, {args.rows} x {args.seq_len} tokens on each")
    rows = [(n, threads[n], f"{speeds[n]:.1f}", f"{peaks[n] / GIB:.2f}", f"{losses[n][-1]:.5f}") for n in pools]
    print(table(("Stage 3", "Threads a rank", "Tokens/s", "Peak GiB a rank", "Last loss"), rows))
    peers = [name for name in pools if name != "outgrow"]
    if "outgrow" not in pools or not peers:
        return 0
    fastest, smallest = max(peers, key=lambda name: speeds[name].median), min(peers, key=peaks.get)
    errors = {peer: max(abs(a / b - 1) for a, b in zip(losses["outgrow"], losses[peer], strict=True)) for peer in peers}
    tolerance = 1e-3 if args.precision == "fp32" else 3e-2
    return report(
        [
            Target("tokens/s", fastest, speeds["outgrow"] / speeds[fastest], 1.2),
            Target("peak memory of a rank", smallest, peaks["outgrow"] / peaks[smallest], 1, at_most=True),
            *(Target("loss, largest relative error", peer, errors[peer], tolerance, at_most=True) for peer in peers),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
