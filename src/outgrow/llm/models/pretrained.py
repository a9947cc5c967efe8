"""A Hugging Face model's config, tokenizer and empty body. Code that comes with a model is never run.

A model that also sees or hears is built in its own class, so that its tensors and adapters have their published names.
Text never reaches its towers, so they are left out, and an export copies them from the model's files.
"""

import copy
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
import transformers

import outgrow as og
from outgrow.errors import InputError
from outgrow.formats import is_checkpoint
from outgrow.formats.checkpoint_reader import Checkpoint
from outgrow.formats.huggingface import AbsentTower, absent_towers, ties_of, under_model_names, untie
from outgrow.formats.quantised import check_scheme
from outgrow.formats.sources import split_revision
from outgrow.formats.tensors import SCRATCH_BYTES, TensorSource, cut, read_box
from outgrow.formats.weights import open_weights
from outgrow.integrations.attention import use_tiled_attention
from outgrow.layout import Box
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
    if masked or config.is_encoder_decoder or not (_is_causal(config) or _has_towers(config)):
        raise InputError(f"{model} is a {config.model_type} model, not a causal language model such as Llama or GPT-2.")
    for part in (config, config.get_text_config()):
        if scheme := getattr(part, "quantization_config", None):
            check_scheme(model, scheme)
            del part.quantization_config  # The model is built as if unquantised, and its weights are decoded.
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


def empty_model(model: str, config: Any, names: Collection[str] = ()) -> Any:
    """The model without its weights. If those are at hand and disagree with the config, it follows the weights.

    `names` are those of an adapter's or a checkpoint's tensors, which may be for the text model alone, or for
    the towers too. The model is then built to fit them.
    """
    body = _build(config, names)
    if _stores_ties_apart(model, body):
        logging.getLogger("outgrow").warning(
            "The config of %s ties the output layer to the embeddings, but its files hold different values for the "
            "two. They stay apart, as in transformers.",
            model,
        )
        untie(config)
        body = _build(config, names)
    load_generation_config(model, body)
    use_tiled_attention(body)
    return body


def saved_names(source: str | os.PathLike[str]) -> list[str]:
    """The names of the tensors in an adapter's file or in a checkpoint, for `empty_model`."""
    if is_checkpoint(source):
        with Checkpoint(source) as checkpoint:
            return list(checkpoint.model_sources())
    with open_weights(source) as weights:
        return list(weights.tensors)


def _is_causal(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _has_towers(config: Any) -> bool:
    """Whether it is a causal language model with more senses than text."""
    text = config.get_text_config()
    if text is config or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    return _is_causal(config) or _is_causal(text) or hasattr(text, "num_key_value_heads")


def _build(config: Any, names: Collection[str]) -> Any:
    def build(kind: Any) -> Any:
        with og.empty():
            body = kind.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)
        body.name_or_path = body.config.name_or_path = config.name_or_path  # a text config has none of its own
        return body

    if not _has_towers(config):
        return build(transformers.AutoModelForCausalLM)
    body = build(transformers.AutoModelForImageTextToText)
    decoder = body.get_decoder()
    modules = dict(body.named_modules())
    saved_parts = {part for name in names for part in name.split(".")}
    decoder_name = next(name for name, module in modules.items() if module is decoder)
    in_decoder = not saved_parts.isdisjoint(name for name, _ in decoder.named_children())
    if in_decoder and _is_causal(config) and saved_parts.isdisjoint(set(decoder_name.split(".")) - {"model"}):
        text_model = build(transformers.AutoModelForCausalLM)
        if type(text_model) is not type(body):
            return text_model
    text_modules = {*decoder.modules(), body.get_input_embeddings(), body.get_output_embeddings()}
    towers: list[str] = []
    for name, module in modules.items():
        is_tower = isinstance(module, transformers.PreTrainedModel) and text_modules.isdisjoint(module.modules())
        if is_tower and not name.startswith(tuple(f"{tower}." for tower in towers)):
            towers.append(name)
    if saved_parts.isdisjoint(name.rpartition(".")[2] for name in towers):
        for name in towers:
            body.set_submodule(name, AbsentTower())
        trained = {parameter for module in text_modules if module is not None for parameter in module.parameters()}
        for parameter in set(body.parameters()) - trained:  # the layers between the towers and the text model
            parameter.requires_grad_(False)
    return body


def _stores_ties_apart(model: str, body: Any) -> bool:
    ties = ties_of(body)
    if not ties or not getattr(body.config, "tie_word_embeddings", False):
        return False
    try:
        with open_weights(model_folder(model)) as weights:
            found, _ = under_model_names(body, [*ties, *ties.values()], weights.tensors)
            return any({a, b} <= found.keys() and not same_values(found[a], found[b]) for a, b in ties.items())
    except InputError:  # They are yet to be downloaded, or whoever loads them will say what is wrong.
        return False


def same_values(first: TensorSource, second: TensorSource) -> bool:
    """Whether `first`, rounded to the dtype of `second`, equals it."""
    boxes = cut(Box.whole(first.shape), SCRATCH_BYTES // 4)
    alike = (read_box(first, box, second.dtype).equal(read_box(second, box)) for box in boxes)
    return first.shape == second.shape and all(alike)


def adapter_targets(body: Any, layers: Collection[str]) -> list[str] | str:
    """peft's `target_modules` for these layers. It would shorten a list to names that a tower has too."""
    if not absent_towers(body):
        return list(layers)
    numbers = defaultdict(list)
    for name in layers:
        before, number, after = [*re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1), "", ""][:3]
        numbers[before, after].append(number)
    patterns = (f"{re.escape(before)}({'|'.join(each)}){re.escape(after)}" for (before, after), each in numbers.items())
    return "|".join(patterns)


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
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(model), trust_remote_code=False)
        if not tokenizer.chat_template and has_file(model, "chat_template.json"):  # where processors used to keep it
            tokenizer.chat_template = json.loads((model_folder(model) / "chat_template.json").read_bytes())[
                "chat_template"
            ]
        return tokenizer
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
