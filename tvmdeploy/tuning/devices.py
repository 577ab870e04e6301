"""The devices that tuning measures on: named ones, or those of an existing farm."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvmdeploy.compiler.build import package_target
from tvmdeploy.compiler.records import DeviceModel
from tvmdeploy.errors import DeviceError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.opencl import probe_opencl
from tvmdeploy.rpc import Farm, Worker, open_farm
from tvmdeploy.toolchain.opencl_device import OpenClDevice
from tvmdeploy.toolchain.target import Target, host_target, target_for_device

# How long tuning waits at its start for a farm whose devices are all busy.
WAIT_S = 60.0

_DESCRIBING_S = 120


@dataclass(frozen=True)
class NamedDevices:
    """Devices of one model. `access` reaches the first, which answers for all."""

    on: Sequence[str]
    access: DeviceAccess
    cpus: str | None

    def target(self) -> Target:
        return self.access.target()

    def gpu(self, target: Target) -> OpenClDevice:
        return probe_opencl(self.access, package_target(target))

    def open(self, target: Target, threads: int | None) -> contextlib.AbstractContextManager[Farm]:
        return open_farm(self.on, package_target(target), self.access, threads, self.cpus)


@dataclass(frozen=True)
class FarmDevices:
    """The devices that someone else serves at a tracker."""

    farm: Farm

    def target(self) -> Target:
        device = self._description
        if device["cpu_features"] is not None:
            features = frozenset(device["cpu_features"])
            system, arch, libc = (device[name] for name in ("system", "arch", "libc"))
            return target_for_device(system, arch, libc, features, device["core_name"])
        if self.farm.is_on_host:
            return host_target()
        raise UsageError(
            "a stock TVM server does not say what its CPU can do. Give --target with -mtriple."
        )

    def gpu(self, target: Target) -> OpenClDevice:
        return OpenClDevice.from_json(_opencl_entry(self._description))

    def open(self, target: Target, threads: int | None) -> contextlib.AbstractContextManager[Farm]:
        return contextlib.nullcontext(self.farm)

    @cached_property
    def _description(self) -> dict[str, Any]:
        with self.farm.lease(wait_s=WAIT_S, session_s=_DESCRIBING_S) as worker:
            return worker.describe()


def identify(farm: Farm, target: Target, threads: int | None) -> dict[str, DeviceModel]:
    """The farm's devices as records name them, for `cpu` and, if the target has it, `opencl`."""
    with farm.lease(wait_s=WAIT_S, session_s=_DESCRIBING_S) as worker:
        return _models(worker, target, threads)


def check_same_model(
    worker: Worker, target: Target, threads: int | None, expected: dict[str, DeviceModel]
) -> None:
    for runs_on, model in _models(worker, target, threads).items():
        if model != expected[runs_on]:
            raise UsageError(
                f"the devices differ, so their times do not compare: {expected[runs_on]} and "
                f"{model}. Tune each model of device in a run of its own."
            )


def _models(worker: Worker, target: Target, threads: int | None) -> dict[str, DeviceModel]:
    device = worker.describe()
    names = {"cpu": device["model"]}
    if target.opencl is not None:
        names["opencl"] = _opencl_entry(device)["name"]
    counts = device["cores"] or 0, threads or device["threads"] or 0
    return {runs_on: DeviceModel(name, *counts) for runs_on, name in names.items()}


def _opencl_entry(device: dict[str, Any]) -> dict[str, Any]:
    if device["opencl"] is None:
        raise DeviceError(
            f"the server of {device['model']} has no OpenCL device. Tune for its CPU, or serve it "
            "with a runner that can open the driver (docs/opencl.md)."
        )
    return dict(device["opencl"])
