"""A model's folder, which need not be on disk, written as one GGUF file a few rows at a time.

The `gguf` library writes the header and quantises. Its own writer wants each tensor whole, so the data goes through
the same spool as every other export's.
"""

import contextlib
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from outgrow.errors import InputError
from outgrow.formats.export import ModelFolder
from outgrow.formats.files import Spool
from outgrow.formats.huggingface import absent_towers, ties_of, under_model_names
from outgrow.formats.sources import CONFIG_FILE, MODEL_FILE
from outgrow.formats.staging import staged
from outgrow.formats.tensors import SCRATCH_BYTES, LazyTensor, cut, read_box
from outgrow.layout import Box
from outgrow.llm.export.gguf import families, vocabulary
from outgrow.llm.export.gguf.modelfile import modelfile
from outgrow.llm.models.generation import end_ids
from outgrow.llm.models.pretrained import empty_model, load_config, load_tokenizer
from outgrow.memory.pool import whole_pages


class Stored(NamedTuple):
    source: LazyTensor
    type: Type

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.source.shape, self.type))


def write_gguf(folder: ModelFolder, path: Path, quant: str, notify: Callable[[str], None]) -> None:
    """Writes `path` and its Modelfile. `quant` is f16, bf16, q8_0 or q4_0. A failure changes nothing there."""
    model, tokenizer = _open(folder)
    config = model.config.get_text_config()
    held = {name: LazyTensor(t.shape, t.dtype, t.read) for name, t in folder.weights[MODEL_FILE].items()}
    sources, _ = under_model_names(model, list(model.state_dict(keep_vars=True)), held)
    sources |= {origin: sources[alias] for alias, origin in ties_of(model).items() if origin not in sources}
    named = families.tensors_of(model, sources)
    output = "output.weight" if "output.weight" in named else "token_embd.weight"
    tensors = {name: Stored(t, _type_for(name, t.shape, quant, is_output=name == output)) for name, t in named.items()}
    # The last that a run adds to the generation config is the one that its replies end with.
    ends = dict.fromkeys([tokenizer.eos_token_id, *reversed(end_ids(model))])
    stops = [index for index in ends if index is not None and 0 <= index < min(config.vocab_size, len(tokenizer))]

    writer = gguf.GGUFWriter(None, families.family_of(config.model_type).architecture)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    families.add_settings(writer, model, notify)
    vocabulary.add_vocabulary(writer, tokenizer, config.vocab_size, notify)
    vocabulary.add_special_tokens(writer, tokenizer, stops, config.vocab_size, notify)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.source.shape, numpy.dtype("float32"), tensor.nbytes, tensor.type)
    if absent_towers(model):
        notify("The GGUF file holds the text model alone, and takes no images.")

    header = _header(writer)
    alignment = writer.data_alignment
    nbytes = len(header) + sum(writer.ggml_pad(tensor.nbytes, alignment) for tensor in tensors.values())
    instructions = modelfile(path.name, tokenizer, stops).encode()
    with staged(path.parent, whole_pages(nbytes) + whole_pages(len(instructions))) as stage:
        (stage / path.with_suffix(".Modelfile").name).write_bytes(instructions)
        with contextlib.closing(Spool()) as spool:
            spool.write(stage / path.name, nbytes, header, _data(tensors, alignment))
            spool.finish()


def _open(folder: ModelFolder) -> tuple[Any, Any]:
    """The folder's empty model and its tokenizer."""
    if CONFIG_FILE not in folder.files or MODEL_FILE not in folder.weights:
        raise InputError("Only a transformers language model can be written as GGUF. Export this one to a folder.")
    settings = json.loads(folder.files[CONFIG_FILE])
    if "text_config" not in settings:  # to refuse by its name a family that `load_config` would refuse too
        families.family_of(str(settings.get("model_type")))
    with tempfile.TemporaryDirectory() as name:
        for file, data in folder.files.items():
            Path(name, file).parent.mkdir(parents=True, exist_ok=True)
            Path(name, file).write_bytes(data)
        config = load_config(name)
        families.family_of(config.get_text_config().model_type)
        if (tokenizer := load_tokenizer(name)) is None:
            raise InputError("A GGUF file needs a tokenizer, and this model has none. Add its files to the model's.")
        return empty_model(name, config), tokenizer


def _type_for(name: str, shape: tuple[int, ...], quant: str, *, is_output: bool) -> Type:
    """llama.cpp computes with norms, biases and routers in fp32. An output layer loses much in 4 bits."""
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return Type.F32
    wanted = Type.Q8_0 if quant == "q4_0" and is_output else Type[quant.upper()]
    block_numel, _ = gguf.GGML_QUANT_SIZES[wanted]
    return wanted if shape[-1] % block_numel == 0 else Type.F16


def _header(writer: gguf.GGUFWriter) -> bytes:
    with tempfile.TemporaryDirectory() as name, contextlib.closing(writer):
        path = Path(name, "header.gguf")
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        header = path.read_bytes()
    return header + bytes(-len(header) % writer.data_alignment)


def _data(tensors: Mapping[str, Stored], alignment: int) -> Iterator[Tensor]:
    for name, tensor in tensors.items():
        shape = tensor.source.shape
        for box in cut(Box.whole(shape), max(SCRATCH_BYTES // 4, shape[-1])):
            values = read_box(tensor.source, box, torch.float32)
            largest = values.abs().max()
            if not largest.isfinite():
                raise InputError(f"{name} has values that are not finite. Export an earlier checkpoint.")
            if tensor.type not in (Type.F32, Type.BF16) and largest > torch.finfo(torch.float16).max:
                raise InputError(f"{name} has values beyond the range of fp16. Pass --quant bf16.")
            yield torch.from_numpy(numpy.ascontiguousarray(gguf.quantize(values.numpy(), tensor.type)))
        yield torch.zeros(-tensor.nbytes % alignment, dtype=torch.uint8, device="cpu")
