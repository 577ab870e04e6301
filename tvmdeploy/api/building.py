"""The stages from a model file to a checked package. Importing this loads TVM and ONNX."""

import functools
import gc
import logging
from collections.abc import Mapping
from pathlib import Path

from tvmdeploy.api.checking.levels import check_compiled, expected_level
from tvmdeploy.api.importing import check_generation_options, import_source, open_source
from tvmdeploy.api.opencl import fit_to_driver, precompile
from tvmdeploy.api.request import BuildSettings, Outcome, Request
from tvmdeploy.compiler.build import Build, Model, build_code, emulate, machine_of
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.dump import write_dumps
from tvmdeploy.compiler.opencl_target import describe_gpu, spell_out
from tvmdeploy.compiler.packaging import write_build
from tvmdeploy.compiler.pass_config import pass_context
from tvmdeploy.compiler.pipeline import PASS_NAMES, Offload, PassOptions
from tvmdeploy.compiler.recorded_choices import RecordedChoices
from tvmdeploy.compiler.records import read_records
from tvmdeploy.compiler.trace import Trace
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.isolation import one_child
from tvmdeploy.package import Package, checks
from tvmdeploy.progress import Step

_MOST_HELD_BYTES = 256 << 20

_log = logging.getLogger(__name__)


def build_model(
    model: Model, settings: BuildSettings, access: DeviceAccess, choices: Choices, trace: Trace
) -> Build:
    """Run the passes, generate the code and fit it to the driver. Tuning starts from this too."""
    target, offload = settings.target, None
    if target.opencl is not None:
        gpu = describe_gpu(target, settings.gpu)
        offload = Offload(gpu, settings.opencl.pin_cpu, settings.opencl.cpu_fallback)
        target = spell_out(target, gpu)
    disabled = frozenset(settings.passes.disabled_pass)
    options = PassOptions(
        machine_of(target),
        offload,
        settings.precision,
        choices,
        disabled,
        trace,
        small_package=target.is_portable,
    )
    build = build_code(model, target, options, settings.linker)
    if settings.gpu and settings.driver and build.calls_on("opencl"):
        with trace.timing("driver"):
            fit_to_driver(build, settings, access)
    return build


@one_child(start_now=True)
def build_package(
    request: Request, path: Path, access: DeviceAccess, dumps: dict[str, Path], trace: Trace
) -> Outcome:
    """Write the package to `path`, and check it."""
    settings, timing = request.build, trace.timing
    trace.resolve(PASS_NAMES)
    context = pass_context(settings.passes.pass_config or {})
    records = None if request.tuning_records is None else read_records(request.tuning_records)
    check_generation_options(request.source, settings.target, request.check.min_sqnr)
    with timing("import"):
        source = open_source(request.source, settings.precision, access.notify)
    if isinstance(source, GenerativeModel):
        access.notify(Step(f"Compiling for a context of {source.generation.context} tokens"))

    @functools.cache
    def built() -> tuple[Build, bytes | None]:
        """With the driver's program cache, if the package is to embed it."""
        with timing("import"):
            imported = import_source(source, settings.precision, machine_of(settings.target))
        choices, programs = Choices(), None
        if records is not None:
            name = str(request.tuning_records)
            choices = RecordedChoices(records, name, settings.target, request.device_names)
        with context:
            build = build_model(imported, settings, access, choices, trace)
            if settings.target.opencl is not None and not build.calls_on("opencl"):
                model = request.source.model
                _log.warning("no part of %s runs on OpenCL; --dump-offloads tells why", model)
            elif settings.opencl.precompile:
                with timing("driver"):
                    programs = precompile(build, settings, access)
            # The dumps precede the check, since they are most wanted when it fails.
            write_dumps(build, dumps)
        return build, programs

    def release_large_build() -> None:
        """The reference runtime needs that memory. If the build is wanted later, it is redone."""
        if path.stat().st_size > _MOST_HELD_BYTES:
            built.cache_clear()
            gc.collect()

    def write(levels: Mapping[str, str]) -> Package:
        build, programs = built()
        with timing("write"):
            return write_build(build, path, programs, checks=levels)

    def write_emulated(copy: Path, names: frozenset[str] | None) -> Package:
        build = built()[0]
        with context:
            package = write_build(emulate(build, names), copy)
        del build
        release_large_build()
        return package

    plans = built()[0].cpu_features
    if not request.check.verify:
        write(dict.fromkeys(plans, checks.NONE))
        return Outcome()
    # A draft that fails is discarded, so it can record its check before the check has run.
    arch = settings.target.arch
    expected = {plan: expected_level(arch, needs, access) for plan, needs in plans.items()}
    package = write(expected)
    if checks.EMULATED not in expected.values():
        release_large_build()
    with timing("verify"):
        check = check_compiled(
            source,
            package,
            request.check,
            access,
            emulate=write_emulated,
            has_driver=settings.gpu is not None,
            sealed=settings.sealed,
        )
    if check.levels != expected:
        write(check.levels)
    # By the next compile, this machine may have an OpenCL driver or more free memory.
    may_improve = check.gap and any(
        level == checks.NONE or (level == checks.GRAPH_ONLY and expected[plan] == checks.HOST)
        for plan, level in check.levels.items()
    )
    return Outcome(check.summary, check.report, check.gap, not may_improve)
