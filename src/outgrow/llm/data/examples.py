"""What a row can be, before and after it is tokenised."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outgrow.llm.data.messages import Message

IGNORED = -100


@dataclass(frozen=True)
class Document:
    """Running text, in pieces, since a text file can be of any length."""

    pieces: Iterable[str]


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    is_instruction: bool = False
    """Whether it came as plain columns, which a model without a chat template learns as a prompt and a completion."""


@dataclass(frozen=True)
class Preference:
    """Two completions of one prompt, or two chats that have their first `shared_messages` in common."""

    chosen: Completion | Chat
    rejected: Completion | Chat
    shared_messages: int = 0


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]
    """Unshifted: the id, or IGNORED where a token does not count."""

    @property
    def length(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """How many tokens count in the loss. Nothing predicts the first, so it never does."""
        first_counts = self.labels[:1] not in ([], [IGNORED])
        return len(self.labels) - self.labels.count(IGNORED) - first_counts


@dataclass(frozen=True)
class TokenPair:
    """A preference as two sequences that begin with the same prompt, whose labels are IGNORED."""

    chosen: Tokens
    rejected: Tokens

    @property
    def length(self) -> int:
        return max(self.chosen.length, self.rejected.length)

    @property
    def targets(self) -> int:
        return self.chosen.targets + self.rejected.targets


Example = Document | Completion | Chat | Preference | Tokens | TokenPair
TokenRow = Tokens | TokenPair


def sequences_of(row: TokenRow) -> tuple[Tokens, ...]:
    return (row.chosen, row.rejected) if isinstance(row, TokenPair) else (row,)
