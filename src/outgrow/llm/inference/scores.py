"""A model's loss on a data set, and its replies beside those in the data.

Rows are read from disk a window at a time and grouped by prefix or by length. A group may take half of the spare
memory, since each pass over the weights serves all of its rows. The other half caches weights.
"""

import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import torch

from outgrow.errors import InputError, OutgrowError
from outgrow.integrations.causal_loss import CausalLoss
from outgrow.llm.data.batches import MicroBatching
from outgrow.llm.data.corpus import load_corpus
from outgrow.llm.data.examples import IGNORED, Tokens, sequences_of
from outgrow.llm.data.files import Notify
from outgrow.llm.inference.budget import InferenceBudget
from outgrow.llm.models.generation import Generator, greedy_together, room_for_reply, scoring_bytes, working_bytes
from outgrow.llm.models.pretrained import load_encoder, positions
from outgrow.llm.options import JobOptions
from outgrow.memory import MIB, spill_folder

_WINDOW_ROWS = 256
_WINDOW_TOKENS = 1 << 17
_MOST_PASS_TOKENS = 8192  # beyond these, a pass is bound by compute
_OVERRUN_TOKENS = 16  # beyond the data's reply, to show whether the model stops
_ALLOWANCE_BYTES = 32 * MIB  # for a window of rows as Python's lists, and a tile of logits
_AFTER_A_MODEL_BYTES = 64 * MIB  # the libraries' code and buffers, which stay when a model has gone


@dataclass(frozen=True, kw_only=True)
class Score:
    model: str
    loss: float
    """The mean cross-entropy of the target tokens, in nats."""
    tokens: int
    exact_match: float | None
    reply_file: IO[str] | None
    """JSON Lines, on disk since there may be any number of them."""

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # JSON has no infinity

    def replies(self) -> Iterator[dict[str, Any]]:
        """Each row's `prompt`, `expected` reply, the model's `reply`, and whether they `match`, in the data's order."""
        if self.reply_file is not None:
            self.reply_file.seek(0)
            yield from map(json.loads, self.reply_file)


class _Question(NamedTuple):
    prompt: list[int]
    expected: list[int]
    most_tokens: int


def score_models(
    names: Sequence[str],
    options: JobOptions,
    budget: InferenceBudget,
    resources: ExitStack,
    notify: Notify,
    *,
    generate: bool,
    max_new_tokens: int | None,
) -> list[Score]:
    """Scores one model after another on `options.data`. All are checked before the first is loaded."""
    waiting = [
        _Evaluation(replace(options, model=name), budget, resources, notify, generate, max_new_tokens) for name in names
    ]
    # Planned last, when all that stays in memory is there.
    plans = [budget.plan(evaluation.generator) for evaluation in waiting]
    leftover_bytes = _AFTER_A_MODEL_BYTES if len(names) > 1 else 0
    advice = "shorter rows, a smaller --micro-batch-size or a smaller --max-new-tokens need less"
    least_bytes = max(plan.min_memory_bytes for plan in plans) + leftover_bytes + _ALLOWANCE_BYTES
    budget.check(least_bytes, max(evaluation.least_working_bytes for evaluation in waiting), advice)
    spare = [budget.spare_bytes(plan) - leftover_bytes - _ALLOWANCE_BYTES for plan in plans]
    del plans
    scores = []
    for spare_bytes in spare:
        scores.append(waiting.pop(0).run(spare_bytes // 2))  # which lets go of the model before the next is loaded
    return scores


class _Evaluation:
    """One model, still empty, and the data in its tokens."""

    def __init__(
        self,
        options: JobOptions,
        budget: InferenceBudget,
        resources: ExitStack,
        notify: Notify,
        generate: bool,
        max_new_tokens: int | None,
    ) -> None:
        self.generator = Generator(options.model)
        self._budget = budget
        self._max_new_tokens = max_new_tokens
        self._rows_per_pass = options.micro_batch_size
        self._config = self.generator.config
        if getattr(text_config := self.generator.body.config.get_text_config(), "output_router_logits", False):
            text_config.output_router_logits = False  # A router's balance is no part of a perplexity.
        self._loss = CausalLoss(self.generator.body)

        encoder = load_encoder(self.generator.tokenizer_source, self._config, options.reading)
        self._tokenizer = encoder.tokenizer
        folder = spill_folder(options.disk)
        corpus = resources.enter_context(closing(load_corpus(options, encoder, folder, notify, budget.nbytes)))
        self._data = corpus.training
        if self._data.holds_pairs:
            notify("The rows are preferences, and their chosen replies are scored.")
        self._row_bytes = scoring_bytes(self._config, self._data.longest, whole_logits=not self._loss.chunked)
        self.least_working_bytes = self._row_bytes * min(self._rows_per_pass or 1, len(self._data))
        self._reply_file: IO[str] | None = None
        if generate:
            self._check_questions(notify)
            folder.mkdir(parents=True, exist_ok=True)
            self._reply_file = resources.enter_context(tempfile.TemporaryFile("w+", dir=folder))  # noqa: SIM115

    def _check_questions(self, notify: Notify) -> None:
        count = 0
        for window in self._windows():
            for question in self._questions(window):
                count += 1
                self.least_working_bytes = max(self.least_working_bytes, self._bytes_for([question]))
        if not count:
            raise InputError("--generate needs prompts, and all of this data is running text. Leave the flag out.")
        if count < len(self._data):
            notify(f"{len(self._data) - count:,} sequences have no prompt, and count in the loss alone.")

    def run(self, room_bytes: int) -> Score:
        """Loads the model and scores it. A pass holds about `room_bytes` beside the weights."""
        self._budget.load(self.generator)
        self.generator.model.eval()
        loss, tokens = self._mean_loss(room_bytes)
        exact_match = None if self._reply_file is None else self._reply_to_all(self._reply_file, room_bytes)
        name = self.generator.name
        return Score(model=name, loss=loss, tokens=tokens, exact_match=exact_match, reply_file=self._reply_file)

    @torch.no_grad()
    def _mean_loss(self, room_bytes: int) -> tuple[float, int]:
        longest = self._data.longest
        fitting = max(1, min(room_bytes // self._row_bytes, _MOST_PASS_TOKENS // longest))
        batching = MicroBatching(
            rows=self._rows_per_pass or fitting,
            width=longest,
            exact=bool(self._rows_per_pass),
            packs=None if self._loss.obstacle_to_packing() else lambda row: [row.input_ids],
        )
        total = 0.0
        tokens = 0
        for window in self._windows():
            for rows in batching.split(window):
                loss = self._loss([row.input_ids for row in rows], [row.labels for row in rows]).item()
                if not math.isfinite(loss):
                    name = self.generator.name
                    raise OutgrowError(f"The loss of {name} is {loss}. Check its files, or pass --precision fp32.")
                targets = sum(row.targets for row in rows)
                total += loss * targets
                tokens += targets
        return total / tokens, tokens

    def _reply_to_all(self, file: IO[str], room_bytes: int) -> float:
        """Writes the replies to `file`, and returns the share that match."""
        count = 0
        matches = 0
        for window in self._windows():
            questions = self._questions(window)
            replies: dict[int, list[int]] = {}
            for numbers in self._groups(questions, room_bytes):
                prompts, _, counts = zip(*(questions[number] for number in numbers), strict=True)
                replies |= zip(numbers, greedy_together(self.generator.model, prompts, counts), strict=True)
            for number, question in enumerate(questions):
                expected = self._text(question.expected).strip()
                reply = self._text(replies[number]).strip()
                prompt = self._text(question.prompt, skip_special_tokens=False)
                record = {"prompt": prompt, "expected": expected, "reply": reply, "match": reply == expected}
                file.write(json.dumps(record) + "\n")
                count += 1
                matches += reply == expected
        return matches / count

    def _groups(self, questions: Sequence[_Question], room_bytes: int) -> Iterator[list[int]]:
        """The numbers of the questions that are answered together."""
        group: list[int] = []
        for number in sorted(range(len(questions)), key=lambda number: len(questions[number].prompt)):
            larger = [questions[each] for each in (*group, number)]
            # A row that has finished is still fed tokens, for which it needs positions.
            tokens = len(larger[-1].prompt) + max(question.most_tokens for question in larger)
            fits = self._bytes_for(larger) <= room_bytes and tokens <= (positions(self._config) or tokens)
            if group and (not fits or len(group) == self._rows_per_pass):
                yield group
                group = []
            group.append(number)
        if group:
            yield group

    def _bytes_for(self, questions: Sequence[_Question]) -> int:
        width = max(len(question.prompt) for question in questions)
        return len(questions) * working_bytes(self._config, width, max(question.most_tokens for question in questions))

    def _questions(self, rows: Sequence[Tokens]) -> list[_Question]:
        """Each row's last reply, and all before it as the prompt. Running text has no prompt, and is left out."""
        questions = []
        for row in rows:
            end = max(at for at, label in enumerate(row.labels) if label != IGNORED) + 1
            start = next((at + 1 for at in reversed(range(end)) if row.labels[at] == IGNORED), 0)
            if start:
                most = room_for_reply(self._config, start, self._max_new_tokens or end - start + _OVERRUN_TOKENS)
                questions.append(_Question(row.input_ids[:start], row.input_ids[start:end], most))
        return questions

    def _windows(self) -> Iterator[list[Tokens]]:
        size = max(min(_WINDOW_ROWS, _WINDOW_TOKENS // self._data.longest), self._rows_per_pass or 1)
        for start in range(0, len(self._data), size):
            yield [sequences_of(self._data[number])[0] for number in range(len(self._data))[start : start + size]]

    def _text(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))
