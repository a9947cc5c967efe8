"""The libraries that the command needs: whether they are there, and their slow imports, made quickly."""

import gc
import importlib
import sys
from importlib import metadata

from packaging.requirements import Requirement


def missing_library() -> str | None:
    """The first of the [finetune] extra that is not installed, or too old."""
    for wanted in map(Requirement, metadata.requires("outgrow") or ()):
        if wanted.marker and wanted.marker.evaluate({"extra": "finetune"}):
            found = next((each.version for each in metadata.distributions(name=wanted.name)), None)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                return f"{wanted.name}{wanted.specifier}, and finds {found or 'none'}"
    return None


def import_libraries() -> None:
    """They make a million objects that live for ever, which the collector would walk again and again."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        for name in ("torch", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto"):
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
