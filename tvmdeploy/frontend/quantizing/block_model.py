"""Rewrites a model's products as MatMulNBits, and its tables as GatherBlockQuantized."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_order import all_nodes, given_names, names_read, needed_nodes
from tvmdeploy.frontend.quantizing.block_rounding import BLOCK, Blocks, round_blocks
from tvmdeploy.frontend.quantizing.block_selection import Matrix, Source, Use, find_matrices
from tvmdeploy.frontend.quantizing.draft import attribute

_MICROSOFT = "com.microsoft"
_BYTE_ACTIVATIONS = 4  # an accuracy_level


def matrices_of(*sources: Source) -> list[Matrix]:
    if not (matrices := find_matrices(sources)):
        raise InputError(
            f"{sources[0].origin} has nothing to quantize in blocks: no matrix product or "
            f"embedding table with rows of {BLOCK} or more float weights. Leave out --quantize, "
            "or for convolutions use --quantize int8 with --calibration."
        )
    return matrices


def quantize_blocks(source: Source, bits: int) -> onnx.ModelProto:
    """From the weights alone."""
    blocks = {matrix: round_blocks(matrix[0].read(), bits) for matrix in matrices_of(source)}
    return with_blocks(source, blocks)


def with_blocks(source: Source, blocks: Mapping[Matrix, Blocks]) -> onnx.ModelProto:
    """The model's tensors and nodes keep their names. Uses in other models are ignored."""
    old = source.proto
    proto = onnx.ModelProto(ir_version=max(old.ir_version, 4), opset_import=old.opset_import)
    if all(opset.domain != _MICROSOFT for opset in old.opset_import):
        proto.opset_import.add(domain=_MICROSOFT, version=1)
    proto.functions.extend(old.functions)
    writer, replaced = _Writer(old.graph, proto.graph), {}
    for matrix, rounded in blocks.items():
        for use in (each for each in matrix if each.source is source):
            write = writer.look_up if use.is_table else writer.product
            replaced[use.node.output[0]] = write(use, rounded)
    nodes = [
        new for node in old.graph.node for new in replaced.get(next(iter(node.output), ""), [node])
    ]
    known = given_names(old.graph) | given_names(proto.graph)
    whole = onnx.GraphProto(node=nodes, output=old.graph.output)
    graph = proto.graph
    graph.name = old.graph.name
    graph.node.extend(needed_nodes(whole, known.__contains__, source.origin))
    graph.output.extend(old.graph.output)
    read = {name for node in graph.node for name in names_read(node)}
    read.update(info.name for info in graph.output)
    gone = {tensor.name for tensor in old.graph.initializer} - read
    graph.input.extend(info for info in old.graph.input if info.name not in gone)
    graph.initializer.extend(each for each in old.graph.initializer if each.name in read)
    graph.sparse_initializer.extend(old.graph.sparse_initializer)
    return proto


class _Writer:
    """Makes the nodes that replace a use, and adds their weights to the new graph."""

    def __init__(self, old: onnx.GraphProto, new: onnx.GraphProto) -> None:
        self._graph = new
        self._taken = given_names(old)
        for node in all_nodes(old.node):
            self._taken.update((node.name, *node.output))
        self._stored: dict[tuple[int, str], str] = {}

    def product(self, use: Use, blocks: Blocks) -> list[onnx.NodeProto]:
        node, (inputs, outputs), nodes = use.node, use.shape, list[onnx.NodeProto]()
        x = node.input[0]
        if attribute(node, "transA", 0):
            x = self._add(nodes, use, "Transpose", x)
        weights = self._codes(use, blocks), self._scales(use, blocks)
        sizes = {"K": inputs, "N": outputs, "bits": blocks.bits, "block_size": BLOCK}
        options = {"domain": _MICROSOFT, "accuracy_level": _BYTE_ACTIVATIONS, **sizes}
        y = self._add(nodes, use, "MatMulNBits", x, *weights, **options)
        nodes[-1].name = node.name
        y = self._scaled(nodes, use, y, attribute(node, "alpha", 1.0))
        if any(node.input[2:]):
            bias = self._scaled(nodes, use, node.input[2], attribute(node, "beta", 1.0))
            self._add(nodes, use, "Add", y, bias)
        nodes[-1].output[0] = node.output[0]
        return nodes

    def look_up(self, use: Use, blocks: Blocks) -> list[onnx.NodeProto]:
        (width, rows), nodes = use.shape, list[onnx.NodeProto]()
        length = width * blocks.bits // 8
        if width % BLOCK:  # a table's last block is not padded
            table = self._weight(use, "table", blocks.codes.reshape(rows, -1)[:, :length])
        else:  # a view, so that a product shares the weights
            shape = self._weight(use, "shape", np.array([rows, length], np.int64))
            table = self._add(nodes, use, "Reshape", self._codes(use, blocks), shape)
        options = {"bits": blocks.bits, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        inputs = [table, use.node.input[1], self._scales(use, blocks)]
        gather = helper.make_node(
            "GatherBlockQuantized", inputs, use.node.output, use.node.name, None, _MICROSOFT
        )
        gather.attribute.extend(helper.make_attribute(*pair) for pair in options.items())
        return [*nodes, gather]

    def _scaled(self, nodes: list[onnx.NodeProto], use: Use, x: str, factor: float) -> str:
        if factor == 1:
            return x
        weight = self._weight(use, "factor", np.array(factor, use.dtype))
        return self._add(nodes, use, "Mul", x, weight)

    def _add(
        self, nodes: list[onnx.NodeProto], use: Use, op: str, *inputs: str, **attributes: Any
    ) -> str:
        name = self._name(f"{use.node.name or use.node.output[0]}_{op}")
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _codes(self, use: Use, blocks: Blocks) -> str:
        if (key := (id(blocks), "codes")) not in self._stored:
            self._stored[key] = self._weight(use, f"Q{blocks.bits}", blocks.codes)
        return self._stored[key]

    def _scales(self, use: Use, blocks: Blocks) -> str:
        if (key := (id(blocks), use.dtype)) not in self._stored:
            self._stored[key] = self._weight(use, "scales", blocks.scales.astype(use.dtype))
        return self._stored[key]

    def _weight(self, use: Use, suffix: str, array: np.ndarray) -> str:
        name = self._name(f"{use.tensor.name or use.node.output[0]}_{suffix}")
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted
