"""The kernels of 4- and 8-bit weights, on every path, against bitsandbytes and transformers."""

import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outgrow.kernels import codecs, matmul
from outgrow.kernels.codecs import Scheme, decode, encode_nf4
from tests.kernels.paths import examples

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 1 << 30)


@pytest.fixture(autouse=True)
def on_the_path(path, monkeypatch):
    monkeypatch.setattr(codecs, "launch", matmul.launch)  # which an emulated path has replaced


def random_bytes(rows, count, low=0, high=256):
    """Rows with gaps between them, as in a stored slab."""
    return torch.randint(low, high, (rows, count + 4), dtype=torch.uint8)[:, :count]


def decoded(scheme, codes, scales, dtype):
    numel = codes.numel() * scheme.values_per_byte
    room = torch.full((numel + 2,), 7, dtype=dtype)
    decode(scheme, codes, scales, room[1:-1].view(len(codes), -1))
    assert room[0] == room[-1] == 7
    return room[1:-1].view(len(codes), -1)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


class TestEveryPath:
    def test_nf4_is_that_of_bitsandbytes(self, path):
        @examples(path, 24)
        @given(SEEDS, st.integers(1, 40), st.integers(1, 20), st.sampled_from([32, 64, 256]), DTYPES)
        def check(seed, rows, blocks, block, dtype):
            torch.manual_seed(seed)
            values = (torch.randn(rows, blocks * block) * torch.rand(rows, 1)).to(dtype)
            values[0, :block] = 0
            codes, state = bnb.quantize_4bit(values, blocksize=block, quant_type="nf4")
            ours = encode_nf4(values.float().view(-1, block), 1 / state.absmax.clamp(min=1e-38))
            assert_same(ours.view(-1, 1), codes)
            got = decoded(Scheme.NF4, codes.view(rows, -1), state.absmax.view(rows, -1), dtype)
            assert_same(got, bnb.dequantize_4bit(codes, state))

        check()

    def test_a_value_on_an_edge_takes_the_lower_level(self):
        levels = torch.tensor(codecs.NF4_LEVELS)
        edges = (levels[:-1] + levels[1:]) / 2
        values = torch.cat([edges, edges.nextafter(torch.ones(15)), torch.tensor([1.0, -1.0])])[None]
        assert_same(
            encode_nf4(values, torch.ones(1)).view(-1, 1), bnb.quantize_4bit(values, blocksize=32, quant_type="nf4")[0]
        )

    def test_mxfp4_is_that_of_transformers(self, path):
        @examples(path, 24)
        @given(SEEDS, st.integers(1, 40), st.integers(1, 30), DTYPES)
        def check(seed, rows, blocks, dtype):
            torch.manual_seed(seed)
            codes = random_bytes(rows, 16 * blocks)
            scales = random_bytes(rows, blocks, high=255)
            want = convert_moe_packed_tensors(codes.reshape(1, rows, blocks, 16), scales[None], dtype=torch.float32)
            assert_same(decoded(Scheme.MXFP4, codes, scales, dtype), want[0].T.to(dtype))

        check()

    def test_fp8_is_that_of_pytorch(self, path):
        @examples(path, 24)
        @given(SEEDS, st.integers(1, 40), st.integers(1, 9), st.sampled_from([3, 16, 48, 128]), DTYPES)
        def check(seed, rows, blocks, block, dtype):
            torch.manual_seed(seed)
            codes = random_bytes(rows, blocks * block)
            scales = torch.randn(rows, blocks + 1).mul(4).exp()[:, 1:]
            want = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(block, 1)
            assert_same(decoded(Scheme.FP8, codes, scales, dtype), want.to(dtype))

        check()

    def test_parts_that_do_not_match_never_reach_the_kernel(self):
        with pytest.raises(ValueError, match="not NF4"):
            decode(Scheme.NF4, random_bytes(2, 16), torch.ones(2, 1), torch.empty(2, 64))
