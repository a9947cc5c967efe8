"""The slow imports, made quickly."""

import gc
import importlib
import sys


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
