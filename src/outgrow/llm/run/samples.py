"""A few replies for the report, all taken after the export, so that they can neither delay nor disturb training.

A generated token reads every weight, so a short run gets few of them.
"""

import dataclasses
import gc
import time
from collections.abc import Callable
from typing import Any

import outgrow as og
from outgrow.llm.data.examples import IGNORED, Tokens
from outgrow.llm.events import Sample
from outgrow.llm.models.generation import greedy, working_bytes
from outgrow.llm.models.hub import weights_folder
from outgrow.llm.models.pretrained import empty_model, load_config
from outgrow.llm.options import Options
from outgrow.llm.run.job import Job

_MOST_SAMPLES = 3
_LEAST_TOKENS, _USEFUL_TOKENS, _MOST_TOKENS = 4, 16, 32
_LEAST_SECONDS, _SHARE_OF_TIME = 3.0, 0.04  # for each of the two models
_CANDIDATES = 64
_TEXT_PROMPT_TOKENS = 24
_LONG_PROMPT_TOKENS = 256
_SHOWN_CHARACTERS = 400


class Comparison:
    """Every rank makes one, from the trained model. It keeps no hold on that, whose room the source model needs."""

    def __init__(self, job: Job, options: Options, steps: int, trained_seconds: float) -> None:
        self._source, self._tokenizer, self._spare_bytes = options.model, job.tokenizer, job.spare_bytes
        self._chosen, plan = _choose(job, steps), job.optimizer.plan
        self._settings: dict[str, Any] = {
            "precision": plan.precision,
            "device": plan.device,
            "memory": plan.memory_bytes,
            "device_memory": plan.device_memory_bytes,
            "disk": plan.disk,
        }
        self._seconds = max(_LEAST_SECONDS, _SHARE_OF_TIME * trained_seconds)
        deadline, self.samples = time.monotonic() + self._seconds, list[Sample]()
        for prompt, reply, tokens in self._chosen:
            after = self._text(job.sample(prompt, tokens, deadline))
            self.samples.append(Sample(prompt=self._shown(prompt), expected=self._text(reply), after=after))
            if job.crew.gather(time.monotonic() > deadline)[0]:
                break
        if options.lora:
            with job.model.disable_adapter():
                self._add_before(job.sample)

    def ask_source_model(self) -> None:
        """One rank calls this, by itself."""
        if self.samples[0].before is not None:
            return
        gc.collect()
        model = empty_model(self._source, load_config(self._source))
        alone = og.Mesh({"dp": 1}, ranks=[og.rank()])
        og.prepare(model, None, weights=weights_folder(self._source), mesh=alone, **self._settings)

        def reply(prompt: list[int], tokens: int, deadline: float) -> list[int]:
            cached = working_bytes(model.config, len(prompt), tokens) <= self._spare_bytes
            return greedy(model, prompt, tokens, use_cache=cached, enough=lambda: time.monotonic() > deadline)

        self._add_before(reply)

    def _add_before(self, reply: Callable[[list[int], int, float], list[int]]) -> None:
        for index, (prompt, _, tokens) in enumerate(self._chosen[: len(self.samples)]):
            before = self._text(reply(prompt, tokens, time.monotonic() + self._seconds / len(self.samples)))
            self.samples[index] = dataclasses.replace(self.samples[index], before=before)

    def _text(self, ids: list[int]) -> str:
        return " ".join(map(str, ids)) if self._tokenizer is None else str(self._tokenizer.decode(ids))

    def _shown(self, prompt: list[int]) -> str:
        text = self._text(prompt)
        return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"


def _choose(job: Job, steps: int) -> list[tuple[list[int], list[int], int]]:
    """Prompts, their replies in the data, and how many tokens to generate: about one for each step, in all."""
    data = job.held_out or job.training
    spread = range(0, len(data), -(-len(data) // _CANDIDATES))
    pairs = sorted((_split(data[index]) for index in spread), key=lambda pair: len(pair[0]) > _LONG_PROMPT_TOKENS)
    count = min(max(steps // _USEFUL_TOKENS, 1), _MOST_SAMPLES)
    tokens = min(max(steps // count, _LEAST_TOKENS), _MOST_TOKENS)
    return [(prompt, reply[:tokens], tokens) for prompt, reply in pairs[:count]]


def _split(row: Tokens) -> tuple[list[int], list[int]]:
    """At the first reply. Plain text has none, and its start is the prompt."""
    counts = [label != IGNORED for label in row.labels]
    start = counts.index(True, 1) if True in counts[1:] else 1
    if start == 1:
        start = max(min(_TEXT_PROMPT_TOKENS, len(counts) // 2), 1)
    end = counts.index(False, start + 1) if False in counts[start + 1 :] else len(counts)
    return row.input_ids[:start], row.input_ids[start:end]
