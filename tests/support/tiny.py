"""Tiny random models and a tokenizer that need no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS, USER, REPLY, END = 0, 1, 2, 3
VOCAB = 260
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|reply|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|reply|>{% endif %}"
)
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}
FAMILIES = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "qwen2": _SIZES,
    "qwen3": _SIZES,
    "mistral": _SIZES | {"sliding_window": 8},
    "gemma": _SIZES,
    "gemma3_text": _SIZES | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": _SIZES | {"final_logit_softcapping": 0.7},
    "granite": _SIZES | {"logits_scaling": 4.0},
    "phi": _SIZES,
    "gpt2": {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 128}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "mixtral": _SIZES | {"num_local_experts": 11, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "qwen3_moe": _SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def config(family="llama", **changes):
    ids = {"bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
    return transformers.AutoConfig.for_model(family, **(FAMILIES[family] | ids | changes))


def model(family="llama", **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config(family, **changes))


def tokenizer():
    """One token a byte. As in many real models, the padding id is the end-of-text id."""
    special = ["<|eos|>", "<|user|>", "<|reply|>", "<|end|>"]
    vocab = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|eos|>", pad_token="<|eos|>", chat_template=CHAT_TEMPLATE
    )


def save(folder, family="llama", dtype=torch.float32, **changes):
    model(family, **changes).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
