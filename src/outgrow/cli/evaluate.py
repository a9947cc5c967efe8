"""`outgrow eval`: the scores go to standard output, as a table or as JSON, and remarks to standard error."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from outgrow.cli.text import print_rows, printable, say
from outgrow.errors import InputError
from outgrow.llm.inference.budget import InferenceBudget
from outgrow.llm.inference.scores import Score, score_models
from outgrow.llm.options import DataOptions, JobOptions

_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 200


def print_scores(
    model: str,
    data: Sequence[Path],
    reading: DataOptions,
    flags: Mapping[str, Any],
    *,
    generate: bool,
    baseline: str | None,
    max_new_tokens: int | None,
    as_json: bool,
) -> None:
    if max_new_tokens is not None and not generate:
        raise InputError("--max-new-tokens is for replies, and none are made. Pass --generate too.")
    machine = {name: flags[name] for name in ("disk", "micro_batch_size")}
    # With a number of steps, reading the data gives no advice on epochs.
    options = JobOptions(model=model, data=tuple(data), out=Path(), reading=reading, steps=1, **machine)
    options.check_paths(writes=False)
    names = [model] if baseline is None else [model, baseline]
    say_once = functools.cache(say)
    with ExitStack() as resources:
        budget = InferenceBudget(flags)
        scores = score_models(
            names, options, budget, resources, say_once, generate=generate, max_new_tokens=max_new_tokens
        )
        if scores[0].tokens != scores[-1].tokens:
            say("The two models make different tokens of the data, so their losses cannot be compared.")
        if as_json:
            _print_json(scores)
            print()
        else:
            _print_table(scores)
            _print_samples(scores)


def _print_json(scores: Sequence[Score]) -> None:
    """One object, with the baseline's inside it. The replies are never all in memory."""
    score, *baseline = scores
    figures = {"model": score.model, "loss": score.loss, "perplexity": score.perplexity, "tokens": score.tokens}
    print(json.dumps(figures).removesuffix("}"), end="")
    if score.exact_match is not None:
        print(f', "exact_match": {score.exact_match}, "replies": [', end="")
        for number, reply in enumerate(score.replies()):
            print(", " if number else "", json.dumps(reply), sep="", end="")
        print("]", end="")
    if baseline:
        print(', "baseline": ', end="")
        _print_json(baseline)
    print("}", end="")


def _print_table(scores: Sequence[Score]) -> None:
    columns = []
    for score in scores:
        perplexity = f"{score.perplexity:,.3f}" if score.perplexity < 1e9 else f"{score.perplexity:.3g}"
        cells = [printable(score.model), f"{score.loss:.4f}", perplexity, f"{score.tokens:,}"]
        if score.exact_match is not None:
            cells.append(f"{score.exact_match:.1%}")
        columns.append([cell.ljust(max(map(len, cells))) for cell in cells])
    labels = ("model", "loss", "perplexity", "tokens", "exact match")
    lines = ["   ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    print_rows(list(zip(labels, lines, strict=False)))


def _print_samples(scores: Sequence[Score]) -> None:
    """The first rows' replies. With another tokenizer, the baseline may have skipped other rows than the model."""
    firsts = (itertools.islice(score.replies(), _SHOWN_ROWS) for score in scores)
    for own, *others in zip(*firsts, strict=False):
        prompt = own["prompt"]
        rows = [("prompt", prompt if len(prompt) <= _SHOWN_CHARACTERS else f"...{prompt[-_SHOWN_CHARACTERS:]}")]
        rows += [("expected", _start(own["expected"])), ("reply", _start(own["reply"]))]
        rows += [("baseline", _start(other["reply"])) for other in others if other["expected"] == own["expected"]]
        print()
        print_rows(rows)


def _start(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
