"""A few replies for the report, all taken after the export, so that they can neither delay nor disturb training.

A generated token reads every weight, so a short run gets few of them.
"""

import dataclasses
import gc
import math
import time
from typing import Any

import outgrow as og
from outgrow.comm import Group
from outgrow.llm.data.examples import IGNORED, Tokens
from outgrow.llm.events import SampleReply
from outgrow.llm.models.generation import greedy, working_bytes
from outgrow.llm.models.hub import model_folder, weights_folder
from outgrow.llm.models.lora import adapter_config, adapter_file, keeping_trained_layers, with_saved_adapter
from outgrow.llm.models.pretrained import empty_model, load_config, saved_names
from outgrow.llm.run.job import PreparedJob

_MOST_SAMPLES = 3
_STEPS_PER_SAMPLE = 8
_MOST_TOKENS = 128
_OVERRUN_TOKENS = 8  # beyond the data's reply, to show whether the model stops
# Each of the two models gets the longer of these.
_LEAST_SECONDS = 10.0
_SHARE_OF_TIME = 0.04
_CANDIDATES = 64
_TEXT_PROMPT_TOKENS = 24
_LONG_PROMPT_TOKENS = 256
_SHOWN_CHARACTERS = 400


class Comparison:
    """Replies from before and after training. It keeps no hold on the trained model, whose room the source needs."""

    def __init__(self, job: PreparedJob, steps: int, trained_seconds: float) -> None:
        """Asks the trained model. Every rank calls this."""
        plan = job.optimizer.plan
        self._source = job.options.model
        self._adapter = job.options.adapter
        self._tokenizer = job.tokenizer
        self._spare_bytes = job.spare_bytes
        self._chosen = _choose(job, steps)
        self._settings: dict[str, Any] = {
            "precision": plan.precision,
            "device": plan.device,
            "memory": plan.memory_bytes,
            "device_memory": plan.device_memory_bytes,
            "disk": plan.disk,
            "quantize": job.options.quantize,
            "weights_in_place": True,
        }
        self._seconds = max(_LEAST_SECONDS, _SHARE_OF_TIME * trained_seconds)
        self.samples: list[SampleReply] = []
        deadline = time.monotonic() + self._seconds
        for prompt, reply, tokens in self._chosen:
            after = self._reply(job.model, job.group, prompt, tokens, deadline)
            self.samples.append(SampleReply(prompt=self._shown(prompt), expected=self._text(reply), after=after))
            if job.group.gather(time.monotonic() > deadline)[0]:
                break
        if job.options.lora and not self._adapter:
            with job.model.disable_adapter():
                self._add_before(job.model, job.group)

    def ask_source_model(self) -> None:
        """One rank calls this, by itself."""
        if self.samples[0].before is not None:
            return
        gc.collect()
        names = saved_names(adapter_file(self._adapter)) if self._adapter else ()
        model = empty_model(self._source, load_config(self._source), names)
        alone = og.Mesh({"dp": 1}, ranks=[og.rank()])
        if self._adapter:
            model = with_saved_adapter(model, adapter_config(model_folder(self._adapter)), adapter_file(self._adapter))
        with keeping_trained_layers(model):
            og.prepare(model, None, weights=weights_folder(self._source), mesh=alone, **self._settings)
        self._add_before(model, Group.alone())

    def _add_before(self, model: Any, group: Group) -> None:
        for index, (prompt, _, tokens) in enumerate(self._chosen[: len(self.samples)]):
            before = self._reply(model, group, prompt, tokens, time.monotonic() + self._seconds / len(self.samples))
            self.samples[index] = dataclasses.replace(self.samples[index], before=before)

    def _reply(self, model: Any, group: Group, prompt: list[int], tokens: int, deadline: float) -> str:
        use_cache = working_bytes(model.config, len(prompt), tokens) <= self._spare_bytes
        return self._text(greedy(model, prompt, tokens, group, use_cache=use_cache, deadline=deadline))

    def _text(self, ids: list[int]) -> str:
        return " ".join(map(str, ids)) if self._tokenizer is None else str(self._tokenizer.decode(ids))

    def _shown(self, prompt: list[int]) -> str:
        text = self._text(prompt)
        return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"


def _choose(job: PreparedJob, steps: int) -> list[tuple[list[int], list[int], int]]:
    """Prompts, their replies in the data, and how many tokens to generate."""
    data = job.corpus.held_out or job.corpus.training
    spread = range(0, len(data), math.ceil(len(data) / _CANDIDATES))
    pairs = [_split(job.task.sequences(data[index])[0]) for index in spread]
    pairs.sort(key=lambda pair: len(pair[0]) > _LONG_PROMPT_TOKENS)
    count = min(max(steps // _STEPS_PER_SAMPLE, 1), _MOST_SAMPLES)
    replies = [(prompt, reply[: _MOST_TOKENS - _OVERRUN_TOKENS]) for prompt, reply in pairs[:count]]
    return [(prompt, reply, len(reply) + _OVERRUN_TOKENS) for prompt, reply in replies]


def _split(row: Tokens) -> tuple[list[int], list[int]]:
    """A prompt and the first reply. Plain text has none, and its start is the prompt."""
    counts = [label != IGNORED for label in row.labels]
    start = counts.index(True, 1) if True in counts[1:] else 1
    if start == 1:
        start = max(min(_TEXT_PROMPT_TOKENS, len(counts) // 2), 1)
    end = counts.index(False, start + 1) if False in counts[start + 1 :] else len(counts)
    return row.input_ids[:start], row.input_ids[start:end]
