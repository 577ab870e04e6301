"""What a device is, and choosing among its cores."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tvmdeploy.errors import UsageError

# As in the runner: the slowest cluster is little below this share of the fastest core's speed.
_LITTLE_SHARE = 0.7
_CPU_LIST = re.compile(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*")


@dataclass(frozen=True)
class Cluster:
    """Cores of one kind. `speed` compares only with the device's other clusters."""

    cpus: tuple[int, ...]
    speed: int
    max_mhz: int | None


@dataclass(frozen=True)
class DeviceInfo:
    """`arch` is that of the device's own programs, which may be 32-bit on a 64-bit kernel.

    `libc_version` is like (2, 36), or the API level for bionic. `cores` are the online ones that
    our processes may use, and `clusters` groups them, slowest first. None means unknown.
    """

    name: str
    model: str
    system: str
    system_version: str
    arch: str
    libc: str
    libc_version: tuple[int, ...] | None
    cpu_features: frozenset[str]
    cores: tuple[int, ...]
    unavailable_cores: tuple[int, ...]
    clusters: tuple[Cluster, ...]
    memory_bytes: int | None
    available_memory_bytes: int | None
    temperature_c: float | None
    core_name: str = ""  # of the ARM core that kernels are planned for, if it is a known one

    @property
    def platform(self) -> str:
        libc = f"{self.libc} {'.'.join(map(str, self.libc_version or ()))}".strip()
        return f"{self.arch} {self.system} ({'unknown libc' if self.libc == 'unknown' else libc})"

    def choose_cpus(self, choice: str) -> tuple[int, ...]:
        """The cores that `big`, `little` or a list such as `0,4-7` means here."""
        check_cpu_choice(choice)
        speeds = [cluster.speed for cluster in self.clusters]
        has_little = bool(speeds) and speeds[0] < speeds[-1] * _LITTLE_SHARE
        little = self.clusters[0].cpus if has_little else ()
        usable = format_cpus(self.cores)
        if choice == "big":
            return tuple(cpu for cpu in self.cores if cpu not in little)
        if choice == "little":
            if not little:
                raise UsageError(
                    f"{self.name} has no little cores: its usable ones ({usable}) are about "
                    "equally fast, or it does not say. Give --cpus a list of them."
                )
            return little
        cpus = parse_cpus(choice)
        if missing := [cpu for cpu in cpus if cpu not in self.cores]:
            offline = set(missing) <= set(self.unavailable_cores)
            raise UsageError(
                f"CPU {format_cpus(missing)} of {self.name} is "
                f"{'offline or not allowed' if offline else 'absent'}. Choose among {usable}."
            )
        return cpus


def check_cpu_choice(choice: str) -> None:
    if choice not in ("big", "little") and not (isinstance(choice, str) and parse_cpus(choice)):
        raise UsageError(f"cpus is {choice!r}. Give big, little or a list such as 0,4-7.")


def parse_cpus(text: str) -> tuple[int, ...]:
    """The cores in the kernel's list format, or none if it is malformed."""
    if not _CPU_LIST.fullmatch(text):
        return ()
    ends = [part.split("-") for part in text.split(",")]
    ranges = [range(int(pair[0]), int(pair[-1]) + 1) for pair in ends]
    return tuple(sorted({cpu for cpus in ranges for cpu in cpus})) if all(ranges) else ()


def format_cpus(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][-1] == cpu - 1:
            runs[-1].append(cpu)
        else:
            runs.append([cpu])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
