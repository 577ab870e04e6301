"""A case's first run of the night, and the check of its outputs."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tvmdeploy.devices.link import LinkLost
from tvmdeploy.errors import CheckError, DeviceError, InputError
from tvmdeploy.package import Package
from tvmdeploy.package.dimensions import sizes_set_by
from tvmdeploy.package.inputs import input_shapes_of
from tvmdeploy.package.npz import read_npz, write_npz
from tvmdeploy.regression.history.artifacts import file_digest
from tvmdeploy.regression.history.baseline import MeasuredBuild
from tvmdeploy.regression.night import prompts
from tvmdeploy.regression.night.deployed import DeployedCase
from tvmdeploy.regression.night.generated_outputs import find_generated_fault
from tvmdeploy.regression.night.generating import GeneratingBuild
from tvmdeploy.regression.night.reference import Expectation, find_fault

if TYPE_CHECKING:
    from tvmdeploy.verification.subject import Subject

_Arrays = dict[str, np.ndarray]


class _Rerun(NamedTuple):
    inputs: _Arrays
    outputs: _Arrays


class BrokenBuildError(CheckError):
    """The candidate could not be measured, through its own fault rather than the device's."""


def check_outputs(
    deployed: DeployedCase, good: MeasuredBuild | None, were_accepted: bool
) -> tuple[str, str]:
    """What is wrong with the outputs, if anything, and the digest under which they are stored.

    A case without a reference is compared with the outputs of `good`, the last good build.
    `were_accepted` means that a user has accepted this series' outputs, so NaN is allowed.
    """
    from tvmdeploy.verification.subject import DeployedSubject

    prepared, folder = deployed.prepared, deployed.folder
    candidate, timeout_s = deployed.candidate, deployed.settings.timeout_s
    subject: Subject | GeneratingBuild
    if isinstance(candidate, GeneratingBuild):
        subject = candidate
    else:
        plan, flags = deployed.build.plan, candidate.flags[1:]
        subject = DeployedSubject(
            deployed.deployment, prepared.package, plan, flags, folder, timeout_s
        )
    actual, path = _first_run(deployed, subject, good), folder / "kept.npz"
    write_npz(path, actual)
    digest = file_digest(path)
    deployed.files[digest] = path
    expectation, rerun = prepared.expectation, None
    if expectation is None:
        if not were_accepted and (fault := _non_finite(actual)):
            return fault, digest
        if good is None or good.outputs == digest:
            return "", digest
        try:
            outputs = deployed.artifacts.fetch(good.outputs, folder)
            rerun = _run_on_inputs_of(good, deployed, subject)
        except InputError as error:
            return f"The outputs have changed, and cannot be compared: {error}", digest
        if rerun is not None:
            # The outputs for the new inputs are compared with nothing, so they must be finite.
            if fault := _non_finite(actual):
                return fault, digest
            actual = rerun.outputs
        expectation = Expectation(outputs, "the last good night's")
    if isinstance(subject, GeneratingBuild):
        inputs = rerun.inputs if rerun else subject.inputs
        return find_generated_fault(subject, inputs, actual, expectation), digest
    return find_fault(prepared.case, subject, prepared.inputs, actual, expectation), digest


def _first_run(
    deployed: DeployedCase, subject: "Subject | GeneratingBuild", good: MeasuredBuild | None
) -> _Arrays:
    """A crash or a hang is blamed on the device, unless the last good build runs on it."""
    inputs = read_npz(deployed.prepared.inputs)
    try:
        return subject.run(inputs)
    except LinkLost:
        raise
    except DeviceError:
        if good is None or good.build == deployed.build or not deployed.can_run(good):
            raise
    try:
        return subject.run(inputs)
    except LinkLost:
        raise
    except DeviceError as error:
        raise BrokenBuildError(
            f"The last good package runs, and tonight's gives no outputs: {error}"
        ) from error


def _run_on_inputs_of(
    good: MeasuredBuild, deployed: DeployedCase, subject: "Subject | GeneratingBuild"
) -> _Rerun | None:
    """The candidate's outputs for the last good night's inputs, or None if those are its own."""
    digest = good.outputs_for or good.build.inputs
    if digest == deployed.build.inputs:
        return None
    earlier = read_npz(deployed.artifacts.fetch(digest, deployed.folder))
    own, package = read_npz(deployed.prepared.inputs), subject.package
    if not (prompts.fit(earlier, package) if deployed.case.phase else _fit(earlier, own, package)):
        raise InputError("the inputs of the last good night do not fit the package.")
    return _Rerun(earlier, subject.run(earlier))


def _non_finite(outputs: _Arrays) -> str:
    """A complaint about NaN or infinity. Some -inf is allowed: masks and logarithms give it."""
    for name, array in outputs.items():
        if array.dtype.kind in "biu" or not array.size:
            continue
        values = np.abs(array) if array.dtype.kind == "c" else array.astype("float64")
        bad = ~np.isfinite(values)
        if count := int((bad if bad.all() else bad & (values != -np.inf)).sum()):
            return (
                f"Output {name!r} has NaN or infinity in {count} of {array.size} values. "
                "If seeded inputs do not suit the model, give the case inputs."
            )
    return ""


def _fit(earlier: _Arrays, own: _Arrays, package: Package) -> bool:
    try:
        sizes_set_by(package.inputs, input_shapes_of(earlier))
    except InputError:
        return False
    return {n: a.dtype for n, a in earlier.items()} == {n: a.dtype for n, a in own.items()}
