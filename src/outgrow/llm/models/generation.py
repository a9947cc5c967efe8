"""Text from a model or an adapter, by transformers' own `generate`."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from outgrow.comm import Group
from outgrow.errors import InputError
from outgrow.llm.data.messages import Message
from outgrow.llm.data.tokenising import encode_bounded, leading_ids
from outgrow.llm.models.hub import TOKENIZER_FILES, model_folder
from outgrow.llm.models.lora import adapter_config, adapter_file, base_of, is_adapter, with_saved_adapter
from outgrow.llm.models.pretrained import (
    empty_model,
    has_file,
    load_config,
    load_generation_config,
    load_tokenizer,
    positions,
    saved_names,
)

PREFILL_TOKENS = 512
"""A longer prompt is read in parts, so that its activations stay small."""


class Generator:
    """A model or an adapter, still empty, so that a prompt can be refused before any weight is read."""

    def __init__(self, name: str) -> None:
        adapter = adapter_config(model_folder(name)) if is_adapter(name) else None
        self.name = name
        self.base = base_of(adapter) if adapter else name
        try:
            self.config = load_config(self.base)
        except InputError as error:
            raise InputError(f"{name} is an adapter, and needs its base model. {error}") if adapter else error from None
        self.tokenizer_source = name if any(has_file(name, file) for file in TOKENIZER_FILES) else self.base
        self.body = empty_model(self.base, self.config, saved_names(adapter_file(name)) if adapter else ())
        self.model = self.body  # or peft's wrapper, which puts the adapter into the body itself
        if adapter:
            load_generation_config(name, self.body)
            self.model = with_saved_adapter(self.body, adapter, adapter_file(name))

    @cached_property
    def tokenizer(self) -> Any:
        if (tokenizer := load_tokenizer(self.tokenizer_source)) is None:
            raise InputError(f"{self.name} has no tokenizer, so it cannot read a prompt. Add the tokenizer's files.")
        return tokenizer

    def encode_chat(self, messages: list[Message], tools: list[Any] | None) -> list[int]:
        """The tokens of a conversation, up to the start of the model's next reply."""

        def render(tools: list[Any] | None) -> str:
            try:
                return str(self.tokenizer.apply_chat_template(messages, tools, **settings))
            except Exception as error:  # A template is a program, and can raise anything.
                raise InputError(f"The chat template refused the prompt ({error}). Try generate --no-chat.") from None

        settings = {"tokenize": False, "add_generation_prompt": True}
        text = render(tools)
        if tools and text == render(None):
            raise InputError(f"The chat template of {self.name} has no place for tools. Describe them in --system.")
        return self._encode(text, lead=[])

    def encode_text(self, text: str) -> list[int]:
        """The tokens of a text that the model is to continue."""
        return self._encode(text, leading_ids(self.tokenizer))

    def _encode(self, text: str, lead: list[int]) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise InputError("The prompt is not valid text. Check the terminal's encoding.") from None
        limit = positions(self.config)
        ids = encode_bounded(self.tokenizer, text, limit)
        ids = ids if ids[: len(lead)] == lead else lead + ids
        if not ids:
            raise InputError("The prompt is empty. Give the model some text to go on from.")
        if max(ids) >= (known := self.config.get_text_config().vocab_size):
            token = self.tokenizer.decode(max(ids))
            raise InputError(f"The prompt's token {token!r} is outside the model's vocabulary of {known:,}. Remove it.")
        if limit and len(ids) >= limit:
            raise InputError(f"{self.name} has {limit:,} positions, and the prompt leaves none for a reply. Cut it.")
        return ids


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The flags that choose tokens. Where they ask for sampling, the generation config supplies what they leave out."""

    sample: bool = False
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not (self.temperature == 0 or 1e-5 <= self.temperature < math.inf):
            raise InputError(f"--temperature is {self.temperature:g}. Pass 0 for greedy replies, or 0.00001 or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"--top-p is {self.top_p:g}. Pass a probability above 0, and at most 1.")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise InputError(f"--seed is {self.seed}. Pass a number from 0 to {2**64 - 1}.")

    @property
    def is_greedy(self) -> bool:
        asked = self.sample or self.temperature is not None or self.top_p is not None
        return not asked or self.temperature == 0

    @property
    def settings(self) -> dict[str, Any]:
        """For `generate`."""
        if self.is_greedy:
            return {}
        given = {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p}
        return {name: value for name, value in given.items() if value is not None}


@torch.no_grad()
def generate(model: Any, prompts: Sequence[Sequence[int]], count: int, settings: Mapping[str, Any]) -> Any:
    """transformers' output for up to `count` new tokens of each prompt. Greedy, unless `settings` say otherwise."""
    width = max(map(len, prompts))
    # Padding repeats the row's first token, so that a repetition penalty sees no other tokens than without it.
    ids = torch.tensor([[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    in_parts = settings.get("use_cache", True) and width > PREFILL_TOKENS
    defaults = {
        "max_new_tokens": count,
        "do_sample": False,
        "num_beams": 1,
        "num_return_sequences": 1,
        "return_dict_in_generate": True,
        "use_cache": True,
        "disable_compile": True,
        "pad_token_id": 0,
        "prefill_chunk_size": PREFILL_TOKENS if in_parts else None,
    }
    modes = {module: module.training for module in model.modules()}
    try:
        return model.eval().generate(input_ids=ids, attention_mask=mask, **(defaults | dict(settings)))
    finally:
        for module, training in modes.items():
            module.training = training


def room_for_reply(config: Any, prompt_tokens: int, max_new_tokens: int) -> int:
    """`max_new_tokens`, or as many as the model has positions left for."""
    return min(max_new_tokens, (positions(config) or prompt_tokens + max_new_tokens) - prompt_tokens)


def greedy(
    model: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    group: Group,
    *,
    use_cache: bool = True,
    deadline: float = math.inf,
) -> list[int]:
    """The new tokens, up to and with an end token, or until the `deadline` by `time.monotonic()`.

    All of `group` follow its first rank's tokens and clock, so that they stop together whatever their rounding.
    """
    count = room_for_reply(model.config, len(prompt), max_new_tokens)
    if count < 1:
        return []

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.zeros_like(scores)
        chosen[0, group.gather(int(scores.argmax()))[0]] = 1
        return chosen

    def stop(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor(group.gather(time.monotonic() > deadline)[:1], device=tokens.device)

    settings = {
        "use_cache": use_cache,
        "logits_processor": transformers.LogitsProcessorList([choose]),
        "stopping_criteria": transformers.StoppingCriteriaList([stop]),
    }
    return list(generate(model, [prompt], count, settings).sequences[0, len(prompt) :].tolist())


def greedy_together(model: Any, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> list[list[int]]:
    """What `greedy` gives for each prompt and count. Each pass over the weights makes a token for all of them."""
    width = max(map(len, prompts))

    def stop(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor(counts, device=tokens.device) <= tokens.shape[1] - width

    output = generate(model, prompts, max(counts), {"stopping_criteria": transformers.StoppingCriteriaList([stop])})
    ends = end_ids(model)
    replies = []
    for row, count in zip(output.sequences[:, width:].tolist(), counts, strict=True):
        length = next((at + 1 for at, token in enumerate(row[:count]) if token in ends), count)
        replies.append(row[:length])
    return replies


def end_ids(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def _size(config: Any, name: str, default: int) -> int:
    value = getattr(config.get_text_config(), name, None)
    return value if isinstance(value, int) and value > 0 else default


def _layer_numel(config: Any, context_tokens: int) -> int:
    """One token's share of a layer's activations and of its attention mask."""
    hidden = _size(config, "hidden_size", 1024)
    return 4 * _size(config, "intermediate_size", 4 * hidden) + 8 * hidden + 2 * context_tokens


def working_bytes(config: Any, prompt_tokens: int, max_new_tokens: int) -> int:
    """What a reply holds beside the weights, in fp32: keys and values, one layer's activations, and the scores."""
    tokens = prompt_tokens + room_for_reply(config, prompt_tokens, max_new_tokens)
    heads = _size(config, "num_attention_heads", 1)
    hidden = _size(config, "hidden_size", 1024)
    key_numel = _size(config, "num_key_value_heads", heads) * _size(config, "head_dim", hidden // heads)
    cache = tokens * (2 * _size(config, "num_hidden_layers", 1) * key_numel + 4 * hidden)
    activations = min(prompt_tokens, PREFILL_TOKENS) * _layer_numel(config, prompt_tokens)
    return 4 * (cache + activations + 8 * _size(config, "vocab_size", 0))


def scoring_bytes(config: Any, tokens: int, *, whole_logits: bool) -> int:
    """What the loss of one sequence holds beside the weights, in fp32 and without gradients."""
    logits = 3 * _size(config, "vocab_size", 0) if whole_logits else 0
    return 4 * tokens * (_layer_numel(config, tokens) + logits)
