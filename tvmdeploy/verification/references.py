"""The runtimes that say what a model's results should be."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tvmdeploy.errors import InputError, MissingDependencyError
from tvmdeploy.verification.bodies import has_loop
from tvmdeploy.verification.model import Arrays, ReferenceModel

ONNX_RUNTIME, ONNX_REFERENCE, OPENVINO = "ONNX Runtime", "onnx.reference", "OpenVINO"
BY_OPTION = {"onnxruntime": ONNX_RUNTIME, "openvino": OPENVINO}

_OPENVINO_CONVERTER = "openvino.tools.ovc"
_OUT_OF_MEMORY = ("bad_alloc", "Failed to allocate memory")

_Run = Callable[[dict[str, np.ndarray]], Sequence[Any]]


class CannotRunError(InputError):
    """A reference runtime refused the model or the inputs."""


class Reference:
    """Computes the model's outputs, or else `outputs`, from its own nodes or from `nodes`."""

    def __init__(
        self,
        runtime: str,
        model: ReferenceModel,
        outputs: Sequence[str] | None = None,
        nodes: Sequence[onnx.NodeProto] | None = None,
    ) -> None:
        self.runtime, self.model = runtime, model
        self._outputs = list(dict.fromkeys(model.outputs if outputs is None else outputs))
        self.nodes = model.nodes if nodes is None else nodes
        self._loaded: tuple[_Run, Arrays] | None = None
        self._refusal: CannotRunError | None = None  # of the model itself
        if not model.is_reproducible:
            self._refusal = CannotRunError(
                f"{runtime} cannot be given the package's random numbers inside a Scan."
            )

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """The inputs have the same types in every call, and only an open model's change shape."""
        if self._refusal is not None:
            raise self._refusal
        try:
            feeds = dict(inputs)
            for spec in self.model.inputs:
                if spec.dtype == "bfloat16" and spec.name in feeds:  # it travels as float32
                    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
                    feeds[spec.name] = feeds[spec.name].astype(dtype)
            if self._loaded is None:
                proto, fed = self.model.build(self.nodes, feeds, self._outputs)
                self._loaded = _LOADERS[self.runtime](proto), fed
            run, weights = self._loaded
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                results = run({**feeds, **weights})
            return dict(zip(self._outputs, map(_plain, results), strict=True))
        except (MissingDependencyError, MemoryError):
            raise
        except Exception as error:  # the runtimes' errors share no base class
            reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise MemoryError(reason) from error
            refusal = CannotRunError(f"{self.runtime} cannot run the model: {reason}.")
            if self._loaded is None:
                self._refusal = refusal
            raise refusal from error


def _plain(result: Any) -> np.ndarray:
    """An array of one of numpy's own types. What is not a tensor of numbers becomes empty."""
    if not isinstance(result, np.ndarray | np.generic) or result.dtype.kind in "OSU":
        return np.zeros(0, np.bool_)
    return np.asarray(result, None if result.dtype.isbuiltin == 1 else np.float32)


def _load_onnx_runtime(model: onnx.ModelProto) -> _Run:
    options = onnxruntime.SessionOptions()
    # Its rewrites change the results of quantized and half-precision models.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    if has_loop(model.graph.node):
        return functools.partial(_run_interruptibly, session)
    return lambda feeds: session.run(None, feeds)


def _run_interruptibly(session: Any, feeds: dict[str, np.ndarray]) -> Sequence[Any]:
    """Python handles Ctrl-C only in a thread that is not inside ONNX Runtime."""
    options = onnxruntime.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(session.run, None, feeds, options).result()
        finally:
            options.terminate = True


def _load_onnx_reference(model: onnx.ModelProto) -> _Run:
    from onnx.reference import ReferenceEvaluator  # slow to import, and rarely needed

    evaluator = ReferenceEvaluator(model)
    return lambda feeds: list(evaluator.run(None, feeds))


def _load_openvino(model: onnx.ModelProto) -> _Run:
    core = import_openvino().Core()
    # By default it computes in a shorter type on CPUs that have one.
    exact = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", exact)

    def run(feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        # It drops unused inputs, and gives one the names of the tensors that equal it.
        ports = [next(feeds[n] for n in port.get_names() if n in feeds) for port in compiled.inputs]
        results = compiled(ports)
        return [results[position] for position in range(len(compiled.outputs))]

    return run


def import_openvino() -> Any:
    """Without its model converter, which reports usage as soon as it is imported."""
    is_hidden = _OPENVINO_CONVERTER not in sys.modules
    if is_hidden:
        sys.modules[_OPENVINO_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise MissingDependencyError(
            f"--reference openvino needs OpenVINO ({error}). Install it without its telemetry "
            "package: pip install --no-deps openvino"
        ) from error
    finally:
        if is_hidden:
            del sys.modules[_OPENVINO_CONVERTER]


_LOADERS = {
    ONNX_RUNTIME: _load_onnx_runtime,
    ONNX_REFERENCE: _load_onnx_reference,
    OPENVINO: _load_openvino,
}
