"""Does a fine-tune make a better model? Teaches a chat model to turn bookings into records, within a budget.

    python -m benchmarks.chat_task [--only base full lora] [--model MODEL] [--memory SIZE] [--nf4] [--folder DIR]

The fine-tunes go through the command, with its default rate, schedule and batch size. Answers come from plain
transformers and peft, with bitsandbytes under `--nf4`, and must match exactly. No held-out name, city or count occurs
in training.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from examples.demo import MODEL, chats, write_chats

METHODS = {"full": [], "lora": ["--lora", "8"]}


def finetune(flags, folder, method):
    """Its seconds, and the kernel's figure for peak memory."""
    write_chats(folder / "train.jsonl", chats(flags.rows, held_out=False))
    write_chats(folder / "held-out.jsonl", chats(16, held_out=True))
    out = folder / f"{method}-run"
    words = [sys.executable, "-m", "outgrow", "finetune", flags.model, folder / "train.jsonl", "--out", out]
    words += ["--memory", flags.memory, "--eval", folder / "held-out.jsonl", "--eval-every", "8", *METHODS[method]]
    words += ["--quantize", "nf4"] * flags.nf4
    began = time.perf_counter()
    process = subprocess.Popen(words)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def accuracy(source, count, nf4):
    import peft
    import torch
    import transformers

    adapter = Path(source, "adapter_config.json").exists()
    loader = peft.AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
    options = {"dtype": torch.float32, "device_map": "cpu"}
    if nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    model = loader.from_pretrained(source, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    tests = list(chats(count, True))
    inputs = tokenizer.apply_chat_template(
        [chat[:-1] for chat in tests], add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"{source}: {tests[0][1]['content']!r} -> {replies[0]!r}")
    return sum(reply.strip() == chat[-1]["content"] for reply, chat in zip(replies, tests, strict=True)) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["base", *METHODS], default=["base", *METHODS])
    parser.add_argument("--folder", type=Path, help="Keeps the data and the runs.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--nf4", action="store_true", help="Quantises the base. Pass it with --only base lora.")
    parser.add_argument("--rows", type=int, default=192)
    parser.add_argument("--tests", type=int, default=100)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        # A child's peak starts from its parent's size, so PyTorch is imported only after the last has ended.
        costs = {name: finetune(flags, folder, name) for name in flags.only if name in METHODS}
        sources = {name: str(folder / f"{name}-run") if name in costs else flags.model for name in flags.only}
        scores = {name: accuracy(source, flags.tests, flags.nf4) for name, source in sources.items()}

    from benchmarks.common import Target, report, table
    from outgrow.memory import parse_size

    spent = {name: (f"{seconds:.0f} s", f"{peak / 2**20:.0f} MiB") for name, (seconds, peak) in costs.items()}
    rows = [(name, f"{score:.0%}", *spent.get(name, ("", ""))) for name, score in scores.items()]
    print(table(("Model", f"Right of {flags.tests}", "Whole command", "Peak memory"), rows))
    budget = parse_size(flags.memory)
    targets = [Target(f"{name}: peak memory", flags.memory, costs[name][1] / budget, 1, True) for name in costs]
    if "base" in scores and scores["base"] < 1:
        errors = {name: (1 - scores[name]) / (1 - scores["base"]) for name in costs}
        targets += [Target(f"{name}: wrong answers", "the base model's", errors[name], 0.5, True) for name in costs]
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
