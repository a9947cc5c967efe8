"""Greedy text from a prepared model, by transformers' own `generate`."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from outgrow.finetune.pretrained import positions

# A longer prompt is read in parts, so that its activations stay small.
_PREFILL_TOKENS = 512


@torch.no_grad()
def greedy(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    seconds: float = float("inf"),
    agree: Callable[[Any], Any] = lambda value: value,
    streamer: Any = None,
) -> list[list[int]]:
    """The new tokens for each prompt, up to and with its end token.

    With several ranks, `agree` returns the first rank's value, so that all make the same calls whatever their rounding
    and their clocks.
    """
    width, deadline = max(map(len, prompts)), time.monotonic() + seconds
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        best = torch.tensor(agree(scores.argmax(-1).tolist()), device=scores.device)
        return torch.zeros_like(scores).scatter_(1, best[:, None], 1)

    def out_of_time(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full((len(tokens),), agree(time.monotonic() > deadline), device=tokens.device)

    modes = {module: module.training for module in model.modules()}
    try:
        output = model.eval().generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=min(max_new_tokens, (positions(model.config) or width + max_new_tokens) - width),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            use_cache=True,
            disable_compile=True,
            pad_token_id=0,
            prefill_chunk_size=_PREFILL_TOKENS if width > _PREFILL_TOKENS else None,
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([out_of_time]),
            streamer=streamer,
        )
    finally:
        for module, training in modes.items():
            module.training = training
    ends, replies = end_ids(model), output[:, width:].tolist()
    return [reply[: next((at + 1 for at, token in enumerate(reply) if token in ends), None)] for reply in replies]


def end_ids(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
