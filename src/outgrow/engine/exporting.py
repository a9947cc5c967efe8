"""Reading a prepared model's tensors a slab at a time, to write them out: for `og.export` and `save_pretrained`."""

import functools
import os
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from outgrow.engine.process import engine_of
from outgrow.errors import InputError
from outgrow.formats.export import SHARD_BYTES, export_model
from outgrow.formats.huggingface import is_peft, is_transformers
from outgrow.formats.tensors import LazyTensor
from outgrow.layout import Box
from outgrow.memory import parse_size
from outgrow.parallel import exact_source, made_whole
from outgrow.params import Handle

SourceOf = Callable[[Tensor], LazyTensor]


def write_from(model: nn.Module, write: Callable[[SourceOf], None], call: str = "og.export()") -> None:
    """Every rank calls this. The first runs `write`, which can read any tensor of the model's state dict."""
    engine = engine_of(model)
    tensors = list(model.state_dict(keep_vars=True).values())
    positions = {id(tensor): at for at, tensor in enumerate(tensors)}

    @functools.lru_cache(maxsize=1)
    def fetch_slab(position: int, index: int) -> Tensor:
        if engine is not None:  # The writer picks the order, so it names each slab, and the others help to gather it.
            engine.group.gather([position, index], call)
        return _slab(tensors[position], index)

    def source_of(tensor: Tensor) -> LazyTensor:
        return _source(tensor, functools.partial(fetch_slab, positions[id(tensor)]))

    if engine is None:
        return write(source_of)
    with engine.group.together(call):
        if engine.group.index == 0:
            try:
                write(source_of)
            finally:
                engine.group.gather(None, call)
        else:
            while request := engine.group.gather(None, call)[0]:
                _slab(tensors[request[0]], request[1])


def _source(tensor: Tensor, fetch_slab: Callable[[int], Tensor]) -> LazyTensor:
    """A live tensor, at the highest precision that is kept. One that is not in a store is a single slab."""
    slabs = exact_source(tensor)
    boxes = slabs.geometry.boxes if slabs is not None else [Box.whole(tensor.shape)]

    def fill(box: Box, out: Tensor) -> None:
        for index, held in enumerate(boxes):
            if (shared := held.intersect(box)).numel:
                out[shared.slices(box)].copy_(fetch_slab(index)[shared.slices(held)])

    return LazyTensor(tuple(tensor.shape), slabs.dtype if slabs is not None else tensor.dtype, fill)


def _slab(tensor: Tensor, index: int) -> Tensor:
    if (slabs := exact_source(tensor)) is not None:
        return slabs.geometry.shaped(index, slabs.read(index)).cpu()
    return made_whole(tensor.fetched() if isinstance(tensor, Handle) else tensor.detach()).cpu()  # type: ignore[no-any-return]


def stream_save_pretrained(model: nn.Module, undo: ExitStack) -> None:
    """Has `save_pretrained` stream, on the model and on its parts, until `undo` is closed."""
    for module in model.modules():
        savable = is_peft(module) or is_transformers(module)
        if savable and "save_pretrained" not in vars(module) and not all(map(_is_plain, module.parameters())):
            vars(module)["save_pretrained"] = types.MethodType(save_pretrained, module)
            undo.callback(_restore_save_pretrained, weakref.ref(module))


def _restore_save_pretrained(reference: weakref.ref[nn.Module]) -> None:
    if (module := reference()) is not None:
        vars(module).pop("save_pretrained", None)


def _is_plain(tensor: object) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    """transformers' and peft's `save_pretrained`, for a model whose weights are in a store. Every rank calls it."""
    given = options.get("state_dict")
    if given is not None and all(map(_is_plain, given.values())):
        type(model).save_pretrained(model, save_directory, **options)
        return
    state = model.state_dict()
    if given is not None and given.keys() != state.keys():
        raise InputError("save_pretrained(): state_dict= holds weights of a store. Pass og.state_dict(model, names).")
    defaults = {"safe_serialization": True, "push_to_hub": False, "save_peft_format": True}
    known = {"state_dict", "is_main_process", "max_shard_size", "save_original_format"}
    known |= {"selected_adapters", "save_embedding_layers"}
    if unknown := [name for name, value in options.items() if name not in known and value != defaults.get(name)]:
        raise InputError(
            f"save_pretrained(): a prepared model is streamed to safetensors, which {unknown[0]}= does not apply to. "
            "Leave it out, or call og.release(model) first."
        )

    def write(source_of: SourceOf) -> None:
        if not options.get("is_main_process", True):
            return
        export_model(
            model,
            save_directory,
            None,
            source_of,
            shard_bytes=parse_size(options.get("max_shard_size") or SHARD_BYTES, "max_shard_size"),
            published_names=options.get("save_original_format", True),
            adapters=options.get("selected_adapters"),
            save_embedding_layers=options.get("save_embedding_layers", "auto"),
        )
        if is_peft(model):
            model.create_or_update_model_card(os.path.expanduser(save_directory))

    write_from(model, write, "save_pretrained()")
