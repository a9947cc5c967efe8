"""GGUF files, against llama.cpp and the `gguf` library's reader."""

import json

import gguf
import pytest
import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch.testing import assert_close

from tests.cli.runs import PLAIN, finetune
from tests.llm.export.test_adapters import export, save_adapter
from tests.llm.export.test_families import save_source
from tests.support import llama_cpp, tiny

needs_llama_cpp = pytest.mark.skipif(bool(llama_cpp.MISSING), reason=str(llama_cpp.MISSING))

SIZES = tiny.FAMILIES["qwen2"] | {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 270}
SIZES |= {"bos_token_id": tiny.EOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 0.5}
SCALED = {"rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 5,
    "query_pre_attn_scalar": 9,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"head_dim": 32, "sliding_window": None},
    "mixtral": EXPERTS,
    "ministral": {"sliding_window": 64},
    "ministral3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
    "smollm3": {"num_hidden_layers": 4},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma3_text": GEMMA,
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
}


def save(folder, family="qwen3", tokenizer=None, **changes):
    torch.manual_seed(0)
    settings = json.loads(json.dumps(SIZES | FAMILIES.get(family, {}) | changes))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():  # Norms and biases begin as constants, which would hide a mix-up.
        parameter.data = (parameter + 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)).half().float()
    model.save_pretrained(folder / "model")
    (tokenizer or tiny.tokenizer()).save_pretrained(folder / "model")
    return model.eval()


def assert_same_greedy_tokens(file, model):
    """Among the printable tokens, since a server's reply is text. Their probabilities must agree too."""
    tokenizer = tiny.tokenizer()
    allowed = tokenizer.encode("".join(map(chr, range(33, 127))))
    banned = sorted(set(range(model.config.get_text_config().vocab_size)) - set(allowed))
    prompt = tokenizer.encode("A prompt that is longer than any window.")
    bias = [[token, False] for token in banned]
    with llama_cpp.serving(file) as post:
        options = {"n_predict": 12, "temperature": 0, "n_probs": 1, "return_tokens": True, "logit_bias": bias}
        reply = post("completion", prompt=prompt, **options)
    scores = model(input_ids=torch.tensor([prompt + reply["tokens"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    scores[:, banned] = -torch.inf
    assert len(scores) == 12 and reply["tokens"] == scores.argmax(-1).tolist()
    got = torch.tensor([step["logprob"] for step in reply["completion_probabilities"]])
    assert_close(got, scores.amax(-1), rtol=0, atol=0.03)


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_same_greedy_tokens(tmp_path, monkeypatch, family):
    monkeypatch.setattr("outgrow.llm.export.gguf.writing.SCRATCH_BYTES", 3000)
    model = save(tmp_path, family)
    assert export(tmp_path / "model", tmp_path / "m.gguf", "--quant", "f16") == 0
    assert_same_greedy_tokens(tmp_path / "m.gguf", model)


@needs_llama_cpp
def test_an_adapter_is_merged_and_a_tower_is_left_out(tmp_path, capsys):
    save_source(tmp_path, "gemma3")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    adapted = save_adapter(tmp_path, target_modules=["q_proj", "down_proj"])
    assert export(tmp_path / "adapter", tmp_path / "m.gguf", "--quant", "f16") == 0
    assert "text model alone" in capsys.readouterr().err
    assert_same_greedy_tokens(tmp_path / "m.gguf", adapted)


AWKWARD = (
    "Hello  world, I'LL say they're 1234567 or 3.14!\n\n\n\tdef f(x):\r\n        return x/2  # ...\n"
    "naïve café ÉCOLE camelCaseWord 日本語のテキスト русский 🙂👨‍👩‍👧 \u00a0no-break ١٢٣ ²½ a\\nb \x7f"
    "<|user|>spaced <|end|> <think>x</think><|user|><|user|>   "
)
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|eos|>", "<|user|>", "<|reply|>", "<|end|>", "<s>"]


def finished(core, *, begins):
    core.add_special_tokens(SPECIAL)
    core.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if begins:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 4)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>", bos_token="<s>")


def byte_level(*splits, ignore_merges=False, begins=False):
    """Its merges are learnt across words, so that a split in the wrong place changes the tokens."""
    core = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([AWKWARD[at : at + 3] for at in range(len(AWKWARD))], trainer)
    by_pattern = any(isinstance(split, str) for split in splits)
    steps = [pre_tokenizers.Split(Regex(split), "isolated") if by_pattern else split for split in splits]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not by_pattern)
    core.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    core.decoder = decoders.ByteLevel()
    return finished(core, begins=begins)


def sentencepiece(*, adds_space):
    """As transformers converts one: every way to cut a token in two is a merge, in the order of the tokens."""
    text = AWKWARD.partition("日")[0].replace(" ", "▁")
    pieces = dict.fromkeys(text[at : at + n] for n in (1, 2, 3) for at in range(0, len(text), n % 3 or 2))
    pieces = [*dict.fromkeys(text), *sorted(piece for piece in pieces if len(piece) > 1)]
    vocab = {token: at for at, token in enumerate([*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])}
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [pair for pair in cuts if set(pair) <= vocab.keys()]
    core = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
    core.normalizer = normalizers.Sequence(steps)
    return finished(core, begins=True)


TOKENIZERS = {
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)),
    "llama-bpe": lambda: byte_level(LLAMA_3_WORDS, ignore_merges=True, begins=True),
    "dbrx": lambda: byte_level(LLAMA_3_WORDS),
    "qwen2": lambda: byte_level(LLAMA_3_WORDS.replace("{1,3}", "")),
    "tekken": lambda: byte_level(TEKKEN_WORDS, ignore_merges=True, begins=True),
    "gemma": lambda: sentencepiece(adds_space=False),
    "llama-2": lambda: sentencepiece(adds_space=True),
}


@needs_llama_cpp
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_same_token_ids(tmp_path, kind):
    save(tmp_path, "llama", TOKENIZERS[kind](), vocab_size=640)
    assert export(tmp_path / "model", tmp_path / "m.gguf") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    for text in (AWKWARD, AWKWARD[::-1], "  a leading space"):
        assert llama_cpp.tokenize(tmp_path / "m.gguf", text) == tokenizer.encode(text)


@pytest.mark.parametrize(("quant", "error"), [("bf16", 2**-8), ("q8_0", 1 / 127), ("q4_0", 1 / 7)])
def test_weights_are_rounded_as_asked(tmp_path, quant, error):
    model = save(tmp_path, intermediate_size=40)
    assert export(tmp_path / "model", tmp_path / "m.gguf", *["--quant", quant] * (quant != "q8_0")) == 0
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    for name, key, kind in [
        ("blk.1.ffn_up.weight", "model.layers.1.mlp.up_proj.weight", quant),
        ("blk.1.ffn_down.weight", "model.layers.1.mlp.down_proj.weight", "bf16" if quant == "bf16" else "f16"),
        ("output.weight", "lm_head.weight", "q8_0" if quant == "q4_0" else quant),
        ("output_norm.weight", "model.norm.weight", "f32"),
    ]:
        want = model.get_parameter(key)
        assert tensors[name].tensor_type.name == kind.upper()
        got = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))
        assert_close(got, want, rtol=0, atol=error * want.abs().max().item())


@needs_llama_cpp
def test_a_run_is_served_with_its_template_and_stops(tmp_path):
    save(tmp_path)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": chat}))
    finetune(tmp_path, f"{PLAIN} --lora 2 --save-every 1")
    assert export(tmp_path / "out", tmp_path / "my model.gguf") == 0
    with llama_cpp.serving(tmp_path / "my model.gguf") as post:
        assert post("apply-template", messages=chat[:1])["prompt"] == "<|user|>Hi<|end|>\n<|reply|>"
        for stop in (tiny.END, tiny.EOS):
            assert post("completion", prompt="a", n_predict=5, logit_bias=[[stop, 100]])["stop_type"] == "eos"
    lines = (tmp_path / "my model.Modelfile").read_text().splitlines()
    assert lines[0] == 'FROM "./my model.gguf"'
    assert lines[-2:] == ['PARAMETER stop "<|eos|>"', 'PARAMETER stop "<|end|>"']
    assert r'{{ "<|end|>\n<|reply|>" }}{{ .Content }}' in "".join(lines)


def lower_case():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"family": "gemma2"}, "the family gemma2"),
        ({"family": "qwen3_moe", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"rope_parameters": LLAMA_3}, "rope_type 'llama3'"),
        ({"family": "llama", "tokenizer": lower_case}, "Lowercase"),
        ({"family": "llama", "tokenizer": lambda: byte_level(r"\w+"), "vocab_size": 640}, "splits text by"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(tmp_path, capsys, changes, named):
    save(tmp_path, **changes | {"tokenizer": changes.get("tokenizer", tiny.tokenizer)()})
    assert export(tmp_path / "model", tmp_path / "m.gguf") == 2
    said = capsys.readouterr().err
    assert named in said and "convert_hf_to_gguf.py" in said
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_flags_that_do_not_apply_and_files_that_exist_are_refused(tmp_path, capsys):
    (tmp_path / "mine.Modelfile").write_text("FROM mine")
    for words, named in [
        (["folder", "--quant", "q4_0"], "ends in .gguf"),
        (["m.gguf", "--export-dtype", "bf16"], "--quant"),
        (["m.gguf", "--no-merge"], "always merged"),
        (["mine.gguf"], "mine.Modelfile exists already"),
    ]:
        assert export(tmp_path, tmp_path / words[0], *words[1:]) == 2
        assert named in capsys.readouterr().err
