"""Attention over a packed row, against PyTorch's on each of its sequences."""

from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from outgrow.fused import attention
from outgrow.fused.attention import PackedMask, tiled_attention
from outgrow.fused.forest import Forest
from outgrow.fused.unpacked import unpacked_attention
from outgrow.llm.data.batches import packed_length

SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=6)


@given(SEQUENCES)
def test_each_distinct_prefix_is_one_token(sequences):
    forest = Forest(sequences)
    prefixes = {tuple(sequence[: at + 1]) for sequence in sequences for at in range(len(sequence))}
    assert len(forest) == len(prefixes) == packed_length(sequences)
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert forest.tokens[path].tolist() == sequence
        assert forest.positions[path].tolist() == list(range(len(sequence)))
        assert [forest.ancestors(place).tolist() for place in path] == [path[:at].tolist() for at in range(len(path))]


def check(attend, forest, window=None, dtype=torch.float32, tolerance=1e-5):
    torch.manual_seed(0)
    operands = [torch.randn(1, heads, len(forest), 4).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    out = attend(*operands)
    got, want = [], []
    for path in forest.paths:
        visible = torch.ones(len(path), len(path)).tril().triu(1 - (window or len(path))).bool()
        own = [tensor[:, :, path].double() for tensor in operands]
        want.append(F.scaled_dot_product_attention(*own, visible, scale=0.7, enable_gqa=True).transpose(1, 2))
        got.append(out[:, path].double())
    got, want = torch.cat(got, 1), torch.cat(want, 1)
    grad = torch.randn_like(got)
    results = ((each, torch.autograd.grad(each, operands, grad)) for each in (got, want))
    assert_close(*results, rtol=tolerance, atol=tolerance)


@settings(max_examples=60)
@given(SEQUENCES, st.sampled_from([None, 1, 3]), st.sampled_from([2, 5, 99]), st.booleans(), st.booleans())
def test_tiles_of_any_size_on_each_kernel(sequences, window, side, in_16_bits, on_operators):
    forest = Forest(sequences)
    cap = 1e6 if on_operators else None

    def attend(*operands):
        with mock.patch.multiple(attention, _MOST_QUERIES=side, _MOST_MASKED_QUERIES=side, _LARGEST_16_BIT_NUMEL=0):
            return tiled_attention(*operands, PackedMask(forest, window), scale=0.7, cap=cap)

    check(attend, forest, window, *((torch.bfloat16, 0.1) if in_16_bits else ()))


@settings(max_examples=30)
@given(SEQUENCES)
def test_the_way_that_serves_a_gpu(sequences):
    forest = Forest(sequences)
    check(lambda *operands: unpacked_attention(*operands, forest, 0.7), forest)
