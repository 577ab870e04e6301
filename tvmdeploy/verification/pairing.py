"""Reads a model as its package was compiled, and notices when the two do not belong together."""

import contextlib
import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.errors import InputError
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_inputs import declared_shape
from tvmdeploy.frontend.onnx_order import given_names
from tvmdeploy.frontend.quantizing.scales import Scales
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.frontend.source import ModelSource, open_model
from tvmdeploy.package import Package, TensorSpec
from tvmdeploy.package.inputs import prepare_inputs
from tvmdeploy.verification.model import ReferenceModel


class FrozenInputs:
    """The inputs that were made constant when the package was compiled."""

    def __init__(self, package: Package) -> None:
        self._package = package
        self._entries = {entry.name: entry for entry in package.manifest.frozen_inputs}
        try:
            self._values = {
                name: np.frombuffer(bytes.fromhex(entry.hex), entry.dtype).reshape(entry.shape)
                for name, entry in self._entries.items()
                if entry.hex is not None
            }
        except (TypeError, ValueError) as error:
            raise InputError(
                f"package {package.path} has a damaged list of frozen inputs. Compile it again."
            ) from error

    def take_from(self, given: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Check and keep the values of frozen inputs, and return the others."""
        for name in self._entries.keys() & given.keys():
            entry, value = self._entries[name], given[name]
            spec = TensorSpec(name, entry.dtype, entry.shape)
            with contextlib.suppress(ValueError):
                value = value if np.ndim(value) else np.broadcast_to(value, spec.shape)
            array = prepare_inputs([spec], {name: value}, "zeros")[name]
            if hashlib.sha256(array.tobytes()).hexdigest() != entry.sha256:
                raise InputError(
                    f"{self._package.path} was compiled with another value of the input {name!r}. "
                    "Give that value, or compile the model again with this one."
                )
            self._values[name] = array
        return {name: value for name, value in given.items() if name not in self._entries}

    def values(self) -> dict[str, np.ndarray]:
        if missing := [name for name in self._entries if name not in self._values]:
            raise InputError(
                f"the frozen input {missing[0]!r} is too large for {self._package.path} to record. "
                "Give --input-values as you did to compile it."
            )
        return self._values


def recorded_scales(package: Package) -> Scales | None:
    """Those of `--quantize`. A sealed package's are of no use, since its kernels cannot be seen."""
    document = package.manifest.quantization
    if document is None or package.seal or not package.manifest.precision.get("quantize"):
        return None
    try:
        return Scales.from_document(document)
    except ValueError as error:
        raise InputError(
            f"package {package.path} has a damaged record of its scales. Compile it again."
        ) from error


def repeatable_quantize(package: Package, calibration: object) -> str | None:
    """The package's `--quantize`, unless that needs scales which are not at hand."""
    quantize: str | None = package.manifest.precision.get("quantize")
    return None if quantize == "int8" and calibration is None else quantize


def open_for(
    package: Package,
    path: StrPath,
    frozen: Mapping[str, np.ndarray],
    model_format: str | None,
    calibration: CalibrationData | Scales | None = None,
    *,
    quantize: str | None = None,
    is_original: bool = False,
    accept_conversion: bool = False,
) -> ReferenceModel:
    """With `quantize`, the model is quantized again as it was for the package."""
    specs = [*package.inputs, *(TensorSpec(n, a.dtype.name, a.shape) for n, a in frozen.items())]
    shapes = {s.name: [size if isinstance(size, int) else None for size in s.sizes] for s in specs}
    source = open_model(
        path, input_shapes=shapes, model_format=model_format, accept_conversion=accept_conversion
    )
    reason = _difference(source, specs, package)
    if reason is None:
        model = ReferenceModel(source, package, frozen)
        supplied = {*shapes, *model.weights}
        needed = [each.name for each in source.proto.graph.input if each.name in model.used]
        if not (lacking := [name for name in needed if name not in supplied]):
            if quantize is None:
                return model
            quantized = open_model(
                path,
                input_shapes=shapes,
                input_values=frozen,
                outputs=model.outputs,
                model_format=model_format,
                accept_conversion=accept_conversion,
                quantize=quantize,
                calibration=calibration,
            )
            return ReferenceModel(quantized, package)
        reason = f"the model needs the input {lacking[0]!r}, which the package lacks"
    if is_original:
        raise InputError(
            f"{path} is not the float32 original of {package.path}: {reason}. "
            "Give a model with the same inputs and outputs."
        )
    raise InputError(
        f"{package.path} was not compiled from {path}: {reason}. "
        "Give the package's own model, or compile this one."
    )


def _difference(source: ModelSource, inputs: list[TensorSpec], package: Package) -> str | None:
    graph = source.proto.graph
    infos = {info.name: info for info in graph.input}
    for spec in inputs:
        if spec.name not in infos:
            return f"the model has no input named {spec.name!r}"
        info = infos[spec.name]
        dims = declared_shape(info)
        try:
            dtype = dtype_name(info.type.tensor_type.elem_type)
        except ValueError as error:
            return str(error)
        fits = dims is None or (
            len(dims) == len(spec.shape)
            and all(isinstance(d, str) or d == n for d, n in zip(dims, spec.sizes, strict=True))
        )
        if dtype != spec.dtype or not fits:
            return f"the package takes {spec}, and the model {dtype} {dims or ''}".rstrip()
    tensors = given_names(graph) | {name for node in graph.node for name in node.output}
    for spec in package.outputs:
        if spec.name not in tensors:
            return f"the model has no tensor named {spec.name!r}, which the package returns"
    return None
