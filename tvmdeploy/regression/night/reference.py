"""A case's expected outputs, and the comparison with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.package import Package
from tvmdeploy.package.inputs import named_arrays
from tvmdeploy.package.npz import open_npz, read_npz, write_npz
from tvmdeploy.regression.suite import Case
from tvmdeploy.verification.comparison import compare
from tvmdeploy.verification.tolerance import (
    MIN_SQNR_QUANTIZED,
    Tolerance,
    precision_of,
    reduced_dtypes,
)

# The reference runtimes are imported only for models, since they are slow to load.
if TYPE_CHECKING:
    from tvmdeploy.verification.model import ReferenceModel
    from tvmdeploy.verification.subject import Subject


@dataclass(frozen=True)
class Expectation:
    """The npz file `outputs`, which comes from `source`. `runtime` is set if that is a model."""

    outputs: Path
    source: str
    tolerance: Tolerance | None = None
    runtime: str | None = None
    is_lossy: bool = False  # the package has less precision than the model


def from_model(
    case: Case,
    package: Package,
    given: Mapping[str, ArrayLike],
    sizes: Mapping[str, int],
    inputs_file: Path,
) -> Expectation:
    """Write inputs that suit the model, and the reference's outputs beside them."""
    from tvmdeploy.verification.references import (
        ONNX_REFERENCE,
        ONNX_RUNTIME,
        CannotRunError,
        Reference,
    )
    from tvmdeploy.verification.seeding import Seeder
    from tvmdeploy.verification.sweep import completed

    model, refusals = _open(case, package), []
    for runtime in (ONNX_RUNTIME, ONNX_REFERENCE):
        try:
            seeded = completed(Seeder(Reference(runtime, model)), package, given, sizes)
        except CannotRunError as refusal:
            refusals.append(refusal)
            continue
        outputs_file = inputs_file.with_name("expected.npz")
        write_npz(inputs_file, seeded.inputs)
        write_npz(outputs_file, seeded.outputs)
        is_lossy = model.is_reduced or bool(package.manifest.precision.get("quantize"))
        return Expectation(outputs_file, runtime, model.precision.output, runtime, is_lossy)
    raise CannotRunError(f"{refusals[0]} Give the case valid inputs, or expected_outputs.")


def find_fault(
    case: Case,
    subject: "Subject",
    inputs: Path,
    actual: Mapping[str, np.ndarray],
    expectation: Expectation,
) -> str:
    """What is wrong with the outputs, or nothing."""
    stored, package = open_npz(expectation.outputs), subject.package
    dtypes = {spec.dtype for spec in (*package.inputs, *package.outputs)}
    allowed = expectation.tolerance or precision_of(dtypes | reduced_dtypes(package)).output
    start = f"The outputs differ from {expectation.source}."
    if missing := [name for name in stored if name not in actual]:
        return f"{start} There is no output {missing[0]!r}."
    for name, array in stored.items():
        # A near-tie may change a size that follows from the data, which the full check can tell.
        if array.shape != actual[name].shape and expectation.runtime is None:
            shapes = f"{list(actual[name].shape)} instead of {list(array.shape)}"
            return f"{start} Output {name!r} has shape {shapes}."
    expected = {name: np.asarray(array) for name, array in stored.items()}
    comparisons = (compare(name, actual[name], expected[name], allowed) for name in expected)
    wrong = next((each for each in comparisons if not each.matches), None)
    if wrong is None and not expectation.is_lossy:
        return ""
    if expectation.runtime is None:
        if wrong and has_int8_products(package):
            return _noise_fault(start, actual, expected)
        return f"{start} Output {wrong}."
    from tvmdeploy.verification.accuracy import Accuracy
    from tvmdeploy.verification.cases import judge
    from tvmdeploy.verification.references import Reference

    # The full check names the kernel, and excuses rounding that the model itself amplifies.
    model = _open(case, package)
    reference = Reference(expectation.runtime, model)
    judged = judge(case.name, subject, reference, read_npz(inputs), expected)
    if judged.passed and expectation.is_lossy:
        original = model if model.is_reduced else _open(case, package, quantized=False)
        judged = Accuracy(model, Reference(expectation.runtime, original)).judge(judged, subject)
        start = "Too much accuracy is lost."
    return "" if judged.passed else f"{start} {judged.explanation()}"


def has_int8_products(package: Package) -> bool:
    nodes = package.manifest.placement.get("nodes", [])
    products = ("Conv", "Gemm", "MatMul")
    return any(
        node.get("precision") == "int8" and any(kind in node["operator"] for kind in products)
        for node in nodes
    )


def _noise_fault(
    start: str, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> str:
    """Compare a quantized model's outputs to within its quantization noise.

    No closer match can be asked, since one value rounded the other way changes every later layer.
    """
    from tvmdeploy.verification.loss import output_losses

    for name, wanted in expected.items():
        ours = {name: actual[name]}
        if wanted.dtype.kind != "f" and wanted.itemsize == 1 and wanted.dtype != np.bool_:
            # Subtract the mean, so that an 8-bit output's zero point does not count as signal.
            middle = wanted.mean() if wanted.size else 0.0
            ours, wanted = {name: actual[name] - middle}, wanted - middle
        (loss,) = output_losses(ours, {name: wanted})
        if loss.sqnr_db is None or loss.complaint(MIN_SQNR_QUANTIZED):
            found = compare(name, actual[name], expected[name], precision_of(set()).output)
            if not found.matches:
                return f"{start} Output {found}."
    return ""


def _open(case: Case, package: Package, *, quantized: bool = True) -> "ReferenceModel":
    from tvmdeploy.verification.pairing import (
        FrozenInputs,
        open_for,
        recorded_scales,
        repeatable_quantize,
    )

    assert case.model is not None
    frozen = FrozenInputs(package)
    frozen.take_from(named_arrays(case.compile_options.get("input_values")))
    scales = recorded_scales(package) or case.compile_options.get("calibration")
    calibration = scales if quantized else None
    model_format = case.compile_options.get("model_format")
    accept = bool(case.compile_options.get("accept_conversion"))
    return open_for(
        package,
        case.model,
        frozen.values(),
        model_format,
        calibration,
        quantize=repeatable_quantize(package, scales) if quantized else None,
        accept_conversion=accept,
    )
