"""Whether a case's outputs are right."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.execution.inputs import named_arrays
from tvmdeploy.execution.npz import read_npz, write_npz
from tvmdeploy.package import Package
from tvmdeploy.regression.suite import Case
from tvmdeploy.verification.comparison import compare
from tvmdeploy.verification.tolerance import Tolerance, precision_of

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


def from_model(
    case: Case, package: Package, given: Mapping[str, ArrayLike], inputs_file: Path
) -> Expectation:
    """Write inputs that suit the model, and the reference's outputs beside them."""
    from tvmdeploy.verification.references import (
        ONNX_REFERENCE,
        ONNX_RUNTIME,
        CannotRunError,
        Reference,
    )
    from tvmdeploy.verification.seeding import complete_inputs

    model, refusals = _open(case, package), []
    for runtime in (ONNX_RUNTIME, ONNX_REFERENCE):
        try:
            inputs, expected = complete_inputs(Reference(runtime, model), given)
        except CannotRunError as refusal:
            refusals.append(refusal)
            continue
        outputs_file = inputs_file.with_name("expected.npz")
        write_npz(inputs_file, inputs)
        write_npz(outputs_file, expected)
        return Expectation(outputs_file, runtime, model.precision.output, runtime)
    raise CannotRunError(f"{refusals[0]} Give the case valid inputs, or expected_outputs.")


def find_fault(
    case: Case,
    subject: "Subject",
    inputs: Path,
    actual: Mapping[str, np.ndarray],
    expectation: Expectation,
) -> str:
    """What is wrong with the outputs, or nothing."""
    expected, package = read_npz(expectation.outputs), subject.package
    dtypes = {spec.dtype for spec in (*package.inputs, *package.outputs)}
    allowed = expectation.tolerance or precision_of(dtypes).output
    start = f"The outputs differ from {expectation.source}."
    if missing := [name for name in expected if name not in actual]:
        return f"{start} There is no output {missing[0]!r}."
    comparisons = (compare(name, actual[name], expected[name], allowed) for name in expected)
    wrong = next((each for each in comparisons if not each.matches), None)
    if wrong is None:
        return ""
    if expectation.runtime is None:
        return f"{start} Output {wrong}."
    from tvmdeploy.verification.cases import judge
    from tvmdeploy.verification.references import Reference

    # The full check names the kernel, and excuses rounding that the model itself amplifies.
    reference = Reference(expectation.runtime, _open(case, package))
    judged = judge(case.name, subject, reference, read_npz(inputs), expected)
    return "" if judged.passed else f"{start} {judged.explanation()}"


def _open(case: Case, package: Package) -> "ReferenceModel":
    from tvmdeploy.verification.pairing import FrozenInputs, open_for

    assert case.model is not None
    frozen = FrozenInputs(package)
    frozen.take_from(named_arrays(case.compile_options.get("input_values")))
    return open_for(package, case.model, frozen.values(), case.compile_options.get("model_format"))
