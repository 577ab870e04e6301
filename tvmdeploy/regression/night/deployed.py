"""A case on its device: the candidate build, and the earlier ones that it is compared with."""

import dataclasses
import math
import time
from functools import partial
from pathlib import Path

from tvmdeploy.devices.thermal import ThermalState, read_thermal_state
from tvmdeploy.errors import Error
from tvmdeploy.execution.deploy import Deployment
from tvmdeploy.execution.program_cache import place_cache
from tvmdeploy.execution.report import reading_runner_json
from tvmdeploy.execution.rtvm import DriverChoice, RunnerOptions
from tvmdeploy.options import COMPARED_SEED
from tvmdeploy.package import Package
from tvmdeploy.package.npz import read_npz
from tvmdeploy.regression.detection.comparison import Launcher
from tvmdeploy.regression.detection.verdict import UnavailableError
from tvmdeploy.regression.history.artifacts import ArtifactStore, file_digest, package_digest
from tvmdeploy.regression.history.baseline import BuildId, MeasuredBuild
from tvmdeploy.regression.night.generating import GeneratingBuild
from tvmdeploy.regression.night.measurement import (
    Build,
    DeployedBuild,
    compare_kernels,
    wait_until_cool,
)
from tvmdeploy.regression.night.preparation import Prepared, short
from tvmdeploy.regression.outcome import KernelChange
from tvmdeploy.regression.suite import Settings

# Interleaved launches are short, so that both builds meet the same disturbances in a round.
_LAUNCH_MS = 10.0
_FEWEST_RUNS = 3


class DeployedCase:
    """Valid while the device is locked. `folder` is an empty scratch folder on this machine."""

    def __init__(
        self,
        prepared: Prepared,
        deployment: Deployment,
        settings: Settings,
        artifacts: ArtifactStore,
        folder: Path,
    ) -> None:
        self.prepared, self.deployment, self.settings = prepared, deployment, settings
        self.artifacts, self.folder = artifacts, folder
        self.case = case = prepared.case
        package = prepared.package
        seed = COMPARED_SEED if package.methods[0].symbols and not case.phase else None
        self._options = RunnerOptions(
            case.device, case.threads, case.cpus, settings.timeout_s, seed=seed
        )
        self._driver = DriverChoice(case.opencl_library, case.opencl_device)
        assert deployment.runner.program is not None
        self.build = BuildId(
            package_digest(package),
            file_digest(deployment.runner.program),
            file_digest(prepared.inputs),
            self._options.choose_plans(package.plans)[0],
            tuple(self._options.flags(deployment.runner.device, self._driver)),
        )
        self.files: dict[str, Path] = {
            self.build.package: package.path,
            self.build.runner: deployment.runner.program,
            self.build.inputs: prepared.inputs,
        }
        self.candidate = self._launchable(deployment, package, self.build, prepared.inputs)
        self._baselines: dict[BuildId, Build] = {}

    def thermal_state(self) -> ThermalState:
        self.deployment.job.check()
        return read_thermal_state(self.deployment.job.link)

    def cool_down(self) -> ThermalState:
        return wait_until_cool(self.thermal_state, self.settings, time.sleep)

    def context(self, state: ThermalState) -> dict[str, str]:
        """Whatever could make this night's figures differ from another's."""
        build, info = self.build, self.deployment.runner.device
        shown_flags = [flag for flag in build.flags if flag != "--quiet"]
        context = self.prepared.context | {
            "package": short(build.package),
            "target": str(self.prepared.package.target),
            "runner": short(build.runner),
            "inputs": short(build.inputs),
            "run options": " ".join([f"--device={build.plan}", *shown_flags]),
            "device": f"{info.name}: {info.model}, {len(info.cores)} cores",
            "system": ", ".join(filter(None, [info.system_version, info.platform, state.build])),
        }
        if build.plan == "opencl":
            flags = ["--probe-opencl", *self._driver.flags()]
            output = self.deployment.runner.run(flags, self.settings.timeout_s)
            with reading_runner_json(output) as probe:
                device = probe["devices"][probe["selected"]]
                context["driver"] = f"{device['name']} {device['driver_version']}"
        return context

    def launchers(self, earlier: MeasuredBuild) -> tuple[Launcher, Launcher]:
        runs, baseline = self._runs_per_launch(earlier), self._deploy(earlier.build)
        self.cool_down()
        return partial(baseline.launch, runs), partial(self.candidate.launch, runs)

    def can_run(self, earlier: MeasuredBuild) -> bool:
        try:
            self._deploy(earlier.build)
        except UnavailableError:
            return False
        return True

    def kernel_changes(self, earlier: MeasuredBuild) -> tuple[KernelChange, ...]:
        """Empty unless `earlier` has been deployed for a comparison."""
        if earlier.build not in self._baselines:
            return ()
        return compare_kernels(
            self._baselines[earlier.build], self.candidate, self._runs_per_launch(earlier)
        )

    def _runs_per_launch(self, earlier: MeasuredBuild) -> int:
        if self.case.phase:  # each of its runs is many of the model's already
            return 1
        enough = math.ceil(_LAUNCH_MS / max(earlier.metrics.median_ms, 1e-3))
        return min(self.settings.runs, max(enough, _FEWEST_RUNS))

    def _deploy(self, build: BuildId) -> Build:
        """Deploy an earlier build with its own runner, inputs and options."""
        runner, job, folder = self.deployment.runner, self.deployment.job, self.folder
        try:
            package = Package(self.artifacts.fetch(build.package, folder, is_package=True))
            if build.runner != self.build.runner:
                program = self.artifacts.fetch(build.runner, folder)
                program.chmod(0o700)
                path = runner.store.install_program(program)
                runner = dataclasses.replace(runner, path=path, target=package.target)
            inputs, uploaded = self.prepared.inputs, self.deployment.inputs
            if build.inputs != self.build.inputs:
                inputs = self.artifacts.fetch(build.inputs, folder)
                uploaded = job.upload(inputs)
            model = runner.store.install_package(package, f"earlier{len(self._baselines)}")
            deployment = Deployment(job, runner, model, uploaded)
            deployed = self._launchable(deployment, package, build, inputs)
            # Warm the caches, as the output check did for the candidate.
            deployed.launch(1)
        except Error as error:
            # If the device is at fault, the candidate fails too, and that error is raised instead.
            self.candidate.launch(1)
            raise UnavailableError(str(error)) from error
        self._baselines[build] = deployed
        return deployed

    def _launchable(
        self, deployment: Deployment, package: Package, build: BuildId, inputs: Path
    ) -> Build:
        flags = [f"--device={build.plan}", *build.flags]
        if phase := self.case.phase:
            arrays = read_npz(inputs)
            return GeneratingBuild(deployment, flags, self.settings, package, phase, arrays)
        if build.plan == "opencl":
            cache = place_cache(deployment.runner, package, self._options, self._driver)
            flags.append(f"--pre-compiled={cache}")
        return DeployedBuild(deployment, flags, self.settings)
