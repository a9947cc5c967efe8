"""A few replies for the report. A generated token reads every weight, so a short run gets few of them."""

import dataclasses
import time
from collections.abc import Sequence

from outgrow.finetune.data.examples import IGNORED, Tokens
from outgrow.finetune.events import Sample
from outgrow.finetune.job import Job

_MOST_SAMPLES = 3
_LEAST_TOKENS, _USEFUL_TOKENS, _MOST_TOKENS = 8, 16, 24
_LEAST_SECONDS, _SECONDS_PER_STEP = 1.0, 0.05
_CANDIDATES = 64
_TEXT_PROMPT_TOKENS = 24
_LONG_PROMPT_TOKENS = 256
_SHOWN_CHARACTERS = 400


def sample_before(job: Job, steps: int) -> list[Sample]:
    samples, deadline = [], time.monotonic() + _LEAST_SECONDS + _SECONDS_PER_STEP * steps
    for prompt, reply, tokens in _choose(job, steps):
        before = job.decode(job.sample(prompt, tokens))
        samples.append(Sample(prompt=_shown(job, prompt), expected=job.decode(reply), before=before))
        if job.crew.gather(time.monotonic() > deadline)[0]:
            break
    return samples


def sample_after(job: Job, steps: int, earlier: Sequence[Sample]) -> list[Sample]:
    """A prompt that the data no longer has is dropped."""
    samples = []
    for (prompt, _, tokens), sample in zip(_choose(job, steps), earlier, strict=False):
        if sample.prompt == _shown(job, prompt):
            samples.append(dataclasses.replace(sample, after=job.decode(job.sample(prompt, tokens))))
    return samples


def _choose(job: Job, steps: int) -> list[tuple[list[int], list[int], int]]:
    """Prompts, their replies in the data, and how many tokens to generate: about one for each step, in all."""
    data = job.held_out or job.training
    spread = range(0, len(data), -(-len(data) // _CANDIDATES))
    pairs = sorted((_split(data[index]) for index in spread), key=lambda pair: len(pair[0]) > _LONG_PROMPT_TOKENS)
    count = min(max(steps // _USEFUL_TOKENS, 1), _MOST_SAMPLES)
    tokens = min(max(steps // count, _LEAST_TOKENS), _MOST_TOKENS)
    # The model's positions may end where the data's longest sequence does.
    width = job.micro_batching.width
    return [(prompt, reply[:tokens], min(tokens, width - len(prompt))) for prompt, reply in pairs[:count]]


def _split(row: Tokens) -> tuple[list[int], list[int]]:
    """At the first reply. Plain text has none, and its start is the prompt."""
    counts = [label != IGNORED for label in row.labels]
    start = counts.index(True, 1) if True in counts[1:] else 1
    if start == 1:
        start = max(min(_TEXT_PROMPT_TOKENS, len(counts) // 2), 1)
    end = counts.index(False, start + 1) if False in counts[start + 1 :] else len(counts)
    return row.input_ids[:start], row.input_ids[start:end]


def _shown(job: Job, prompt: list[int]) -> str:
    text = job.decode(prompt)
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"
