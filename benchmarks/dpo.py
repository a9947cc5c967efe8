"""DPO: pairs a second beside TRL's DPOTrainer, and what the same job learns in 1 GiB.

    python -m benchmarks.dpo [--only speed learning] [--timed-steps 5] [--steps 12] [--precision fp32] [--model NAME]

The task prefers the train to half of eight cities, and the plane to the others. Which half is drawn by lot, so the
model can only learn it by city, and starts at chance. No held-out name or count occurs in training. All weights train.

For the speeds, both trainers take the same pairs in the same order, in memory. Their processes take one step each in
turns, and are stopped in between. The first step is left out. Our steps are charged their share of the pass that scores
the reference, as in a first epoch. TRL runs its reference model in every step, as it does by default, and has gradient
checkpointing off, which is faster than its default.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples.demo import CITIES, COUNTS, MODEL, NAMES, REQUESTS, own_part

LR, BETA = 2e-5, 0.1
BUDGET_BYTES = 1 << 30
OURS, SMALL, PEER = "outgrow", "outgrow in 1 GiB", "TRL"
DESTINATIONS = random.Random("lot").sample(CITIES, 8)
BY_TRAIN = DESTINATIONS[:4]


def pairs(held_out):
    """Goes through all cities again and again, each time in another order."""
    draw = random.Random(held_out)
    names, counts = (own_part(values, held_out) for values in (NAMES, COUNTS))
    while True:
        for city in draw.sample(DESTINATIONS, len(DESTINATIONS)):
            request = draw.choice(REQUESTS).format(name=draw.choice(names), city=city, count=draw.choice(counts))
            prompt = [{"role": "system", "content": "Say how they will travel."}, {"role": "user", "content": request}]
            ways = ("train", "plane") if city in BY_TRAIN else ("plane", "train")
            chosen, rejected = ([{"role": "assistant", "content": f"They go to {city} by {way}."}] for way in ways)
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def write_pairs(path, count, held_out):
    path.write_text("".join(json.dumps(pair) + "\n" for pair in itertools.islice(pairs(held_out), count)))


def report_and_stop(loss, seconds):
    print(json.dumps({"loss": loss, "seconds": seconds}), file=sys.__stdout__, flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)


def train_with_trl(args):
    import datasets
    import torch
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                report_and_stop(logs["loss"], time.perf_counter() - self.began)

    class InOrder(trl.DPOTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    config = trl.DPOConfig(
        str(args.folder / "trl"),
        model_init_kwargs={"dtype": "float32"},
        bf16=args.precision == "bf16",
        use_cpu=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=args.batch_size,
        max_steps=args.timed_steps,
        learning_rate=LR,
        lr_scheduler_type="constant",
        beta=BETA,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, (args.folder / "train.jsonl").read_text().splitlines())))
    trainer = InOrder(args.model, args=config, train_dataset=rows, callbacks=[Turns()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def finetune(args, **flags):
    import outgrow as og

    flags |= {"batch_size": args.batch_size, "precision": args.precision, "device": "cpu", "shuffle": False}
    flags |= {"lr": LR, "beta": BETA, "schedule": "constant", "warmup": 0, "weight_decay": 0}
    og.finetune(args.model, args.folder / "train.jsonl", args.folder / args.trainer, **flags)


def train_with_outgrow(args):
    from outgrow.cli import launch, progress

    launch.import_libraries()
    from outgrow.llm.events import StepMetrics
    from outgrow.llm.run import reference

    scoring_seconds = []  # by step, since the rows are scored in the steps' batches

    def timed(*arguments, score=reference.compute_reference):
        began = time.perf_counter()
        scores = score(*arguments)
        scoring_seconds.append(time.perf_counter() - began)
        return scores

    def watch(display, event):
        if isinstance(event, StepMetrics):
            report_and_stop(event.loss, event.seconds + scoring_seconds[event.step - 1])

    reference.compute_reference = timed
    progress.Display.__call__ = watch
    finetune(args, steps=args.timed_steps)


def train_in_budget(args):
    finetune(args, steps=args.steps, memory=BUDGET_BYTES, eval=args.folder / "held-out.jsonl", eval_every=1)


def start(trainer, folder, **pipes):
    words = [sys.executable, "-m", "benchmarks.dpo", *sys.argv[1:], "--trainer", trainer, "--folder", folder]
    return subprocess.Popen(words, **pipes)


def peak_at_end(process):
    """Waits for the process. Returns the kernel's figure for its peak memory."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def take_turns(count, folder):
    """Each trainer's steps, and its peak memory up to the last of them."""
    steps = {PEER: [], OURS: []}
    processes = {}
    try:
        for name in [*steps] * count:
            if name not in processes:
                processes[name] = start(name, folder, stdout=subprocess.PIPE)
            process = processes[name]
            process.send_signal(signal.SIGCONT)
            line = next((line for line in process.stdout if line.startswith(b'{"loss"')), None)
            if line is None:
                sys.exit(f"{name} ended early.")
            os.waitpid(process.pid, os.WUNTRACED)
            steps[name].append(json.loads(line))
    finally:
        for process in processes.values():
            process.kill()
    return steps, {name: peak_at_end(process) for name, process in processes.items()}


def learn(folder):
    """The steps of the whole job in its budget, and its peak memory."""
    peak_bytes = peak_at_end(process := start(SMALL, folder))
    if process.returncode:
        sys.exit(f"{SMALL} failed.")
    return [json.loads(line) for line in (folder / SMALL / "metrics.jsonl").read_text().splitlines()], peak_bytes


def compare(args):
    steps, peaks = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_pairs(folder / "train.jsonl", max(args.steps, args.timed_steps) * args.batch_size, held_out=False)
        write_pairs(folder / "held-out.jsonl", args.held_out, held_out=True)
        if "speed" in args.only:
            steps, peaks = take_turns(args.timed_steps, folder)
        if "learning" in args.only:
            steps[SMALL], peaks[SMALL] = learn(folder)

    # A child's peak starts from its parent's size, so PyTorch is imported only after the last has ended.
    from benchmarks.common import Samples, Target, report, table

    targets = []
    if PEER in steps:
        speeds = {n: Samples(tuple(args.batch_size / step["seconds"] for step in steps[n][1:])) for n in (PEER, OURS)}
        rows = []
        for name in steps:
            error = max(abs(own["loss"] - peer["loss"]) for own, peer in zip(steps[name], steps[PEER], strict=False))
            rows.append((name, speeds.get(name, ""), f"{peaks[name] / 2**20:,.0f} MiB", f"{error:.1e}"))
        print(table(("Trainer", "Pairs a second", "Peak memory", "Largest difference from TRL's loss"), rows))
        targets.append(Target("Pairs a second, in memory", PEER, speeds[OURS] / speeds[PEER], 1.5))
    if SMALL in steps:
        judged = [step for step in steps[SMALL] if "eval_loss" in step]
        rows = [(s["step"], f"{s['eval_reward_accuracy']:.0%}", f"{s['eval_reward_margin']:.3f}") for s in judged]
        print(table(("Step", f"Reward accuracy on {args.held_out} held-out pairs", "Margin"), rows))
        first, last = judged[0]["eval_reward_accuracy"], judged[-1]["eval_reward_accuracy"]
        targets.append(Target("Peak memory", "1 GiB", peaks[SMALL] / BUDGET_BYTES, 1, at_most=True))
        targets.append(Target("Reward accuracy at first", "chance", first / 0.5, 1.5, at_most=True))
        targets.append(Target("Reward accuracy at the end", "chance", last / 0.5, 1.7))
    return report(targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=["speed", "learning"], default=["speed", "learning"])
    parser.add_argument("--timed-steps", type=int, default=5, help="At least 2.")
    parser.add_argument("--steps", type=int, default=12, help="Of the job that learns.")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--held-out", type=int, default=16)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trainer", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trainer is None:
        return compare(args)
    return {PEER: train_with_trl, OURS: train_with_outgrow, SMALL: train_in_budget}[args.trainer](args)


if __name__ == "__main__":
    sys.exit(main())
