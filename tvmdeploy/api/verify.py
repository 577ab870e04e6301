"""`verify`: read the model and the inputs, hold the device, and compare each case."""

import functools
import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from numpy.typing import ArrayLike

from tvmdeploy.api.options import (
    ArraysOrFile,
    InputOptions,
    ModelOptions,
    checked_sqnr,
    keywords_of,
)
from tvmdeploy.devices import probe_link
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.deploy import deploy
from tvmdeploy.execution.program_cache import place_cache
from tvmdeploy.execution.rtvm import DriverChoice, RunnerOptions
from tvmdeploy.extents import DimsLike
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.formats.store import temporary_conversions
from tvmdeploy.frontend.quantizing.scales import Scales
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.options import PROCESSORS, REFERENCES, check_choice
from tvmdeploy.overwriting import input_paths
from tvmdeploy.package import Package
from tvmdeploy.package.inputs import before_seeding, named_arrays, stated_sizes
from tvmdeploy.progress import Progress, Step
from tvmdeploy.verification import references
from tvmdeploy.verification.accuracy import Accuracy
from tvmdeploy.verification.cases import SEEDED, WITH_ZEROS, Case, judge
from tvmdeploy.verification.model import ReferenceModel
from tvmdeploy.verification.pairing import (
    FrozenInputs,
    open_for,
    recorded_scales,
    repeatable_quantize,
)
from tvmdeploy.verification.references import CannotRunError, Reference
from tvmdeploy.verification.result import Verification
from tvmdeploy.verification.seeding import Seeded, Seeder
from tvmdeploy.verification.subject import DeployedSubject, Subject
from tvmdeploy.verification.sweep import Sweep, completed
from tvmdeploy.verification.tolerance import Tolerance

_Prepare = Callable[[Seeder, str], Seeded | Sweep]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceOptions:
    """The runtime to compare with, and tolerances in place of those that suit the precision."""

    reference: str = REFERENCES[0]
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        check_choice("reference", self.reference, REFERENCES)


@dataclass(frozen=True)
class LossOptions:
    """How a package in lower precision is measured against the float32 model."""

    float_model: StrPath | None = None
    min_sqnr: float | None = None
    per_node: bool = False

    def __post_init__(self) -> None:
        checked_sqnr(self.min_sqnr)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    source: ModelOptions  # the package records shapes and outputs; `dims` choose among its sizes
    package: Package | StrPath
    key_file: StrPath | None
    inputs: InputOptions
    reference: ReferenceOptions
    loss: LossOptions
    runner: RunnerOptions
    access: DeviceAccess

    def __post_init__(self) -> None:
        if self.runner.device is not None:
            check_choice("device", self.runner.device, PROCESSORS)


def verify_package(  # noqa: PLR0913 (the public keywords)
    model: StrPath,
    package: Package | StrPath,
    inputs: ArraysOrFile | None = None,
    *,
    fill_mode: str | None = None,
    dims: DimsLike | None = None,
    reference: str = ReferenceOptions.reference,
    rtol: float | None = None,
    atol: float | None = None,
    float_model: StrPath | None = None,
    calibration: CalibrationData | None = None,
    min_sqnr: float | None = None,
    per_node: bool = False,
    input_values: ArraysOrFile | None = None,
    model_format: str | None = None,
    accept_conversion: bool = False,
    key_file: StrPath | None = None,
    on: str = "local",
    ssh_config: StrPath | None = None,
    device: str | None = None,
    variant: str | None = None,
    threads: int | None = None,
    cpus: str | None = None,
    opencl_library: str | None = None,
    opencl_device: str | int | None = None,
    timeout_s: float = RunnerOptions.timeout_s,
    lock_timeout_s: float = DeviceAccess.lock_timeout_s,
    progress: Progress | None = None,
) -> Verification:
    """Run a package on a device, and compare it with its model in a reference runtime.

    `inputs` holds arrays by name, or is the path of an npz file or of a folder of them. Each
    must have every input, unless `fill_mode` supplies the rest. Without `inputs`, all are seeded,
    at several sizes of each open dimension that `dims` gives no size.
    A mismatch raises nothing: the result's `passed` is False.
    `rtol` and `atol` replace the tolerances that suit the model's precision.

    A package in lower precision is also measured against the float32 model, which is `model` or
    else `float_model`, and fails below `min_sqnr` dB. `per_node` adds each node's loss.
    `calibration` is the data that `compile` quantized with. Only a package that does not record
    its scales needs it.
    The options from `key_file` onwards are those of `run`.
    """
    source = ModelOptions(
        model, None, input_values, None, model_format, accept_conversion, calibration, dims
    )
    driver = DriverChoice(opencl_library, opencl_device)
    options = VerifyOptions(
        source=source,
        package=package,
        key_file=key_file,
        inputs=InputOptions(inputs, fill_mode),
        reference=ReferenceOptions(reference, rtol, atol),
        loss=LossOptions(float_model, min_sqnr, per_node),
        runner=RunnerOptions(device, threads, cpus, timeout_s, variant=variant),
        access=DeviceAccess(on, ssh_config, driver, lock_timeout_s, progress),
    )
    return verify_with(options)


def verify_with(options: VerifyOptions) -> Verification:
    inputs, loss = options.inputs.inputs, options.loss
    runner, access = options.runner, options.access
    files = {name: path.absolute() for name, path in input_paths(keywords_of(options)).items()}
    if options.reference.reference == "openvino":
        references.import_openvino()
    package, sources = Package(options.package, key_file=options.key_file), _cases_of(inputs)
    (plan,) = runner.choose_plans(package.plans)
    if package.manifest.generation:
        return replace(_verify_generation(options, package), _files=files)
    scales = recorded_scales(package) or options.source.calibration
    _check_loss_options(package, scales, loss.per_node)

    frozen = FrozenInputs(package)
    if others := frozen.take_from(named_arrays(options.source.input_values)):
        raise InputError(
            f"the input {next(iter(others))!r} is not frozen in {package.path}. "
            "Give its value with --inputs."
        )

    stated = stated_sizes(package.inputs, None, options.source.dims)

    def given_in(name: str) -> Mapping[str, ArrayLike]:
        arrays = frozen.take_from(named_arrays(sources[name]))
        try:
            return before_seeding(package.inputs, arrays, options.inputs.fill_mode, stated)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    first = next(iter(sources))
    given = given_in(first)
    is_swept = inputs is None and options.inputs.fill_mode == "random"

    def prepare(seeder: Seeder, name: str) -> Seeded | Sweep:
        if is_swept:
            return Sweep(seeder, package, stated)
        return completed(seeder, package, given if name == first else given_in(name), stated)

    paired, original = _open_models(options, package, frozen, scales)
    rtol, atol = options.reference.rtol, options.reference.atol
    is_strict = rtol is not None or atol is not None
    strict = paired.precision.output.overridden(rtol, atol) if is_strict else None

    # The reference runs first, so that a bad model or input costs the device nothing.
    runtime = Reference(references.BY_OPTION[options.reference.reference], paired)
    access.notify(Step(f"Running {runtime.runtime}"))
    seeder, prepared = _start(runtime, first, prepare)
    runtime = seeder.reference
    accuracy = None
    if original is not None:
        exact = Reference(runtime.runtime, original)
        accuracy = Accuracy(paired, exact, loss.min_sqnr, loss.per_node)
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder, access.connect() as link:
        info = probe_link(link)
        flags = runner.flags(info, access.driver)
        with deploy(link, info, package, access) as held:
            if plan == "opencl":
                cache = place_cache(held.runner, package, runner, access.driver)
                flags.append(f"--pre-compiled={cache}")
            subject = DeployedSubject(held, package, plan, flags, Path(folder), runner.timeout_s)
            comparing = _Comparing(subject, seeder, accuracy, strict, access)
            if isinstance(prepared, Sweep):
                cases = comparing.swept(prepared)
            else:
                cases = comparing.one(first, prepared, with_zeros=inputs is None)
                for name in list(sources)[1:]:
                    seeded = _prepare(seeder, name, prepare)
                    assert isinstance(seeded, Seeded)
                    cases += comparing.one(name, seeded, with_zeros=False)
    is_integer = paired.is_quantized or paired.lacks_quantization
    precision = "int8" if is_integer else paired.precision.name
    checked = not paired.lacks_quantization
    variant = subject.variant or plan
    return Verification(
        runtime.runtime, link.name, plan, precision, tuple(cases), checked, variant, files
    )


def _verify_generation(options: VerifyOptions, package: Package) -> Verification:
    # This loads TVM's part of the compiler, which other packages are verified without.
    from tvmdeploy.api.verify_generation import verify_generation

    loss, reference = options.loss, options.reference
    unusable = {
        "--fill-mode": options.inputs.inputs is not None and options.inputs.fill_mode,
        "--reference": reference.reference != REFERENCES[0],
        "--float-model": loss.float_model,
        "--min-sqnr": loss.min_sqnr is not None,
        "--per-node": loss.per_node,
    }
    if flag := next((flag for flag, is_given in unusable.items() if is_given), None):
        raise UsageError(
            f"{package.path} generates tokens, so {flag} does not apply. Leave it out."
        )
    cases = _cases_of(options.inputs.inputs)
    prompts = {name: arrays for name, arrays in cases.items() if arrays is not None}
    tolerances = reference.rtol, reference.atol
    return verify_generation(
        options.source, package, prompts, tolerances, options.runner, options.access
    )


@dataclass(frozen=True)
class _Comparing:
    """Only typical inputs test the accuracy. Those with zeros or odd sizes test the kernels."""

    subject: Subject
    seeder: Seeder
    accuracy: Accuracy | None
    strict: Tolerance | None
    access: DeviceAccess

    def swept(self, sweep: Sweep) -> list[Case]:
        cases = list(sweep.cases(self.subject, self.strict, self._announce))
        at = next(at for at, case in enumerate(cases) if case is sweep.typical)
        cases[at] = self._with_loss(cases[at])
        return cases if cases[at].passed else cases[: at + 1]

    def one(self, name: str, seeded: Seeded, *, with_zeros: bool) -> list[Case]:
        case = self._with_loss(self._judge(name, seeded))
        with_zeros &= case.passed and not self.seeder.reference.model.lacks_quantization
        zeroed = self.seeder.zeroed(seeded) if with_zeros else None
        return [case, self._judge(WITH_ZEROS, zeroed)] if zeroed else [case]

    def _judge(self, name: str, seeded: Seeded) -> Case:
        self._announce(name)
        reference = self.seeder.reference
        return judge(name, self.subject, reference, seeded.inputs, seeded.outputs, self.strict)

    def _with_loss(self, case: Case) -> Case:
        return self.accuracy.judge(case, self.subject) if self.accuracy else case

    def _announce(self, name: str) -> None:
        self.access.notify(Step(f"Comparing on {name}"))


def _open_models(
    options: VerifyOptions,
    package: Package,
    frozen: FrozenInputs,
    scales: CalibrationData | Scales | None,
) -> tuple[ReferenceModel, ReferenceModel | None]:
    """The model as the package computes it, and the float32 model if there is a loss to measure."""
    source, loss = options.source, options.loss
    read = functools.partial(open_for, package, accept_conversion=source.accept_conversion)
    with temporary_conversions(package.seal is not None):
        quantize = repeatable_quantize(package, scales)
        paired = read(source.model, frozen.values(), source.model_format, scales, quantize=quantize)
        if loss.float_model is not None:
            return paired, read(loss.float_model, frozen.values(), None, is_original=True)
        if quantize:
            return paired, read(source.model, frozen.values(), source.model_format)
    if paired.is_reduced or paired.lacks_quantization:
        return paired, paired
    if loss.per_node or loss.min_sqnr is not None:
        raise UsageError(
            f"{package.path} has the precision of {source.model}, so there is no loss to measure. "
            "Name the float32 original with --float-model."
        )
    return paired, None


def _check_loss_options(package: Package, calibration: object, per_node: bool) -> None:
    if per_node and package.seal:
        raise UsageError(
            f"--per-node needs dumps, which are off because {package.path} is sealed. "
            "Use a package that is compiled without --key-file."
        )
    was_quantized = package.manifest.precision.get("quantize")
    if calibration is not None and not was_quantized:
        raise UsageError(
            f"{package.path} was not compiled with --quantize. Leave --calibration out."
        )
    if per_node and was_quantized and not repeatable_quantize(package, calibration):
        raise UsageError(
            f"--per-node needs the scales that {package.path} was quantized with. "
            "Give --calibration as you did to compile it."
        )


def _cases_of(inputs: ArraysOrFile | None) -> dict[str, ArraysOrFile | None]:
    if not isinstance(inputs, str | os.PathLike):
        return {SEEDED if inputs is None else "given inputs": inputs}
    if not Path(inputs).is_dir():
        return {os.fspath(inputs): inputs}
    files = sorted(file for file in Path(inputs).iterdir() if file.suffix.lower() == ".npz")
    if not files:
        raise InputError(f"the folder {inputs} holds no .npz file. Put one there for each case.")
    return {str(file): file for file in files}


def _start(reference: Reference, name: str, prepare: _Prepare) -> tuple[Seeder, Seeded | Sweep]:
    """Prepare the first case. ONNX's own evaluator stands in for ONNX Runtime if it has to."""
    try:
        return (seeder := Seeder(reference)), _prepare(seeder, name, prepare)
    except CannotRunError as refusal:
        if reference.runtime != references.ONNX_RUNTIME:
            raise
        other = Seeder(Reference(references.ONNX_REFERENCE, reference.model))
        try:
            prepared = prepare(other, name)
        except CannotRunError:
            raise refusal from None
        _log.warning("comparing with %s instead. %s", other.reference.runtime, refusal.__cause__)
        return other, prepared


def _prepare(seeder: Seeder, name: str, prepare: _Prepare) -> Seeded | Sweep:
    try:
        return prepare(seeder, name)
    except CannotRunError as error:
        remedy = "Give valid --inputs, or try another --reference."
        raise CannotRunError(f"{name}: {error} {remedy}") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
