"""`prepare` and `release`, and the `Engine` that owns all that `prepare` installs on a model."""

from outgrow.engine.convert import whole_copy
from outgrow.engine.engine import Engine
from outgrow.engine.preparation import plan, prepare, release
from outgrow.engine.process import budgeted_store, engine_of

__all__ = ["Engine", "budgeted_store", "engine_of", "plan", "prepare", "release", "whole_copy"]
