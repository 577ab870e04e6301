"""Chooses the nodes that work on float16 values, and the weights that are stored in 16 bits.

A float16 node has its operands and its result stored as float16; its kernel may compute wider.
A float32 node whose operation has a `weight_dtype` stores only its weight in 16 bits.
"""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tvmdeploy.compiler.analysis.absolute import needing_float32
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Graph, Node, Value

# These functions are safe in float16: they neither magnify an error nor grow much.
_CHEAP_FUNCTIONS = (
    *("add", "subtract", "multiply", "multiply_add", "max", "min", "abs"),
    *("sigmoid", "tanh", "erf", "silu", "quick_gelu", "tanh_gelu", "gelu", "mish"),
)
# The constants of these ONNX operators are exact integers or coefficients, not learnt weights.
_EXACT_OPERATORS = re.compile(
    r".*Integer.*|QLinear.*|QGemm|GatherBlockQuantized|DFT|STFT|Resize|Upsample|GridSample"
)
_MAX_SUMMED_TAPS = 9
# A smaller weight saves too few bytes to be worth rounding.
_MIN_WEIGHT_ELEMENTS = 1024
# The smallest normal number and the largest number of each type.
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (0.0, 2.0**127 * (2 - 2.0**-7))}
_MAX_NAMED_NODES = 5

_log = logging.getLogger(__name__)


def lower_precision(
    graph: Graph, precision: Precision, declared: Mapping[str, str], *, has_half: bool
) -> None:
    """`declared` has the 16-bit types of the model's own nodes, by name. `has_half` says whether
    some processor of the target gains from float16 values."""
    if precision.mixed_precision and not has_half:
        _log.warning(
            "the target has no float16 arithmetic, so --mixed-precision stores the weights as "
            "float16 and computes in float32. It needs ARMv8.2 (-mattr=+fullfp16) or OpenCL"
        )
    refused: dict[str, str] = {}
    for each in graph.family():
        refused |= _lower_graph(each, precision, declared, has_half)
    _warn_of(refused)


def _lower_graph(
    graph: Graph, precision: Precision, declared: Mapping[str, str], has_half: bool
) -> dict[str, str]:
    """Returns the nodes whose weights do not fit a type, with that type."""
    asked = "float16" if precision.mixed_precision else precision.weight_dtype
    products, refused = set(), {}
    exact = needing_float32(graph) if asked or declared else set()
    for node in graph.nodes:
        own = next((declared[name] for name in node.sources if name in declared), None)
        dtype = asked or own
        if not dtype or not isinstance(node.op, ops.Weighted) or node.output.dtype != "float32":
            continue
        if node in exact or any(
            _EXACT_OPERATORS.fullmatch(graph.operators.get(name, "")) for name in node.sources
        ):
            continue
        weight = node.inputs[node.op.weight_input]
        is_large = weight.data is not None and weight.data.size >= _MIN_WEIGHT_ELEMENTS
        wants_half = precision.mixed_precision or (own == "float16" and not asked)
        is_half = has_half and wants_half and isinstance(node.op, ops.Product)
        if not (is_half or is_large) or weight.dtype != "float32":
            continue
        if not all(_fits(value.data, dtype) for value in (node.inputs if is_half else [weight])):
            refused[node.sources[0]] = dtype
        elif is_half:
            products.add(node)
        else:
            node.op = replace(node.op, weight_dtype=dtype)
    if products:
        _retype(graph, _with_cheap_nodes(graph, products, exact))
    return refused


def _data_inputs(node: Node) -> list[Value]:
    return node.inputs[:1] if isinstance(node.op, ops.Take) else node.inputs


def _fits(data: np.ndarray | float | None, dtype: str) -> bool:
    """Whether nothing overflows, and the largest number keeps all the type's digits."""
    if data is None:
        return True
    largest = float(np.max(np.abs(data), where=np.isfinite(data), initial=0))
    low, high = _RANGES[dtype]
    return largest == 0 or low <= largest <= high


def _warn_of(refused: Mapping[str, str]) -> None:
    for dtype in dict.fromkeys(refused.values()):
        names = [repr(name) for name in refused if refused[name] == dtype]
        listed = ", ".join(names[:_MAX_NAMED_NODES])
        if len(names) > _MAX_NAMED_NODES:
            listed += f" and {len(names) - _MAX_NAMED_NODES} more"
        remedy = ". --weight-dtype bfloat16 has the range of float32" * (dtype == "float16")
        _log.warning(
            "keeping %s in float32: the weights are outside the range of %s%s",
            listed,
            dtype,
            remedy,
        )


def _is_cheap(node: Node) -> bool:
    if any(value.dtype != "float32" for value in (*_data_inputs(node), *node.outputs)):
        return False
    if not all(_fits(value.data, "float16") for value in _data_inputs(node)):
        return False
    match node.op:
        case ops.Pool(window, function):
            return function == "max" or math.prod(axis.taps for axis in window) <= _MAX_SUMMED_TAPS
        case ops.Map("divide"):
            divisor = node.inputs[1].data
            return divisor is not None and bool((abs(divisor) >= 1).all())
        case ops.Map("multiply") if node.inputs[0] is node.inputs[1]:
            return False
        case ops.Map():
            return node.op.function in _CHEAP_FUNCTIONS
        case ops.Pad(fill=fill):
            return _fits(fill, "float16")
    return isinstance(node.op, ops.Movement)


def _with_cheap_nodes(graph: Graph, products: set[Node], exact: set[Node]) -> set[Node]:
    """Add the nodes that lie between products, whose results would be rounded in any case."""
    fed = set(products)
    for node in graph.nodes:
        producers = [value.producer for value in _data_inputs(node) if value.data is None]
        if producers and fed.issuperset(producers) and node not in exact and _is_cheap(node):
            fed.add(node)
    chosen = set(products)
    for node in reversed(graph.nodes):
        if node in chosen:
            chosen.update(v.producer for v in node.inputs if v.producer and v.producer in fed)
    return chosen


def _retype(graph: Graph, chosen: set[Node]) -> None:
    """Give each chosen node a float16 result, and a cast of it for its float32 readers."""
    halves: dict[Value, Value] = {}
    nodes = []

    def add_cast(source: Value, result: Value, sources: tuple[str, ...]) -> None:
        result.producer = Node(ops.Cast(), [source], [result], sources)
        nodes.append(result.producer)

    def half_of(value: Value, reader: Node) -> Value:
        if value.dtype != "float32":
            return value
        if value not in halves and value.data is not None:
            halves[value] = Value.constant(value.data, "float16")
        elif value not in halves:
            halves[value] = Value(value.shape, "float16")
            add_cast(value, halves[value], reader.sources)
        return halves[value]

    for node in graph.nodes:
        if node not in chosen:
            nodes.append(node)
            continue
        node.inputs = [half_of(value, node) for value in node.inputs]
        wide = node.output
        halves[wide] = Value(wide.shape, "float16", wide.name, producer=node)
        node.outputs = [halves[wide]]
        nodes.append(node)
        add_cast(node.output, wide, node.sources)
    graph.nodes = nodes
    graph.remove_dead_nodes()
