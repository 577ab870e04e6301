"""Imports a model as a graph, or lists everything that blocks it."""

from collections import ChainMap
from collections.abc import Mapping

from tvmdeploy.frontend.converters.shapes import UNSQUEEZED
from tvmdeploy.frontend.dimension_roles import Role, Roles
from tvmdeploy.frontend.narrowing import merged_symbols, narrowed_symbols
from tvmdeploy.frontend.onnx_inputs import named_shapes
from tvmdeploy.frontend.onnx_walk import Scope, Walk
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.graph.ir import Graph, Value
from tvmdeploy.isolation import one_child
from tvmdeploy.sizes import OpenSize, Size, Symbol, substitute, symbols_in

_MOST_WALKS = 4


@one_child()
def import_model(source: ModelSource) -> Graph:
    """A walk may show that the inputs' sizes are narrower than declared. Then it is repeated."""
    inputs = source.inputs()
    weights: dict[str, Value] = {}
    walk, scope = _walk(source, inputs, weights)
    for _ in range(_MOST_WALKS - 1):
        narrower = _narrowed_inputs(source, inputs, walk)
        if all(narrower[name].shape == value.shape for name, value in inputs.items()):
            break
        was_complete, inputs = not walk.blockers, narrower
        del walk, scope  # and the constants that it folded
        walk, scope = _walk(source, inputs, weights)
        if was_complete:
            break
    walk.raise_if_blocked(source.origin, scope)
    outputs = {i.name: value for i in source.proto.graph.output if (value := scope[i.name])}
    scales = source.scales.document() if source.scales else {}
    nodes, checks = walk.builder.nodes, list(walk.builder.checks.values())
    return Graph(inputs, outputs, nodes, walk.operators, dict(source.frozen), scales, checks)


def _walk(
    source: ModelSource, inputs: Mapping[str, Value], weights: dict[str, Value]
) -> tuple[Walk, Scope]:
    walk = Walk(source.proto, source.file, inputs, weights)
    # An empty input is fully known, like every other empty tensor.
    scope: Scope = ChainMap(
        {name: v if v.size else walk.builder.empty(v.shape, v.dtype) for name, v in inputs.items()}
    )
    walk.import_main_graph(scope)
    walk.check_outputs(scope)
    return walk, scope


def _narrowed_inputs(
    source: ModelSource, inputs: Mapping[str, Value], walk: Walk
) -> dict[str, Value]:
    shapes = [value.shape for value in inputs.values()]
    if not (symbols := _symbols(shapes)):
        return dict(inputs)
    graph = source.proto.graph
    # A merged dimension keeps a name that the user or the model gave, if it has one.
    declared = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}
    symbols.sort(key=lambda s: (s.name not in source.typical_sizes, s.name not in declared))
    merged = merged_symbols(symbols, walk.builder.checks.values())
    if walk.blockers:  # perhaps for an axis that the model expects to be squeezed away
        for symbol in (s for s in symbols if s.typical == 1):
            if walk.builder.memo.get((UNSQUEEZED, symbol.size)):
                merged[symbol.name] = 1
    shapes, checks = substitute((shapes, list(walk.builder.checks.values())), merged)
    symbols, roles = _symbols(shapes), Roles(graph, named_shapes(graph, source.input_shapes))
    dimensions = {n for node in walk.builder.nodes for v in node.outputs for n in v.shape}
    used = substitute(list(dimensions), merged)
    lengths = {
        symbol.name: [n for n in used if symbols_in(n) == {symbol}]
        for symbol in symbols
        if roles.role(symbol.name) is Role.LENGTH
    }
    shapes = substitute(shapes, narrowed_symbols(symbols, checks, lengths, source.typical_sizes))
    pairs = zip(inputs.items(), shapes, strict=True)
    return {name: Value(shape, value.dtype, name) for (name, value), shape in pairs}


def _symbols(shapes: list[tuple[Size, ...]]) -> list[Symbol]:
    found = (n.symbol for shape in shapes for n in shape if isinstance(n, OpenSize))
    return list(dict.fromkeys(filter(None, found)))
