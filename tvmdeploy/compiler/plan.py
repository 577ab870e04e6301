"""Writes the calls and their memory plan in the form of mod.json (docs/formats.md)."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmdeploy.compiler.memory import plan_memory
from tvmdeploy.compiler.steps import Call, Program
from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.graph.ir import Shape

_CPU = 1
_ARENA = 0

_Reference = list[int]  # node, output, version


class Plan:
    def __init__(self, program: Program, calls: Sequence[Call], symbols: Sequence[str]) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self.kernels: list[dict[str, Any]] = []
        self._nodes: list[dict[str, Any]] = []
        self._first_tensors = [0]
        self._tensors: list[tuple[str, Shape, int, int]] = []
        self._written: dict[Block, list[tuple[Region, _Reference]]] = defaultdict(list)
        self._equal_weights: dict[tuple[str, Shape, int], list[Block]] = defaultdict(list)

        external = [*program.inputs.values(), *(block for block, _ in program.outputs.values())]
        self._places = {b: (_ARENA, at) for b, at in plan_memory(calls, set(external)).items()}
        self._places |= {block: (_ARENA + 1 + i, 0) for i, block in enumerate(external)}
        self._storages = 1 + len(external)
        self._weight_prefix = "p"
        while any(name.startswith(self._weight_prefix) for name in program.inputs):
            self._weight_prefix = "_" + self._weight_prefix

        for name, block in program.inputs.items():
            self._add_node(name, None, [], [block.whole])
        for call, symbol in zip(calls, symbols, strict=True):
            inputs = [self._read(region) for region in call.reads]
            node = len(self._nodes)
            self._add_node(f"{call.label}_{len(self.kernels)}", symbol, inputs, call.writes)
            self.kernels.append(
                {
                    "node": node,
                    "template": call.label,
                    "sources": list(call.sources),
                    "flops": call.flops,
                }
            )
        self._heads = [self._read(block.whole, shape) for block, shape in program.outputs.values()]

    def graph(self) -> dict[str, Any]:
        dtypes, shapes, storages, offsets = (
            list(column) for column in zip(*self._tensors, strict=True)
        )
        return {
            "nodes": self._nodes,
            "arg_nodes": [i for i, node in enumerate(self._nodes) if node["op"] == "null"],
            "heads": self._heads,
            "node_row_ptr": self._first_tensors,
            "attrs": {
                "dltype": ["list_str", dtypes],
                "shape": ["list_shape", [list(shape) for shape in shapes]],
                "storage_id": ["list_int", storages],
                "storage_offset": ["list_int", offsets],
                "device_index": ["list_int", [_CPU] * len(dtypes)],
            },
        }

    def _add_node(
        self,
        name: str,
        function: str | None,
        inputs: list[_Reference],
        outputs: Sequence[Region],
        shape: Shape | None = None,
    ) -> _Reference:
        node: dict[str, Any] = {"op": "null", "name": name, "inputs": inputs}
        if function is not None:
            counts = {"num_inputs": str(len(inputs)), "num_outputs": str(len(outputs))}
            node |= {
                "op": "tvm_op",
                "attrs": {"func_name": function, **counts, "flatten_data": "0"},
            }
        for position, region in enumerate(outputs):
            block = region.block
            storage, offset = self._places[block]
            own = block.shape if region == block.whole else (region.count,)
            place = offset + region.start * block.item_bytes
            self._tensors.append((block.dtype, own if shape is None else shape, storage, place))
            if function != "__nop":
                self._written[block].append((region, [len(self._nodes), position, 0]))
        self._nodes.append(node)
        self._first_tensors.append(len(self._tensors))
        return [len(self._nodes) - 1, 0, 0]

    def _read(self, region: Region, shape: Shape | None = None) -> _Reference:
        """The tensor that covers `region`: as it was written, or else through a view."""
        if region.block.data is not None:
            region = Region(
                self._weight(region.block, region.block.data), region.start, region.count
            )
        writes = self._written[region.block]
        if [written for written, _ in writes] == [region] and shape in (None, region.block.shape):
            return writes[0][1]
        sources = [reference for _, reference in writes]
        return self._add_node(f"view_{len(self._nodes)}", "__nop", sources, [region], shape)

    def _weight(self, block: Block, data: np.ndarray) -> Block:
        """The stored block with this content. Weights are stored in the order of first use."""
        content = data.reshape(-1).view(np.uint8)
        candidates = self._equal_weights[block.dtype, block.shape, zlib.crc32(content.data)]
        for stored in candidates:
            assert stored.data is not None
            if np.array_equal(stored.data.reshape(-1).view(np.uint8), content):
                return stored
        candidates.append(block)
        name = f"{self._weight_prefix}{len(self.weights)}"
        self.weights[name] = data
        self._places[block] = (self._storages, 0)
        self._storages += 1
        self._add_node(name, None, [], [block.whole])
        return block
