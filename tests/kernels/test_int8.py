"""Products in 8 bits, on every path and with and without a dot product, against sums in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from outgrow.errors import InputError
from outgrow.kernels import codecs, int8, library, matmul
from outgrow.kernels.int8 import Int8Matrix, add_int8_product
from tests.kernels.paths import emulator, needs_core, threads, use_path

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 1 << 30)
KERNELS = ["avx512+dot", "avx512", "avx2", "neon+dot", "neon", "scalar"]


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    isa, _, dot = request.param.partition("+")
    # The build of halves spells VNNI out, for a CPU that has AVX-512 without it.
    if dot and isa in library.available_isas() and not library._has_int8_dot():
        monkeypatch.setattr(library, "available_isas", lambda: ("scalar", "torch"))
    use_path(monkeypatch, isa)
    monkeypatch.setattr(int8, "has_int8_dot", lambda: bool(dot))
    for module in (int8, codecs):
        monkeypatch.setattr(module, "launch", matmul.launch)  # which an emulated path has replaced


@pytest.fixture
def operators(monkeypatch):
    """Holds `torch._int_mm` to what CUDA asks of its operands."""
    original = torch._int_mm

    def strict(a, b):
        assert len(a) > 16 and not len(b) % 8 and not b.shape[1] % 8 and a.is_contiguous() and b.T.is_contiguous()
        return original(a, b)

    monkeypatch.setenv("OUTGROW_ISA", "torch")
    monkeypatch.setattr(torch, "_int_mm", strict)


def weight(depth, columns, transposed):
    """With gaps between its rows, as in a stored slab."""
    rows, width = (columns, depth) if transposed else (depth, columns)
    codes = torch.randint(-127, 128, (rows, width + 4), dtype=torch.int8)[:, :width]
    return Int8Matrix(codes, (torch.rand(rows, 2) / 100 + 0.001)[:, 0], transposed)


def product(a, b):
    out = torch.full((len(a), b.shape[1]), torch.nan)
    add_int8_product(out, a, b, 1, 0)
    return out


def by_the_manual(a, b):
    """What docs/quantisation.md says of the kernel, with exact sums."""
    a = a.float() if b.transposed else a.float() * b.scales
    blocks = F.pad(a, (0, -a.shape[1] % 32)).unflatten(1, (-1, 32))
    pairs = halves = blocks.abs().unflatten(2, (16, 2)).sum(3)
    while halves.shape[2] > 2:
        halves = sum(halves.chunk(2, dim=2))
    scales = torch.maximum(pairs.amax(2) * (1 / 127), halves.amax(2) * (1 / 250)).clamp(min=2**-126)[..., None]
    rounded = ((blocks * (1 / scales)).round().double() * scales).flatten(1)[:, : a.shape[1]]
    return rounded @ b.codes.double().T * b.scales if b.transposed else rounded @ b.codes.double()


def error(got, a, b):
    """Of each row, over the size of that row."""
    want = a.double() @ b.to(torch.float64)
    return ((got - want).norm(dim=1) / want.norm(dim=1)).max().item()


def test_every_kernel_has_the_same_codes_and_sums(kernel):
    @settings(max_examples=12)
    @given(SEEDS, st.integers(1, 20), st.integers(1, 150), st.integers(1, 70), st.booleans(), DTYPES, DTYPES)
    def check(seed, rows, depth, columns, transposed, dtype, out_dtype):
        torch.manual_seed(seed)
        a = torch.randn(rows, depth + 3).pow(seed % 2 * 2 + 1).to(dtype)[:, 3:]
        a[-1, :32] = 0
        b = weight(depth, columns, transposed)
        beta = seed // 2 % 2
        room = torch.randn(rows, columns + 2).to(out_dtype)
        want = room.double()
        want[:, 1:-1] = by_the_manual(a, b) + beta * want[:, 1:-1]
        add_int8_product(room[:, 1:-1], a, b, 1, beta)
        assert_close(room.double(), want, rtol=torch.finfo(out_dtype).eps, atol=1e-6 * want.abs().max().item())

    check()


@pytest.mark.parametrize("transposed", [False, True])
def test_the_largest_sums_neither_saturate_nor_overflow(kernel, transposed):
    """Rows of every density, also with each value just past a half, meet codes that all are 127 or -127."""
    rows = [(torch.arange(32) < count).float() for count in range(1, 33)]
    rows += [(torch.arange(32) % 4 < 2).float(), F.pad(torch.tensor([63.5, 63.5]), (0, 30))]
    rows.append(torch.tensor([15.501, 15.501, 0, 0] * 7 + [15.501, 17.485, 0, 0]))
    a = torch.cat([torch.stack(rows), -torch.stack(rows)])
    codes = torch.tensor([127, -127], dtype=torch.int8).repeat(32, 1)
    b = Int8Matrix(codes.T.contiguous(), torch.ones(2), True) if transposed else Int8Matrix(codes, torch.ones(32))
    assert_close(product(a, b).double(), by_the_manual(a, b), rtol=1e-6, atol=0)


def test_decoding_gives_codes_times_scales(kernel):
    b = weight(5, 48, False)
    values = torch.empty(5, 48)
    codecs.decode(codecs.Scheme.INT8, b.codes.view(torch.uint8), b.scales[:, None], values)
    assert values.equal(b.codes.float() * b.scales[:, None])


def test_a_value_that_is_not_finite_spoils_its_row_alone(kernel):
    a = torch.randn(65, 32)
    a[:32].diagonal().fill_(torch.nan)
    a[32:64].diagonal().fill_(-torch.inf)
    finite = product(a, weight(32, 3, True)).isfinite()
    assert not finite[:64].any() and finite[64].all()


@needs_core
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(800, 96, 40), (13, 2000, 300), (90, 16500, 33)])
def test_a_row_depends_neither_on_the_others_nor_on_the_threads(transposed, rows, depth, columns):
    torch.manual_seed(0)
    a, b = torch.randn(rows, depth), weight(depth, columns, transposed)
    with threads(3):
        whole = product(a, b)
    want = by_the_manual(a, b)
    assert_close(whole.double(), want, rtol=0, atol=1e-5 * want.abs().max().item())
    with threads(1):
        assert product(a[7:12], b).equal(whole[7:12])
    if not transposed:  # nor on the slabs of a weight
        parts = product(a[:, :64], b[:64])
        add_int8_product(parts, a[:, 64:], b[64:], 1, 1)
        assert parts.equal(whole)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("transposed", [False, True])
def test_outliers_do_no_harm(native, transposed, request):
    """One scale for each row would lose all but the outlier, which is 6 and 13 % of these rows."""
    if not native:
        request.getfixturevalue("operators")
    torch.manual_seed(0)
    a, b = torch.randn(6, 1024), weight(1024, 64, transposed)
    a[0, 5], a[1, 700], a[2], a[3] = 250, -500, a[2] + 10, a[3] * 1e-20
    assert error(product(a, b), a, b) < 0.025


def test_operators_take_any_shape_a_row_at_a_time(operators, monkeypatch):
    monkeypatch.setattr(int8, "_PART_NUMEL", {"cpu": 1 << 10})

    @settings(max_examples=15)
    @given(SEEDS, st.integers(1, 70), st.integers(8, 200), st.integers(16, 70), st.booleans())
    def check(seed, rows, depth, columns, transposed):
        torch.manual_seed(seed)
        a, b = torch.randn(rows, depth), weight(depth, columns, transposed)
        got = product(a, b)
        assert error(got, a, b) < 0.04
        assert_close(product(a[-1:], b), got[-1:])
        twice = got.clone()
        add_int8_product(twice, a, b, 1, 1)
        assert_close(twice, 2 * got)

    check()


@needs_core
def test_other_factors_and_layouts():
    torch.manual_seed(0)
    a, b, start = torch.randn(40, 9).T, weight(40, 20, True), torch.randn(20, 9).T
    for alpha, beta in ((1, 1), (0.5, 2)):
        out = start.clone()
        add_int8_product(out, a, b, alpha, beta)
        assert_close(out, alpha * by_the_manual(a, b).float() + beta * start)
    with pytest.raises(ValueError, match="does not give"):
        add_int8_product(start, a, b.T, 1, 0)
    square = torch.ones(4, 4)
    with pytest.raises(InputError, match="overlap"):
        add_int8_product(square, square, weight(4, 4, True), 1, 0)


@needs_core
@pytest.mark.parametrize(("cpu", "has_dot"), [("cortex-a53", False), ("max", True)])
def test_an_arm_cpu_is_asked_for_its_dot_product(cpu, has_dot):
    assert emulator("int8_dot", "aarch64", cpu).supported == has_dot


def test_this_cpu_is_asked_for_vnni(monkeypatch):
    monkeypatch.delenv("OUTGROW_ISA", raising=False)
    if library.isa() != "neon":
        assert library.has_int8_dot() == (library.isa() == "avx512" and torch.cpu._is_vnni_supported())
