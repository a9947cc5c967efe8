"""Boxes and lazy views against whole tensors."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from outgrow.formats import manifest, tensors
from outgrow.layout import Box

EDGES = st.tuples(st.integers(0, 3), st.integers(1, 3))


@given(st.lists(st.tuples(EDGES, EDGES), max_size=2), st.integers(1, 12), st.data())
def test_boxes_tile_exactly_when_each_element_is_covered_once(more, most, data):
    boxes = list(tensors.cut(Box.whole((3, 4)), most))
    assert manifest.tiles(boxes, (3, 4)) and max(box.numel for box in boxes) <= most
    boxes = boxes[data.draw(st.integers(0, 1)) :] + [Box(*zip(*edges, strict=True)) for edges in more]
    counts = torch.zeros(6, 6)
    for box in boxes:
        counts[box.slices()] += 1
    assert manifest.tiles(boxes, (3, 4)) == (counts[:3, :4].eq(1).all() and counts.sum() == 12)
