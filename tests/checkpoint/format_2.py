"""The run of the committed LoRA checkpoint in `format-2/`, which names its base. That folder is never written again."""

from pathlib import Path

from safetensors.torch import save_file

import outgrow as og
from tests.checkpoint import first_release

FOLDER = Path(__file__).with_name("format-2")


def prepared(folder, phase):
    """The adapter's values follow `phase`, and the frozen weights are read from the base in `folder`."""
    return og.prepare(*first_release.built("lora", phase), weights=folder / "base.safetensors", weights_in_place=True)


def write(folder):
    """How it was made, in another place than it has now."""
    model, _ = first_release.built("lora")
    save_file(model.unload().state_dict(), folder / "base.safetensors")
    model, optimizer = prepared(folder, phase=0)
    first_release.train(model, optimizer, range(2))
    og.save(folder / "lora", model, optimizer, {"step": 2}, standalone=False)
