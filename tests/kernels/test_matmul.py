import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from outgrow.errors import InputError
from outgrow.kernels import library, matmul
from tests.kernels.paths import examples, needs_core, threads, use_pairs

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LAYOUTS = st.tuples(st.booleans(), st.sampled_from([0, 1, 13]))  # transposed, and the margin around it
PLAIN = (False, 0)


def matrix(rows, columns, layout, dtype=torch.float32):
    """A view into a larger matrix, and that matrix."""
    transposed, margin = layout
    if transposed:
        view, whole = matrix(columns, rows, (False, margin), dtype)
        return view.T, whole
    whole = torch.randn(rows + 2 * margin, columns + 2 * margin).to(dtype)
    return whole[margin : margin + rows, margin : margin + columns], whole


def check_product(rows, columns, depth, layouts, dtypes, alpha, beta, out_dtype=torch.float32):
    torch.manual_seed(0)
    out, whole = matrix(rows, columns, layouts[0], out_dtype)
    (a, _), (b, _) = matrix(rows, depth, layouts[1], dtypes[0]), matrix(depth, columns, layouts[2], dtypes[1])
    want = beta * out.double() + alpha * a.double() @ b.double()
    bound = 1e-6 * (abs(beta) * out.abs() + abs(alpha) * a.float().abs() @ b.float().abs())
    if out_dtype is torch.bfloat16:
        bound += 2**-8 * (want.abs() + bound)  # rounded once
    if beta == 0:
        out.fill_(torch.nan)
    before, old = whole.clone(), out.clone()
    assert matmul.addmm_(out, a, b, alpha, beta) is out
    assert ((out - want).abs() <= bound).all()
    out.copy_(old)
    assert whole.view(torch.uint8).equal(before.view(torch.uint8))


@pytest.fixture(autouse=True)
def always_native(monkeypatch):
    monkeypatch.setenv("OUTGROW_MATMUL", "native")
    monkeypatch.setattr(matmul, "_LEAST_SIDE", 0)
    monkeypatch.setattr(matmul, "_LEAST_MULTIPLICATIONS", 0)


class TestOnEveryPath:
    def test_products_match_float64_and_touch_nothing_else(self, path):
        side = st.integers(0, 70)

        @examples(path, 60)
        @given(
            st.tuples(side, side, side),
            st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
            st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
            st.sampled_from([1.0, -0.5, 0.0]),
            st.sampled_from([0.0, 1.0, 0.25]),
        )
        @example((1, 1, 1), (PLAIN, PLAIN, PLAIN), DTYPES[:2], 1.0, 0.0)
        def check(sizes, layouts, dtypes, alpha, beta):
            check_product(*sizes, layouts, dtypes, alpha, beta)

        check()

    @pytest.mark.parametrize("sizes", [(7, 17, 1301), (2100, 3, 5), (5, 700, 200)], ids=str)
    def test_products_that_span_several_blocks(self, path, sizes):
        for transposed, dtypes, count in [
            (False, (torch.float32, torch.float32), 3),
            (True, (torch.float32, torch.float32), 1),
            (False, (torch.bfloat16, torch.bfloat16), 1),
            (False, (torch.bfloat16, torch.float16), 1),  # two dtypes, which every native path widens
        ]:
            with threads(count):
                check_product(*sizes, ((False, 1), (transposed, 1), (not transposed, 0)), dtypes, 2.0, 0.5)

    def test_nan_and_infinity_reach_their_row_and_column_only(self, path):
        a, b = torch.ones(9, 20), torch.ones(20, 19)
        a[8, 19], b[0, 18] = torch.nan, torch.inf
        torch.testing.assert_close(matmul.addmm_(torch.zeros(9, 19), a, b), a @ b, equal_nan=True)


class TestInPairs:
    @pytest.fixture(autouse=True)
    def pairs(self, monkeypatch):
        use_pairs(monkeypatch)
        monkeypatch.setattr(torch.Tensor, "addmm_", pytest.fail)

    def test_products_match_float64_and_touch_nothing_else(self):
        side = st.integers(1, 70)

        @examples("avx512", 90)
        @given(
            st.tuples(side, side, side),
            st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
            st.sampled_from([1.0, -0.5]),
            st.sampled_from([0.0, 1.0, 0.25]),
            st.sampled_from(DTYPES[:2]),
        )
        @example((1, 1, 1), (PLAIN, PLAIN, PLAIN), 1.0, 0.0, torch.bfloat16)
        def check(sizes, layouts, alpha, beta, out_dtype):
            check_product(*sizes, layouts, [torch.bfloat16] * 2, alpha, beta, out_dtype)

        check()

    @pytest.mark.parametrize(
        "sizes", [(7, 17, 1301), (2100, 3, 5), (2100, 3, 6), (5, 1100, 64), (8, 530, 700)], ids=str
    )
    @pytest.mark.parametrize("out_dtype", DTYPES[:2], ids=str)
    def test_products_that_span_several_blocks(self, sizes, out_dtype):
        for layout, count in [(PLAIN, 1), ((False, 1), 3), ((True, 1), 1)]:
            with threads(count):
                check_product(*sizes, (layout,) * 3, [torch.bfloat16] * 2, 2.0, 0.5, out_dtype)

    @pytest.mark.parametrize("depth", [20, 21])
    def test_nan_and_infinity_reach_their_row_and_column_only(self, depth):
        a, b = torch.ones(9, depth), torch.ones(depth, 19)
        a[8, -1], b[0, 18], a[4, 0] = torch.nan, torch.inf, torch.inf
        got = matmul.addmm_(torch.zeros(9, 19), a.bfloat16(), b.bfloat16())
        torch.testing.assert_close(got, a @ b, equal_nan=True)


@needs_core
@pytest.mark.parametrize("dtype", DTYPES[: 1 + library.multiplies_pairs()], ids=str)
def test_threads_do_not_change_the_bits(dtype):
    a, b = torch.randn(700, 300, dtype=dtype).T, torch.randn(700, 330, dtype=dtype)
    results = []
    for count in (1, 2, 16):
        with threads(count):
            results.append(matmul.addmm_(torch.empty(300, 330), a, b, beta=0))
    assert results[0].equal(results[1]) and results[0].equal(results[2])


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1), (torch.float32, 2), (torch.bfloat16, 2)], ids=str)
def test_a_tall_misaligned_operand_stays_within_the_scratch_memory(dtype, offset):
    a, b = torch.randint(4, (6000, 320)).to(dtype), torch.randint(4, (320, 16)).to(dtype)
    shifted = torch.frombuffer(bytearray(offset + a.nbytes), dtype=dtype, offset=offset).view_as(a).copy_(a)
    with threads(1):
        assert matmul.addmm_(torch.zeros(6000, 16), shifted, b).equal(a.float() @ b.float())


def test_what_the_kernel_cannot_take_goes_to_pytorch():
    a, b = torch.randn(20, 40), torch.randn(20, 30)
    for left, dtype in [(a[:, ::2], torch.float32), (a[:, :20], torch.float64), (a[:, :20]._neg_view(), torch.float32)]:
        out = matmul.addmm_(torch.zeros(20, 30, dtype=dtype), left, b)
        torch.testing.assert_close(out, left.to(dtype) @ b.to(dtype))
        assert matmul.takes(left, b) == (dtype is torch.float64 and library.isa() != "torch")
    emptied = torch.randn(21, 20)[1:]
    emptied.untyped_storage().resize_(0)
    assert not matmul.takes(emptied, b) and not matmul.takes(a, b) and not matmul.takes(a.T.to("meta"), b)


@needs_core
def test_bad_shapes_and_overlap_are_refused_and_autograd_notices_the_write():
    whole, b = torch.randn(20, 40), torch.randn(20, 20)
    with pytest.raises(InputError, match=r"\(20, 40\), \(20, 20\), \(20, 20\)"):
        matmul.addmm_(whole, b, b)
    with pytest.raises(InputError, match="overlap"):
        matmul.addmm_(whole[:, :20], whole[:, 19:39], b)
    with pytest.raises(InputError, match="overlap"):
        matmul.addmm_(torch.zeros(20).expand(20, 20), b, b)
    version = whole._version
    torch.testing.assert_close(matmul.addmm_(whole[:, :20], whole[:, 20:], b, beta=0), whole[:, 20:] @ b)
    assert whole._version > version
