"""The check that `compile` makes of its own result."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.errors import CheckError, DeviceError, InputError
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.package import Package
from tvmdeploy.toolchain.runner import host_cpu_features
from tvmdeploy.verification.cases import judge
from tvmdeploy.verification.model import ReferenceModel
from tvmdeploy.verification.references import (
    ONNX_REFERENCE,
    ONNX_RUNTIME,
    CannotRunError,
    Reference,
)
from tvmdeploy.verification.seeding import complete_inputs
from tvmdeploy.verification.subject import HostSubject, Subject

_ELSEWHERE = "Check it with `tvmdeploy verify MODEL PKG --on WHERE`."

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelfCheck:
    checked: bool  # whether every plan ran and matched
    summary: str


def check_compiled(source: ModelSource, package: Package) -> SelfCheck:
    """Run each plan that this machine can, on seeded inputs. CheckError if one is wrong."""
    if obstacle := _obstacle(package):
        return SelfCheck(False, f"Not checked: this machine {obstacle}. {_ELSEWHERE}")
    model = ReferenceModel(source, package)
    references = [Reference(runtime, model) for runtime in (ONNX_RUNTIME, ONNX_REFERENCE)]
    results = {}
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        for plan in dict.fromkeys(package.plans):
            subject = HostSubject(package, plan, ["--quiet"], Path(folder))
            results[plan] = _check_plan(subject, references, source.origin)
    if len(set(results.values())) == 1:
        return results[package.plans[0]]
    summary = " ".join(f"Plan {plan}: {result.summary}" for plan, result in results.items())
    return SelfCheck(all(result.checked for result in results.values()), summary)


def _obstacle(package: Package) -> str | None:
    arch, features = host_cpu_features()
    if package.target.arch != arch:
        return f"cannot run {package.target.arch} code"
    if lacking := sorted(set(package.target.cpu_features) - features):
        return f"lacks {', '.join(lacking)}"
    return None


def _check_plan(subject: Subject, references: list[Reference], origin: Path) -> SelfCheck:
    faults, refusals = [], []
    for reference in references:
        runtime = reference.runtime
        try:
            case = judge("seeded", subject, reference, *complete_inputs(reference, {}))
        except CannotRunError as refusal:
            refusals.append(str(refusal))
            continue
        except (CheckError, DeviceError, InputError) as error:
            # This machine's driver or C library may not be the one that the package is for.
            is_foreign = "-gnu" not in subject.package.target.triple
            if isinstance(error, DeviceError) or is_foreign:
                _log.info("the %s plan cannot run here: %s", subject.plan, error)
                summary = f"Not checked: this machine cannot run the {subject.plan} plan."
                return SelfCheck(False, f"{summary} {_ELSEWHERE}")
            faults.append(f"fails on inputs that {runtime} accepts: {error}")
            break
        if not case.passed:
            faults.append(f"does not match {runtime}. {case.explanation()}")
            continue
        if faults:
            _log.warning(
                "the package matches %s, which defines the operators, but %s", runtime, faults[0]
            )
        if case.note:
            return SelfCheck(True, f"Checked against {runtime}, kernel by kernel.")
        largest = max((each.max_abs_error or 0.0 for each in case.outputs), default=0.0)
        return SelfCheck(True, f"Checked against {runtime}: largest error {largest:.2g}.")
    if faults:
        raise CheckError(
            f"the {subject.plan} plan compiled from {origin} {faults[0]} "
            "Please report this. --no-verify writes the package all the same."
        )
    _log.warning("the package's results were not checked. %s", " ".join(refusals))
    return SelfCheck(False, "Not checked: no reference runtime can run the model.")
