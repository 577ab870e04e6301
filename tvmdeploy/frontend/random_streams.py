"""Where in one long sequence of random numbers each random node of a model starts.

A node's start is the sum of the run's key, a hash of its path, and a multiple of the iteration of
each `Loop` around it. So it does not matter which other nodes run, or whether a loop is unrolled.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx

from tvmdeploy.frontend.onnx_order import STANDARD_DOMAINS, all_nodes
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value

RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
# Their bodies are not told the iteration, so a random node in there draws a key of its own.
UNNUMBERED_LOOPS = ("Scan", "SequenceMap")
# The sequence is Widynski's "Squares", whose key is odd and repeats no digit in either half.
SQUARES_KEY = 0xC8E4FD154CE32F6D - 2**64
KEY_BITS = 31  # of each of a key's two draws
# With this many, the middle of each step between 0 and 1 is a float32.
UNIFORM_BITS = 23


def may_be_random(node: onnx.NodeProto) -> bool:
    has_mode = node.op_type == "Dropout" and any(node.input[2:])
    return node.domain in STANDARD_DOMAINS and (has_mode or node.op_type in RANDOM_OPERATORS)


def path_hash(path: Sequence[onnx.NodeProto]) -> int:
    """An odd int64 for a node, which is given after those that enclose it."""
    seeds = [a.f or a.i for a in path[-1].attribute if a.name == "seed"]
    text = repr([*(next(filter(None, node.output), "") for node in path), *seeds])
    digest = hashlib.blake2s(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 1


class Streams:
    def __init__(self, graph: GraphBuilder, model: onnx.ModelProto) -> None:
        """Create it first, so that the run's key is the run's first two draws."""
        self.started = 0
        self._graph = graph
        self._around: list[tuple[onnx.NodeProto, Sequence[Value]]] = []
        nodes = [node for owner in (model.graph, *model.functions) for node in owner.node]
        self._key = self._draw() if any(map(may_be_random, all_nodes(nodes))) else []
        self._key_nodes = list(graph.nodes)

    def _draw(self) -> list[Value]:
        return [self._graph.sizes(self._graph.draw_size()) for _ in range(2)]

    @contextmanager
    def inside(self, node: onnx.NodeProto, arguments: Sequence[Value]) -> Iterator[None]:
        """For one pass through a body of `node`."""
        self._around.append((node, arguments))
        try:
            yield
        finally:
            self._around.pop()

    def start(self, node: onnx.NodeProto) -> Value:
        """An int64 scalar."""
        self.started += 1
        graph, path = self._graph, [outer for outer, _ in self._around]
        for each in self._key_nodes:  # reports name them after the first node that draws
            each.sources = each.sources or graph.sources
        is_numbered = all(outer.op_type not in UNNUMBERED_LOOPS for outer in path)
        high, low = self._key if self._key and is_numbered else self._draw()
        total = graph.apply("add", graph.apply("multiply", high, 2**KEY_BITS), low)
        for depth, (outer, arguments) in enumerate(self._around, 1):
            if outer.op_type == "Loop" and outer.domain in STANDARD_DOMAINS:
                skipped = graph.apply("multiply", arguments[0], path_hash(path[:depth]))
                total = graph.apply("add", total, skipped)
        return graph.apply("add", total, path_hash([*path, node]))
