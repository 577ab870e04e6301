"""Edits to a reference's nodes that reach into the bodies of If, Loop and Scan."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.frontend.onnx_order import all_nodes, given_names

# Made-up or disturbed values may keep a loop from ending.
MOST_ITERATIONS = 4096
_PREFIX = "tvmdeploy.verify/iterations/"


def copy_of(original: onnx.NodeProto) -> onnx.NodeProto:
    node = onnx.NodeProto()
    node.CopyFrom(original)
    return node


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def has_loop(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(node.op_type == "Loop" for node in all_nodes(nodes))


def rename_reads(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in bodies_of(node):
        own = given_names(body).union(*(inner.output for inner in body.node))
        outer = {name: new for name, new in names.items() if name not in own}
        for inner in body.node:
            rename_reads(inner, outer)


def with_bounded_loops(
    nodes: Sequence[onnx.NodeProto], weights: Mapping[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """The same, but a loop that passes MOST_ITERATIONS fails, unless that is its stated count."""
    bounded = [copy_of(node) if has_loop([node]) else node for node in nodes]
    loops = [node for node in all_nodes(bounded) if node.op_type == "Loop"]
    counts = constants_of(bounded) | dict(weights) if loops else {}
    for number, loop in enumerate(loops):
        count = counts.get(loop.input[0])
        if count is not None and count.size == 1 and count.item() < np.iinfo(np.int32).max:
            continue
        table, entry = f"{_PREFIX}{number}", f"{_PREFIX}{number}/entry"
        zeros = numpy_helper.from_array(np.zeros(MOST_ITERATIONS, np.uint8))
        for body in bodies_of(loop):
            body.node.append(helper.make_node("Constant", [], [table], value=zeros))
            lookup = [table, body.input[0].name]
            body.node.append(helper.make_node("Gather", lookup, [entry], "a loop does not end"))
    return bounded


def constants_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, np.ndarray]:
    """The values of the Constant nodes, in bodies too."""
    return {
        node.output[0]: numpy_helper.to_array(node.attribute[0].t)
        for node in all_nodes(nodes)
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
