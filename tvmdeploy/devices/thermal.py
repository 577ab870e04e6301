"""A device's temperature and clocks, and whether heat is holding it back."""

import re
from dataclasses import dataclass

from tvmdeploy.devices.probe import Shell, read_sections

_SCRIPT = r"""section clocks
for policy in "$top"/sys/devices/system/cpu/cpufreq/policy*; do
  value "$policy/scaling_cur_freq"; now=$v; value "$policy/scaling_max_freq"
  echo "${policy##*/},$now,$v"
done
section coolers
for cooler in "$top"/sys/class/thermal/cooling_device*; do
  value "$cooler/type"
  case $v in
    *cpufreq*|*devfreq*|gpu|Processor|intel_powerclamp) value "$cooler/cur_state"; echo "$v" ;;
  esac
done
section events
for count in "$top"/sys/devices/system/cpu/cpu[0-9]*/thermal_throttle/*_throttle_count; do
  value "$count"; echo "$v"
done
section firmware; value "$top/sys/devices/platform/soc/soc:firmware/get_throttled"; echo "$v"
section build
if [ -e "$top/system/bin" ]; then getprop ro.build.fingerprint
else value "$top/proc/sys/kernel/version"; echo "$v"; fi
"""
# A Raspberry Pi's bits for a capped clock, throttling and the soft temperature limit, at present.
_FIRMWARE_LIMITS = 0b1110


@dataclass(frozen=True)
class ThermalState:
    """`limits_khz` is each cluster's highest allowed clock, and `events` counts past throttling.

    `build` names the system's build, which is read in the same round trip.
    """

    temperature_c: float | None
    mhz: tuple[int, ...]
    limits_khz: dict[str, int]
    is_throttled: bool
    events: int
    build: str

    def throttled_since(self, start: "ThermalState") -> bool:
        """A limit that stays low is no sign: people pin clocks to get steady times."""
        lowered = any(khz < start.limits_khz.get(name, 0) for name, khz in self.limits_khz.items())
        return start.is_throttled or self.is_throttled or lowered or self.events > start.events


def read_thermal_state(link: Shell, top: str = "") -> ThermalState:
    """`top` is a folder on the device to read instead of its root."""
    sections, temperature = read_sections(link, _SCRIPT, top)
    clocks = re.findall(r"^(policy[0-9]+),([0-9]*),([0-9]*)$", sections["clocks"], re.MULTILINE)
    firmware = re.fullmatch(r"(0x)?[0-9a-f]+", sections["firmware"])
    return ThermalState(
        temperature_c=temperature,
        mhz=tuple(int(now) // 1000 for _, now, _ in clocks if now),
        limits_khz={name: int(limit) for name, _, limit in clocks if limit},
        is_throttled=any(_numbers(sections["coolers"]))
        or bool(firmware and int(firmware[0], 16) & _FIRMWARE_LIMITS)
        or bool(re.search(r"^Thermal Status: [1-9]", sections["thermalservice"], re.MULTILINE)),
        events=sum(_numbers(sections["events"])),
        build=sections["build"],
    )


def _numbers(text: str) -> list[int]:
    return [int(line) for line in re.findall(r"^[0-9]+$", text, re.MULTILINE)]
