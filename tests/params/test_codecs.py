"""The contract of a codec, and a weight that is kept by one."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from outgrow.formats.quantising import quantise
from outgrow.formats.tensors import in_memory
from outgrow.kernels.codecs import Scheme
from outgrow.memory import Store
from outgrow.params import BlockCodec, Encoded, Geometry, Handle, PlainCodec, Stored
from tests.support.twins import data, ids

VALUES = data(0, 48, 32).tanh()
# Each with the most that it may change a value between -1 and 1 by.
CODECS = {
    PlainCodec(torch.bfloat16): 2**-8,
    PlainCodec(torch.float16): 2**-11,
    BlockCodec(Scheme.NF4, 32, 32): 0.16,
    BlockCodec(Scheme.NF4, 16, 48, transposed=True): 0.16,
    BlockCodec(Scheme.INT8, 32, 32): 0.5 / 127,
    BlockCodec(Scheme.INT8, 48, 48, transposed=True): 0.5 / 127,
}
pytestmark = pytest.mark.parametrize("codec", CODECS, ids=str)


def encoded(codec, folder):
    """A weight whose slabs are all on disk."""
    transposed = isinstance(codec, BlockCodec) and codec.transposed
    geometry = Geometry.of(VALUES.T.contiguous().T if transposed else VALUES, 512)
    weight = Encoded(
        codec, geometry, torch.float32, functools.partial(Stored, Store(folder, cache_bytes=0), kind="weights")
    )
    for index, box in enumerate(geometry.boxes):
        with weight.stored.edit(index) as stored:
            if isinstance(codec, PlainCodec):
                stored.copy_(VALUES[box.slices()].flatten())
            else:
                source = quantise(in_memory(VALUES), codec.scheme.name.lower(), transposed=transposed)
                codec.pack(source.packing, box, stored)
    return Handle(weight)


def test_values_come_back_within_its_precision_from_fewer_bytes(codec, tmp_path):
    weight = encoded(codec, tmp_path)
    assert_close(weight.clone(), VALUES, rtol=0, atol=CODECS[codec])
    assert 0 < weight.source.store.usage(None, "weights") <= VALUES.nbytes / 2


def test_layers_compute_with_the_decoded_values(codec, tmp_path):
    weight, results = encoded(codec, tmp_path), []
    for each in (weight, weight.clone()):
        x = data(1, 5, 32).requires_grad_()
        out = F.linear(x + F.embedding(ids(2, 48, 5), each), each)
        results.append([out, *torch.autograd.grad(out.square().sum(), x)])
    rounds_inputs = getattr(codec, "scheme", None) is Scheme.INT8
    for got, want in zip(*results, strict=True):
        assert_close(got, want, rtol=1e-4, atol=0.03 * want.abs().max().item() if rounds_inputs else 1e-4)


def test_an_edit_is_never_rounded(codec, tmp_path):
    weight = encoded(codec, tmp_path)
    want = weight.clone()
    weight.copy_(want)
    assert isinstance(weight.source, Encoded)
    for each in (weight, want):
        each[20:].add_(1e-4)
    assert weight.clone().equal(want) and not isinstance(weight.source, Encoded)


def test_a_copy_is_as_small_and_has_its_own_values(codec, tmp_path):
    weight = encoded(codec, tmp_path)
    want = weight.clone()
    twin = copy.deepcopy(weight)
    weight.zero_()
    assert isinstance(twin.source, Encoded) and twin.clone().equal(want)
