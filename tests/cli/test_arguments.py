import argparse
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmdeploy.cli.arguments import input_shapes


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:[1, 3],b:[2]", {"a": (1, 3), "b": (2,)}),
        ("x:0:[1,-1]", {"x:0": (1, None)}),
        ("x:[?, 1..512, 4..4]", {"x": (None, range(1, 513), 4)}),
        ("a/b/c:[1] /m/in:[2]; in-put:[3]", {"a/b/c": (1,), "/m/in": (2,), "in-put": (3,)}),
        ("a:[] b:[2]", {"a": (), "b": (2,)}),
        (" a : [ 1 ,2, ] ", {"a": (1, 2)}),
        ("past[0]:[1]my input:[0]", {"past[0]": (1,), "my input": (0,)}),
    ],
)
def test_shapes_are_read_whole(text, shapes):
    assert input_shapes(text) == shapes


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "cannot read"),
        ("a:[1] b", "'b'"),
        ("a:[1] b:[n,2]", "'n' of 'b'"),
        ("a:[1,,2]", "not a number"),
        ("a:[1 2]", "'1 2'"),
        ("a:[1 b:[2]", "cannot read"),
        ("a:(1,2)", "cannot read"),
        (":[1]", "cannot read"),
        ("a:[1] a:[2]", "twice"),
    ],
)
def test_leftovers_are_refused(text, phrase):
    with pytest.raises(argparse.ArgumentTypeError, match=re.escape(phrase)):
        input_shapes(text)


@given(
    st.dictionaries(
        st.text("ab1_-./:é", min_size=1), st.lists(st.integers(0, 9999)).map(tuple), min_size=1
    ),
    st.sampled_from([" ", ",", ", ", ";", "\n"]),
)
def test_written_shapes_read_back(shapes, separator):
    text = separator.join(f"{name}:{list(shape)}" for name, shape in shapes.items())
    assert input_shapes(text) == shapes
