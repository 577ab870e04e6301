"""Walks a model until its inputs' sizes are as narrow as its nodes make them."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

import onnx

from tvmdeploy.frontend.converters.shapes import UNSQUEEZED
from tvmdeploy.frontend.dimension_roles import Role, Roles
from tvmdeploy.frontend.narrowing import merged_symbols, narrowed_symbols
from tvmdeploy.frontend.onnx_inputs import named_shapes
from tvmdeploy.frontend.onnx_order import weight_names
from tvmdeploy.frontend.onnx_walk import Scope, Walk
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import OpenSize, Size, Symbol, substitute, symbols_in

_MOST_WALKS = 4


def walk_model(
    model: onnx.ModelProto, file: Path, inputs: dict[str, Value]
) -> tuple[dict[str, Value], Walk, Scope]:
    """The narrowed inputs, and the last walk. An input that is left out counts as blocked."""
    weights: dict[str, Value] = {}
    walk, scope = _walk(model, file, inputs, weights)
    for _ in range(_MOST_WALKS - 1):
        narrower = _narrowed_inputs(model.graph, inputs, walk)
        if all(narrower[name].shape == value.shape for name, value in inputs.items()):
            break
        was_complete, inputs = not walk.blockers, narrower
        del walk, scope  # and the constants that it folded
        walk, scope = _walk(model, file, inputs, weights)
        if was_complete:
            break
    return inputs, walk, scope


def _walk(
    model: onnx.ModelProto, file: Path, inputs: Mapping[str, Value], weights: dict[str, Value]
) -> tuple[Walk, Scope]:
    walk, stored = Walk(model, file, inputs, weights), weight_names(model.graph)
    scope: Scope = ChainMap({i.name: None for i in model.graph.input if i.name not in stored})
    # An empty input is fully known, like every other empty tensor.
    scope.update(
        {name: v if v.size else walk.builder.empty(v.shape, v.dtype) for name, v in inputs.items()}
    )
    walk.import_main_graph(scope)
    walk.check_outputs(scope)
    return walk, scope


def _narrowed_inputs(
    graph: onnx.GraphProto, inputs: Mapping[str, Value], walk: Walk
) -> dict[str, Value]:
    shapes = [value.shape for value in inputs.values()]
    if not (symbols := _symbols(shapes)):
        return dict(inputs)
    # A merged dimension keeps a name that the model gave, if it has one.
    declared = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}
    symbols.sort(key=lambda s: s.name not in declared)
    merged = merged_symbols(symbols, walk.builder.checks.values())
    if walk.blockers:  # perhaps for an axis that the model expects to be squeezed away
        for symbol in (s for s in symbols if s.typical == 1):
            if walk.builder.memo.get((UNSQUEEZED, symbol.size)):
                merged[symbol.name] = 1
    shapes, checks = substitute((shapes, list(walk.builder.checks.values())), merged)
    usable = onnx.GraphProto(input=[info for info in graph.input if info.name in inputs])
    named = named_shapes(usable, {name: [None] * value.rank for name, value in inputs.items()})
    symbols, roles = _symbols(shapes), Roles(graph, named)
    dimensions = {n for node in walk.builder.nodes for v in node.outputs for n in v.shape}
    used = substitute(list(dimensions), merged)
    lengths = {
        symbol.name: [n for n in used if symbols_in(n) == {symbol}]
        for symbol in symbols
        if roles.role(symbol.name) is Role.LENGTH
    }
    shapes = substitute(shapes, narrowed_symbols(symbols, checks, lengths))
    pairs = zip(inputs.items(), shapes, strict=True)
    return {name: Value(shape, value.dtype, name) for (name, value), shape in pairs}


def _symbols(shapes: list[tuple[Size, ...]]) -> list[Symbol]:
    found = (n.symbol for shape in shapes for n in shape if isinstance(n, OpenSize))
    return list(dict.fromkeys(filter(None, found)))
