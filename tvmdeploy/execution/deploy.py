"""Getting a package, its runner and its inputs onto a device."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.devices import DeviceInfo, Job, Link, Store, retry_if_lost
from tvmdeploy.execution.rtvm import Runner
from tvmdeploy.package import Package, PackageTarget
from tvmdeploy.progress import Progress, Step
from tvmdeploy.toolchain.runner import runner_for


@dataclass(frozen=True)
class Deployment:
    """A job that is ready to run. `model` and `inputs` are paths on the device."""

    job: Job
    runner: Runner
    model: str
    inputs: str


@contextlib.contextmanager
def deploy(
    link: Link,
    info: DeviceInfo,
    package: Package,
    inputs: Path,
    *,
    lock_timeout_s: float,
    progress: Progress,
) -> Iterator[Deployment]:
    """Hold the device for the block. A connection that breaks before it is tried once more."""
    # A first cross build takes minutes, during which others can have the device.
    program = _build_runner(package.target, info, progress)

    def attempt() -> tuple[Deployment, contextlib.ExitStack]:
        with contextlib.ExitStack() as stack:
            job = stack.enter_context(Job(link, lock_timeout_s=lock_timeout_s, progress=progress))
            store = Store(job)
            runner = Runner(job, store.install_program(program), package.target, info)
            # It may still work, through emulation or 32-bit support. Ask before sending weights.
            if package.target.arch != info.arch:
                runner.check_executable()
            deployment = Deployment(job, runner, store.install_package(package), job.upload(inputs))
            return deployment, stack.pop_all()

    deployment, held = retry_if_lost(link, attempt)
    with held:
        yield deployment


def _build_runner(target: PackageTarget, info: DeviceInfo, progress: Progress) -> Path:
    return runner_for(
        target,
        device_libc=info.libc,
        device_libc_version=info.libc_version,
        device_arch=info.arch,
        progress=lambda text: progress(Step(text)),
    )
