"""The rules, one module for each family of operators."""

from outgrow._torch import OpOverload
from outgrow.tensor.rules import along, creation, joining, linear, losses, norms, queries, reductions, spatial, views
from outgrow.tensor.rules.pointwise import foreach, is_pointwise, pointwise
from outgrow.tensor.rules.table import BUILT_IN, REGISTERED, Rule

__all__ = ["along", "creation", "joining", "linear", "losses", "norms", "queries", "reductions", "spatial", "views"]


def find(op: OpOverload) -> Rule | None:
    if op in REGISTERED or op.namespace != "aten":
        return REGISTERED.get(op) or (pointwise if is_pointwise(op) else None)
    name = op._opname
    if name.startswith("_foreach_"):
        return foreach
    if any(argument.is_out for argument in op._schema.arguments):
        return pointwise if is_pointwise(op) else None
    listed = BUILT_IN.get(f"{name}.{op._overloadname}") or BUILT_IN.get(name)
    return listed or (pointwise if is_pointwise(op) else None)
