"""The contract of a codec, and a weight that is kept by one."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from outgrow.memory import Store
from outgrow.params import Encoded, Geometry, Handle, PlainCodec, Stored
from tests.support.twins import data, ids


@dataclass(frozen=True)
class Nibbles:
    """The manual's example of a new codec: two values to a byte, each one of 16 levels."""

    dtype = torch.uint8

    def stored_geometry(self, geometry):
        return Geometry.runs([box.numel // 2 for box in geometry.boxes])

    def encode(self, values, stored):
        high, low = (values * 4 + 8).round().clamp(0, 15).view(-1, 2).unbind(1)
        stored.copy_(high * 16 + low)

    def decode(self, stored, values):
        values.copy_((torch.stack([stored // 16, stored % 16], 1).flatten().float() - 8) / 4)


# Each with the most that it may change a value between -1 and 1 by.
CODECS = {PlainCodec(torch.bfloat16): 2**-8, PlainCodec(torch.float16): 2**-11, Nibbles(): 1 / 8}
VALUES = data(0, 48, 16).tanh()
pytestmark = pytest.mark.parametrize("codec", CODECS, ids=str)


def encoded(codec, folder):
    """A weight of three slabs that are all on disk."""
    geometry = Geometry.of(VALUES, 256)
    weight = Encoded(
        codec, geometry, torch.float32, functools.partial(Stored, Store(folder, cache_bytes=0), kind="weights")
    )
    for index, box in enumerate(geometry.boxes):
        with weight.stored.edit(index) as stored:
            values = VALUES[box.slices()].flatten()
            if isinstance(codec, PlainCodec):
                stored.copy_(values)
            else:
                codec.encode(values, stored)
    return Handle(weight)


def test_values_come_back_within_its_precision_from_fewer_bytes(codec, tmp_path):
    weight = encoded(codec, tmp_path)
    assert_close(weight.clone(), VALUES, rtol=0, atol=CODECS[codec])
    assert 0 < weight.source.store.usage(None, "weights") <= VALUES.nbytes / 2


def test_layers_compute_with_the_decoded_values(codec, tmp_path):
    weight, results = encoded(codec, tmp_path), []
    for each in (weight, weight.clone()):
        x = data(1, 5, 16).requires_grad_()
        out = F.linear(x + F.embedding(ids(2, 48, 5), each), each)
        results.append([out, *torch.autograd.grad(out.square().sum(), x)])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_edit_is_never_rounded(codec, tmp_path):
    weight = encoded(codec, tmp_path)
    want = weight.clone()
    weight.copy_(want)
    assert isinstance(weight.source, Encoded)
    for each in (weight, want):
        each[20:].add_(1e-4)
    assert weight.clone().equal(want) and not isinstance(weight.source, Encoded)
