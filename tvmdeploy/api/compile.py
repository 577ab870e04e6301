"""`compile`: a model file becomes a checked package. A cache hit loads neither TVM nor ONNX."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmdeploy.api.caching.lookup import fetch_or_build, open_store
from tvmdeploy.api.options import (
    ArraysOrFile,
    CacheOptions,
    CheckOptions,
    ModelOptions,
    OpenClOptions,
    PassSelection,
    TargetOptions,
    keywords_of,
)
from tvmdeploy.api.request import BuildSettings, Outcome, Request
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.compiler.trace import IrPrinting, Trace
from tvmdeploy.devices import DeviceInfo
from tvmdeploy.errors import UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.rtvm import DriverChoice
from tvmdeploy.extents import DimsLike, ShapesLike
from tvmdeploy.files import StrPath, draft_of, write_json
from tvmdeploy.frontend.formats.store import temporary_conversions
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.options import DEFAULT_OUTPUT
from tvmdeploy.overwriting import check_outputs
from tvmdeploy.package import Package
from tvmdeploy.package.sealing import Seal, read_key, seal_file
from tvmdeploy.progress import Progress
from tvmdeploy.toolchain.target import Target
from tvmdeploy.toolchain.target_syntax import TargetLike

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DebugOptions:
    """What a compile shows besides its package."""

    dump_code: Sequence[str] = ()
    dump_offloads: StrPath | None = None
    ir: IrPrinting = field(default_factory=IrPrinting)
    times_passes: bool = False

    @property
    def needs_passes(self) -> bool:
        """Whether the passes have to run, even if the cache has their result."""
        return bool(self.dump_code or self.ir.before or self.ir.after or self.times_passes)


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    source: ModelOptions
    output: StrPath = DEFAULT_OUTPUT
    precision: Precision = field(default_factory=Precision)
    target: TargetOptions = field(default_factory=TargetOptions)
    opencl: OpenClOptions = field(default_factory=OpenClOptions)
    passes: PassSelection = field(default_factory=PassSelection)
    access: DeviceAccess = field(default_factory=DeviceAccess)
    check: CheckOptions = field(default_factory=CheckOptions)
    cache: CacheOptions = field(default_factory=CacheOptions)
    debug: DebugOptions = field(default_factory=DebugOptions)
    tuning_records: StrPath | None = None
    key_file: StrPath | None = None

    def __post_init__(self) -> None:
        if self.key_file is not None and self.debug.dump_code:
            raise UsageError("--dump-code would write the code that --key-file hides. Keep one.")


@dataclass(frozen=True)
class Compilation:
    """What compiling gives."""

    package: Package
    verdict: str  # of the check against a reference runtime
    gap: str  # the part of the verdict that says what remains unchecked
    findings: Mapping[str, Any]  # what the check adds to the placement report
    pass_seconds: Mapping[str, float]  # empty if the package is from the cache
    from_cache: bool

    @property
    def placement_report(self) -> dict[str, Any]:
        """The document of `--dump-offloads`."""
        return {**self.package.manifest.placement, **self.findings}

    def warn_of_gap(self, model: StrPath) -> None:
        """For callers that do not show the verdict."""
        if self.gap:
            _log.warning("%s is not fully checked. %s", model, self.gap)


def compile_model(  # noqa: PLR0913 (the public keywords)
    model: StrPath,
    output: StrPath = CompileOptions.output,
    *,
    input_shapes: ShapesLike | None = None,
    dims: DimsLike | None = None,
    context: int | None = None,
    input_values: ArraysOrFile | None = None,
    outputs: Sequence[str] | None = None,
    model_format: str | None = None,
    accept_conversion: bool = False,
    quantize: str | None = None,
    calibration: CalibrationData | None = None,
    mixed_precision: bool = False,
    weight_dtype: str | None = None,
    target: TargetLike | None = None,
    target_host: TargetLike | None = None,
    on: str | None = None,
    ssh_config: StrPath | None = None,
    cross_compiler: StrPath | None = None,
    cross_compiler_options: str | Sequence[str] | None = None,
    tuning_records: StrPath | None = None,
    verify: bool = True,
    min_sqnr: float | None = None,
    check_timeout_s: float = CheckOptions.check_timeout_s,
    opt_level: int = PassSelection.opt_level,
    disabled_pass: Sequence[str] = (),
    pass_config: Mapping[str, object] | None = None,
    dump_code: Sequence[str] = (),
    pin_cpu: Sequence[str] = (),
    cpu_fallback: bool = False,
    precompile: bool = False,
    dump_offloads: StrPath | None = None,
    opencl_library: str | None = None,
    opencl_device: str | int | None = None,
    cache: bool = True,
    cache_dir: StrPath | None = None,
    cache_key: str | None = None,
    key_file: StrPath | None = None,
    lock_timeout_s: float = DeviceAccess.lock_timeout_s,
    progress: Progress | None = None,
) -> Package:
    """Compile a model file to a package, and check it on the device `on` or else on this machine.

    The model's open dimensions stay open. `input_shapes` narrows them by input, and `dims` by
    name, each to a number or a range such as "1..512", as in docs/open-sizes.md. `input_values`
    freezes inputs, and `outputs` ends the model at the named tensors. `target` is written as
    for `--target`. If it names no triple, the device `on` is asked what it is; that is this
    machine by default. `tuning_records` is a file from `tvmdeploy.tune`. The options from
    `opt_level` on and from `cache` on are those of docs/compiling.md, and from `pin_cpu` on
    those of docs/opencl.md. `key_file` seals the package, as in docs/sealing.md.

    `model` may also be the folder or the Hugging Face name of a language or speech model, whose
    cache holds `context` tokens, as in docs/generating.md.

    A failed check raises CheckError, as does a conversion that differs from the model, without
    `accept_conversion`. What the check leaves unchecked is logged as a warning.
    `min_sqnr` and `check_timeout_s` are its limits, as in docs/verifying.md.
    """
    source = ModelOptions(
        model,
        input_shapes,
        input_values,
        outputs,
        model_format,
        accept_conversion,
        calibration,
        dims,
        context,
    )
    driver = DriverChoice(opencl_library, opencl_device)
    options = CompileOptions(
        source=source,
        output=output,
        precision=Precision(mixed_precision, weight_dtype, quantize),
        target=TargetOptions(target, target_host, cross_compiler, cross_compiler_options),
        opencl=OpenClOptions(pin_cpu, cpu_fallback, precompile),
        passes=PassSelection(opt_level, disabled_pass, pass_config),
        access=DeviceAccess(on, ssh_config, driver, lock_timeout_s, progress),
        check=CheckOptions(verify, min_sqnr, check_timeout_s),
        cache=CacheOptions(cache, cache_dir, cache_key),
        debug=DebugOptions(dump_code, dump_offloads),
        tuning_records=tuning_records,
        key_file=key_file,
    )
    compilation = compile_with(options)
    compilation.warn_of_gap(model)
    return compilation.package


def compile_with(options: CompileOptions) -> Compilation:
    output, access, cache, debug = options.output, options.access, options.cache, options.debug
    key = None if options.key_file is None else read_key(options.key_file)
    store = open_store(cache.cache_dir) if cache.cache and key is None else None
    device = functools.cache(access.probe)
    target = options.target.resolve(lambda: access.target(device))
    options.opencl.check_target(target)
    dumps = _dump_paths(output, debug.dump_code, target)
    check_outputs([output, debug.dump_offloads, *dumps.values()], keywords_of(options))
    request, trace = _request(options, target, device), Trace(debug.ir)

    def build() -> Outcome:
        from tvmdeploy.api.building import build_package

        return build_package(request, draft, access, dumps, trace)

    with draft_of(output) if key is None else _draft_to_seal(output, key) as draft:
        if store is None:
            outcome, from_cache = build(), False
        else:
            outcome, from_cache = fetch_or_build(
                store, request, cache.cache_key, draft, build, must_build=debug.needs_passes
            )
    package = Package(output) if key is None else Package.from_seal(Seal(Path(output), key))
    compilation = Compilation(
        package, outcome.verdict, outcome.gap, outcome.findings, dict(trace.seconds), from_cache
    )
    if debug.dump_offloads is not None:
        write_json(debug.dump_offloads, compilation.placement_report, ensure_ascii=False)
    return compilation


def _request(options: CompileOptions, target: Target, device: Callable[[], DeviceInfo]) -> Request:
    """Ask the device what the package depends on. `device` probes it when first called."""
    access, opencl, linker = options.access, options.opencl, options.target.linker()
    gpu, driver = None, None
    if target.opencl is not None:
        from tvmdeploy.api.opencl import find_device

        is_named = access.on or opencl.precompile or access.driver.flags()
        optional = opencl.cpu_fallback and not opencl.precompile
        gpu = find_device(target, access if is_named else None, optional=optional)
        driver = access.driver if is_named else None
    names = {"opencl": gpu.name} if gpu else {}
    if options.tuning_records is not None and access.on is not None:
        names["cpu"] = device().model
    sealed = options.key_file is not None
    build = BuildSettings(
        target, linker, options.precision, opencl, gpu, driver, options.passes, sealed
    )
    checked_on = _identity(device()) if options.check.verify and access.is_remote else None
    return Request(options.source, build, options.tuning_records, names, options.check, checked_on)


def _identity(device: DeviceInfo) -> str:
    """`adb` may stand for another phone by the next compile, and a phone may be updated."""
    return f"{device.name}, {device.model}, {device.platform}, {device.libc_version}"


@contextlib.contextmanager
def _draft_to_seal(output: StrPath, key: bytes) -> Iterator[Path]:
    """Keeps the unsealed draft out of the cache and of the output's folder, which may be shared."""
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder, temporary_conversions():
        draft = Path(folder, "draft.tar")
        yield draft
        seal_file(draft, Path(output), key)


def _dump_paths(output: StrPath, formats: Sequence[str], target: Target) -> dict[str, Path]:
    if not formats:
        return {}
    from tvmdeploy.compiler.dump import dump_paths

    return dump_paths(output, formats, target.opencl is not None)
