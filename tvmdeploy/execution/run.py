"""One run of a package: check the inputs, deploy, execute, and fetch the results."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tvmdeploy.devices import Device, find_device
from tvmdeploy.errors import DeviceError, InputError, UsageError
from tvmdeploy.execution.inputs import prepare_inputs
from tvmdeploy.execution.npz import read_npz, write_npz
from tvmdeploy.execution.report import Report, Result, parse_report
from tvmdeploy.execution.rtvm import RunnerOptions, check_choice, run_rtvm
from tvmdeploy.files import StrPath
from tvmdeploy.options import DEFAULT_TIMEOUT_S, FILL_MODES, OUTPUT_KEYS
from tvmdeploy.package import Package
from tvmdeploy.toolchain.runner import runner_for


def run_package(
    package: Package | StrPath,
    inputs: Mapping[str, ArrayLike] | StrPath | None = None,
    *,
    on: str = "local",
    device: str = "cpu",
    threads: int | None = None,
    fill_mode: str = "random",
    repeat: int | None = None,
    number: int | None = None,
    end_to_end: bool = False,
    profile: bool = False,
    output_keys: str = "name",
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Result:
    """Run a package on `local`, `adb` or `adb:SERIAL`.

    `inputs` holds arrays by name, or is the path of an npz file; `fill_mode` supplies the rest.
    The model runs once, unless one of these options asks for timing. It then gives `repeat`
    samples (10 by default), each the mean of `number` runs. `end_to_end` counts the copying of
    inputs and outputs too, and `profile` adds a separate pass that times each kernel.
    """
    options = RunnerOptions(device, threads, repeat, number, end_to_end, profile, timeout_s)
    check_choice("fill_mode", fill_mode, FILL_MODES)
    check_choice("output_keys", output_keys, OUTPUT_KEYS)
    # Reopened even if it is a Package, whose file may have been compiled over since.
    package = Package(package)
    arrays = prepare_inputs(package.inputs, _named_arrays(inputs), fill_mode)
    runner = runner_for(package.target)
    with find_device(on) as machine:
        outputs, report = _execute(machine, runner, package, arrays, options)
    return Result(
        outputs={
            spec.name if output_keys == "name" else f"output_{position}": outputs[spec.name]
            for position, spec in enumerate(package.outputs)
        },
        report=report,
        on=machine.name,
    )


def _named_arrays(inputs: Mapping[str, ArrayLike] | StrPath | None) -> Mapping[str, ArrayLike]:
    if inputs is None:
        return {}
    if isinstance(inputs, Mapping):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        return read_npz(inputs)
    raise UsageError(
        f"inputs is of type {type(inputs).__name__}. "
        "Pass a dict of arrays by input name, or the path of an npz file."
    )


def _execute(
    machine: Device,
    runner: Path,
    package: Package,
    inputs: Mapping[str, np.ndarray],
    options: RunnerOptions,
) -> tuple[dict[str, np.ndarray], Report]:
    program, model = machine.install(runner, package)
    outputs_path, report_path = f"{machine.folder}/outputs.npz", f"{machine.folder}/report.json"
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as temporary:
        staging = Path(temporary)
        write_npz(staging / "inputs.npz", inputs)
        files = [
            f"--model={model}",
            f"--input={machine.upload(staging / 'inputs.npz')}",
            f"--output={outputs_path}",
            f"--json={report_path}",
        ]
        run_rtvm(machine, program, [*files, *options.flags()], options.timeout_s)
        try:
            machine.download(outputs_path, staging / "outputs.npz")
            machine.download(report_path, staging / "report.json")
            outputs = read_npz(staging / "outputs.npz")
        except (InputError, OSError) as error:
            raise DeviceError(
                f"cannot fetch the results from {machine.name} ({error.__cause__ or error}). "
                f"Check the free space in {staging.parent}, then run again."
            ) from error
        return outputs, parse_report((staging / "report.json").read_bytes())
