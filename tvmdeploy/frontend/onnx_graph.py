"""Imports a model as a graph, or lists everything that blocks it."""

from collections import ChainMap

from tvmdeploy.frontend.onnx_walk import Scope, Walk
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.graph.ir import Graph, Value
from tvmdeploy.isolation import one_child


@one_child()
def import_model(source: ModelSource) -> Graph:
    model = source.proto
    inputs = source.inputs()
    walk = Walk(model, source.file, inputs)
    # An empty input is fully known, like every other empty tensor.
    scope: Scope = ChainMap(
        {name: v if v.size else walk.builder.empty(v.shape, v.dtype) for name, v in inputs.items()}
    )
    walk.import_main_graph(scope)
    walk.check_outputs(scope)
    walk.raise_if_blocked(source.origin, scope)
    outputs = {info.name: value for info in model.graph.output if (value := scope[info.name])}
    scales = source.scales.document() if source.scales else {}
    nodes, checks = walk.builder.nodes, list(walk.builder.checks.values())
    return Graph(inputs, outputs, nodes, walk.operators, dict(source.frozen), scales, checks)
