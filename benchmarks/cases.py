"""A model with its inputs, and the outputs that every side has to give."""

import argparse
import dataclasses
import functools
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

import tvmdeploy
from benchmarks import models
from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats import onnx_file_of
from tvmdeploy.frontend.onnx_inputs import declared_shape, model_inputs
from tvmdeploy.frontend.onnx_order import weight_names
from tvmdeploy.package.npz import write_npz
from tvmdeploy.sizes import fixed_shape, is_open

Arrays = dict[str, np.ndarray]
Outputs = Sequence[np.ndarray]
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Case:
    """`folder` is the case's own, for its packages and other working files.

    `model` is always ONNX. For a `tflite` file, it is the conversion that `compile` makes of it.
    """

    name: str
    model: Path
    inputs: Arrays
    folder: Path
    tolerance: float = TOLERANCE
    distance: Callable[[Outputs, Outputs], float] | None = None  # if not `relative_error`
    tflite: Path | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def inputs_file(self) -> Path:
        return self.folder / "inputs.npz"

    @functools.cached_property
    def expected(self) -> Arrays:
        """The outputs of ONNX Runtime, with its optimizations off."""
        return _reference_outputs(self.model, self.inputs)

    def error(self, outputs: Mapping[str, np.ndarray]) -> float:
        found = [outputs[name] for name in self.expected if name in outputs]
        return (self.distance or relative_error)(found, list(self.expected.values()))

    def compile(self, label: str, **options: Any) -> Path:
        path = self.folder / f"{label}.tar"
        tvmdeploy.compile(self.model, path, input_shapes=self.shapes, cache=False, **options)
        return path

    def compile_arguments(self, package: Path) -> list[object]:
        """For the command line, where the time of the whole command is wanted."""
        shapes = " ".join(f"{name}:{list(shape)}" for name, shape in self.shapes.items())
        return ["compile", self.model, "-o", package, "--input-shapes", shapes]


def make_case(name: str, model: Path, inputs: Arrays, parent: Path) -> Case:
    case = Case(name, model, inputs, Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent)))
    write_npz(case.inputs_file, inputs)
    return case


def find_case(model: str, options: argparse.Namespace) -> Case:
    if model in models.MODELS:
        path = models.prepare(model, options.model_folder)
        case = make_case(model, path, models.example_inputs(model), options.folder)
        if model not in models.TFLITE_MODELS:
            return case
        return dataclasses.replace(case, model=onnx_file_of(path, None, {}), tflite=path)
    if not (path := Path(model)).is_file():
        raise InputError(
            f"{model!r} is not a file. Give an ONNX file or one of {', '.join(models.MODELS)}."
        )
    return make_case(path.stem, path, seeded_inputs(path, options.input_shapes), options.folder)


def iter_cases(options: argparse.Namespace) -> Iterator[Case]:
    """All models are found before the first is yielded, so that a bad one costs no measuring."""
    cases = [find_case(model, options) for model in options.models]
    files = (c for c, m in zip(cases, options.models, strict=True) if m not in models.MODELS)
    if unknown := set(options.input_shapes).difference(*(case.inputs for case in files)):
        raise InputError(f"no ONNX file has an input named {min(unknown)!r}. Check --input-shapes.")
    for case in cases:
        print(f"Measuring {case.name}", file=sys.stderr)
        yield case
        if not options.keep_files:
            shutil.rmtree(case.folder)


def with_fixed_shapes(case: Case) -> Case:
    """Writes the inputs' shapes into the model, so that the peers can specialize for them too."""
    model = _read(case.model)
    if not _fix_shapes(model.graph, case.inputs):
        return case
    onnx.save(model, path := case.folder / "model.onnx")
    return dataclasses.replace(case, model=path)


def read_arrays(path: Path) -> Arrays:
    with np.load(path) as arrays:
        return dict(arrays)


def seeded_inputs(path: Path, shapes: Mapping[str, Sequence[int]]) -> Arrays:
    """Normal floats. Integers are 0 or 1, which suits both masks and indices."""
    random, inputs = np.random.default_rng(0), {}
    graph = _read(path).graph
    names = {info.name for info in graph.input} - set(weight_names(graph))
    for name, value in model_inputs(graph, {n: s for n, s in shapes.items() if n in names}).items():
        is_float = np.dtype(value.dtype).kind == "f"
        if is_open(value.shape):
            raise InputError(f"the input {name!r} is {list(value.shape)}. Give --input-shapes.")
        shape = fixed_shape(value.shape)
        values = random.normal(size=shape) if is_float else random.integers(0, 2, shape)
        inputs[name] = np.asarray(values, value.dtype)
    return inputs


def relative_error(outputs: Outputs, expected: Outputs) -> float:
    """The largest difference in an output, over its largest value.

    Infinite if shapes or NaNs differ.
    """
    if [np.shape(each) for each in outputs] != [each.shape for each in expected]:
        return math.inf
    worst = 0.0
    for output, wanted in zip(outputs, expected, strict=True):
        output, wanted = np.asarray(output, np.float64), np.asarray(wanted, np.float64)
        finite = np.isfinite(wanted)
        if not np.array_equal(output[~finite], wanted[~finite], equal_nan=True):
            return math.inf
        difference = np.abs(output[finite] - wanted[finite]).max(initial=0)
        if not np.isfinite(difference):
            return math.inf
        worst = max(worst, float(difference / (np.abs(wanted[finite]).max(initial=0) or 1)))
    return worst


def loudness_error(outputs: Outputs, expected: Outputs) -> float:
    """For one chaotic waveform: the larger relative difference, in its length or its loudness.

    Loudness is the median magnitude, since the rare peaks are as chaotic as the phase.
    """
    (output,), (wanted,) = outputs, expected
    ratios = (output.size / wanted.size, np.median(np.abs(output)) / np.median(np.abs(wanted)))
    return float(np.abs(np.nan_to_num(ratios, nan=np.inf) - 1).max())


def _read(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, "protobuf")
    except (OSError, DecodeError) as error:
        raise InputError(f"cannot read {path} ({error}). Give an ONNX file.") from error


def _fix_shapes(graph: onnx.GraphProto, inputs: Arrays) -> bool:
    """Returns whether any shape changed."""
    changed = False
    for info in graph.input:
        if info.name in inputs and declared_shape(info) != list(inputs[info.name].shape):
            kind = info.type.tensor_type.elem_type
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, inputs[info.name].shape))
            changed = True
    if changed:
        del graph.value_info[:]
        for info in graph.output:
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
    return changed


def _reference_outputs(path: Path, inputs: Arrays) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))
    # ONNX Runtime's errors have no common class.
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot run {path}, so nothing can be checked: {error}"
        ) from error
