"""The names of transformers and Accelerate that outgrow relies on and that they do not promise to keep.

Of peft, only public names are used.
"""

import importlib
from importlib import metadata
from typing import Any

from outgrow.errors import OutgrowError

# `og.Trainer` overrides these. Were one renamed, the stock code would run in its place, and pickle or lose state.
TRAINER_METHODS = (
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_move_model_to_device",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
)
# The attribute of a model that its `loss_function` property looks at first.
LOSS_OVERRIDE = "_loss_function"


def require(owner: object, name: str, library: str = "transformers") -> Any:
    """`owner.name`, or an error that names the library's version and the way out."""
    if not hasattr(owner, name):
        raise OutgrowError(
            f"outgrow relies on {name}, which {library} {metadata.version(library)} lacks. "
            "Install a version that it supports: pip install --upgrade 'outgrow[finetune]'"
        )
    return getattr(owner, name)


def causal_lm_loss() -> Any:
    """The plain next-token loss that most models' `loss_function` is."""
    return require(importlib.import_module("transformers.loss.loss_utils"), "ForCausalLMLoss")


def attention_implementation(config: Any) -> str | None:
    """Such as "eager" or "sdpa"."""
    name: str | None = require(config, "_attn_implementation")
    return name


def set_attention_implementation(config: Any, name: str) -> None:
    """For this config, and not for those of its parts."""
    config._attn_implementation = {"": name}


def supports(model: Any, attention: str) -> bool:
    """Whether the model's class says that it works with "sdpa" or "flex_attn"."""
    return bool(require(model, f"_supports_{attention}"))


def register_model(accelerator: Any, model: Any) -> None:
    """Lists `model` among those that the accelerator has prepared."""
    require(accelerator, "_models", "accelerate").append(model)
