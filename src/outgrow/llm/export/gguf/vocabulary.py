"""A tokenizer as llama.cpp sees it.

llama.cpp does not read a tokenizer's steps. It has two algorithms, byte-level BPE and SentencePiece's BPE, and for
the first a list of named ways to split text into words. So the steps are matched with those, exactly or not at all.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import gguf
from gguf import TokenType

from outgrow.errors import InputError
from outgrow.llm.data.tokenising import leading_ids
from outgrow.llm.export.gguf.families import not_covered

_SPACE = "▁"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the splits, and by whether a word that is a token is taken whole, without merging.
_PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "dbrx",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int, notify: Callable[[str], None]) -> None:
    """Adds the tokens of a model with `size` rows of embeddings, and how text is turned into them."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise not_covered(f"a {type(tokenizer).__name__}, which has no tokenizer.json")
    steps = json.loads(tokenizer.backend_tokenizer.to_str())
    model = steps["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise not_covered(f"a tokenizer of the kind {model['type']}, only for byte-level and SentencePiece BPE")
    normalizers = _flat(steps["normalizer"], "normalizers")
    splitters = _flat(steps["pre_tokenizer"], "pretokenizers")
    is_byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    tokens, types = _tokens(steps, size, is_byte_level=is_byte_level)
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(normalizers, splitters, bool(model.get("ignore_merges"))))
        # llama.cpp insists on a list. No merge makes this pair's halves, so it never applies.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["no merges"])
    else:
        if not model.get("byte_fallback"):
            raise not_covered("a BPE tokenizer that is neither byte-level nor falls back on bytes")
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(_adds_space(normalizers, splitters))
        if any(step.get("prepend_scheme") == "first" for step in splitters):
            notify("llama.cpp adds a space after each special token, where this tokenizer adds one only at the start.")
        # SentencePiece joins the pair whose token scores highest, and so the order of the merges is the score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])
    if strips := [token["content"] for token in steps["added_tokens"] if token["lstrip"] or token["rstrip"]]:
        notify(f"llama.cpp keeps the spaces beside {strips[0]}, which this tokenizer drops.")


def _flat(step: Any, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [inner for each in step[key] for inner in _flat(each, key)] if step["type"] == "Sequence" else [step]


def _tokens(steps: dict[str, Any], size: int, *, is_byte_level: bool) -> tuple[list[str], list[TokenType]]:
    tokens = [f"[PAD{index}]" for index in range(size)]
    types = [TokenType.UNUSED] * size
    added = {token["id"]: token for token in steps["added_tokens"]}
    for text, index in steps["model"]["vocab"].items():
        if index >= size and index not in added:
            raise InputError(f"The tokenizer has tokens beyond the model's {size:,}. Use the model's own tokenizer.")
        if index < size:
            is_byte = not is_byte_level and re.fullmatch("<0x[0-9A-F]{2}>", text)
            tokens[index] = text
            types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for index, token in added.items():
        text = token["content"]
        # Gemma adds a token for images that its smallest model lacks, and runs of ▁ that text reaches by merging.
        if index >= size or types[index] == TokenType.BYTE or (not is_byte_level and set(text) == {_SPACE}):
            continue
        tokens[index] = text
        types[index] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    return tokens, types


def _pre_tokenizer(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]], whole_words: bool) -> str:
    splits = []
    for step in splitters:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}:
                splits += ["words"] if use_regex else []
            case {"type": "Digits", "individual_digits": True}:
                splits.append("digits")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert} if (
                behavior,
                invert,
            ) in (("Isolated", False), ("Removed", True)):
                splits.append(pattern)
            case _:
                raise _unknown(step)
    # llama.cpp normalises nothing. Nearly all text is in NFC as it is typed.
    if other := [step for step in normalizers if step["type"] != "NFC"]:
        raise _unknown(other[0])
    if (name := _PRE_TOKENIZERS.get((tuple(splits), whole_words))) is None:
        raise not_covered(f"a tokenizer that splits text by {splits}, with ignore_merges {whole_words}")
    return name


def _adds_space(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
    """Whether a SentencePiece tokenizer begins text with a space."""
    adds = False
    for step in (*normalizers, *splitters):
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}:
                adds = scheme != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case {"type": "Split", "pattern": {"String": " "}} if normalizers:  # No space is left by then.
                pass
            case _:
                raise _unknown(step)
    return adds


def _unknown(step: dict[str, Any]) -> InputError:
    return not_covered(f"a tokenizer with the step {json.dumps(step, ensure_ascii=False):.200}")


def add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Any, stops: Sequence[int], size: int, notify: Callable[[str], None]
) -> None:
    """Adds the chat template, and the tokens that begin and end text. The first of `stops` is the tokenizer's own."""
    lead = leading_ids(tokenizer)
    if len(lead) > 1:
        raise not_covered(f"a tokenizer that begins text with {len(lead)} tokens")
    writer.add_add_bos_token(bool(lead))
    writer.add_add_eos_token(False)
    # Without one, llama.cpp would take some ordinary token for the beginning of text.
    begins = next((index for index in (*lead, tokenizer.bos_token_id, *stops) if index is not None), None)
    roles = [(writer.add_bos_token_id, begins), (writer.add_unk_token_id, tokenizer.unk_token_id)]
    roles.append((writer.add_pad_token_id, tokenizer.pad_token_id))
    ends = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in (*roles, *zip(ends, stops, strict=False)):
        if index is not None and index < size:
            add(index)
    if more := tokenizer.convert_ids_to_tokens(list(stops[len(ends) :])):
        notify(f"GGUF holds {len(ends)} stop tokens. The Modelfile has all; tell other servers of {', '.join(more)}.")
    template = tokenizer.chat_template
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
