"""`register_rule`: a row of the rule table, written as a string."""

import functools
import re

import torch

from outgrow._torch import OpOverload, OpOverloadPacket
from outgrow.errors import InputError
from outgrow.tensor.call import OpCall, Plan
from outgrow.tensor.dispatch import PLANS
from outgrow.tensor.execute import plan_row
from outgrow.tensor.row import WHOLE, Row, letters
from outgrow.tensor.rules.table import REGISTERED, tail

_TERM = re.compile(r"[A-Za-z_]*(\.\.\.)?[A-Za-z_]*")


def register_rule(op: object, rule: str) -> None:
    """Tells how `op` splits, in the manner of `einsum`: `"mk,kn->mn"`.

    There is a term for each tensor argument and each result. A letter that a result lacks is summed over. `_` marks a
    dim that must be whole, and `...` any number of dims that broadcast.
    """
    overload = _overload(op)
    sides = "".join(rule.split()).split("->") if isinstance(rule, str) else []
    if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side.split(",")):
        raise InputError(f"register_rule(): got {rule!r}. Pass letters for the dims of each tensor, as in 'mk,kn->mn'.")
    names = [a.name for a in overload._schema.arguments if "Tensor" in str(a.type)]
    results = [str(result.type) for result in overload._schema.returns]
    inputs, outputs = sides[0].split(","), sides[1].split(",") if results or sides[1] else []
    if overload.is_view or any(result != "Tensor" for result in results):
        raise InputError(f"register_rule(): {overload} must return tensors that are not views. Use og.local_map.")
    if (len(inputs), len(outputs)) != (len(names), len(results)):
        raise InputError(
            f"register_rule(): {overload} takes {len(names)} tensors and returns {len(results)}, but {rule!r} has "
            f"{len(inputs)} and {len(outputs)} terms. Give one for each."
        )
    for term in inputs + outputs:
        factors = re.findall(r"[A-Za-z]|\.\.\.", term)
        if len(set(factors)) != len(factors) or not all(factor in sides[0] for factor in factors):
            raise InputError(
                f"register_rule(): {term!r} in {rule!r} repeats a letter or has one that no input has. "
                "Write _ for a dim that cannot be split."
            )
    REGISTERED[overload] = functools.partial(_plan, rule, dict(zip(names, inputs, strict=True)), outputs)
    PLANS.clear()


def _overload(op: object) -> OpOverload:
    op = getattr(op, "_opoverload", op)  # what `torch.library.custom_op` returns
    if isinstance(op, OpOverloadPacket) and "default" in op.overloads():
        op = op.default
    if not isinstance(op, OpOverload):
        raise InputError(
            f"register_rule(): got {op!r}. Pass an operator such as torch.ops.mylib.op.default or a "
            "torch.library.custom_op; for a Python function use og.local_map."
        )
    return op


def _plan(rule: str, terms: dict[str, str], results: list[str], call: OpCall) -> Plan:
    given = [(terms[name], spec) for name, spec in zip(call.names, call.specs, strict=True)]
    batch = letters(max(spec.ndim - len(term) + 3 if "..." in term else 0 for term, spec in given))
    inputs = [term.replace("...", tail(batch, max(0, spec.ndim - len(term) + 3))) for term, spec in given]
    outputs = [term.replace("...", batch) for term in results]
    sizes: dict[str, int] = {}
    for dims, spec in zip(inputs, call.specs, strict=True):
        pairs = [(factor, size) for factor, size in zip(dims, spec.shape, strict=False) if factor != WHOLE]
        if len(dims) != spec.ndim or any(size != 1 and sizes.get(factor, 1) not in (1, size) for factor, size in pairs):
            raise InputError(
                f"{call.op}: its rule {rule!r} does not fit the shapes {[spec.shape for spec in call.specs]}. "
                "Check the operands, or register a rule that fits."
            )
        sizes |= {factor: size for factor, size in pairs if size != 1 or factor not in sizes}
    row = Row(inputs, outputs, takes_empty=True)
    if any(WHOLE in dims for dims in outputs):
        return plan_row(call, row)  # Only the operator's fake kernel knows those sizes.
    dtype = call.specs[0].dtype if call.specs[0].dtype.itemsize > 1 else torch.float32  # the real one is seen later
    return plan_row(call, row, [torch.empty([sizes[f] for f in dims], dtype=dtype, device="meta") for dims in outputs])
