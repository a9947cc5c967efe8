"""DPO beside TRL's DPOTrainer: pairs a second in memory, the same job in 1 GiB, and what it learns.

    python -m benchmarks.dpo [--steps 6] [--batch-size 8] [--held-out 24] [--precision fp32] [--model NAME]

The task prefers a booking's right record to one with another city. No held-out name, city or count occurs in training.
All weights train, on the same pairs in the same order. The processes take one step each in turns, and are stopped in
between. The first step is left out of the speeds. Our steps are charged their share of the pass that scores the
reference, as in a first epoch. TRL runs its reference model in every step, as it does by default, and has gradient
checkpointing off, which is faster than its default.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples.demo import MODEL, chats

LR, BETA = 2e-5, 0.1
BUDGET_BYTES = 1 << 30
OURS, SMALL, PEER = "outgrow", "outgrow in 1 GiB", "TRL"


def write_pairs(path, count, held_out):
    cities = sorted({chat[-1]["content"].partition("|")[0] for chat in chats(200, held_out)})
    draw = random.Random(0)
    with path.open("w") as file:
        for *prompt, right in chats(count, held_out):
            city, _, rest = right["content"].partition("|")
            wrong = right | {"content": f"{draw.choice([other for other in cities if other != city])}|{rest}"}
            print(json.dumps({"prompt": prompt, "chosen": [right], "rejected": [wrong]}), file=file)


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
        max_steps=args.steps,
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


def train_with_outgrow(args):
    from outgrow.cli import function, launch, progress

    launch.import_libraries()
    from outgrow.llm.events import StepMetrics
    from outgrow.llm.run import reference

    scoring_seconds = []  # The training rows come first, in the steps' batches.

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
    flags = {"batch_size": args.batch_size, "precision": args.precision, "device": "cpu", "shuffle": False}
    flags |= {"lr": LR, "beta": BETA, "schedule": "constant", "warmup": 0, "weight_decay": 0}
    if args.trainer == SMALL:
        flags["memory"] = BUDGET_BYTES
    else:
        flags |= {"eval": args.folder / "held-out.jsonl", "eval_every": max(1, args.steps // 3)}
    function.finetune(args.model, args.folder / "train.jsonl", args.folder / args.trainer, **flags)


def take_turns(args, folder):
    """Each trainer's steps, and the kernel's figure for its peak memory."""
    steps = {name: [] for name in (PEER, OURS, SMALL)}
    processes = {}
    peaks = {}
    try:
        for _ in range(args.steps):
            for name in steps:
                if name not in processes:
                    words = [sys.executable, "-m", "benchmarks.dpo", *sys.argv[1:], "--trainer", name]
                    processes[name] = subprocess.Popen([*words, "--folder", folder], stdout=subprocess.PIPE)
                process = processes[name]
                process.send_signal(signal.SIGCONT)
                line = next((line for line in process.stdout if line.startswith(b'{"loss"')), None)
                if line is None:
                    sys.exit(f"{name} ended early.")
                os.waitpid(process.pid, os.WUNTRACED)
                steps[name].append(json.loads(line))
        for name, process in processes.items():
            process.send_signal(signal.SIGCONT)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                sys.exit(f"{name} failed.")
            peaks[name] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    finally:
        for process in processes.values():
            process.kill()
    return steps, peaks


def compare(args):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_pairs(folder / "train.jsonl", args.steps * args.batch_size, held_out=False)
        write_pairs(folder / "held-out.jsonl", args.held_out, held_out=True)
        steps, peaks = take_turns(args, folder)
        logged = map(json.loads, (folder / OURS / "metrics.jsonl").read_text().splitlines())
        evaluations = [step for step in logged if "eval_loss" in step]

    # A child's peak starts from its parent's size, so PyTorch is imported only after the last has ended.
    from benchmarks.common import Samples, Target, report, table

    speeds = {name: Samples(tuple(args.batch_size / step["seconds"] for step in steps[name][1:])) for name in steps}
    errors = {
        name: max(abs(own["loss"] - peer["loss"]) for own, peer in zip(steps[name], steps[PEER], strict=True))
        for name in steps
    }
    rows = [(name, speeds[name], f"{peaks[name] / 2**20:,.0f} MiB", f"{errors[name]:.1e}") for name in steps]
    print(table(("Trainer", "Pairs a second", "Peak memory", "Largest difference from TRL's loss"), rows))
    rows = [
        (step["step"], f"{step['eval_reward_accuracy']:.0%}", f"{step['eval_reward_margin']:.3f}")
        for step in evaluations
    ]
    print(table(("Step", f"Reward accuracy on {args.held_out} held-out pairs", "Margin"), rows))
    return report(
        [
            Target("Pairs a second, in memory", PEER, speeds[OURS] / speeds[PEER], 1.5),
            Target("Peak memory", "1 GiB", peaks[SMALL] / BUDGET_BYTES, 1, at_most=True),
            Target("Held-out reward accuracy", "chance", evaluations[-1]["eval_reward_accuracy"] / 0.5, 1.5),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=6, help="At least 2.")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--held-out", type=int, default=24)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--trainer", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trainer is None:
        return compare(args)
    return train_with_trl(args) if args.trainer == PEER else train_with_outgrow(args)


if __name__ == "__main__":
    sys.exit(main())
