"""A model or an adapter, loaded frozen within a budget, and a prompt as it expects one."""

from pathlib import Path
from typing import Any

import outgrow as og
from outgrow.errors import InputError
from outgrow.formats.sources import ADAPTER_FILE, hub_file
from outgrow.llm.data.tokenising import leading_ids
from outgrow.llm.models.hub import model_folder, weights_folder
from outgrow.llm.models.lora import adapter_config, with_saved_adapter
from outgrow.llm.models.pretrained import (
    empty_model,
    has_file,
    load_config,
    load_generation_config,
    load_tokenizer,
    positions,
)


class Speaker:
    """Empty until `load`, so that a prompt can be refused before any weight is read."""

    def __init__(self, name: str) -> None:
        is_adapter = has_file(name, "adapter_config.json") and not has_file(name, "config.json")
        adapter = adapter_config(model_folder(name)) if is_adapter else None
        self._name, self._base = name, adapter.base_model_name_or_path if adapter else name
        try:
            config = load_config(self._base)
        except InputError as error:
            raise InputError(f"{name} is an adapter, and needs its base model. {error}") if adapter else error from None
        self.tokenizer = load_tokenizer(name)
        if self.tokenizer is None and adapter:
            self.tokenizer = load_tokenizer(self._base)
        if self.tokenizer is None:
            raise InputError(f"{name} has no tokenizer, so it cannot read a prompt. Add the tokenizer's files.")
        self.model = empty_model(self._base, config)
        if adapter:
            load_generation_config(name, self.model)
            self.model = with_saved_adapter(self.model, adapter, _adapter_file(name))

    def encode(self, prompt: str, *, system: str | None, chat: bool) -> list[int]:
        tokenizer, templated = self.tokenizer, chat and bool(self.tokenizer.chat_template)
        try:
            (prompt + (system or "")).encode()
        except UnicodeError:
            raise InputError("The prompt is not valid text. Check the terminal's encoding.") from None
        if system is not None and not templated:
            raise InputError("--system needs a chat template, and none is in use. Put its text in the prompt.")
        if templated:
            turns = [{"role": "system", "content": system}] if system is not None else []
            turns.append({"role": "user", "content": prompt})
            try:
                prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            except Exception as error:  # A template is a program, and can raise anything.
                raise InputError(f"The chat template refused the prompt ({error}). Try --no-chat.") from None
        ids: list[int] = tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        lead = [] if templated else leading_ids(tokenizer)
        ids = ids if ids[: len(lead)] == lead else lead + ids
        if not ids:
            raise InputError("The prompt is empty. Give the model some text to go on from.")
        if max(ids) >= (known := self.model.config.get_text_config().vocab_size):
            token = tokenizer.decode(max(ids))
            raise InputError(f"The prompt's token {token!r} is outside the model's vocabulary of {known:,}. Remove it.")
        if (limit := positions(self.model.config)) and len(ids) >= limit:
            raise InputError(f"The prompt has {len(ids):,} tokens, and {self._name} has {limit:,} positions. Cut it.")
        return ids

    def least_bytes(self, **settings: Any) -> int:
        """The smallest budget that `load` accepts."""
        return int(og.plan(self.model, None, weights=weights_folder(self._base), **settings).min_memory_bytes)

    def load(self, **settings: Any) -> None:
        og.prepare(self.model, None, weights=weights_folder(self._base), **settings)


def _adapter_file(name: str) -> Path:
    file = model_folder(name) / ADAPTER_FILE
    if not file.is_file() and (Path(name).is_dir() or not hub_file(name, ADAPTER_FILE)):
        raise InputError(f"{name} has no {ADAPTER_FILE}. Save the adapter as safetensors: pickles are never opened.")
    return file
