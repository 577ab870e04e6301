"""One ONNX node as its converter sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tvmdeploy.frontend.blockers import NotConstantError
from tvmdeploy.frontend.size_tensors import Unread, listed_sizes, read_sizes, sizes_of
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Size, fixed


@dataclass(frozen=True)
class OnnxNode:
    proto: onnx.NodeProto
    inputs: list[Value | None]
    attrs: dict[str, Any]
    opset: int

    @property
    def op(self) -> str:
        return self.proto.op_type

    def __getitem__(self, position: int) -> Value:
        value = self.optional(position)
        if value is None:
            raise ValueError(f"its input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def all_inputs(self) -> list[Value]:
        return [self[position] for position in range(len(self.inputs))]

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def attribute(self, name: str) -> Any:
        if name not in self.attrs:
            raise ValueError(f"its attribute {name!r} is missing")
        return self.attrs[name]

    def static(self, position: int, name: str) -> np.ndarray | None:
        """An argument that decides a shape: the attribute of older opsets, or a constant input."""
        if name in self.attrs:
            return np.asarray(self.attrs[name]).reshape(-1)
        value = self.optional(position)
        if value is not None and value.data is None:
            for size in np.ravel(known) if (known := sizes_of(value)) is not None else ():
                fixed(size, f"its {name!r}")
            raise NotConstantError(f"its {name!r}", value)
        return None if value is None or value.data is None else value.data.reshape(-1)

    def ints(self, position: int, name: str, default: Sequence[int] | None = None) -> list[int]:
        found = self.static(position, name)
        if found is not None:
            return [int(number) for number in found]
        if default is None:
            raise ValueError(f"its {name!r} is missing")
        return list(default)

    def sizes(
        self,
        graph: GraphBuilder,
        position: int,
        name: str,
        default: Sequence[Size] | None = None,
        *,
        low: int = 0,
    ) -> list[Size]:
        """Like `ints`, but they may be open. One that is read from data has to be `low` or more."""
        value = self._computed(position, name)
        return read_sizes(graph, value, low) if value else self._known(position, name, default)

    def listed(
        self, graph: GraphBuilder, position: int, name: str, default: Sequence[Size] | None = None
    ) -> Sequence[Size | Unread]:
        """Like `sizes`, but leaves it to the caller to read those that the data decide."""
        value = self._computed(position, name)
        return listed_sizes(graph, value) if value else self._known(position, name, default)

    def _computed(self, position: int, name: str) -> Value | None:
        value = self.optional(position)
        return value if name not in self.attrs and value and value.data is None else None

    def _known(self, position: int, name: str, default: Sequence[Size] | None) -> list[Size]:
        if default is not None and self.static(position, name) is None:
            return list(default)
        return list(self.ints(position, name))

    def axis(self, default: int, rank: int | None = None) -> int:
        return normalize_axis(self.attrs.get("axis", default), rank or self[0].rank)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


Converter = Callable[[GraphBuilder, OnnxNode], Value | Sequence[Value | None]]
