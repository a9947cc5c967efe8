"""Greedy text from a prepared model, by transformers' own `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from outgrow.llm.models.pretrained import positions

# A longer prompt is read in parts, so that its activations stay small.
_PREFILL_TOKENS = 512


@torch.no_grad()
def greedy(
    model: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    use_cache: bool = True,
    agree: Callable[[int], int] = lambda token: token,
    enough: Callable[[], bool] = lambda: False,
    streamer: Any = None,
) -> list[int]:
    """The new tokens, up to and with an end token, or until there are `enough`.

    With several ranks, `agree` returns the first rank's token, so that all stop together whatever their rounding.
    """
    count = min(max_new_tokens, (positions(model.config) or len(prompt) + max_new_tokens) - len(prompt))
    if count < 1:
        return []
    ids = torch.tensor([prompt], device=model.device)

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.zeros_like(scores)
        chosen[0, agree(int(scores.argmax()))] = 1
        return chosen

    def stop(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([enough()], device=tokens.device)

    modes = {module: module.training for module in model.modules()}
    try:
        output = model.eval().generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            use_cache=use_cache,
            disable_compile=True,
            pad_token_id=0,
            prefill_chunk_size=_PREFILL_TOKENS if use_cache and len(prompt) > _PREFILL_TOKENS else None,
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([stop]),
            streamer=streamer,
        )
    finally:
        for module, training in modes.items():
            module.training = training
    return list(output[0, len(prompt) :].tolist())


def end_ids(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def working_bytes(config: Any, prompt_tokens: int, max_new_tokens: int) -> int:
    """What `greedy` holds beside the weights, in fp32: keys and values, one layer's activations, and the scores."""
    text = config.get_text_config()

    def size(name: str, default: int) -> int:
        return value if isinstance(value := getattr(text, name, None), int) and value > 0 else default

    tokens = min(prompt_tokens + max_new_tokens, positions(config) or prompt_tokens + max_new_tokens)
    heads, hidden = size("num_attention_heads", 1), size("hidden_size", 1024)
    cache = 2 * size("num_hidden_layers", 1) * size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
    row = 4 * size("intermediate_size", 4 * hidden) + 8 * hidden + 2 * prompt_tokens
    return 4 * (tokens * (cache + 4 * hidden) + min(prompt_tokens, _PREFILL_TOKENS) * row + 8 * size("vocab_size", 0))
