"""A model as llama.cpp sees it: its architecture's name, its settings and its tensors.

llama.cpp has code of its own for each architecture, in which some of transformers' settings are constants. A config
that departs from those is refused, since the file would load and give other text.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.huggingface import ties_of
from outgrow.formats.tensors import LazyTensor, in_memory, read_box
from outgrow.layout import Box

WAY_OUT = "Export a folder, with --merge for an adapter, and give that to llama.cpp's convert_hf_to_gguf.py."


class Family(NamedTuple):
    architecture: str
    interleaves_rotation: bool
    """llama.cpp rotates neighbouring channels of a head, where transformers pairs its two halves."""
    biases: tuple[str, ...] = ()


_QKV = ("attn_q", "attn_k", "attn_v")
_ALL = (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
FAMILIES = {
    "llama": Family("llama", True, _ALL),
    "mistral": Family("llama", True),
    "mixtral": Family("llama", True),
    "ministral": Family("llama", True),
    "ministral3": Family("mistral3", True),
    "smollm3": Family("smollm3", True),
    "qwen2": Family("qwen2", False, _QKV),
    "qwen3": Family("qwen3", False),
    "qwen3_moe": Family("qwen3moe", False),
    "gemma3_text": Family("gemma3", False),
    "granite": Family("granite", True, _ALL),
    "granitemoe": Family("granitemoe", True),
}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA_27B_LAYERS = 62  # by which llama.cpp knows the one size that scales its attention differently


def not_covered(what: str) -> InputError:
    return InputError(f"outgrow cannot write GGUF for {what}. {WAY_OUT}")


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise not_covered(f"the family {model_type}, only for {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def add_settings(writer: gguf.GGUFWriter, model: Any, notify: Callable[[str], None]) -> None:
    config = model.config.get_text_config()
    is_gemma = config.model_type == "gemma3_text"
    _check_constants(config)
    context = config.max_position_embeddings
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < context and not is_gemma:
        notify(f"llama.cpp has no sliding window for this family, so the file's context is the window, {window:,}.")
        context = window
    writer.add_context_length(context)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rotation(writer, model, config.rope_parameters["full_attention"] if is_gemma else config.rope_parameters)
    if experts := getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if is_gemma:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_gemma_period(config))
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        # The cap is in the text model's own class, and not in the class that also sees.
        if config.final_logit_softcapping and model.config is config:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _gemma_period(config: Any) -> int:
    """Every so many layers, one attends to the whole sequence."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _check_constants(config: Any) -> None:
    layers = range(1, config.num_hidden_layers + 1)
    constants: dict[str, Any] = {"hidden_act": "silu"}
    if config.model_type == "qwen2":
        constants["head_dim"] = config.hidden_size // config.num_attention_heads
    elif config.model_type == "qwen3_moe":
        constants |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    elif config.model_type == "smollm3":
        constants["no_rope_layers"] = [int(layer % 4 != 0) for layer in layers]
    elif config.model_type == "gemma3_text":
        kinds = ["sliding_attention" if layer % _gemma_period(config) else "full_attention" for layer in layers]
        constants = {
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": kinds,
            "use_bidirectional_attention": False,
        }
        if (kind := config.rope_parameters["sliding_attention"]["rope_type"]) != "default":
            raise not_covered(f"Gemma 3 with rope_type {kind!r} in its sliding layers")
    for name, constant in constants.items():
        if (value := getattr(config, name, None)) is not None and value != constant:
            raise not_covered(f"{config.model_type} with {name} {value!r}: llama.cpp takes it to be {constant!r}")


def _add_rotation(writer: gguf.GGUFWriter, model: Any, rope: Mapping[str, Any]) -> None:
    config = model.config.get_text_config()
    kind = rope["rope_type"]
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope.get("partial_rotary_factor", 1) != 1:
        raise not_covered(f"{config.model_type} with a partial_rotary_factor")
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind == "yarn" and rope.get("truncate", True) and config.model_type != "gemma3_text":
        trained = rope["original_max_position_embeddings"]
        factor = rope["factor"] or config.max_position_embeddings / trained
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(trained)
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32)
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1)
        by_default = 1 + 0.1 * math.log(max(factor, 1))  # llama.cpp applies this by itself
        writer.add_rope_scaling_attn_factors(model.get_decoder().rotary_emb.attention_scaling / by_default)
    elif kind != "default" and (kind, writer.arch) != ("llama3", "llama"):  # That one is a tensor.
        raise not_covered(f"{config.model_type} with rope_type {kind!r}")
    if config.model_type == "ministral3" and (beta := rope.get("llama_4_scaling_beta")):
        writer.add_attn_temperature_scale(beta)
        if kind != "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def tensors_of(model: Any, sources: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The text model's tensors as llama.cpp names and arranges them. `sources` go by the model's keys."""
    config = model.config.get_text_config()
    family = family_of(config.model_type)
    is_gemma = family.architecture == "gemma3"
    modules = {module: name for name, module in model.named_modules()}
    decoder = model.get_decoder()
    tensors: dict[str, LazyTensor] = {}
    for key, _ in decoder.named_parameters():
        tensor = sources[f"{modules[decoder]}.{key}"]
        parts = re.fullmatch(r"(?:layers\.(\d+)\.)?(.+?)(?:\.(weight|bias))?", key.replace("block_sparse_moe", "mlp"))
        assert parts is not None
        layer, module, kind = parts.groups()
        name = (_GEMMA_NAMES if is_gemma else _NAMES).get(module)
        if name is None or (kind == "bias" and name not in family.biases):
            raise not_covered(f"{config.model_type} with the tensor {key}")
        block = "" if layer is None else f"blk.{layer}."
        if name == "ffn_gate_up_exps":
            tensors[f"{block}ffn_gate_exps.weight"], tensors[f"{block}ffn_up_exps.weight"] = tensor.chunk(2, dim=1)
            continue
        if name in ("attn_q", "attn_k") and family.interleaves_rotation:
            tensor = _interleaved(tensor, _head_dim(config))
        if is_gemma and name.endswith("norm"):
            tensor = _gemma_norm(tensor, _gemma_query_scale(config) if name == "attn_q_norm" else 1.0)
        tensors[f"{block}{name}.{kind or 'weight'}"] = tensor
    output = f"{modules[model.get_output_embeddings()]}.weight"
    if output not in ties_of(model):
        tensors["output.weight"] = sources[output]
    if config.rope_parameters.get("rope_type") == "llama3":
        exponents = torch.arange(0, _head_dim(config), 2) / _head_dim(config)
        unscaled = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = in_memory(unscaled / decoder.rotary_emb.inv_freq)
    return tensors


def _interleaved(tensor: LazyTensor, head_dim: int) -> LazyTensor:
    """The rows of each head's two halves, taken in turn."""

    def fill(box: Box, out: Tensor) -> None:
        skipped = box.start[0] % head_dim
        heads = math.ceil((skipped + box.shape[0]) / head_dim)
        halves = read_box(tensor, box.narrow(0, -skipped, heads * head_dim), out.dtype).unflatten(0, (heads, 2, -1))
        out.copy_(halves.transpose(1, 2).flatten(0, 2).narrow(0, skipped, box.shape[0]))

    return LazyTensor(tensor.shape, tensor.dtype, fill)


def _gemma_norm(tensor: LazyTensor, scale: float) -> LazyTensor:
    """Gemma stores a norm's weight less one."""

    def fill(box: Box, out: Tensor) -> None:
        out.copy_((read_box(tensor, box, torch.float32) + 1) * scale)

    return LazyTensor(tensor.shape, torch.float32, fill)


def _gemma_query_scale(config: Any) -> float:
    """What makes up for the scale of attention that llama.cpp assumes. It is 1 for the published sizes."""
    assumed = _head_dim(config)
    if config.num_hidden_layers == _GEMMA_27B_LAYERS:
        assumed = config.hidden_size // config.num_attention_heads
    return math.sqrt(assumed / config.query_pre_attn_scalar)
