"""Each runtime at its fastest float32 settings, behind one interface.

On every side a run takes numpy arrays, and ends when the outputs can be read as numpy arrays.
Calling a runtime's function imports it, and gives its version and the function that loads a model.
"""

import importlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

OURS, TUNED = "tvmdeploy", "tvmdeploy tuned"
ONNX_RUNTIME, OPENVINO, MNN, LITERT = PEERS = ("ONNX Runtime", "OpenVINO", "MNN", "LiteRT")

Feeds = dict[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]
Load = Callable[..., Run]

# On several threads, each of these helps some models and slows others, so both ways are timed.
ALTERNATIVES: dict[str, dict[str, Any]] = {
    ONNX_RUNTIME: {"session.dynamic_block_base": "4"},
    MNN: {"rearrange": True},
}


def flag_of(peer: str) -> str:
    """Its value for --peers."""
    return peer.lower().replace(" ", "")


def _tvmdeploy() -> tuple[str, Load]:
    from tvmdeploy import Session, __version__

    def load(path: str, feeds: Feeds, outputs: list[str], threads: int, **extra: Any) -> Run:
        session = Session(path, threads=threads, **extra)
        return lambda: session.run(outputs, feeds)

    return __version__, load


def _onnx_runtime() -> tuple[str, Load]:
    import onnxruntime

    def load(path: str, feeds: Feeds, outputs: list[str], threads: int, **extra: Any) -> Run:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        for key, value in extra.items():
            options.add_session_config_entry(key, value)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        results: list[np.ndarray] = []

        def run() -> Sequence[np.ndarray]:
            if results:
                session.run_with_iobinding(binding)
                return results
            results.extend(session.run(outputs, feeds))
            for name, array in zip(outputs, results, strict=True):
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            return results

        return run

    return onnxruntime.__version__, load


def _openvino() -> tuple[str, Load]:
    # OpenVINO's converter reports usage as soon as it is imported.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    openvino: Any = importlib.import_module("openvino")

    def load(path: str, feeds: Feeds, outputs: list[str], threads: int, **extra: Any) -> Run:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": threads,
            # The default is bfloat16 on a CPU that has it.
            "INFERENCE_PRECISION_HINT": "f32",
            # Pinning gains nothing on an idle machine, and loses on a shared one.
            "ENABLE_CPU_PINNING": False,
        }
        compiled = openvino.Core().compile_model(path, "CPU", settings | extra)
        request = compiled.create_infer_request()
        for port in compiled.inputs:
            array = next(feeds[name] for name in port.get_names() if name in feeds)
            request.set_tensor(port, openvino.Tensor(array, shared_memory=True))
        ports = [compiled.output(name) for name in outputs]

        def run() -> Sequence[np.ndarray]:
            results = request.infer(share_outputs=True)
            return [results[port] for port in ports]

        return run

    return openvino.__version__.partition("-")[0], load


def _mnn() -> tuple[str, Load]:
    # Only MNN.tools reports usage, and this does not import it.
    mnn: Any = importlib.import_module("MNN")
    expr = mnn.expr

    def load(path: str, feeds: Feeds, outputs: list[str], threads: int, **extra: Any) -> Run:
        settings = {"backend": "CPU", "numThread": threads, "precision": "high"}
        settings |= extra.pop("settings", {})
        layout = getattr(expr, extra.pop("layout", "NCHW"))
        # MNN computes on 32-bit integers only.
        arrays = [a.astype(np.int32) if a.dtype.kind in "ib" else a for a in feeds.values()]
        manager = mnn.nn.create_runtime_manager((settings,))
        module = mnn.nn.load_module_from_file(
            path, list(feeds), outputs, runtime_manager=manager, shape_mutable=False, **extra
        )
        types = {"f": expr.float, "i": expr.int, "u": expr.uint8}
        inputs = [expr.const(a, list(a.shape), layout, types[a.dtype.kind]) for a in arrays]
        held: list[Any] = []

        def run() -> Sequence[np.ndarray]:
            # The arrays are views of these variables.
            held[:] = [expr.convert(each, layout) for each in module.forward(inputs)]
            return [each.read() for each in held]

        return run

    return mnn.version(), load


def _litert() -> tuple[str, Load]:
    litert: Any = importlib.import_module("ai_edge_litert.compiled_model")

    def load(path: str, feeds: Feeds, outputs: list[str], threads: int, **extra: Any) -> Run:
        cpu = importlib.import_module("ai_edge_litert.cpu_options").CpuOptions(threads, **extra)
        model = litert.CompiledModel.from_file(path, options=litert.Options(cpu_options=cpu))
        key = model.get_signature_by_index(0)["key"]
        wanted = _in_order(model.get_input_tensor_details(key), list(feeds))
        given = _in_order(model.get_output_tensor_details(key), outputs)
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in wanted}
        results = {name: model.create_output_buffer_by_name(key, name) for name in given}
        # A model that was converted from ONNX has its channels last. Moving them is not timed.
        has_pictures = False
        for (name, details), array in zip(wanted.items(), feeds.values(), strict=True):
            if array.shape != tuple(details["shape"]):
                has_pictures |= array.ndim == 4
                array = np.moveaxis(array, 1, -1)
            inputs[name].write(array.astype(details["dtype"]))

        def read(name: str) -> np.ndarray:
            shape = given[name]["shape"]
            array = results[name].read(math.prod(shape), np.dtype(given[name]["dtype"]).type)
            array = array.reshape(shape)
            return np.moveaxis(array, -1, 1) if has_pictures and array.ndim == 4 else array

        def run() -> Sequence[np.ndarray]:
            model.run_by_name(key, inputs, results)
            return [read(name) for name in given]

        return run

    return importlib.import_module("ai_edge_litert").__version__, load


def _in_order(tensors: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """By the ONNX model's names, if LiteRT has the same ones."""
    return {name: tensors[name] for name in names} if set(names) == set(tensors) else tensors


RUNTIMES = {
    OURS: _tvmdeploy,
    TUNED: _tvmdeploy,
    ONNX_RUNTIME: _onnx_runtime,
    OPENVINO: _openvino,
    MNN: _mnn,
    LITERT: _litert,
}
