"""A Hugging Face model's config, tokenizer and empty body. Code that comes with a model is never run."""

import os
from typing import Any

import torch
import transformers

import outgrow as og
from outgrow.errors import InputError
from outgrow.formats.sources import split_revision
from outgrow.llm.data.sequences import Encoder
from outgrow.llm.data.templates import template_text
from outgrow.llm.models.hub import TOKENIZER_FILES, model_folder
from outgrow.llm.options import DataOptions

_DEFAULT_SEQ_LEN = 1024


def load_config(model: str) -> Any:
    if not has_file(model, "config.json"):
        if has_file(model, "adapter_config.json"):
            raise InputError(
                f"{model} is an adapter, not a whole model. Name its base model, or train with --merge first."
            )
        if has_file(model, "run.json"):
            raise InputError(f"{model} is an unfinished run. Resume it, or make a model of it with `outgrow export`.")
        if has_file(model, "manifest.json"):
            raise InputError(f"{model} is a checkpoint. Make a model of it with `outgrow export`.")
        raise InputError(f"{model} has no config.json. Name a Hugging Face model's folder or hub id.")
    try:
        config = transformers.AutoConfig.from_pretrained(model_folder(model), trust_remote_code=False)
    except Exception as error:  # Each family checks its own fields, with errors of its own kinds.
        cause = "it needs code of its own, which outgrow does not run" if "trust_remote_code" in str(error) else error
        raise InputError(f"Cannot use the config of {model}: {_first_sentence(cause)}.") from None
    # BERT and its kin have a language-model head too, but see the token that they are to predict.
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if masked or config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{model} is a {config.model_type} model, not a causal language model such as Llama or GPT-2.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{model} is quantised, and cannot be trained. Name the model that it was made from.")
    # An adapter records this, and must find its base from any working folder and on any machine.
    config.name_or_path = os.path.abspath(model) if os.path.isdir(model) else split_revision(model)[0]
    return config


def load_encoder(model: str, config: Any, options: DataOptions) -> Encoder:
    limit = positions(config)
    if options.seq_len and limit and options.seq_len > limit:
        raise InputError(f"--seq-len is {options.seq_len}, and {model} has {limit} positions. Pass at most that.")
    tokenizer = load_tokenizer(model)
    if options.chat_template is not None and tokenizer is not None:
        tokenizer.chat_template = template_text(options.chat_template)
    seq_len = options.seq_len or min(_DEFAULT_SEQ_LEN, limit or _DEFAULT_SEQ_LEN)
    return Encoder(tokenizer, config.get_text_config().vocab_size, seq_len)


def empty_model(model: str, config: Any) -> Any:
    with og.empty():
        body = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    load_generation_config(model, body)
    return body


def load_generation_config(model: str, body: Any) -> None:
    if has_file(model, "generation_config.json"):
        try:
            body.generation_config = transformers.GenerationConfig.from_pretrained(model_folder(model))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot use the generation config of {model}: {_first_sentence(error)}.") from None


def load_tokenizer(model: str) -> Any:
    # Given none of its files, transformers makes up a tokenizer that turns all text into nothing.
    if not any(has_file(model, name) for name in TOKENIZER_FILES):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(model_folder(model), trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"Cannot load the tokenizer of {model}: {_first_sentence(error)}.") from None


def has_file(model: str, name: str) -> bool:
    return (model_folder(model) / name).is_file()


def positions(config: Any) -> int | None:
    """The longest sequence that the model can take, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def _first_sentence(error: object) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:300]
