"""Replies to one prompt after another, each of which reads only what the one before has not."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers import cache_utils
from transformers.generation.utils import GenerateDecoderOnlyOutput

from outgrow.llm.data.tokenising import shared_length
from outgrow.llm.models import generation
from outgrow.llm.models.generation import Sampling, generate, room_for_reply

# The keyword of `generate`, and the field of its output. transformers renamed both.
_OUTPUT_FIELDS = GenerateDecoderOnlyOutput.__dataclass_fields__
_CACHE = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"
_CROPPABLE = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Replier:
    """Keeps the keys and values of the last prompt and its reply.

    A chat template may write a turn differently once it is history, as when it drops the reasoning. So the cache is
    matched with each prompt token by token, and cut back to what they share.
    """

    def __init__(self, model: Any, sampling: Sampling) -> None:
        self._model = model
        self._settings = sampling.settings
        self._cache: Any = None
        self._cached_ids: list[int] = []
        if sampling.seed is None:
            torch.seed()
        else:
            torch.manual_seed(sampling.seed)

    def reply(self, prompt: list[int], max_new_tokens: int, streamer: Any = None) -> list[int]:
        """The new tokens, up to and with an end token."""
        self._keep(min(shared_length(self._cached_ids, prompt), len(prompt) - 1))
        while self._cached_ids and (end := len(self._cached_ids) + generation.PREFILL_TOKENS) < len(prompt):
            self._generate(prompt[:end], 1, {})  # Not every version of transformers can go on from a cache in parts.
        count = room_for_reply(self._model.config, len(prompt), max_new_tokens)
        return self._generate(prompt, count, self._settings | {"streamer": streamer})[len(prompt) :]

    def _generate(self, prompt: Sequence[int], count: int, settings: dict[str, Any]) -> list[int]:
        if self._cache is not None:
            settings = settings | {_CACHE: self._cache, "prefill_chunk_size": None}
        self._forget()  # An interrupted call leaves the cache half written.
        output = generate(self._model, [prompt], count, settings | {"cache_implementation": None})
        ids: list[int] = output.sequences[0].tolist()
        if isinstance(cache := getattr(output, _CACHE), transformers.DynamicCache):
            self._cache = cache
            self._cached_ids = ids[:-1]  # The model has not read its last token.
        return ids

    def _keep(self, count: int) -> None:
        """Cuts the cache back to its first `count` tokens, or drops it if it cannot go back."""
        excess = len(self._cached_ids) - count
        if not excess:
            return
        if not count or not all(type(layer) in _CROPPABLE for layer in self._cache.layers):
            self._forget()
            return
        try:
            self._cache.crop(-excess)
            del self._cached_ids[count:]
        except (RuntimeError, ValueError):  # A sliding window has moved past them.
            self._forget()

    def _forget(self) -> None:
        self._cache = None
        self._cached_ids = []
