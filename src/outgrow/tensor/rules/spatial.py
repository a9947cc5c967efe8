"""Convolution, pooling, interpolation and padding, over the batch and the channels."""

import re
from typing import Any

from outgrow.tensor.call import OpCall, Plan
from outgrow.tensor.execute import plan_row
from outgrow.tensor.row import Row, Site, letters
from outgrow.tensor.rules.table import rule


@rule("convolution convolution_backward")
def _convolution(call: OpCall) -> Row:
    space, groups = "_" * (call["input"].ndim - 2), call["groups"]
    if groups == 1:
        x, weight, bias = "ni" + space, ("io" if call["transposed"] else "oi") + space, "o"
    else:
        x, weight, bias = "ng" + space, "g_" + space, "g"
    out, backward = "n" + bias + space, "grad_output" in call.names

    def run(site: Site, a: dict[str, Any]) -> Any:
        a["groups"] = site.count("g") if groups > 1 else 1
        if not backward:
            return site.op(**a)
        grad_input, grad_weight, grad_bias = site.op(**a | {"bias_sizes": [a["grad_output"].shape[1]]})
        # Ranks that share the input channels all find the whole gradient of the bias, which must count once.
        return grad_input, grad_weight, grad_bias if grad_bias is None or site.leads("i") else grad_bias.zero_()

    inputs = call.labelled(grad_output=out, input=x, weight=weight, bias=bias)
    sizes = {"g": groups} if groups > 1 else {}
    return Row(inputs, [x, weight, bias] if backward else [out], run, sizes=sizes, once=call.operands("bias"))


_PLANAR = """avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices max_unpool2d max_unpool3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa _upsample_lanczos2d_aa reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d"""


@rule(_PLANAR, *(f"{name}_backward" for name in _PLANAR.split()))
def _planar(call: OpCall) -> Row:
    """Operators that treat each plane alone. The name tells how many dims a plane has."""
    space = int(re.findall(r"\d", call.op._opname)[0])
    dims = letters(call.specs[0].ndim - space) + "_" * space
    sized = "input_size" in call.schema.names
    run = (lambda site, a: site.op(**a | {"input_size": site.shape})) if sized else None
    return Row([dims] * len(call.specs), [dims] * len(call.outputs), run)


@rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(call: OpCall) -> Row:
    dims = letters(call["self"].ndim - 3) + "___"
    return Row([dims], [dims])


@rule("fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_backward fractional_max_pool3d_backward")
def _fractional_pool(call: OpCall) -> Plan:
    space = len(call["kernel_size"])
    planes = letters(call["self"].ndim - space)
    dims, samples = planes + "_" * space, planes.rjust(2, "_") + "_"
    inputs = call.labelled(grad_output=dims, self=dims, indices=dims, random_samples=samples)
    likes = [call["self"].meta()] if "grad_output" in call.names else call.outputs  # The 3-d one has no meta kernel.
    return plan_row(call, Row(inputs, [dims] * len(likes)), likes)


@rule("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward")
def _grid_sample(call: OpCall) -> Row:
    space = "_" * (call["input"].ndim - 2)
    dims, grid = "nc" + space, "n_" + space
    inputs = call.labelled(grad_output=dims, input=dims, grid=grid)
    return Row(inputs, [dims, grid][: len(call.outputs)])
