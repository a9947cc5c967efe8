import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from outgrow.errors import InputError
from outgrow.kernels import layers
from tests.kernels.paths import examples

SHAPES = st.tuples(st.integers(1, 3), st.integers(0, 25), st.integers(1, 70))
EXTREMES = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 200.0, -200.0, -80.0, 88.5, 3e38, -3e38, 1.0])


def randn(count, shape):
    torch.manual_seed(0)
    return [torch.randn(shape) for _ in range(count)]


def leaves(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def assert_close(got, want, atol=2e-6):
    torch.testing.assert_close(got, want, rtol=3e-6, atol=atol, equal_nan=True, check_dtype=False)


class TestOnEveryPath:
    def test_rms_norm(self, path):
        @examples(path, 15)
        @given(SHAPES, st.booleans())
        @example((1, 2100, 9), True)
        def check(shape, wants_weight):
            (x, grad), weight = randn(2, shape), torch.randn(shape[-1])
            exact = leaves(x, weight)
            want = F.rms_norm(exact[0], shape[-1:], exact[1], 0.1)
            want_x, want_weight = torch.autograd.grad(want, exact, grad.double())
            y, rstd = layers.rms_norm(x, weight, 0.1)
            grad_x, grad_weight = layers.rms_norm_backward(grad, x, weight, rstd, wants_weight)
            assert_close((y, grad_x), (want, want_x))
            assert_close(grad_weight, want_weight if wants_weight else None, atol=5e-5)

        check()

    def test_swiglu(self, path):
        @examples(path, 12)
        @given(SHAPES)
        @example((1, 1, 17_001))
        def check(shape):
            gate, up, grad = randn(3, shape)
            exact = leaves(gate.mul_(4), up)
            want = F.silu(exact[0]) * exact[1]
            want_grads = torch.autograd.grad(want, exact, grad.double())
            assert_close(layers.swiglu(gate, up), want)
            assert_close(layers.swiglu_backward(grad, gate, up), want_grads, atol=5e-6)

        check()

    def test_rotate(self, path):
        @examples(path, 24)
        @given(st.tuples(*[st.integers(1, 4)] * 3, st.integers(1, 20)), st.permutations(range(3)), st.booleans())
        def check(sizes, order, shared):
            (*outer, half), back = sizes, [order.index(dim) for dim in range(3)]
            x = randn(1, (*(outer[dim] for dim in order), 2 * half + 3))[0][..., 3:].permute(*back, 3)
            cos, sin = torch.randn(2, 1 if shared else outer[0], outer[2], 2 * half)
            (exact,) = leaves(x)
            want = exact * cos[:, None] + torch.cat((-exact[..., half:], exact[..., :half]), -1) * sin[:, None]
            got = layers.rotate(x, cos, sin)
            assert_close(got, want)
            assert got.permute(*order, 3).is_contiguous()
            assert_close(layers.rotate(x, cos, sin, inverse=True), torch.autograd.grad(want, exact, x.double())[0])

        check()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_16_bit_activations_are_widened_and_rounded_once(self, path, dtype):
        *activations, angles = randn(4, (2, 3, 5, 38))
        weight = angles[0, 0, 0]

        def run(x, y, z):
            normal, rstd = layers.rms_norm(x, weight, 1e-5)
            grad_x, grad_weight = layers.rms_norm_backward(y, x, weight, rstd, True)
            gated = (layers.swiglu(x, y), *layers.swiglu_backward(z, x, y))
            return (normal, grad_x, *gated, layers.rotate(x, angles[:, 0], angles[:, 1])), (rstd, grad_weight)

        narrow, wide = run(*(x.to(dtype) for x in activations))
        want_narrow, want_wide = run(*(x.to(dtype).float() for x in activations))
        torch.testing.assert_close((narrow, wide), ([x.to(dtype) for x in want_narrow], want_wide), rtol=0, atol=0)

    def test_softmax_in_chunks(self, path):
        @examples(path, 15)
        @given(st.integers(1, 9), st.lists(st.integers(1, 70), min_size=1, max_size=3))
        @example(20, [1030, 5])
        def check(rows, widths):
            whole = randn(1, (rows, sum(widths)))[0] * 3
            exact, top, total = whole.double(), torch.full((rows,), -torch.inf), torch.zeros(rows)
            shrinks = [layers.softmax_chunk_(chunk, top, total) for chunk in whole.split(widths, 1)]
            for number, shrink in enumerate(shrinks):
                whole[:, : sum(widths[:number])] *= shrink[:, None]
            assert top.equal(exact.amax(1).float())
            assert_close(whole / total[:, None], exact.softmax(1), atol=0)

        check()

    def test_the_exponential_is_within_three_ulp_and_never_denormal(self, path):
        x = torch.linspace(-110, 88.7, 20_000).view(2, -1)
        got, want = layers.exp_shifted_(x.clone(), torch.zeros(2)), x.double().exp()
        ulp = 2 ** (want.log2().floor() - 23)
        assert ((got - want).abs() <= 3 * ulp)[x > -68.9].all()
        assert got[x < -69.1].eq(0).all()

    def test_extreme_values_come_out_as_in_pytorch(self, path):
        gate, ones = EXTREMES.clone().requires_grad_(), torch.ones_like(EXTREMES)
        want = F.silu(gate)
        assert_close(layers.swiglu(EXTREMES, ones), want)
        want_grads = (torch.autograd.grad(want, gate, ones)[0], want)
        assert_close(layers.swiglu_backward(ones, EXTREMES, ones), want_grads)

        rows = torch.stack([ones, EXTREMES, -ones], 1)
        assert_close(layers.rms_norm(rows, ones[:3], 1e-6)[0], rows * (rows.square().mean(1, True) + 1e-6).rsqrt())
        for shift in (0 * ones, EXTREMES):
            assert_close(layers.exp_shifted_(rows.clone(), shift), (rows - shift[:, None]).exp())
        top, total = -torch.inf * ones, 0 * ones
        chunks = [rows[:, 1:2].clone(), rows[:, ::2].contiguous()]  # one row starts with -inf alone
        layers.softmax_chunk_(chunks[0], top, total)
        chunks[0] *= layers.softmax_chunk_(chunks[1], top, total)[:, None]
        assert_close(torch.cat(chunks, 1) / total[:, None], rows[:, [1, 0, 2]].softmax(1))
        assert_close(top, rows.amax(1))


def test_other_layouts_and_dtypes_go_to_pytorch():
    x, weight = torch.randn(6, 8), torch.randn(6)
    assert_close(layers.rms_norm(x.T, weight, 1e-5)[0], F.rms_norm(x.T, (6,), weight, 1e-5))
    assert_close(layers.swiglu(x, x[0]), F.silu(x) * x[0])
    assert_close(layers.swiglu(x.double(), x.double()), F.silu(x) * x)
    assert_close(layers.exp_shifted_(x.clone()[:, ::2], weight), (x[:, ::2] - weight[:, None]).exp())


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(InputError, match=r"\(4, 5\), \(3,\)"):
        layers.exp_shifted_(torch.zeros(4, 5), torch.zeros(3))
    with pytest.raises(InputError, match=r"rotate.*\(1, 3, 4\)"):
        layers.rotate(torch.zeros(2, 2, 3, 8), torch.zeros(1, 3, 4), torch.zeros(1, 3, 4))
