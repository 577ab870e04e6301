"""Imports a model as a graph, or lists everything that blocks it."""

from tvmdeploy.frontend.repeated_walk import walk_model
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.graph.ir import Graph
from tvmdeploy.isolation import one_child


@one_child()
def import_model(source: ModelSource) -> Graph:
    inputs, walk, scope = walk_model(source.proto, source.file, source.inputs())
    walk.raise_if_blocked(source.origin, scope)
    outputs = {i.name: value for i in source.proto.graph.output if (value := scope[i.name])}
    record = source.quantization()
    nodes, checks = walk.builder.nodes, list(walk.builder.checks.values())
    return Graph(inputs, outputs, nodes, walk.operators, dict(source.frozen), record, checks)
