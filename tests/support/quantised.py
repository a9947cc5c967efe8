"""Tiny models that are stored quantised, each with the plain model that has its decoded values."""

import json

import bitsandbytes.functional as bnb
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import outgrow as og
from tests.support import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1, "initializer_range": 0.05}
SIZES = {
    "llama": WIDE,
    "gpt2": {"n_embd": 32, "n_layer": 1},
    "qwen3_moe": WIDE | {"moe_intermediate_size": 32},
}


def save(folder, family="llama", dtype=torch.float32):
    return tiny.save(folder, family, dtype, **SIZES[family])


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def nf4_config(nested=True):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its code for each odd shape
def through_nf4(weight):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight.float(), quant_type="nf4", compress_statistics=True))


def through_int8(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / scales).nan_to_num().round() * scales


def in_nf4(folder, family="llama", nested=True):
    """As transformers and bitsandbytes write it."""
    want = plain(save(folder / "original", family))
    quantised = plain(folder / "original", quantization_config=nf4_config(nested), device_map="cpu")
    quantised.save_pretrained(folder / "nf4")
    for name, parameter in quantised.named_parameters():
        if hasattr(parameter, "quant_state"):
            values = bnb.dequantize_4bit(parameter.data, parameter.quant_state)
            want.get_parameter(name).data = values.T.contiguous() if family == "gpt2" else values
    return folder / "nf4", want


def _rewritten(folder, name, settings, quantise):
    """`quantise(name, tensor)` gives the stored parts and their decoded values, or None."""
    stored = {}
    decoded = {}
    for key, tensor in load_file(folder / "original/model.safetensors").items():
        parts, decoded[key] = quantise(key, tensor) or ({key: tensor}, tensor)
        stored |= parts
    save_file(decoded, folder / "original/model.safetensors")
    (folder / name).mkdir()
    save_file(stored, folder / name / "model.safetensors")
    config = json.loads((folder / "original/config.json").read_text())
    (folder / name / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder / name, plain(folder / "original")


def in_fp8(folder):
    """Experts one by one, as Qwen 3 has them."""
    save(folder / "original", "qwen3_moe")

    def quantise(name, tensor):
        if name.endswith("_proj.weight"):
            scales = torch.rand(len(tensor) // 16, tensor.shape[1] // 32) / 100
            codes = (tensor * 200).to(torch.float8_e4m3fn)
            values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
            return {name: codes, f"{name}_scale_inv": scales}, values
        return None

    return _rewritten(folder, "fp8", {"quant_method": "fp8", "weight_block_size": [16, 32]}, quantise)


def in_mxfp4(folder):
    sizes = tiny.FAMILIES["qwen2"] | WIDE | {"num_local_experts": 3, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.GptOssConfig(**sizes, pad_token_id=None))
    model.save_pretrained(folder / "original")

    def quantise(name, tensor):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values
        return None

    return _rewritten(folder, "mxfp4", {"quant_method": "mxfp4"}, quantise)


def empty(config):
    with og.empty():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def with_lora(model):
    """The same adapter on any model of one shape, with values even if the model has none."""
    gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=2, target_modules=["c_attn"] if gpt2 else ["q_proj", "o_proj"], fan_in_fan_out=gpt2)
    adapted = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(1)
    for name, module in adapted.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            module.weight = torch.nn.Parameter(torch.randn(module.weight.shape, generator=generator) / 20)
    return adapted


def sgd(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)


def train(model, optimizer, steps=2):
    """The losses."""
    losses = []
    for step in range(steps):
        ids = torch.randint(tiny.VOCAB, (2, 12), generator=torch.Generator().manual_seed(step))
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
