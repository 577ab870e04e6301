"""Finds channel shuffles, and the slices and concats of channels that are connected to them."""

import math
from dataclasses import dataclass, field

import numpy as np

from tvmdeploy.compiler.passes.rewrite.matching import NON_REPEATING_VIEWS, viewed
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, is_op

_MAX_VIEWS = 5


@dataclass(eq=False)
class ShuffleRegion:
    """A connected set of nodes that only move the channels of `sources`."""

    nodes: list[Node] = field(default_factory=list)
    sources: list[Value] = field(default_factory=list)


class Shuffles:
    """Every channel of every source has a number. `channels` says which of them a value holds."""

    def __init__(self, graph: Graph) -> None:
        self.channels: dict[Value, np.ndarray] = {}
        self._regions: dict[Value, ShuffleRegion] = {}
        self._count = 0
        for node in graph.nodes:
            if isinstance(node.op, ops.Reshape):
                self._shuffle(node)
            elif _on_channels(node) and any(value in self._regions for value in node.inputs):
                self._add_slice_or_concat(node)

    @property
    def regions(self) -> list[ShuffleRegion]:
        return list(dict.fromkeys(self._regions.values()))

    def _shuffle(self, last: Node) -> None:
        chain, x, result = [last], last.inputs[0], last.output
        while x.shape[:1] + x.shape[2:] != result.shape[:1] + result.shape[2:] or len(chain) < 3:
            if not is_op(x.producer, NON_REPEATING_VIEWS) or len(chain) == _MAX_VIEWS:
                return
            chain.append(x.producer)
            x = x.producer.inputs[0]
        if x.rank != result.rank or x.rank < 3 or not any(is_op(n, ops.Transpose) for n in chain):
            return
        moved = places = np.arange(x.size, dtype=np.int32).reshape(x.shape)
        for node in reversed(chain):
            moved = viewed(node, moved)
        picks = moved.reshape(*result.shape[:2], -1)[0, :, 0] // math.prod(x.shape[2:])
        if picks.max() >= x.shape[1] or not np.array_equal(moved, places[:, picks]):
            return
        if x not in self._regions and is_op(x.producer, ops.Concat):
            self._add_slice_or_concat(x.producer)
        self._add(chain, [x], self._channels_of(x)[picks])

    def _add_slice_or_concat(self, node: Node) -> None:
        if _on_channels(node):
            channels = np.concatenate([self._channels_of(value) for value in node.inputs])
            picked = channels[node.op.picks.as_range()] if isinstance(node.op, ops.Slice) else channels
            self._add([node], node.inputs, picked)

    def _channels_of(self, value: Value) -> np.ndarray:
        if value not in self.channels:
            self.channels[value] = self._count + np.arange(value.shape[1])
            self._regions[value] = ShuffleRegion(sources=[value])
            self._count += value.shape[1]
        return self.channels[value]

    def _add(self, nodes: list[Node], inputs: list[Value], channels: np.ndarray) -> None:
        regions = dict.fromkeys(self._regions[value] for value in inputs)
        largest, *others = sorted(regions, key=lambda region: -len(region.nodes))
        for other in others:
            largest.nodes += other.nodes
            largest.sources += other.sources
            values = (*other.sources, *(node.output for node in other.nodes))
            self._regions |= {value: largest for value in values if value in self._regions}
        largest.nodes += nodes
        self.channels[nodes[0].output], self._regions[nodes[0].output] = channels, largest


def _on_channels(node: Node) -> bool:
    return isinstance(node.op, ops.Slice | ops.Concat) and node.op.axis == 1
