"""Computes the nodes whose inputs are all known at compile time."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tvmdeploy.frontend.onnx_node import OnnxNode
from tvmdeploy.frontend.onnx_order import STANDARD_DOMAINS
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape


def onnx_shape(shape: Shape) -> list[int | str]:
    return [n if isinstance(n, int) else str(n) for n in shape]


def isolate(node: OnnxNode, *, with_shapes: bool, largest_weight: float = -1) -> onnx.ModelProto:
    """A model of this node alone, with inputs named i0, i1, ... and outputs o0, o1, ...

    Constant inputs of up to `largest_weight` elements are given their values.
    """
    proto = onnx.NodeProto(
        op_type=node.op, domain=node.proto.domain, attribute=node.proto.attribute
    )
    proto.input.extend("" if value is None else f"i{i}" for i, value in enumerate(node.inputs))
    proto.output.extend(name and f"o{i}" for i, name in enumerate(node.proto.output))
    inputs = [
        helper.make_tensor_value_info(
            f"i{i}",
            helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)),
            onnx_shape(value.shape) if with_shapes else None,
        )
        for i, value in enumerate(node.inputs)
        if value is not None
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    opsets = [helper.make_opsetid("", node.opset)]
    if proto.domain not in STANDARD_DOMAINS:
        opsets.append(helper.make_opsetid(proto.domain, 1))
    graph = helper.make_graph([proto], "node", inputs, outputs)
    for i, value in enumerate(node.inputs):
        if value is not None and value.data is not None and value.data.size <= largest_weight:
            graph.initializer.append(numpy_helper.from_array(np.asarray(value.data), f"i{i}"))
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)


class Folder:
    """Uses ONNX Runtime, and ONNX's reference implementation for what that cannot run."""

    def __init__(self) -> None:
        self._sessions: dict[bytes, Any] = {}
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads = 1
        self._options.log_severity_level = 4

    def fold(self, node: OnnxNode) -> list[Value | None]:
        model = isolate(node, with_shapes=False)
        feeds = {
            f"i{i}": np.array(value.data, order="C", copy=None)
            for i, value in enumerate(node.inputs)
            if value is not None
        }
        try:
            results = self._session(model).run(None, feeds)
        except Exception as refusal:  # ONNX Runtime's errors share no base class
            results = _run_reference(model, feeds, refusal)
        if not all(isinstance(result, np.ndarray | np.generic) for result in results):
            raise ValueError("its result is not a tensor")
        values = iter(results)
        return [Value.constant(next(values)) if name else None for name in node.proto.output]

    def _session(self, model: onnx.ModelProto) -> Any:
        key = model.SerializeToString()
        if key not in self._sessions:
            providers = ["CPUExecutionProvider"]
            self._sessions[key] = onnxruntime.InferenceSession(key, self._options, providers)
        return self._sessions[key]


def _run_reference(model: onnx.ModelProto, feeds: dict[str, Any], refusal: Exception) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and rarely needed

    try:
        with np.errstate(all="ignore"):
            return list(ReferenceEvaluator(model).run(None, feeds))
    except Exception:
        raise ValueError(f"its constant inputs are not valid: {refusal}") from refusal
