"""An ONNX graph made ready to be walked, once or at every step of a loop."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import onnx

from tvmdeploy.frontend.onnx_file import read_sparse_tensor, read_tensor
from tvmdeploy.frontend.onnx_order import given_names, names_read, needed_nodes
from tvmdeploy.graph.ir import Value


@dataclass
class Step:
    proto: onnx.NodeProto
    reads: list[str]
    name: str = ""
    # What it last read and gave. What a loop does not change is then computed, and stored, once.
    last: tuple[list[Value | None], list[Value | None]] | None = None


class Body:
    def __init__(self, graph: onnx.GraphProto, outer: Container[str], path: Path) -> None:
        self.graph = graph  # held, so that its id stays its own
        self.passes = 0
        own = given_names(graph)
        nodes = needed_nodes(graph, lambda name: name in own or name in outer, path)
        self.steps = [Step(node, list(names_read(node))) for node in nodes]
        used = {name for step in self.steps for name in step.reads}
        used.update(info.name for info in graph.output)
        self.weights: dict[str, Value | None] = {
            tensor.name: Value.constant(read_tensor(tensor, path))
            for tensor in graph.initializer
            if tensor.name in used
        }
        for sparse in graph.sparse_initializer:
            if sparse.values.name in used:
                self.weights[sparse.values.name] = Value.constant(read_sparse_tensor(sparse, path))
