"""Ten times the data takes at most ten times as long to tokenise, and no more memory. A second start is quick.

    python -m benchmarks.data_size [--megabytes 0.5] [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each file goes to the token cache in a process of its own. Time counts from the loaded tokenizer on,
and includes the process that reads Parquet; memory does not.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import Target, report, table
from outgrow import system
from outgrow.llm.data.corpus import load_corpus
from outgrow.llm.models.pretrained import load_config, load_encoder
from outgrow.llm.options import DataOptions, JobOptions

FILES = ("text.txt", "chats.jsonl", "pairs.csv", "texts.parquet")


def write(path, nbytes):
    """Passages of Python's language reference, drawn at random."""
    passages = [text for topic in topics.values() for text in topic.split("\n\n") if 100 < len(text) < 1000]
    draw, pairs = random.Random(0), []
    while nbytes > 0:
        pairs.append(draw.sample(passages, 2))
        nbytes -= sum(map(len, pairs[-1]))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": ["\n\n".join(pair) for pair in pairs]}), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["prompt", "completion"], *pairs])
        for asked, said in pairs if path.suffix != ".csv" else ():
            turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
            print(json.dumps({"messages": turns}) if path.suffix == ".jsonl" else f"{asked}\n\n{said}\n", file=file)


def tokenise(encoder, path, results):
    began = sum(os.times()[:4])
    load_corpus(JobOptions(model="", data=(path,), out=path.parent), encoder, path.parent, lambda remark: None).close()
    results.put((sum(os.times()[:4]) - began, system.peak_resident_bytes()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=0.5)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    encoder = load_encoder(flags.model, load_config(flags.model), DataOptions())
    processes = multiprocessing.get_context("fork")
    results, rows, targets = processes.SimpleQueue(), [], []

    def in_a_process(target, *args):
        process = processes.Process(target=target, args=args)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)

    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for name in FILES:
            path, measured = Path(folder, name), []
            for times in (1, 10):
                in_a_process(write, path, int(times * flags.megabytes * 1e6))
                in_a_process(tokenise, encoder, path, results)
                measured.append(results.get())
            (small_seconds, small_bytes), (large_seconds, large_bytes) = measured
            in_a_process(tokenise, encoder, path, results)
            measured.append(results.get())
            targets.append(Target(f"{name}: second start", "the first", measured[2][0] / large_seconds, 0.1, True))
            rows.append([name, *(f"{seconds:.2f} s, {nbytes / 2**20:.0f} MiB" for seconds, nbytes in measured)])
            # The margins are for the noise of single runs, and for a Parquet page.
            targets.append(Target(f"{name}: CPU time", "a tenth of it", large_seconds / small_seconds, 10.5, True))
            targets.append(Target(f"{name}: peak memory", "a tenth of it", large_bytes / small_bytes, 1.02, True))
    print(table(("File", f"{flags.megabytes:g} MB", f"{10 * flags.megabytes:g} MB", "Again"), rows))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
