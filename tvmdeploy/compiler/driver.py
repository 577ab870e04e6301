"""The whole way from a model file to a package."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmdeploy.compiler.build import Build, Offload
from tvmdeploy.compiler.llvm_target import find_tag
from tvmdeploy.compiler.opencl_target import describe_gpu, find_device
from tvmdeploy.compiler.recorded_choices import RecordedChoices
from tvmdeploy.compiler.records import read_records
from tvmdeploy.errors import UsageError
from tvmdeploy.files import StrPath, atomic_write, check_writable
from tvmdeploy.frontend import load_model
from tvmdeploy.package import Package
from tvmdeploy.toolchain.link import find_cross_compiler
from tvmdeploy.toolchain.target import Target, host_target, parse_target, target_for_device
from tvmdeploy.toolchain.target_syntax import TargetLike


def compile_model(
    model: StrPath,
    output: StrPath = "module.tar",
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    target: TargetLike | None = None,
    target_host: TargetLike | None = None,
    on: str | None = None,
    ssh_config: StrPath | None = None,
    cross_compiler: StrPath | None = None,
    cross_compiler_options: str | Sequence[str] | None = None,
    tuning_records: StrPath | None = None,
    pin_cpu: Sequence[str] = (),
    cpu_fallback: bool = False,
    precompile: bool = False,
    dump_offloads: StrPath | None = None,
) -> Package:
    """Compile an ONNX file to a package.

    `input_shapes` fixes the inputs whose dimensions the model leaves open. `target` is written as
    for `--target`. If it names no triple, the device `on` is asked what it is; that is this
    machine by default. `tuning_records` is a file from `tvmdeploy.tune`. The last four options are
    those of docs/opencl.md.
    """
    parsed = parse_target(
        target, target_host, default=lambda: target_of(on, ssh_config), find_tag=find_tag
    )
    linker = find_cross_compiler(cross_compiler, cross_compiler_options)
    pins = [pin_cpu] if isinstance(pin_cpu, str) else list(pin_cpu)
    if parsed.opencl is None and (pins or cpu_fallback or precompile):
        raise UsageError(
            '--pin-cpu, --cpu-fallback and --precompile need OpenCL. Add --target "opencl, llvm".'
        )
    for path in filter(None, (output, dump_offloads)):
        check_writable(path)
        if Path(path).resolve() == Path(model).resolve():
            raise UsageError(f"writing {path} would replace the model. Choose another path.")
        if tuning_records is not None and Path(path).resolve() == Path(tuning_records).resolve():
            raise UsageError(f"writing {path} would replace the records. Choose another path.")
    records = None if tuning_records is None else read_records(tuning_records)
    graph = load_model(Path(model), input_shapes or {})

    offload, device, programs, choices = None, None, None, None
    on = on or ("local" if precompile else None)
    if parsed.opencl is not None:
        device = find_device(parsed, on, ssh_config, optional=cpu_fallback and not precompile)
        offload = Offload(describe_gpu(parsed, device), pins, cpu_fallback)
    if records is not None:
        names = {} if on is None else {"cpu": _model_of(on, ssh_config)}
        names |= {"opencl": device.name} if device else {}
        choices = RecordedChoices(records, str(tuning_records), parsed, names)
    build = Build(graph, parsed, linker, offload, choices)
    if on is not None and device is not None and build.uses_opencl:
        programs = try_on_device(build, on, ssh_config, precompile=precompile)
    package = build.write(Path(output), programs)
    if dump_offloads is not None:
        with atomic_write(dump_offloads) as file:
            file.write(json.dumps(build.placement, indent=2, ensure_ascii=False).encode() + b"\n")
    return package


def try_on_device(
    build: Build, on: str, ssh_config: StrPath | None, *, precompile: bool
) -> bytes | None:
    """Fit the work-groups to what the driver makes of each kernel; gives its binaries if asked."""
    from tvmdeploy.execution.opencl import build_programs, kernel_limits

    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        while True:  # each round shrinks a work-group, so this ends
            draft = build.write(Path(folder, "draft.tar"))
            if not build.fit_work_groups(kernel_limits(draft, on, ssh_config=ssh_config)):
                return build_programs(draft, on, ssh_config=ssh_config) if precompile else None


def _model_of(on: str, ssh_config: StrPath | None) -> str:
    from tvmdeploy.devices import probe_device

    return probe_device(on, ssh_config=ssh_config).model


def target_of(on: str | None, ssh_config: StrPath | None) -> Target:
    if on is None or on == "local":
        return host_target()
    from tvmdeploy.devices import probe_device

    device = probe_device(on, ssh_config=ssh_config)
    return target_for_device(device.system, device.arch, device.libc, device.cpu_features)
