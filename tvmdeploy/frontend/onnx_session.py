"""Runs a model of any size on ONNX Runtime, as it is in memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_file import external_file, read_tensor
from tvmdeploy.frontend.onnx_order import all_nodes
from tvmdeploy.frontend.source import ModelSource

# Weights from this size on are handed over as arrays, since a message holds at most 2 GB.
_LARGE_ELEMENTS = 1 << 16
_PLAIN_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.UINT8)
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate memory")


class OnnxSession:
    def __init__(
        self, source: ModelSource, outputs: Sequence[str] | None = None, threads: int = 0
    ) -> None:
        """`outputs` may name any tensors of the main graph."""
        self._origin = source.origin
        own = [info.name for info in source.proto.graph.output]
        self._outputs = list(dict.fromkeys(own if outputs is None else outputs))
        options = onnxruntime.SessionOptions()
        # Its rewrites change the results of quantized and half-precision models.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model, arrays = _without_large_weights(source, self._outputs)
        if folder := _relocate(model, source.file, arrays):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, folder)
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        if values:
            options.add_external_initializers(list(arrays), values)
        with self._explained():
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        self._inputs = {each.name for each in self._session.get_inputs()}

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Arrays that the model has no input for are ignored."""
        feeds = {name: array for name, array in inputs.items() if name in self._inputs}
        with self._explained():
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            reason = " ".join(str(error).split())[:400].rstrip(".")
            if any(sign in reason for sign in _OUT_OF_MEMORY):
                raise MemoryError(reason) from error
            raise InputError(f"ONNX Runtime cannot run {self._origin}: {reason}.") from error


def _without_large_weights(
    source: ModelSource, outputs: Sequence[str]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    proto, graph = source.proto, source.proto.graph
    model = onnx.ModelProto(ir_version=proto.ir_version, opset_import=proto.opset_import)
    model.functions.extend(proto.functions)
    model.graph.name = graph.name or "model"
    model.graph.node.extend(graph.node)
    model.graph.input.extend(graph.input)
    model.graph.sparse_initializer.extend(graph.sparse_initializer)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    arrays = {}
    for tensor in graph.initializer:
        is_large = np.prod(tensor.dims) >= _LARGE_ELEMENTS and tensor.data_type in _PLAIN_TYPES
        if not is_large or tensor.data_location == tensor.EXTERNAL:
            model.graph.initializer.append(tensor)
            continue
        arrays[tensor.name] = read_tensor(tensor, source.file)
        stub = model.graph.initializer.add(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type
        )
        stub.data_location = tensor.EXTERNAL
        stub.external_data.add(key="location", value="memory")
    return model, arrays


def _relocate(model: onnx.ModelProto, file: Path, given: Mapping[str, np.ndarray]) -> str | None:
    """The folder of the external data, after any links: ONNX Runtime follows none out of it."""
    tensors = [each for each in model.graph.initializer if each.name not in given]
    for attribute in (each for node in all_nodes(model.graph.node) for each in node.attribute):
        tensors += [attribute.t, *attribute.g.initializer]
    entries = [entry for each in tensors for entry in each.external_data if entry.key == "location"]
    try:
        files = {name: external_file(name, file) for name in {entry.value for entry in entries}}
    except ValueError as error:
        raise InputError(f"cannot read the weights of {file}: {error}.") from error
    if not files:
        return None
    folder = os.path.commonpath([each.parent for each in files.values()])
    for entry in entries:
        entry.value = str(files[entry.value].relative_to(folder))
    return folder
