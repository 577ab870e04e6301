"""The whole way from a model file to a package."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from numpy.typing import ArrayLike

from tvmdeploy.compiler.build import Build, Offload
from tvmdeploy.compiler.dump import dump_paths, write_dumps
from tvmdeploy.compiler.llvm_target import find_tag, tvm_target
from tvmdeploy.compiler.opencl_target import describe_gpu, find_device, fit_to_driver
from tvmdeploy.compiler.pass_config import pass_context
from tvmdeploy.compiler.passes import MAX_OPT_LEVEL, Passes, Trace
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.compiler.recorded_choices import RecordedChoices
from tvmdeploy.compiler.records import read_records
from tvmdeploy.devices import probe_device
from tvmdeploy.errors import UsageError
from tvmdeploy.execution.opencl import OpenClPeer, build_programs
from tvmdeploy.execution.rtvm import DriverChoice
from tvmdeploy.files import StrPath, atomic_write, check_writable, draft_of
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.frontend.source import open_model
from tvmdeploy.options import DEFAULT_LOCK_TIMEOUT_S
from tvmdeploy.package import Package
from tvmdeploy.progress import Progress
from tvmdeploy.toolchain.link import find_cross_compiler
from tvmdeploy.toolchain.target import Target, host_target, parse_target, target_for_device
from tvmdeploy.toolchain.target_syntax import TargetLike
from tvmdeploy.verification.self_check import check_compiled

_log = logging.getLogger(__name__)


def compile_model(
    model: StrPath,
    output: StrPath = "module.tar",
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    input_values: Mapping[str, ArrayLike] | StrPath | None = None,
    outputs: Sequence[str] | None = None,
    model_format: str | None = None,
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
    opt_level: int = MAX_OPT_LEVEL,
    disabled_pass: Sequence[str] = (),
    pass_config: Mapping[str, object] | None = None,
    dump_code: Sequence[str] = (),
    pin_cpu: Sequence[str] = (),
    cpu_fallback: bool = False,
    precompile: bool = False,
    dump_offloads: StrPath | None = None,
    opencl_library: str | None = None,
    opencl_device: str | int | None = None,
    lock_timeout_s: float = DEFAULT_LOCK_TIMEOUT_S,
    progress: Progress | None = None,
    _trace: Trace | None = None,
) -> Package:
    """Compile a model file to a package, and check it if this machine can run it.

    `input_shapes` fixes the inputs whose dimensions the model leaves open. `input_values`
    freezes inputs, and `outputs` ends the model at the named tensors. `target` is written as
    for `--target`. If it names no triple, the device `on` is asked what it is; that is this
    machine by default. `tuning_records` is a file from `tvmdeploy.tune`. The options from
    `opt_level` on are those of docs/compiling.md, and from `pin_cpu` on those of docs/opencl.md.
    """
    precision = Precision(mixed_precision, weight_dtype, quantize)
    passes = Passes.at_level(opt_level, disabled_pass, _trace)
    context, timing = pass_context(pass_config or {}), passes.trace.timing
    parsed = parse_target(
        target, target_host, default=lambda: target_of(on, ssh_config), find_tag=find_tag
    )
    linker = find_cross_compiler(cross_compiler, cross_compiler_options)
    pins = [pin_cpu] if isinstance(pin_cpu, str) else list(pin_cpu)
    if parsed.opencl is None and (pins or cpu_fallback or precompile):
        raise UsageError(
            '--pin-cpu, --cpu-fallback and --precompile need OpenCL. Add --target "opencl, llvm".'
        )
    dumps = dump_paths(output, dump_code, parsed.opencl is not None)
    written = [path for path in (output, dump_offloads, *dumps.values()) if path is not None]
    _check_outputs(model, tuning_records, written)
    records = None if tuning_records is None else read_records(tuning_records)
    with timing("import"):
        source = open_model(
            model,
            input_shapes=input_shapes,
            input_values=input_values,
            outputs=outputs,
            model_format=model_format,
            quantize=quantize,
            calibration=calibration,
        )
        graph = import_model(source)

    offload, device, peer, programs, choices = None, None, None, None, None
    driver = DriverChoice(opencl_library, opencl_device)
    if on or precompile or driver.flags():
        peer = OpenClPeer(
            on or "local", ssh_config, driver, lock_timeout_s, progress or (lambda _: None)
        )
    if parsed.opencl is not None:
        device = find_device(parsed, peer, optional=cpu_fallback and not precompile)
        offload = Offload(describe_gpu(parsed, device), pins, cpu_fallback)
    if records is not None:
        names = {} if on is None else {"cpu": probe_device(on, ssh_config=ssh_config).model}
        names |= {"opencl": device.name} if device else {}
        choices = RecordedChoices(records, str(tuning_records), parsed, names)
    with context:
        build = Build(graph, parsed, linker, offload, choices, passes, precision)
    if offload and not build.uses_opencl:
        _log.warning("no part of %s runs on OpenCL; --dump-offloads tells why", model)
    elif peer is not None and device is not None:
        with context, timing("driver"), tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
            draft = Path(folder, "draft.tar")
            fit_to_driver(build, peer, device, draft)
            programs = build_programs(build.write(draft), peer) if precompile else None
    # Dumps come first, since they are most wanted when the check fails.
    with context:
        write_dumps(build, graph, tvm_target(parsed), dumps)
    with draft_of(output) as draft:
        with timing("write"):
            package = build.write(draft, programs)
        if verify:
            with timing("verify"):
                check = check_compiled(source, package)
            passes.trace.verdict, passes.trace.findings = check.summary, check.report
    if dump_offloads is not None:
        with atomic_write(dump_offloads) as file:
            report = build.placement | passes.trace.findings
            file.write(json.dumps(report, indent=2, ensure_ascii=False).encode() + b"\n")
    return Package(output)


def _check_outputs(model: StrPath, records: StrPath | None, outputs: Sequence[StrPath]) -> None:
    taken = {Path(model).resolve(): "the model"}
    if records is not None:
        taken[Path(records).resolve()] = "the records"
    for path in outputs:
        check_writable(path)
        if replaced := taken.get(Path(path).resolve()):
            raise UsageError(f"writing {path} would replace {replaced}. Choose another path.")
        taken[Path(path).resolve()] = "the package"


def target_of(on: str | None, ssh_config: StrPath | None) -> Target:
    if on is None or on == "local":
        return host_target()
    device = probe_device(on, ssh_config=ssh_config)
    return target_for_device(device.system, device.arch, device.libc, device.cpu_features)
