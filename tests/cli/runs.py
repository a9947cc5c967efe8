"""Data for the command, ways to run it, and the plain PyTorch loop that it must match."""

import functools
import gc
import json
import os
import random
from dataclasses import replace

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import outgrow as og
from outgrow.cli import main
from tests.support import tiny

PLAIN = "--precision fp32 --device cpu --no-shuffle --schedule constant --warmup 0 --lr 1e-3 --weight-decay 20"


def write_rows(path, lengths, vocab=tiny.VOCAB):
    """The first half of each row is a prompt."""
    generator, rows = random.Random(0), []
    for length in lengths:
        ids = [generator.randrange(vocab) for _ in range(length)]
        rows.append({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def write_pairs(path, lengths):
    """Each rejected reply is the chosen one with a token more."""
    rows = write_rows(path, lengths)
    pairs = [row | {f"rejected_{name}": [*values, 5] for name, values in row.items()} for row in rows]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def plain_loss(model, rows):
    def padded(values, filler):
        return pad_sequence([torch.tensor(value) for value in values], batch_first=True, padding_value=filler)

    ids, labels = padded([row["input_ids"] for row in rows], 0), padded([row["labels"] for row in rows], -100)
    mask = padded([[1] * len(row["input_ids"]) for row in rows], 0)
    return model(input_ids=ids, labels=labels, attention_mask=mask).loss


def plain_run(folder, rows, batch_size, adapt=lambda model: model, weight_decay=20):
    model = adapt(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)).train()
    decayed, spared = ([p for p in model.parameters() if (p.ndim > 1) == matrix] for matrix in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": decayed}, {"params": spared, "weight_decay": 0}], 1e-3, weight_decay=weight_decay
    )
    history = []
    for start in range(0, len(rows), batch_size):
        loss = plain_loss(model, rows[start : start + batch_size])
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return model, history


def spill_in_turns(monkeypatch):
    """Leaves runs no cache. The forecast knows nothing of that, so the library sets the limits of the turns."""

    def prepare(*args, real=og.prepare, **options):
        if "plan" in options:
            options["plan"] = replace(options["plan"], turns=None)
        return real(*args, **options)

    monkeypatch.setattr(og, "plan", functools.partial(og.plan, host_cache=0))
    monkeypatch.setattr(og, "prepare", prepare)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def numbers(steps):
    return [{name: value for name, value in s.items() if not name.endswith(("seconds", "bytes"))} for s in steps]


def weights(out):
    (file,) = out.glob("*.safetensors")
    return load_file(file)


def assert_same_run(out, unbroken):
    assert numbers(metrics(out)) == numbers(metrics(unbroken))
    assert_close(weights(out), weights(unbroken), rtol=0, atol=0)


def kept(out):
    return sorted(os.listdir(out / "checkpoints"))


def arguments(folder, flags, out="out"):
    return ["finetune", f"{folder}/model", f"{folder}/data.jsonl", "--out", f"{folder}/{out}", *flags.split()]


def finetune(folder, flags, out="out"):
    status = main(arguments(folder, flags, out))
    gc.collect()  # A process has one budget for as long as a model lives.
    assert status == 0
    return metrics(folder / out)
