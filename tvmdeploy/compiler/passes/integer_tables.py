"""Replaces element-wise operators between two 8-bit tensors with a table of their 256 results."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmdeploy.compiler.passes.integer_products import BYTE_DTYPES
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value, function_of, merge_sources
from tvmdeploy.graph.quantized import compacted

_MAX_NODES = 64
_LINEAR = ("add", "subtract", "multiply", "max", "min")


def _in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(each.astype(np.float64) for each in operands))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "abs")},
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "round")},
    **{name: getattr(np, name) for name in ("equal", "less", "less_equal")},
    **{name: getattr(np, f"logical_{name}") for name in ("and", "or", "not")},
    **{name: _in_double(getattr(np, name)) for name in ("exp", "expm1", "log", "log1p")},
    **{name: _in_double(getattr(np, name)) for name in ("tanh", "sin", "cos")},
    "max": np.maximum,
    "min": np.minimum,
    "select": np.where,
    "cast": lambda x: x,
    "pow": _in_double(np.power),
    "erf": _in_double(np.vectorize(math.erf)),
    "sigmoid": _in_double(lambda x: 1 / (1 + np.exp(-x))),
}


def tabulate(graph: Graph) -> None:
    readers, places = graph.readers(), {node: at for at, node in enumerate(graph.nodes)}
    covered: set[Node] = set()
    for node in reversed(graph.nodes):
        if not isinstance(node.op, ops.Quantize) or node in covered:
            continue
        chain = _longest_chain(node, readers, places)
        if not chain or _is_linear(chain) or (entries := _entries(chain)) is None:
            continue
        node.op, node.inputs = ops.Table(entries.tobytes()), chain[0].inputs[:1]
        node.sources = merge_sources(*(each.sources for each in chain))
        covered.update(chain)
    graph.remove_dead_nodes()


def _longest_chain(
    last: Node, readers: Mapping[Value, Sequence[Node | None]], places: Mapping[Node, int]
) -> list[Node]:
    """The nodes, in order, that compute `last` from the one 8-bit tensor that the first reads.

    It goes back past bytes only if nothing that follows them has to be stored anyway.
    """
    found: list[Node] = []
    nodes: list[Node] = []
    pending, is_shared = {last.output}, False
    while len(nodes) < _MAX_NODES:
        value = max(pending, key=lambda each: places[each.producer] if each.producer else -1)
        is_shared |= bool(nodes) and any(reader not in nodes for reader in readers[value])
        if nodes and len(pending) == 1 and value.dtype in BYTE_DTYPES:
            found = nodes[::-1]
            if is_shared:
                break
        if value.producer is None or not _is_tabular(value.producer):
            break
        nodes.append(value.producer)
        pending = {*pending, *(each for each in value.producer.inputs if each.data is None)}
        pending.remove(value)
    return found


def _is_tabular(node: Node) -> bool:
    """Whether each element of its result is the same known function of the operands'."""
    output, tensors = node.output, [each for each in node.inputs if each.data is None]
    match node.op:
        case ops.Quantize():
            is_known = output.dtype in BYTE_DTYPES and tensors == node.inputs[:1]
        case ops.Dequantize():
            is_known = len(node.inputs) == 3 and tensors == node.inputs[:1]
            is_known &= node.inputs[0].dtype in BYTE_DTYPES
        case _:
            dtypes = {each.dtype for each in (*node.inputs, output)}
            is_known = function_of(node) in _FUNCTIONS and dtypes <= {"float32", "bool"}
    constants = (each.data for each in node.inputs if each.data is not None)
    is_even = bool(tensors) and all(each.shape == output.shape for each in tensors)
    return is_known and is_even and all(compacted(each).size == 1 for each in constants)


def _is_linear(chain: Sequence[Node]) -> bool:
    """Whether it is one requantisation, for which arithmetic is quicker."""
    return all(
        function_of(node) in _LINEAR and sum(each.data is None for each in node.inputs) == 1
        for node in chain[1:-1]
    )


def _entries(chain: Sequence[Node]) -> np.ndarray | None:
    """As ONNX defines each node, in float32. None if a NaN is quantized, which it leaves open."""
    source = chain[0].inputs[0]
    known = {source: np.arange(256, dtype=np.uint8).view(source.dtype)}
    with np.errstate(all="ignore"):
        for node in chain:
            operands = [known[v] if v.data is None else v.data.flat[0] for v in node.inputs]
            if isinstance(node.op, ops.Quantize):
                x, zero, scale = operands
                limits = np.iinfo(zero.dtype)
                result = np.clip(np.round(x / scale) + np.float32(zero), limits.min, limits.max)
                if np.isnan(result).any():
                    return None
            elif isinstance(node.op, ops.Dequantize):
                x, zero, scale = operands
                result = (x.astype(np.float32) - np.float32(zero)) * scale
            else:
                result = _FUNCTIONS[function_of(node) or ""](*operands)
            known[node.output] = result.astype(node.output.dtype)
    return known[chain[-1].output]
