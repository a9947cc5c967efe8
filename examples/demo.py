"""Fine-tunes SmolLM2-135M on Python's language reference in 1 GiB, and shows what it learnt."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = 'The "with" statement\n'
FLAGS = "--memory 1GiB --batch-size 4 --seq-len 256 --steps 20 --lr 2e-4 --warmup 2"
HELD_OUT = ("with", "truth", "lambda", "integers")


def write_data(folder):
    """Topics quote each other whole, so a paragraph that is held out is dropped from all the others."""
    held_out = [topics[name] for name in HELD_OUT]
    seen = {paragraph for text in held_out for paragraph in text.strip().split("\n\n")}
    training = []
    for text in topics.values():
        fresh = [paragraph for paragraph in text.strip().split("\n\n") if paragraph not in seen]
        seen.update(fresh)
        training.append("\n\n".join(fresh))
    for name, texts in (("train", training), ("held-out", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts if text))


def sample(model):
    """Plain transformers, which opens the result like any other model."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = network.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=60, do_sample=False)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


def main():
    Path("run").mkdir(exist_ok=True)
    folder = Path("run", Path(tempfile.mkdtemp(prefix="demo-", dir="run")).name)
    write_data(folder)
    out = folder / "model"
    command = ["finetune", MODEL, folder / "train.jsonl", "--eval", folder / "held-out.jsonl", "--out", out]
    print("$ outgrow", *command, FLAGS, flush=True)
    if status := subprocess.run([sys.executable, "-m", "outgrow", *command, *FLAGS.split()]).returncode:
        return status
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for title, model, loss in (
        ("Before", MODEL, metrics[0]["initial_eval_loss"]),
        ("After", out, metrics[-1]["eval_loss"]),
    ):
        print(f"\n--- {title}: held-out loss {loss:.3f} ---\n{sample(model)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
