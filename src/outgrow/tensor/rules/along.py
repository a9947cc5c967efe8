"""Operators that need some dims whole and treat the others independently."""

from collections.abc import Collection

from outgrow.tensor.call import Call, NoRule
from outgrow.tensor.row import Row, letters
from outgrow.tensor.rules.table import rule, without


def _along(call: Call, whole: Collection[int]) -> Row:
    """A dim may be split if it is not in `whole` and has one size in all operands, an `index` vector apart."""
    outputs, ndim = call.outputs, call["self"].ndim
    if not ndim:
        return Row(call.labelled(), ["_" * out.ndim for out in outputs])
    fixed = {dim % ndim for dim in whole}
    vector = call.operands("index") if call.op._opname.startswith("index_") else ()
    shapes = [spec.shape for i, spec in enumerate(call.specs) if i not in vector and spec.ndim]
    if any(len(shape) != ndim for shape in shapes):
        raise NoRule
    sized = [d for d in range(ndim) if d in fixed or any(shape[d] != shapes[0][d] for shape in shapes)]
    dims = without(letters(ndim), sized, keepdim=True)
    inputs = ["_" * spec.ndim if i in vector or not spec.ndim else dims for i, spec in enumerate(call.specs)]
    return Row(inputs, [dims if out.ndim == ndim else without(dims, fixed) for out in outputs])


@rule(
    "cumsum cumsum_ cumprod cumprod_ logcumsumexp cummax cummin sort topk kthvalue mode median.dim nanmedian.dim",
    "glu glu_backward gather scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ slice_scatter",
    "index_select index_add index_add_ index_copy index_copy_ index_fill index_fill_",
)
def _one_dim(call: Call) -> Row:
    return _along(call, [call["dim"]])


@rule("flip roll")
def _listed_dims(call: Call) -> Row:
    return _along(call, call["dims"] or range(call["self"].ndim))


@rule("tril tril_ triu triu_")
def _matrices(call: Call) -> Row:
    return _along(call, [-2, -1])


@rule("constant_pad_nd")
def _pad(call: Call) -> Row:
    return _along(call, [-1 - i // 2 for i, amount in enumerate(call["pad"]) if amount])


@rule("repeat")
def _repeat(call: Call) -> Row:
    dims = without(letters(call.result.ndim), [d for d, times in enumerate(call["repeats"]) if times != 1], True)
    new = len(dims) - call["self"].ndim
    return Row([dims[new:]], ["_" * new + dims[new:]])
