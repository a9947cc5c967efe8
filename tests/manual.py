"""Runs the programs that the manual and `examples/` show, without their downloads and start-up times."""

import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import re
from unittest import mock

import torch

import outgrow as og
from tests import ranks

# Each program gets a process of its own, since a budget counts all that the process holds. A fork costs no imports.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["outgrow.integrations.trainer", "outgrow.engine.preparation", "transformers.models.llama.modeling_llama"]
)


def run(blocks, folder):
    """Runs (name, source) pairs in order in `folder`, and returns what they print. A hub id names a tiny model."""
    from tests.support import tiny  # not at the top: the ranks load this module, and need no transformers

    for name in {name for _, source in blocks for name in re.findall(r"HuggingFaceTB/[\w.-]+", source)}:
        tiny.save(folder / name)
    printed = "".join(_run_spawning(*block, folder) for block in blocks if "og.spawn(" in block[1])
    if alone := [block for block in blocks if "og.spawn(" not in block[1]]:
        with concurrent.futures.ProcessPoolExecutor(1, _forks) as process:
            printed += process.submit(_run_in_order, alone, folder).result()
    return printed


@contextlib.contextmanager
def _inside(folder):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        yield printed


def _run_in_order(blocks, folder):
    import transformers

    from tests.support import tiny

    os.environ.update(XDG_CACHE_HOME=str(folder / "cache"))
    model, ids = tiny.model(), torch.randint(tiny.VOCAB, (3, 2, 8))
    loader = [{"input_ids": rows, "labels": rows} for rows in ids]
    names = {"__name__": "__main__", "torch": torch, "transformers": transformers, "og": og, "loader": loader}
    names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "batch": loader[0]}
    with _inside(folder) as printed:
        for name, source in blocks:
            exec(compile(source, name, "exec"), names)
    return printed.getvalue()


def _run_spawning(name, source, folder):
    """`og.spawn` uses the suite's ranks, which load the program as new ones would."""

    def spawn(fn, world_size, *args):
        answers = ranks.run(world_size, _on_rank, name, source, folder, fn.__name__, args)
        print(end="".join(text for _, text in answers))
        return [result for result, _ in answers]

    with mock.patch.object(og, "spawn", spawn), _inside(folder) as printed:
        exec(compile(source, name, "exec"), {"__name__": "__main__"})
    return printed.getvalue()


def _on_rank(name, source, folder, function, args):
    names = {"__name__": "__mp_main__"}
    with _inside(folder) as printed:
        exec(compile(source, name, "exec"), names)
        return names[function](*args), printed.getvalue()
