"""Sequences as the model will see them."""

import itertools
import json
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from outgrow.cli.text import printable
from outgrow.llm.data.examples import IGNORED, Tokens


def print_json(sequences: Iterable[Tokens], limit: int | None) -> None:
    for tokens in itertools.islice(sequences, limit and min(limit, sys.maxsize)):
        print(json.dumps({"input_ids": tokens.input_ids, "labels": tokens.labels}))


def print_marked(sequences: Iterable[Tokens], limit: int, tokenizer: Any) -> None:
    """Shows the first `limit`, and reads them all, so that a bad row is found wherever it is."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    count = length = targets = 0
    for count, tokens in enumerate(sequences, 1):
        length += tokens.length
        targets += tokens.targets
        if count <= limit:
            console.print(f"Sequence {count}: {tokens.length} tokens, {tokens.targets} count", style="bold")
            console.print(_marked(tokens, tokenizer), end="\n\n")
    console.print(f"{count:,} sequences, {length:,} tokens, {targets:,} count in the loss: those in [[ ]].")
    if count > limit:
        console.print("Pass --limit to see more of them.")


def _marked(tokens: Tokens, tokenizer: Any) -> Text:
    text = Text()
    for counts, run in itertools.groupby(zip(tokens.input_ids, tokens.labels, strict=True), lambda t: t[1] != IGNORED):
        ids = [token for token, _ in run]
        words = f" {' '.join(map(str, ids))} " if tokenizer is None else tokenizer.decode(ids)
        words = "\n".join(map(printable, words.split("\n")))
        text.append(f"[[{words}]]" if counts else words, "green" if counts else "dim")
    return text
