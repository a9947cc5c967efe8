"""The functional layer, and the 8-bit state."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import outgrow as og
from outgrow.optim.pieces import QUANT_BLOCK, Piece, algorithm_for, master_dtype, round_stochastically
from tests.optim.twins import DTYPES, OPTIMIZERS, build


def fresh_state(algorithm, settings, numel):
    specs = algorithm.state_specs(settings, numel)
    return {name: torch.full((spec.numel,), spec.fill, dtype=spec.dtype) for name, spec in specs.items()}


@given(
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from(DTYPES),
    st.sampled_from([32, 8]),
    st.lists(st.integers(0, 3), max_size=3),
    st.integers(1, 300),
)
def test_the_cut_does_not_change_the_result(kind, dtype, bits, blocks, rest):
    lengths = [QUANT_BLOCK * count for count in blocks] + [rest]
    whole = torch.randn(sum(lengths)).to(dtype)
    parts = [part.clone() for part in whole.split(lengths)]
    optimizer = build(kind, [whole], state_bits=bits)
    algorithm = algorithm_for(build(kind, [whole], torch.optim))
    settings = algorithm.settings(optimizer.param_groups[0])
    states = [fresh_state(algorithm, settings, length) for length in lengths]
    masters = [
        {None: None, torch.int16: torch.zeros_like(part).short(), torch.float32: part.float()}[master_dtype(dtype)]
        for part in parts
    ]
    for step in (1, 2, 3):
        whole.grad = torch.randn_like(whole)
        optimizer.step()
        columns = zip(parts, (whole.grad.float() * 4).split(lengths), masters, states, strict=True)
        algorithm.update([Piece(*row, step, settings) for row in columns], 0.25)
    assert torch.cat(parts).equal(whole)
    exported = [algorithm.export_state(settings, *pair) for pair in zip(states, lengths, strict=True)]
    for name in exported[0]:
        assert torch.cat([values[name] for values in exported]).equal(optimizer.state_dict()["state"][0][name])


def test_only_known_optimizers_have_an_algorithm():
    class Custom(torch.optim.AdamW):
        pass

    params = [torch.ones(1)]
    unknown = [Custom(params), torch.optim.RMSprop(params), torch.optim.Adam(params, differentiable=True)]
    assert [algorithm_for(optimizer) for optimizer in unknown] == [None] * 3
    assert algorithm_for(og.optim.Adagrad(params)).has_step and not algorithm_for(torch.optim.SGD(params)).has_step


def test_8_bit_moments_take_a_quarter():
    param = torch.ones(10 * QUANT_BLOCK)
    param.grad = torch.ones_like(param)
    optimizer = og.optim.AdamW([param], state_bits=8)
    optimizer.step()
    assert sum(tensor.nbytes for tensor in optimizer.state[param].values()) < 0.26 * 2 * param.nbytes


@pytest.mark.usefixtures("path")
class TestEightBits:
    @pytest.mark.parametrize("kind", ["adamw", "amsgrad", "adagrad", "momentum"])
    @pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
    def test_a_step_is_torchs_step_rounded_to_a_neighbouring_level(self, kind, size):
        param = torch.randn(20, 35).T * size
        ours = build(kind, [param], state_bits=8)
        for _ in range(3):
            want = param.double()
            theirs = build(kind, [want], torch.optim)
            theirs.load_state_dict(ours.state_dict())
            param.grad = torch.randn_like(param) * size
            want.grad = param.grad.double()
            ours.step()
            theirs.step()
            assert_close(param, want.float(), rtol=1e-5, atol=1e-5 * want.abs().max().item())
            for name, got in ours.state_dict()["state"][0].items():
                exact = theirs.state[want][name].float() if name != "step" else got
                assert_close(got, exact, rtol=0.125, atol=2**-14 * exact.abs().max().item())

    def test_a_slow_change_is_not_rounded_away(self):
        # The block's largest sum stands still while the others double, in steps of a fortieth of a level.
        param = torch.zeros(QUANT_BLOCK)
        optimizer = og.optim.Adagrad([param], state_bits=8)
        param.grad = torch.linspace(1, 2, QUANT_BLOCK)
        param.grad[0] = 10
        optimizer.step()
        want = 2 * param.grad[1:] ** 2
        param.grad /= 20
        param.grad[0] = 0
        for _ in range(400):
            optimizer.step()
        ratios = optimizer.state_dict()["state"][0]["sum"][1:] / want
        assert ratios.mean().item() == pytest.approx(1, abs=0.04) and ratios.std() < 0.15

    def test_an_outlier_neither_inflates_nor_poisons_its_block(self):
        for outlier, index in itertools.product([1e9, torch.nan], [0, 77]):
            param = torch.zeros(100)
            optimizer = og.optim.Adam([param], lr=1.0, state_bits=8)
            param.grad = torch.rand(100)
            param.grad[index] = outlier
            for _ in range(5):
                optimizer.step()
            param[index] = 0
            assert param.abs().max() < 6


def lowbias32(x):
    """The hash as its author publishes it."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ x >> shift) * factor % 2**32
    return x ^ x >> 16


@pytest.mark.parametrize("numel", [5, 300])
@pytest.mark.parametrize("noise", [0, 2**32 - 3, 2**33 + 7])
def test_every_path_rounds_stochastically_to_the_same_bits(path, noise, numel):
    weight = torch.randn(numel).bfloat16()
    weight[:3] = torch.tensor([torch.inf, torch.nan, 0])
    grad = torch.randn(numel).bfloat16()
    values = weight.float() - grad.float() * 2**-6
    draws = torch.tensor([lowbias32((noise + at) % 2**32) >> 16 for at in range(numel)], dtype=torch.int32)
    want = ((values.view(torch.int32) + draws) >> 16 << 16).view(torch.float32).where(~values.isnan(), torch.nan)

    round_stochastically(values, rounded := torch.empty_like(weight), noise)
    optimizer = torch.optim.SGD([weight], lr=2**-6)
    algorithm = algorithm_for(optimizer)
    algorithm.update([Piece(weight, grad, None, {}, 1, algorithm.settings(optimizer.param_groups[0]), noise)])
    assert_close([rounded.float(), weight.float()], [want, want], rtol=0, atol=0, equal_nan=True)
