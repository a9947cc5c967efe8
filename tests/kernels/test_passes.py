"""The passes beside the update: norms, unscaling, masters and number formats."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import outgrow as og
from outgrow.errors import InputError
from outgrow.kernels.overlap import check_overlap
from outgrow.optim.pieces import join_master, master_dtype, split_master, sum_squares

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def hard_floats():
    """Every bf16 and fp16 value, the ties between neighbours, and the floats on either side of both."""
    halves = every_value(torch.float16).float()
    centres = torch.cat([every_value(torch.bfloat16).float(), halves, (halves[1:] + halves[:-1]) / 2]).view(torch.int32)
    offsets = torch.tensor([0, 1, -1, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)
    return torch.cat([(centres[:, None] + offsets).flatten().view(torch.float32), torch.tensor([65519.9, 65520.0])])


def same(a, b):
    """The same bits, but that any NaN stands for any other."""
    return a.isnan().equal(b.isnan()) and a[~a.isnan()].view(torch.uint8).equal(b[~b.isnan()].view(torch.uint8))


@pytest.mark.usefixtures("path")
class TestOnEveryPath:
    @pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
    def test_sum_squares(self, dtype):
        torch.manual_seed(0)
        tensors = [torch.randn(numel).to(dtype) for numel in (*range(131), 2049, 140_001)]
        block = torch.randn(2, 3, 4, 5).to(dtype)
        tensors += [block[0, 0, 0, 0], block.transpose(0, 2), block[:, ::2], block[:1].expand(3, -1, -1, -1)]
        assert sum_squares(tensors) == pytest.approx([t.double().square().sum().item() for t in tensors], rel=1e-6)

    @pytest.mark.parametrize("size", [1e-44, 1e-30, 1e-20, 1e19, 3e38])
    def test_squares_may_leave_the_range_of_floats(self, size):
        x = torch.full((3000,), size)
        assert sum_squares([x]) == pytest.approx([x.double().square().sum().item()], rel=1e-6, abs=0)
        assert math.isfinite(sum_squares([torch.full((3,), 1e300, dtype=torch.float64)])[0])

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_one_bad_element_is_found_anywhere(self, dtype):
        tensors = []
        for place in range(70):
            tensors.append(torch.ones(70, dtype=dtype))
            tensors[-1][place] = [math.inf, -math.inf, math.nan][place % 3]
        assert not any(map(math.isfinite, sum_squares(tensors)))
        assert all(og.optim.unscale_([torch.ones(9), tensor], 2.0) for tensor in tensors)

    @pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
    def test_unscale_divides_and_stays_inside_views(self, dtype):
        torch.manual_seed(0)
        arena = torch.randn(140, 132).to(dtype)
        want = arena.clone()

        def views(x):
            return [*(x[n, 1 : 1 + n] for n in range(131)), x[132:135].T, x[136:, ::3], x[131, 0]]

        found = og.optim.unscale_(views(arena), torch.tensor([3.0]))
        for view in views(want):
            view.copy_(view.double() / 3)
        assert (found.shape, found.dtype, found.item()) == ((), torch.bool, False)
        assert_close(arena, want, rtol=torch.finfo(dtype).eps, atol=0)

    def test_unscale_reports_an_overflow_of_its_own(self):
        assert og.optim.unscale_([torch.full((5,), 60000.0).half()], 0.5)
        assert not og.optim.unscale_([], 2.0)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_every_16_bit_value_is_read_exactly(self, dtype):
        values = every_value(dtype)
        og.optim.unscale_([values], 1.0)
        assert same(values, every_value(dtype))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_beside_an_fp32_master_weights_round_to_even(self, dtype):
        values = hard_floats()
        param, master = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
        split_master(values, param, master)
        assert same(param, values.to(dtype)) and same(master, values)

    def test_a_bf16_weight_and_two_more_bytes_are_exact(self):
        values = hard_floats()
        param, low, back = (torch.empty_like(values, dtype=d) for d in (torch.bfloat16, torch.int16, torch.float32))
        assert master_dtype(torch.bfloat16) is low.dtype
        split_master(values, param, low)
        join_master(param, low, back)
        assert same(back, values)
        no_tie = values.view(torch.int32) & 0xFFFF != 0x8000
        assert same(param[no_tie], values.bfloat16()[no_tie])

    def test_stale_low_bits_do_not_spoil_an_edited_weight(self):
        param = torch.tensor([0.0, -0.0, math.inf, -math.inf, 1.0]).bfloat16()
        out = torch.empty(5)
        join_master(param, torch.tensor([-5, -5, 5, 5, -30000], dtype=torch.int16), out)
        assert same(out.bfloat16(), param)


def test_masters_of_another_length_or_dtype_are_refused():
    with pytest.raises(InputError, match="one length"):
        join_master(torch.ones(3).half(), torch.ones(2), torch.ones(3))
    with pytest.raises(InputError, match=r"cannot have a torch\.int16 master"):
        split_master(torch.ones(3), torch.ones(3).half(), torch.ones(3).short())


@st.composite
def views(draw):
    """Slices of an 8 x 8 grid, perhaps transposed."""
    cuts = tuple(slice(draw(st.integers(0, 7)), draw(st.integers(0, 8)), draw(st.integers(1, 3))) for _ in range(2))
    flipped = draw(st.booleans())
    return lambda grid: (grid.T if flipped else grid)[cuts]


@settings(max_examples=200)
@given(views(), views())
def test_overlap_is_found_exactly(first, second):
    grid = torch.arange(64.0).view(8, 8)
    a, b = first(grid), second(grid)
    check_overlap("f()", {}, {"a": a, "b": b})
    if set(a.flatten().tolist()) & set(b.flatten().tolist()):
        with pytest.raises(InputError, match="overlap"):
            check_overlap("f()", {"a": a}, {"b": b})
    else:
        check_overlap("f()", {"a": a}, {"b": b})
