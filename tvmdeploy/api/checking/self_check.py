"""Compares one plan of a new package with reference runtimes. `levels` chooses where it runs."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmdeploy.devices.link import LinkLost
from tvmdeploy.errors import CheckError, DeviceError, Error, InputError
from tvmdeploy.extents import show_dims
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.package import Package
from tvmdeploy.verification.accuracy import Accuracy
from tvmdeploy.verification.cases import WITH_ZEROS, Case
from tvmdeploy.verification.comparison import special_values_differ
from tvmdeploy.verification.loss import as_document, output_losses
from tvmdeploy.verification.model import Arrays, ReferenceModel
from tvmdeploy.verification.references import (
    ONNX_REFERENCE,
    ONNX_RUNTIME,
    CannotRunError,
    Reference,
)
from tvmdeploy.verification.subject import PackageCrashError, Subject
from tvmdeploy.verification.sweep import judge_seeded, sizes_compared
from tvmdeploy.verification.tolerance import MIN_SQNR_QUANTIZED

NO_VERIFY = "--no-verify writes the package all the same."

_log = logging.getLogger(__name__)


class CannotCheckError(Exception):
    """The plan cannot be checked at this level, and nothing shows that the plan is at fault."""


@dataclass(frozen=True)
class PlanCheck:
    checked: bool  # whether it ran and matched
    summary: str
    # What the placement report gains: the loss against the float32 model, if it was measured.
    report: dict[str, Any] = field(default_factory=dict, compare=False)


class ReferenceCheck:
    """Holds the references that every plan of `package`, or of another build of it, must match."""

    def __init__(self, source: ModelSource, package: Package, min_sqnr: float | None) -> None:
        self._source, self._package = source, package
        # A calibration sample is preferred, since seeded values may exceed the calibrated ranges.
        self._given = next(iter(source.samples or ()), {})
        self._origin, self._min_sqnr = source.origin, min_sqnr

    @functools.cached_property
    def _models(self) -> tuple[list[Reference], ReferenceModel | None]:
        """The references, and the float32 model if the package has less precision.

        They are read late, when the compiler no longer holds its copies of the weights.
        """
        model = ReferenceModel(self._source, self._package)
        original = model if model.is_reduced else None
        if self._source.unquantized is not None:
            original = ReferenceModel(self._source.unquantized, self._package)
        return [Reference(each, model) for each in (ONNX_RUNTIME, ONNX_REFERENCE)], original

    def check(
        self, subject: Subject, place: str = "", excused: tuple[type[Error], ...] = ()
    ) -> PlanCheck:
        """CheckError if the plan is wrong. `place` is as in " on adb:SERIAL", for messages.

        An error of the `excused` kinds is not the plan's fault, and becomes CannotCheckError.
        """
        name = plan_name(subject, self._origin)
        references, original = self._models
        with blaming_plan(name, place, excused):
            return _check_plan(
                subject, references, name, place, original, self._given, self._min_sqnr
            )


def plan_name(subject: Subject, origin: Path) -> str:
    return f"the {subject.name} plan compiled from {origin}"


@contextlib.contextmanager
def blaming_plan(name: str, place: str, excused: tuple[type[Error], ...]) -> Iterator[None]:
    """Turns the errors of running a plan into what they say of that plan."""
    try:
        yield
    except PackageCrashError as error:
        advice = "Please"
        if str(error).startswith("did not finish"):
            advice = (
                "If it is that slow, raise --check-timeout (run's --timeout). Otherwise, please"
            )
        raise CheckError(
            f"{name} {error}{place}, on inputs that its model accepts. "
            f"{advice} report this. {NO_VERIFY}"
        ) from error
    except MemoryError as error:
        raise CannotCheckError("this machine's memory ran out.") from error
    except LinkLost:
        raise
    except excused as error:
        raise CannotCheckError(str(error)) from error
    except DeviceError as error:
        raise DeviceError(f"{name} cannot be checked: {error} {NO_VERIFY}") from error
    except InputError as error:
        raise CheckError(
            f"{name} fails{place} on inputs that its model accepts: {error} "
            f"Please report this. {NO_VERIFY}"
        ) from error


def _check_plan(
    subject: Subject,
    references: list[Reference],
    name: str,
    place: str,
    original: ReferenceModel | None,
    given: Arrays,
    min_sqnr: float | None,
) -> PlanCheck:
    faults, refusals = [], []
    for reference in references:
        runtime = reference.runtime
        try:
            case, cases = judge_seeded(subject, reference, given)
        except CannotRunError as refusal:
            refusals.append(str(refusal))
            continue
        if _overflows(case) and subject.package.manifest.precision.get("mixed_precision"):
            raise CheckError(
                f"{name} overflows float16 on seeded inputs. "
                f"{case.divergence} Use --weight-dtype instead of --mixed-precision, or "
                "give --no-verify and check real inputs with `tvmdeploy verify`."
            )
        if not case.passed:
            if subject.package.seal and _may_be_rounding(case, reference.model):
                raise CannotCheckError("a sealed package's kernels cannot be compared one by one.")
            sizes = f" at {show_dims(case.dims)}" * bool(case.dims)
            faults.append(f"does not match {runtime}{place}{sizes}. {case.explanation()}")
            continue
        if faults:
            _log.warning(
                "the package matches %s, which defines the operators, but %s", runtime, faults[0]
            )
        shown = [each for each in cases if not each.name.startswith(WITH_ZEROS)]
        errors = (output.max_abs_error or 0.0 for each in shown for output in each.outputs)
        largest, by_kernel = max(errors, default=0.0), any(each.by_kernel for each in shown)
        how = ", kernel by kernel" if by_kernel else f": largest error {largest:.2g}"
        summary = f"Checked against {runtime}{place}{how}."
        if sizes := sizes_compared(cases):
            summary += f" Sizes: {sizes}."
        if original is None:
            return PlanCheck(True, summary)
        case = Accuracy(reference.model, Reference(runtime, original), min_sqnr).measure(case)
        return _with_loss(summary, case, name, subject.name, bool(given))
    if faults:
        raise CheckError(f"{name} {faults[0]} Please report this. {NO_VERIFY}")
    _log.warning("the package's results were not checked. %s", " ".join(refusals))
    return PlanCheck(False, "Not checked: no reference runtime can run the model.")


def _may_be_rounding(case: Case, model: ReferenceModel) -> bool:
    if not (model.is_quantized or model.is_reduced):
        return False
    if any(each.actual.shape != each.expected.shape for each in case.outputs):
        return False
    actual = {each.name: each.actual for each in case.outputs}
    losses = output_losses(actual, {each.name: each.expected for each in case.outputs})
    return not any(each.complaint(MIN_SQNR_QUANTIZED) for each in losses)


def _overflows(case: Case) -> bool:
    found = case.divergence.tensor if case.divergence else None
    if found is None or found.actual.shape != found.expected.shape:
        return False
    return bool(special_values_differ(found.actual, found.expected).any())


def _with_loss(summary: str, case: Case, name: str, plan: str, is_sample: bool) -> PlanCheck:
    inputs = "a calibration sample" if is_sample else "seeded inputs"
    least = min((each.sqnr_db for each in case.loss if each.sqnr_db is not None), default=math.inf)
    if case.shortfall:
        accepting = NO_VERIFY
        if math.isfinite(least) and not any(each.overflowed for each in case.loss):
            accepting = f"--min-sqnr={math.floor(least)} accepts this loss."
        raise CheckError(
            f"{name} loses too much accuracy on {inputs}. {case.shortfall} Use a higher "
            f"precision. {accepting} `tvmdeploy verify --per-node` then shows where it arises."
        )
    if least < math.inf:
        summary += (
            f" Against float32, on {inputs}: SQNR {least:.1f} dB"
            f" (RMS error {10 ** (-least / 20):.2%})."
        )
    loss = [{"plan": plan, "inputs": inputs, **as_document(each)} for each in case.loss]
    return PlanCheck(True, summary, {"loss": loss})
