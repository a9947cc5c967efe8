"""Which columns make which kind of row."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from outgrow.llm.options import DataOptions

Kind = Literal["text", "pair", "instruction", "chat", "ids"]


@dataclass(frozen=True)
class Spelling:
    kind: Kind
    names: tuple[str, ...]


_USUAL = (
    Spelling("text", ("text",)),
    Spelling("ids", ("input_ids",)),
    *(Spelling("chat", (name,)) for name in ("messages", "conversations", "conversation")),
    *(Spelling("pair", ("prompt", reply)) for reply in ("completion", "response")),
    *(Spelling("instruction", ("instruction", reply)) for reply in ("output", "response")),
    Spelling("instruction", ("question", "answer")),
    Spelling("instruction", ("input", "output")),
)
_OPTIONAL = ("input", "context", "system", "tools", "labels", "attention_mask")


@lru_cache(maxsize=256)
def canonical(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").casefold())


class Columns:
    """The usual spellings, or the one that the user's flags name."""

    def __init__(self, options: DataOptions) -> None:
        flagged: dict[Kind, tuple[str | None, ...]] = {
            "text": (options.text_column,),
            "chat": (options.messages_column,),
            "ids": (options.input_ids_column,),
        }
        if options.prompt_column or options.completion_column:
            flagged["pair"] = (options.prompt_column or "prompt", options.completion_column or "completion")
        named = [Spelling(k, tuple(canonical(n) for n in names if n)) for k, names in flagged.items() if all(names)]
        self.spellings = tuple(named) or _USUAL
        self.known = {name for spelling in self.spellings for name in spelling.names}.union(_OPTIONAL)
        self.advice = (
            f"The flags ask for {' and '.join(named[0].names)}"
            if named
            else "A row needs text, prompt and completion, messages, or input_ids; for other names, pass "
            "--text-column, --prompt-column and --completion-column, --messages-column or --input-ids-column"
        )

    def suffice(self, names: Iterable[str]) -> bool:
        present = {canonical(name) for name in names}
        return any(present.issuperset(spelling.names) for spelling in self.spellings)
