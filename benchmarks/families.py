"""Every causal language model of transformers, spilled and recomputed, against plain PyTorch.

    python -m benchmarks.families [NAME ...] [--verbose]

Each family's default configuration is shrunk to a few narrow layers that include every kind of layer it has. The model
trains with its default cache and dropout. It is right if, with all of it on disk, the loss and every gradient are plain
PyTorch's, both when activations are spilled and when they are recomputed. Exits with 1 if any is not.
"""

import argparse
import copy
import fnmatch
import multiprocessing
import sys
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import outgrow as og
from outgrow.activations import recompute

MOST_WEIGHTS = 20_000_000
VOCAB = 128
LAYERS = 4
LAYER_COUNTS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers depth"
# The small value, and the names under which families give that size.
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len context_length",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim input_embedding_size "
    "output_embedding_size lru_width attention_hidden_size embedding_dim out_hidden_size hidden_size_global",
    64: "intermediate_size ffn_dim n_inner d_ff d_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size mamba_d_ssm feed_forward_size mlp_dim",
    16: "head_dim d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim qk_head_dim q_lora_rank "
    "kv_lora_rank o_lora_rank moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size sliding_window attention_window_size laurel_rank index_topk",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_kv_heads kv_n_heads num_decoder_attention_heads num_encoder_attention_heads "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads num_experts_per_tok "
    "num_experts_per_token moe_topk moe_k moe_top_k top_k_experts o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# What the table cannot know: sizes that must agree with each other, and defaults that make no working model.
GEMMA4 = {"global_head_dim": 32, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
DOTS3 = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 16, "swa_kv_lora_rank": 16}
QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
QWEN4 |= {"indexer_budget": 8, "indexer_compress_ratio": 2, "hc_lowrank": 8}
ROTARY = {"rope_type": "default", "rope_theta": 1e4}
SETTINGS = {
    "bailing_hybrid": {"head_dim": 16, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB, "num_hidden_layers": LAYERS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {
        "text_config": DOTS3,
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "dots3_note_text": DOTS3,
    "gemma4": {"text_config": GEMMA4},
    "gemma4_text": GEMMA4,
    "gemma4_unified": {"text_config": GEMMA4},
    "gemma4_unified_text": GEMMA4,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "qwen4_exp": {"text_config": QWEN4},
    "qwen4_exp_text": QWEN4,
    "reformer": {
        "axial_pos_embds_dim": (16, 16),
        "axial_pos_shape": (3, 4),
        "attn_layers": ["local", "lsh"] * 2,
        # It seeds its dropout from the operating system, so that no two runs agree.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": LAYERS, "use_cache": False},  # else no backward
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """The settings that make a small `config`."""
    defaults = config.to_dict()
    settings = {}
    layers = next((defaults[name] for name in LAYER_COUNTS.split() if type(defaults.get(name)) is int), None)
    by_layer = {name: value for name, value in defaults.items() if type(value) is list and len(value) == layers}
    kept = chosen_layers(list(zip(*by_layer.values(), strict=True)) or [None] * (layers or 0))
    for name, value in defaults.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = shrunk(part) | {"model_type": part.model_type}
        elif name in by_layer:
            settings[name] = [SMALL.get(name, value[index]) for index in kept]
        elif name in LAYER_COUNTS.split() and type(value) is int:
            settings[name] = len(kept)
        elif name in SMALL and (type(value) is int or (value is None and name in ("head_dim", "num_key_value_heads"))):
            settings[name] = SMALL[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCAB:
            settings[name] = VOCAB - 1
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings


def chosen_layers(kinds):
    """The first layer of each kind, and the first others until there are enough."""
    chosen = sorted({kinds.index(kind) for kind in kinds})[: 2 * LAYERS]
    others = [index for index in range(len(kinds)) if index not in chosen]
    return sorted(chosen + others[: max(0, LAYERS - len(chosen))])


def merged(settings, changes):
    return settings | {
        name: merged(settings.get(name, {}), value) if type(value) is dict else value for name, value in changes.items()
    }


def build(family):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**merged(shrunk(kind()), SETTINGS.get(family, {})))
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def loss_of(model):
    torch.manual_seed(1)
    ids = torch.randint(3, VOCAB - 1, (2, 12))
    if model.config.model_type == "git":  # its own loss expects an image
        return F.cross_entropy(model(input_ids=ids).logits.transpose(1, 2), ids)
    return model(input_ids=ids, labels=ids).loss.mean()


def compare(family):
    """A verdict, and the reason for it."""
    try:
        plain = build(family)
        models = {activations: copy.deepcopy(plain) for activations in ("spill", "recompute")}
        want = loss_of(plain)
        want.backward()
        wanted = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
        if not all(gradient.isfinite().all() for gradient in wanted.values()):
            raise ValueError("plain PyTorch's gradients are not finite")
    except Exception:
        return "not shrunk", traceback.format_exc()
    largest = max(float(gradient.abs().max()) for gradient in wanted.values())
    refill = recompute._Call.refill
    with mock.patch.object(recompute._Call, "refill", autospec=True, side_effect=refill) as reruns:
        for activations, model in models.items():
            try:
                optimizer = torch.optim.SGD(model.parameters())
                model, optimizer = og.prepare(model, optimizer, host_cache=0, activations=activations)
                got = loss_of(model)
                optimizer.backward(got)
                gradients = og.gradients(model)
            except Exception:
                return "error", f"{traceback.format_exc().strip()} (activations={activations})"
            try:
                torch.testing.assert_close(got, want)
                torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=1e-5 * largest)
            except AssertionError as error:
                return "wrong", " ".join(f"{error} (activations={activations})".split())
    return ("right", "") if reruns.called else ("right, but no block ran again", "")


def compare_in_a_fork(family):
    """So that a family can neither end the sweep nor leave anything behind for the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(compare, family).result()
        except BrokenProcessPool:
            return "error", "the process died"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="model types, which may hold wildcards")
    parser.add_argument("--verbose", action="store_true", help="print whole tracebacks")
    options = parser.parse_args()
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    families = [family for family in known if any(fnmatch.fnmatchcase(family, name) for name in options.names)]
    if not families:
        parser.error("no model type matches")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    compare("llama")  # for its imports, which every fork would repeat

    by_verdict = defaultdict(list)
    for family in families:
        verdict, reason = compare_in_a_fork(family)
        by_verdict[verdict].append(family)
        if verdict != "right":
            last_line = reason.strip().rpartition("\n")[2].strip()[:300]
            print(f"{family}: {verdict}. {reason if options.verbose else last_line}", flush=True)
    failed = len(by_verdict["wrong"]) + len(by_verdict["error"])
    shrinkable = len(families) - len(by_verdict["not shrunk"])
    print(
        f"transformers {transformers.__version__}: {len(families)} families, of which {shrinkable} shrink. "
        f"Right: {shrinkable - failed}; silently wrong: {len(by_verdict['wrong'])}; errors: {len(by_verdict['error'])}"
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
