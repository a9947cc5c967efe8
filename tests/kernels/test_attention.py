import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from outgrow.errors import InputError
from outgrow.kernels import attention, library
from tests.kernels.paths import examples, needs_core, threads

MASKS = {
    "none": lambda b, h, t, s: None,
    "random": lambda b, h, t, s: torch.rand(b, h, t, s) < 0.5,
    "bias": lambda b, h, t, s: torch.randn(h, 1, s),
    "transposed": lambda b, h, t, s: (torch.rand(s, t) < 0.1).T,
    "left padding": lambda b, h, t, s: torch.arange(s) >= torch.randint(s + 1, (b, 1, 1, 1)),
    "whole queries": lambda b, h, t, s: torch.rand(h, t, 1) < 0.7,
    "window": lambda b, h, t, s: (torch.arange(t)[:, None] - torch.arange(s)).abs() < 20,
}
ENDS = {
    "random ends": lambda key, queries: torch.randint(-2, queries + 2, key.shape),
    "packed after a prefix": lambda key, queries: torch.where(key < 20, queries, (key // 70 + 1) * 70),
}


def additive(mask):
    return mask if mask is None or mask.is_floating_point() else mask.float().log()


def heads(batches, count, tokens, width, by_token):
    if by_token:
        return torch.randn(batches, tokens, count, width + 1)[..., 1:].transpose(1, 2)
    return torch.randn(batches, count, tokens, width)


def both_passes(grad, q, k, v, **how):
    out, logsumexp = attention.forward(q, k, v, **how)
    return out, *attention.backward(grad, q, k, v, out, logsumexp, **how), logsumexp


def check_attention(batches, kv_heads, group, queries, keys, width, causal, mask_kind, by_token):
    torch.manual_seed(0)
    q, grad = (heads(batches, kv_heads * group, queries, width, order) for order in by_token)
    k, v = (heads(batches, kv_heads, keys, width, order) for order in by_token)
    scale = 1.5 * width**-0.5
    if mask_kind in ENDS:
        hiding = {"ends": ENDS[mask_kind](torch.arange(keys), queries)}
        mask = additive(torch.arange(queries)[:, None] < hiding["ends"])
    else:
        hiding = {"mask": (mask := additive(MASKS[mask_kind](*q.shape[:3], keys)))}
    *got, logsumexp = both_passes(grad, q, k, v, causal=causal, scale=scale, **hiding)

    bias = additive(torch.ones(queries, keys).tril(0 if causal else keys).bool()) + (0 if mask is None else mask)
    exact = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        want = F.scaled_dot_product_attention(*exact, bias.double(), scale=scale, enable_gqa=True)
    wanted = [want, *torch.autograd.grad(want, exact, grad.double())]
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=2e-5, check_dtype=False)
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in got)
    scores = scale * exact[0] @ exact[1].repeat_interleave(group, 1).mT + bias
    torch.testing.assert_close(logsumexp, scores.logsumexp(3).nan_to_num(neginf=0).float())


@pytest.mark.parametrize("path", library.NATIVE_ISAS, indirect=True)
class TestOnEveryPath:
    def test_both_passes_match_float64(self, path):
        few, tokens, flags = st.integers(1, 2), st.integers(1, 40), st.booleans()
        sizes = st.tuples(few, few, st.integers(1, 3), tokens, tokens, st.sampled_from([1, 5, 16, 24, 33]))

        @examples(path, 30)
        @given(sizes, flags, st.sampled_from([*MASKS, *ENDS]), st.tuples(flags, flags))
        def check(sizes, causal, mask_kind, by_token):
            check_attention(*sizes, causal, mask_kind, by_token)

        check()

    @pytest.mark.parametrize(
        ("sizes", "causal", "mask_kind", "count"),
        [
            ((1, 1, 2, 290, 290, 6), True, "none", 3),
            ((1, 1, 1, 530, 100, 3), True, "left padding", 1),
            ((1, 1, 1, 140, 300, 7), False, "window", 2),
            ((1, 1, 1, 20, 200, 4), True, "random", 2),
            ((1, 1, 1, 330, 330, 4), True, "packed after a prefix", 2),
            ((1, 1, 1, 130, 5, 256), False, "none", 1),
        ],
    )
    def test_several_blocks(self, path, sizes, causal, mask_kind, count):
        with threads(count):
            check_attention(*sizes, causal, mask_kind, (True, False))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("sizes", [(2, 19, 5), (1, 150, 24)])
    def test_16_bits_give_the_bits_of_their_fp32_copies(self, path, dtype, sizes):
        torch.manual_seed(0)
        batches, tokens, width = sizes
        grad, q, k, v = (torch.randn(batches, tokens, count, width + 1).to(dtype) for count in (2, 2, 1, 1))
        grad, q, k, v = (tensor[..., 1:].transpose(1, 2) for tensor in (grad, q, k, v))
        how = {"causal": True, "scale": 0.4, "mask": torch.randn(tokens)}
        with threads(2):
            out, *grads, logsumexp = both_passes(grad, q, k, v, **how)
            wide = [tensor.float() for tensor in (grad, q, k, v, out)]
            wide_out, wide_logsumexp = attention.forward(*wide[1:4], **how)
            wide_grads = attention.backward(*wide, wide_logsumexp, **how)
        want = (wide_out.to(dtype), wide_logsumexp, *wide_grads)
        torch.testing.assert_close((out, logsumexp, *grads), want, rtol=0, atol=0)

    @pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
    def test_pytorchs_flash_kernels_can_stand_in_for_either_pass(self, path, hidden):
        torch.manual_seed(0)
        grad, q, k, v = (heads(2, 2, 20, 8, True) for _ in range(4))
        mask = torch.where(MASKS["random"](2, 1, 20, 20) & MASKS["whole queries"](2, 1, 20, 20), 0, hidden)
        flash, how = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, {"attn_mask": mask, "scale": 0.3}
        out, logsumexp = flash(q, k, v, **how)
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, logsumexp, 0.0, False, **how
        )
        got = both_passes(grad, q, k, v, causal=False, scale=0.3, mask=mask)
        torch.testing.assert_close(got, (out, *grads, logsumexp))
        assert got[-1].stride() == logsumexp.stride()

    def test_huge_scores_do_not_overflow_and_nan_is_not_lost(self, path):
        torch.manual_seed(0)
        q, k, v = torch.randn(3, 1, 2, 20, 8)
        out, _ = attention.forward(q, k, v, causal=False, scale=1e6)
        torch.testing.assert_close(out, v.take_along_dim((q @ k.mT).argmax(3, keepdim=True), 2))
        q[0, 1, 7, 3] = torch.nan
        out, *grads, _ = both_passes(v, q, k, v, causal=False, scale=1.0)
        assert out.isnan().any(3).nonzero().tolist() == [[0, 1, 7]]
        assert all(grad[0, 1].isnan().any() and grad[0, 0].isfinite().all() for grad in grads)


@needs_core
@pytest.mark.parametrize("count", [2, 5])
def test_threads_that_share_a_head_repeat_their_bits(count):
    with threads(count):
        check_attention(1, 1, 3, 500, 500, 64, True, "none", (True, True))
        grad, q, k, v = (heads(1, number, 500, 64, True) for number in (3, 3, 1, 1))
        first, second = (both_passes(grad, q, k, v, causal=True, scale=0.1) for _ in range(2))
        assert (torch.full((1 << 17,), 1e-30) * 1e-10).view(torch.int32).all(), "a thread still flushes denormals"
    assert all(map(torch.equal, first, second))


@pytest.mark.skipif(library.available_isas()[0] in ("scalar", "torch"), reason="needs vector kernels")
def test_what_it_supports(monkeypatch):
    monkeypatch.delenv("OUTGROW_ISA", raising=False)
    q, k, mask = torch.randn(2, 4, 50, 64, requires_grad=True), torch.randn(2, 2, 70, 64), torch.zeros(50, 70)
    assert attention.supports(q, k, k, mask)
    assert not attention.supports(q[:, :, :1], k, k)
    misfits = [(q[:, :3], k, k), (q, k, k[..., :4]), (q[:1], k, k), (q[:, :, :0], k, k), (q.to("meta"), k, k)]
    misfits += [(q.bfloat16(), k, k), (q.double(), k.double(), k.double()), torch.zeros(3, 1, 1, 99, 257)]
    for *tensors, bad_mask in [*((*tensors, None) for tensors in misfits), (q, k, k, mask.T), (q, k, k, mask.bool())]:
        assert not attention.supports(*tensors, bad_mask)
        with pytest.raises(InputError, match="attention: the kernels do not take"):
            attention.forward(*tensors, causal=False, scale=1.0, mask=bad_mask)
    monkeypatch.setenv("OUTGROW_ISA", "torch")
    assert not attention.supports(q, k, k)
