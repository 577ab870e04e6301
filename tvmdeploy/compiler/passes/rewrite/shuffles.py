"""Finds channel shuffles, and the slices and concats of channels that are connected to them."""

from dataclasses import dataclass, field

import numpy as np

from tvmdeploy.compiler.passes.rewrite.matching import NON_REPEATING_VIEWS
from tvmdeploy.compiler.passes.rewrite.tracing import Trace, listed
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, is_op
from tvmdeploy.sizes import exact_quotient, fixed, is_open, product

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
        if (picks := _picked_channels(x, chain[::-1])) is None:
            return
        if x not in self._regions and is_op(x.producer, ops.Concat):
            self._add_slice_or_concat(x.producer)
        self._add(chain, [x], self._channels_of(x)[picks])

    def _add_slice_or_concat(self, node: Node) -> None:
        if _on_channels(node):
            channels = np.concatenate([self._channels_of(value) for value in node.inputs])
            if isinstance(node.op, ops.Slice):
                channels = channels[list(node.op.picks.as_range() or ())]
            self._add([node], node.inputs, channels)

    def _channels_of(self, value: Value) -> np.ndarray:
        if value not in self.channels:
            self.channels[value] = self._count + np.arange(fixed(value.shape[1]))
            self._regions[value] = ShuffleRegion(sources=[value])
            self._count += len(self.channels[value])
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
    if not isinstance(node.op, ops.Slice | ops.Concat) or node.op.axis != 1:
        return False
    return not is_open([node.op, *(value.shape[1] for value in node.inputs)])


def _picked_channels(x: Value, views: list[Node]) -> np.ndarray | None:
    """The channel of `x` at each channel of the views' result, if they move nothing else."""
    before, pixels = Trace.row_major(x.shape), product(x.shape[2:])
    after = before.through(views)
    if after is None or is_open(x.shape[1]):
        return None
    if any(after.axes[a] != before.axes[a] for a in range(x.rank) if a != 1):
        return None
    dims = [(n, exact_quotient(step, pixels)) for n, step in after.axes[1].dims]
    first = exact_quotient(after.offset, pixels)
    steps = [(n, step) for n, step in dims if isinstance(n, int) and isinstance(step, int)]
    if len(steps) < len(dims) or not isinstance(first, int):
        return None
    picks = first + listed(steps)
    return picks if picks.size and picks.max() < fixed(x.shape[1]) else None
