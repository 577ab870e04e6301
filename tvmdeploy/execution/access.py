"""How to reach a device: the record that every verb shares."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tvmdeploy.devices import DeviceInfo, Link, connect, probe_device
from tvmdeploy.execution.rtvm import DriverChoice
from tvmdeploy.files import StrPath
from tvmdeploy.options import DEFAULT_LOCK_TIMEOUT_S
from tvmdeploy.progress import Progress, Step
from tvmdeploy.toolchain.target import Target, host_target, target_for_device


@dataclass(frozen=True)
class DeviceAccess:
    """`on` is as for `--on`. None means that no device was named, which leaves this machine."""

    on: str | None = None
    ssh_config: StrPath | None = None
    driver: DriverChoice = field(default_factory=DriverChoice)
    lock_timeout_s: float = DEFAULT_LOCK_TIMEOUT_S
    progress: Progress | None = None

    @property
    def name(self) -> str:
        return "local" if self.on is None else self.on

    @property
    def is_remote(self) -> bool:
        return self.name != "local"

    def notify(self, step: Step) -> None:
        if self.progress is not None:
            self.progress(step)

    def connect(self) -> Link:
        return connect(self.name, ssh_config=self.ssh_config)

    def probe(self) -> DeviceInfo:
        return probe_device(self.name, ssh_config=self.ssh_config)

    def target(self, probed: Callable[[], DeviceInfo] | None = None) -> Target:
        """The target that suits the device. `probed` stands in for `probe`, to reuse an answer."""
        if not self.is_remote:
            return host_target()
        device = (probed or self.probe)()
        return target_for_device(
            device.system, device.arch, device.libc, device.cpu_features, device.core_name
        )
