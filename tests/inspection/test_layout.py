from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvmdeploy.inspection.layout import BOX_HEIGHT, BOX_WIDTH, lay_out


@st.composite
def graphs(draw):
    parents = [[]]
    for node in range(1, draw(st.integers(1, 30))):
        earlier = st.integers(max(0, node - 2), node - 1) | st.integers(0, node - 1)
        parents.append(draw(st.lists(earlier, max_size=3, unique=True)))
    return parents


@settings(max_examples=100)
@given(graphs())
def test_edges_join_their_boxes_and_nothing_overlaps(parents):
    layout = lay_out(parents)

    def boxes_within(left, top, right, bottom):
        return sum(
            left < x + BOX_WIDTH and x < right and top < y + BOX_HEIGHT and y < bottom
            for x, y in layout.boxes
        )

    for x, y in layout.boxes:
        assert boxes_within(x, y, x + BOX_WIDTH, y + BOX_HEIGHT) == 1
        assert 0 <= x <= layout.width - BOX_WIDTH and 0 <= y <= layout.height - BOX_HEIGHT
    edges = [(parent, node) for node, own in enumerate(parents) for parent in own]
    for (parent, node), points in zip(edges, layout.edges, strict=True):
        for end, (x, y), below in ((parent, points[0], BOX_HEIGHT), (node, points[-1], 0)):
            left, top = layout.boxes[end]
            assert left < x < left + BOX_WIDTH and y == top + below
        for (x, y), (to_x, to_y) in pairwise(points):
            assert y < to_y and 0 <= to_x <= layout.width
            assert not boxes_within(min(x, to_x), y, max(x, to_x), to_y)


@pytest.mark.parametrize(
    ("parents_of", "columns"),
    [
        (lambda node: {node - 1, max(node - 7, 0)}, 2),
        (lambda node: {node - 1, 0}, 2),
        (lambda node: {0}, 11_000),
    ],
    ids=["residuals", "one tensor read everywhere", "fan"],
)
def test_ten_thousand_nodes_stay_compact(parents_of, columns):
    layout = lay_out([[], *(sorted(parents_of(node)) for node in range(1, 10_000))])
    assert len(set(layout.boxes)) == 10_000
    assert layout.width <= columns * BOX_WIDTH
    assert max(map(len, layout.edges)) <= 4
