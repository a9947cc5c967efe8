import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from outgrow.devices import upcast
from outgrow.kernels import attention

pytestmark = pytest.mark.filterwarnings("error")
TILE_SIZES = upcast._tile_sizes.__wrapped__


@pytest.fixture(autouse=True)
def slow_cpu(monkeypatch):
    monkeypatch.setattr(upcast, "speed_against_fp32", lambda dtype: "slower")
    torch.manual_seed(0)


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def dtype(request):
    with upcast.upcast_kernels(request.param):
        yield request.param


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return torch.mm(a, b, out=a.new_empty(0))

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad @ b.T, torch.zeros_like(b).addmm_(a.T, grad)


CALLS = {
    "linear": (lambda x, w: F.linear(x, w), [(3, 20, 64), (32, 64)]),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), [(20, 32), (20, 64), (64, 32)]),
    "bmm": (torch.bmm, [(3, 20, 64), (3, 64, 8)]),
    "baddbmm": (torch.baddbmm, [(3, 20, 8), (3, 20, 64), (3, 64, 8)]),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2), [(2, 8, 9, 9), (6, 4, 3, 3), (6,)]),
    "transposed conv": (F.conv_transpose1d, [(2, 8, 9), (8, 4, 3)]),
    "recomputed": (lambda a, b: checkpoint(torch.mm, a, b, use_reentrant=True), [(20, 64), (64, 32)]),
    "custom function": (Product.apply, [(20, 64), (64, 32)]),
    "attention": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), [(2, 3, 17, 16)] * 3),
    "masked attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.ones(17, 17).triu().bool(), enable_gqa=True),
        [(2, 4, 17, 16), (2, 2, 17, 16), (2, 2, 17, 16)],
    ),
}


def forward_and_backward(function, inputs, dtype):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    output.backward(torch.arange(output.numel()).view(output.shape).remainder(5).sub(2).to(dtype))
    return [output, *(leaf.grad for leaf in leaves)]


@pytest.mark.parametrize("name", CALLS)
def test_results_are_those_of_fp32_rounded(name, dtype, monkeypatch):
    function, shapes = CALLS[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    wants = forward_and_backward(function, inputs, torch.float32)
    calls, call, saved = [], upcast._call_upcast, []
    monkeypatch.setattr(upcast, "_call_upcast", lambda *args: calls.append(1) or call(*args))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        results = forward_and_backward(function, inputs, dtype)
    assert len(calls) >= 2  # forward and backward
    # Attention keeps one fp32 number for each row, and differentiates its rounded output.
    assert all(tensor.dtype is dtype or tensor.shape == results[0].shape[:-1] for tensor in saved)
    assert results[0].equal(wants[0].to(dtype))
    slack = 4 * torch.finfo(dtype).eps if "attention" in name else 0
    assert_close(results, [want.to(dtype) for want in wants], rtol=slack, atol=slack)


@pytest.mark.skipif(not attention.has_kernel_for(torch.empty(64)), reason="needs vector kernels")
@pytest.mark.parametrize("masking", [{"is_causal": True}, {"attn_mask": torch.ones(96, 96).triu().bool()}])
def test_large_attention_makes_no_fp32_copies(masking, dtype, monkeypatch):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masking)

    inputs = [torch.randn(2, heads, 96, 32).to(dtype) for heads in (4, 2, 2)]
    wants = forward_and_backward(attend, inputs, torch.float64)
    monkeypatch.setattr(upcast, "_call_upcast", None)
    slack = 4 * torch.finfo(dtype).eps
    assert_close(
        forward_and_backward(attend, inputs, dtype), [want.to(dtype) for want in wants], rtol=slack, atol=slack
    )


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers(layer, packed, dtype):
    narrow, x = layer(6, 8, 2, bidirectional=True).to(dtype), torch.randn(5, 3, 6).to(dtype)

    def run(model, x):
        output = model(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2]))[0].data if packed else model(x)[0]
        return [output, *torch.autograd.grad(output.sum(), list(model.parameters()))]

    wants = run(copy.deepcopy(narrow).float(), x.float())
    assert_close(run(narrow, x), [want.to(dtype) for want in wants], rtol=0, atol=0)
    with torch.inference_mode():
        assert narrow(x)[0].dtype is dtype


def small_tiles(*sizes):
    """The buffers keep their size, since they may be those of another test's model."""
    with mock.patch.object(upcast, "TILE_NUMEL", 200):
        return TILE_SIZES(*sizes)


@given(st.tuples(*[st.integers(0, 40)] * 3), st.tuples(*[st.booleans()] * 3), st.sampled_from([0, 1, 2]))
def test_tiles_cover_the_product(sizes, flags, beta):
    (m, k, n), (flip_a, flip_b, biased) = sizes, flags
    # Small integers, so that every order of summation is exact.
    a, b, bias = (torch.randint(-3, 4, shape).half() for shape in [(m, k), (k, n), (n,)])
    a, b = (x.T.contiguous().T if flip else x for x, flip in [(a, flip_a), (b, flip_b)])
    want = (a.double() @ b.double()) * (3 if biased else 1) + bias.double() * beta * biased
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(upcast, "_SMALL_NUMEL", 0)
        monkeypatch.setattr(upcast, "_tile_sizes", small_tiles)
        with upcast.upcast_kernels(torch.float16):
            got = torch.addmm(bias if beta else bias * torch.nan, a, b, beta=beta, alpha=3) if biased else a @ b
    assert_close(got, want.half(), rtol=0, atol=0)


def test_buffers_outlive_inference_mode_and_ignore_autocast(dtype):
    x = torch.randint(-2, 3, (300, 300)).to(dtype)
    want = (x.float() @ x.float()).to(dtype)
    with torch.inference_mode():
        assert (x @ x).equal(want)
    with torch.autocast("cpu", dtype):
        assert (x.float() @ x).equal(want)


def test_bad_operands_still_raise(dtype):
    x = torch.ones(300, 300, dtype=dtype)
    for call in (
        lambda: x @ x.float(),
        lambda: x @ x[1:],
        lambda: torch.mm(x, x, out=x.float()),
        lambda: x[0].addmm_(x, x),
    ):
        with pytest.raises(RuntimeError):
            call()


def registrations():
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("mm", "convolution", "lstm.input")]


def test_the_last_user_restores_the_kernels_in_any_order():
    gc.collect()
    before = registrations()
    with upcast.upcast_kernels(torch.float32):
        assert registrations() == before
    first = contextlib.ExitStack()
    first.enter_context(upcast.upcast_kernels(torch.bfloat16))
    with pytest.raises(KeyError), upcast.upcast_kernels(torch.float16):
        first.close()
        assert all("overrides.py" in table for table in registrations())
        raise KeyError
    assert registrations() == before


@pytest.mark.parametrize(("products", "is_upcast"), [("native", True), ("torch", False)])
def test_beside_vector_hardware_only_attention_is_upcast(products, is_upcast, monkeypatch):
    monkeypatch.setattr(upcast, "speed_against_fp32", lambda dtype: "faster")
    monkeypatch.setattr(upcast, "backend", lambda dtype: products)
    monkeypatch.setattr(upcast, "override_kernels", lambda _, listed: [r.operator for r in listed if r.when()])
    assert upcast.upcast_kernels(torch.bfloat16) == [upcast.ATTENTION, f"{upcast.ATTENTION}_backward"] * is_upcast
