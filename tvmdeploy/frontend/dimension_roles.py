"""Guesses what an open dimension of the inputs is for, from its place, its name and its readers."""

import enum
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from tvmdeploy.frontend.onnx_order import all_nodes, names_read

_LENGTH_NAME = re.compile(r"len|seq|past|cache|time|frame|token|node|edge|point|box", re.IGNORECASE)
_MOST_CHANNELS = 4
_COPIES = ("Cast", "Concat", "Identity", "Transpose")
_MOST_COPIES = 4
# The inputs that hold the keys and values of earlier tokens.
_PAST_INPUTS = {
    ("", "Attention"): (4, 5),
    ("com.microsoft", "Attention"): (4,),
    ("com.microsoft", "GroupQueryAttention"): (3, 4),
    ("com.microsoft", "MultiHeadAttention"): (6, 7),
}


class Role(enum.Enum):
    """Each one's value is its typical size. Where places disagree, the earliest role wins."""

    BATCH = 1
    CHANNELS = 3
    SIDE = 224
    SCENE_SIDE = 320  # detectors and segmenters take larger images than classifiers do
    LENGTH = 128


class Roles:
    def __init__(self, graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int | str]]) -> None:
        """In the inputs' `shapes`, a name stands for an open dimension."""
        self._shapes = shapes
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in all_nodes(graph.node):
            for name in set(node.input):
                self._readers[name].append(node)
        self._side = Role.SIDE if _classifies(graph) else Role.SCENE_SIDE
        self._always_read = {name for node in graph.node for name in _always_read(node)}

    def role(self, dimension: str) -> Role:
        if "batch" in dimension.lower():
            return Role.BATCH
        found = {self._role_at(name, axis) for name, axis in self._places(dimension)}
        return next(role for role in Role if role in found)

    def is_cache(self, dimension: str) -> bool:
        """Whether it may be empty: its inputs are only extended, or only read in one branch."""
        places = [(name, axis) for name, axis in self._places(dimension) if self._readers[name]]
        if places and self._always_read.isdisjoint(dict(places)):
            return self.role(dimension) is not Role.BATCH
        uses = set[str]().union(
            *(self._uses(name, axis, len(self._shapes[name])) for name, axis in places)
        )
        return uses == {"extended"}

    def _places(self, dimension: str) -> list[tuple[str, int]]:
        shapes = self._shapes.items()
        return [(name, at) for name, dims in shapes for at, n in enumerate(dims) if n == dimension]

    def _role_at(self, name: str, axis: int) -> Role:
        dims = self._shapes[name]
        if any(_is_time_major(node, name) for node in self._readers[name]):
            return Role.BATCH if axis == 1 else Role.LENGTH
        is_open = [isinstance(n, str) for n in dims]
        is_few = [isinstance(n, int) and 1 <= n <= _MOST_CHANNELS for n in dims]
        if len(dims) >= 3:
            if all(is_open[-3:-1]) and is_few[-1] and (len(dims) > 3 or dims[-1] == 3):
                if axis >= len(dims) - 3:
                    return self._side
            elif all(is_open[-2:]) and (len(dims) > 3 or dims[0] == 3) and axis:
                return self._side if axis > 1 or len(dims) == 3 else Role.CHANNELS
        is_batch = not axis and len(dims) > 1 and not _LENGTH_NAME.search(str(dims[0]))
        return Role.BATCH if is_batch else Role.LENGTH

    def _uses(self, name: str, axis: int, rank: int, depth: int = 0) -> set[str]:
        uses = set()
        for node in self._readers[name]:
            attrs = {each.name: each for each in node.attribute}
            past = _PAST_INPUTS.get((node.domain, node.op_type), ())
            order = list(attrs["perm"].ints) if "perm" in attrs else list(range(rank))[::-1]
            is_copy = node.op_type in _COPIES and len(node.input) == len(node.output) == 1
            if is_copy and depth < _MOST_COPIES:
                is_moved = node.op_type == "Transpose" and axis in order
                moved = order.index(axis) if is_moved else axis
                uses |= self._uses(node.output[0], moved, rank, depth + 1)
            elif node.op_type == "Concat" and "axis" in attrs and len(set(node.input)) > 1:
                uses.add("extended" if attrs["axis"].i % rank == axis else "other")
            elif list(node.input).index(name) in past and axis == rank - 2:
                uses.add("extended")
            elif node.op_type != "Shape":
                uses.add("other")
        return uses


def _classifies(graph: onnx.GraphProto) -> bool:
    is_flat = all(len(info.type.tensor_type.shape.dim) <= 2 for info in graph.output)
    return is_flat and all(node.op_type != "NonMaxSuppression" for node in all_nodes(graph.node))


def _always_read(node: onnx.NodeProto) -> set[str]:
    if node.op_type != "If" or not node.attribute:
        return set(names_read(node))
    sides = (
        {name for inner in all_nodes(each.g.node) for name in inner.input}
        for each in node.attribute
    )
    return set.intersection(*sides).union(node.input)


def _is_time_major(node: onnx.NodeProto, name: str) -> bool:
    is_batch_first = any(each.name == "layout" and each.i for each in node.attribute)
    return node.op_type in ("GRU", "LSTM", "RNN") and node.input[0] == name and not is_batch_first
