"""What the control-flow operators ask of the walk, and how they read conditions and counts."""

from collections.abc import Sequence
from typing import Protocol

import onnx

from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import DTYPES, Value
from tvmdeploy.sizes import Size, maximum


class BlockedInsideError(Exception):
    """A node of a subgraph is blocked, and has been reported under its own name."""


class Subgraphs(Protocol):
    def run(self, body: onnx.GraphProto, arguments: Sequence[Value]) -> list[Value]:
        """Add one pass through `body` to the graph."""

    def attempt(self, body: onnx.GraphProto) -> list[Value] | None:
        """The same, but None if anything in it is blocked, which is then not reported."""

    def has_room(self, body: onnx.GraphProto, passes: int) -> bool:
        """Whether so many more passes are few enough to unroll."""

    def readers(self, name: str) -> list[onnx.NodeProto]:
        """The model's nodes that read a tensor of this name."""


def require_single(value: Value, role: str) -> None:
    if value.dtype not in DTYPES or (isinstance(value.size, int) and value.size != 1):
        raise ValueError(f"{role} is not a single number")


def as_size(graph: GraphBuilder, value: Value, role: str) -> Size:
    """A count, which is never negative, or a truth value as 0 or 1."""
    require_single(value, role)
    if (known := value.as_sizes) is not None:
        return maximum(known.item(), 0)
    if value.dtype == "bool":
        return graph.read_size(value, 0, 1)
    return graph.read_size(graph.apply("max", value, 0))
