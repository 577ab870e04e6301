"""One run of a package: deploy it, execute its plans, and fetch the results."""

import functools
import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tvmdeploy.devices import DeviceInfo, Link, probe_device, probe_link
from tvmdeploy.errors import DeviceError, InputError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.deploy import Deployment, deploy
from tvmdeploy.execution.program_cache import fetch_cache, place_cache
from tvmdeploy.execution.report import Report, Result, parse_report
from tvmdeploy.execution.rtvm import DriverChoice, RunnerOptions, printed_json
from tvmdeploy.package import Package
from tvmdeploy.package.npz import read_npz, write_npz

_log = logging.getLogger(__name__)


def run_plans(
    package: Package, inputs: Mapping[str, np.ndarray], options: RunnerOptions, access: DeviceAccess
) -> dict[str, Result]:
    """The result of each plan that the options choose."""
    results, driver = {}, access.driver
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder, access.connect() as link:
        staging, file = Path(folder), Path(folder, "inputs.npz")
        write_npz(file, inputs)
        info = describe_device(link, options)
        flags = options.flags(info, driver)
        with deploy(link, info, package, access, file) as held:
            for plan in options.choose_plans(package.plans):
                outputs, report = _run_plan(held, package, plan, options, driver, flags, staging)
                results[plan] = Result(outputs, report, link.name)
    return results


def describe_device(link: Link, options: RunnerOptions) -> DeviceInfo:
    # Of this machine's description, only the usable cores can change while we run.
    is_known = link.name == "local" and options.cpus is None
    return _this_machine() if is_known else probe_link(link)


@functools.cache
def _this_machine() -> DeviceInfo:
    return probe_device("local")


def _run_plan(
    deployment: Deployment,
    package: Package,
    plan: str,
    options: RunnerOptions,
    driver: DriverChoice,
    flags: Sequence[str],
    staging: Path,
) -> tuple[dict[str, np.ndarray], Report]:
    flags = [f"--device={plan}", *flags]
    if plan == "opencl" and (cache := place_cache(deployment.runner, package, options, driver)):
        flags.append(f"--pre-compiled={cache}")
    outputs, report = _execute(deployment, package, flags, options.timeout_s, staging)
    for note in report.notes:
        _log.warning("%s: %s", deployment.job.name, note)
    if report.program_cache in ("miss", "rebuilt"):
        fetch_cache(deployment.job, options, staging)
    return outputs, report


def _execute(
    deployment: Deployment, package: Package, flags: Sequence[str], timeout_s: float, staging: Path
) -> tuple[dict[str, np.ndarray], Report]:
    job = deployment.job
    # On this machine the runner can write straight to where the results are read.
    folder = staging if job.is_local else job.folder
    files = [
        f"--model={deployment.model}",
        f"--input={deployment.inputs}",
        f"--output={folder}/outputs.npz",
        # A profile names the graph's nodes, so a sealed package's stays off the device's disk.
        "--json=-" if package.seal else f"--json={folder}/report.json",
    ]
    printed = deployment.runner.run([*files, *flags], timeout_s, package.seal)
    try:
        if not job.is_local:
            for name in ["outputs.npz"] if package.seal else ["outputs.npz", "report.json"]:
                job.download(f"{folder}/{name}", staging / name)
        outputs = read_npz(staging / "outputs.npz")
        if package.seal:
            return outputs, parse_report(printed_json(printed).encode())
        return outputs, parse_report((staging / "report.json").read_bytes())
    except (InputError, OSError) as error:
        raise DeviceError(
            f"cannot fetch the results from {job.name} ({error.__cause__ or error}). "
            f"Check the free space in {staging.parent}, then run again."
        ) from error
