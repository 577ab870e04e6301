"""The precision of each of the model's nodes, for the placement report."""

from collections import defaultdict
from collections.abc import Sequence

from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import FLOAT_DTYPES, Graph, Node, function_of

_CONVERSIONS = ("cast", "bit_cast")


def node_precisions(graph: Graph) -> dict[str, dict[str, str]]:
    """For each model node that runs: its `precision`, and its `weights` type if that differs."""
    parts: dict[str, list[Node]] = defaultdict(list)
    for node in (node for each in graph.family() for node in each.nodes):
        for source in node.sources:
            parts[source].append(node)
    found = {}
    for name, nodes in parts.items():
        found[name] = {"precision": _precision(nodes)}
        stored = next(filter(None, map(_weight_dtype, nodes)), None)
        if graph.operators.get(name) == "GatherBlockQuantized":
            stored = _masked_type(nodes)
        if stored not in (None, found[name]["precision"]):
            found[name]["weights"] = str(stored)
    return found


def _precision(nodes: Sequence[Node]) -> str:
    for node in nodes:
        if isinstance(node.op, ops.IntegerProduct | ops.IntegerLstm):
            return "int8"  # even if the bytes were widened, to subtract their zero point
        if isinstance(node.op, ops.BlockMatmul):
            return "int8" if node.op.rounds_input else "float32"
        if isinstance(node.op, ops.Product):
            return node.inputs[0].dtype
    working = [node for node in nodes if function_of(node) not in _CONVERSIONS] or nodes
    dtypes = [value.dtype for node in working for value in (*node.inputs, *node.outputs)]
    floats = (dtype for dtype in reversed(FLOAT_DTYPES) if dtype in dtypes)
    return next(floats, _unsigned_as_int8(working[-1].output.dtype))


def _weight_dtype(node: Node) -> str | None:
    if isinstance(node.op, ops.BlockMatmul):
        return f"int{node.op.bits}"
    if not isinstance(node.op, ops.Weighted):
        return None
    weight = node.inputs[node.op.weight_input]
    is_table = isinstance(node.op, ops.Take) and weight.data is not None and weight.rank > 1
    return node.op.weight_dtype or (_unsigned_as_int8(weight.dtype) if is_table else None)


def _masked_type(nodes: Sequence[Node]) -> str | None:
    """That of the levels which a look-up takes out of packed words."""
    masks = (node.inputs[1].scalar for node in nodes if function_of(node) == "bitwise_and")
    return next((f"int{mask.bit_length()}" for mask in masks if mask), None)


def _unsigned_as_int8(dtype: str) -> str:
    """Report all bytes as int8, since their signedness depends on the target."""
    return "int8" if dtype == "uint8" else dtype
