"""Sequences as the model will see them."""

import itertools
import json
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from outgrow.cli.text import printable
from outgrow.llm.data.examples import IGNORED, TokenPair, TokenRow, Tokens, sequences_of


def print_json(rows: Iterable[TokenRow], limit: int | None) -> None:
    """Prints a line for each row, which is valid data itself. Of a pair, `input_ids` is the chosen sequence."""
    for row in itertools.islice(rows, limit and min(limit, sys.maxsize)):
        line = {}
        for prefix, tokens in zip(("", "rejected_"), sequences_of(row), strict=False):
            line[f"{prefix}input_ids"] = tokens.input_ids
            line[f"{prefix}labels"] = tokens.labels
        print(json.dumps(line))


def print_marked(rows: Iterable[TokenRow], limit: int, tokenizer: Any) -> None:
    """Shows the first `limit`, and reads them all, so that a bad row is found wherever it is."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    count = length = targets = 0
    kind = "sequences"
    for count, row in enumerate(rows, 1):
        titles = [f"Sequence {count}"]
        if isinstance(row, TokenPair):
            titles = [f"Pair {count}, chosen", f"Pair {count}, rejected"]
            kind = "pairs"
        for title, tokens in zip(titles, sequences_of(row), strict=True):
            length += tokens.length
            targets += tokens.targets
            if count <= limit:
                console.print(f"{title}: {tokens.length} tokens, {tokens.targets} count", style="bold")
                console.print(_marked(tokens, tokenizer), end="\n\n")
    console.print(f"{count:,} {kind}, {length:,} tokens, {targets:,} count in the loss: those in [[ ]].")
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
