"""Wrote the runs in `first-release/`, with the outgrow of commit dc59fe8: `python first_release.py /tmp/example`.

Each was stopped by Ctrl-C after step 2 of 5. Beside it lie the metrics and the weights of the same run left unbroken.
A run records absolute paths, hence the neutral folder. The reports are left out.
"""

import gc
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

FLAGS = "--precision fp32 --device cpu --lr 1e-2 --batch-size 4 --steps 5 --warmup 1 --eval 0.2"
RUNS = {"full": FLAGS, "lora": f"{FLAGS} --lora 2", "8-bit": f"{FLAGS} --state-bits 8"}


def write_inputs():
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, initializer_range=0.2, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    draw = random.Random(0)
    rows = [{"input_ids": [draw.randrange(40) for _ in range(draw.randrange(3, 12))]} for _ in range(12)]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_run(name, flags):
    from outgrow.finetune import loop

    from outgrow.cli import main

    def interrupted(*args, train=loop.train):
        step = train(*args)
        if step.step == 2:
            signal.raise_signal(signal.SIGINT)
        return step

    command = ["finetune", "model", "data.jsonl", *flags.split(), "--out"]
    assert main([*command, "unbroken"]) == 0
    gc.collect()
    with mock.patch.object(loop, "train", interrupted):
        assert main([*command, name]) == 1
    gc.collect()
    Path(name, "report.html").unlink()
    Path("unbroken/metrics.jsonl").rename(f"{name}-unbroken.jsonl")
    next(Path("unbroken").glob("*.safetensors")).rename(f"{name}-unbroken.safetensors")
    shutil.rmtree("unbroken")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_inputs()
    for name, flags in RUNS.items():
        write_run(name, flags)
