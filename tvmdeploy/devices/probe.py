"""Finding out what a device is, with one shell script that needs nothing installed."""

import re
import shlex
from collections import defaultdict
from typing import Protocol

from tvmdeploy.devices.cpu_features import cpu_features
from tvmdeploy.devices.info import Cluster, DeviceInfo, parse_cpus
from tvmdeploy.devices.link import Completed
from tvmdeploy.errors import DeviceError
from tvmdeploy.toolchain.arm_cores import core_to_plan_for

# Every part may fail, and then its section is empty. Small files are read by the shell itself,
# because starting a program takes milliseconds on a phone.
_HELPERS = r"""exec 2>/dev/null </dev/null
section() { echo; echo "@@$1"; }
value() { v=; read -r v <"$1"; }
"""
# Phones also publish currents, voltages, limits and the battery's charge (`soc`) and drain (`socd`)
# as thermal zones. Only likely zones are read, because a modem's can take seconds to answer.
_THERMAL = r"""section zones; hot=
for zone in "$top"/sys/class/thermal/thermal_zone*; do
  value "$zone/type"; kind=$v
  case $kind in
    *step*|*trip*|*lowf*|*limit*|*lvl*|*ocp*|*OCP*|*bcl*|*bat*|*volt*|*vdd*|*curr*|*power*) ;;
    *mdm*|*modem*|*gpu*|*GPU*) ;;
    *cpu*|*CPU*|*core*|soc[-_0-9]*|x86_pkg_temp|tsens*|BIG|MID|LITTLE)
      value "$zone/temp"; echo "$v $kind"
      case $v in [1-9]*) hot=yes ;; esac ;;
  esac
done
section thermalservice
[ "$hot" ] || [ ! -e "$top/system/bin" ] || dumpsys -t 2 thermalservice
"""
_IDENTITY = r"""section machine; uname -m
section kernel; uname -r
section elf; od -An -v -tx1 -N20 "$top/proc/self/exe"
section auxv; od -An -v -tx1 "$top/proc/self/auxv"
section cpuinfo; cat "$top/proc/cpuinfo"
section status; cat "$top/proc/meminfo" "$top/proc/self/status"
section board; cat "$top/proc/device-tree/model" || cat "$top/sys/class/dmi/id/product_name"
section release; cat "$top/etc/os-release"
section online; value "$top/sys/devices/system/cpu/online"; echo "$v"
section cpus
for cpu in "$top"/sys/devices/system/cpu/cpu[0-9]*; do
  value "$cpu/cpu_capacity"; capacity=$v; value "$cpu/cpufreq/cpuinfo_max_freq"
  khz=$v; value "$cpu/regs/identification/midr_el1"
  echo "${cpu##*/cpu},$capacity,$khz,$v"
done
if [ -e "$top/system/bin/linker64" ] || [ -e "$top/system/bin/linker" ]; then
  section android; echo yes
  for name in build.version.sdk build.version.release product.model soc.model; do
    section "$name"; getprop "ro.$name"
  done
else
  section libc
  for libc in $(grep -oE '/[^ ]*/(libc\.so\.6|libc-2\.[0-9]+\.so|ld-musl[^ ]*)$' \
      "$top/proc/self/maps") /lib/libc.so.6 /lib64/libc.so.6; do
    [ -e "$top$libc" ] && break
  done
  [ -e "$top$libc" ] || for libc in "$top"/lib/ld-musl-*; do libc=${libc#"$top"}; done
  [ -e "$top$libc" ] && echo "$libc" && { "$top$libc" 2>&1 || getconf GNU_LIBC_VERSION; }
fi
section end
"""

# By the class (1 for 32 bits, 2 for 64) and the machine in an ELF header.
_ELF_ARCHES = {(2, 62): "x86_64", (2, 183): "aarch64", (1, 40): "armv7"}
_KERNEL_ARCHES = {"x86_64": "x86_64", "aarch64": "aarch64", "armv7l": "armv7", "armv8l": "armv7"}
# Desktop cores of one kind differ by a few percent in turbo frequency.
_SAME_CLUSTER_SHARE = 0.95


class Shell(Protocol):
    """A Link, or anything else that can run a script on a device."""

    name: str

    def run(self, script: str) -> Completed: ...


def read_temperature(link: Shell) -> float | None:
    """The same as `probe` finds, at less cost."""
    return read_sections(link, "")[1]


def read_sections(link: Shell, script: str, top: str = "") -> tuple[dict[str, str], float | None]:
    """The sections that `script` prints with this module's helpers, and the temperature."""
    sections = _sections(link.run(f"top={shlex.quote(top)}\n{_HELPERS}{_THERMAL}{script}"))
    return sections, _temperature(sections["zones"], sections["thermalservice"])


def probe(link: Shell, top: str = "") -> DeviceInfo:
    """`top` is a folder on the device to read instead of its root."""
    completed = link.run(f"top={shlex.quote(top)}\n{_HELPERS}{_THERMAL}{_IDENTITY}")
    sections = _sections(completed)
    if "end" not in sections:
        raise DeviceError(
            f"the shell of {link.name} ended with status {completed.status} while it was asked "
            "what the device is. Use a Linux or Android device with a POSIX shell."
        )
    arch = _arch(link.name, sections["machine"], _bytes(sections["elf"]))
    cpuinfo, status = _fields(sections["cpuinfo"]), _fields(sections["status"])
    # Old kernels list each core's own flags, and a thread may land on any core.
    flags = [set(line.split()) for line in cpuinfo["flags"] + cpuinfo["Features"]] or [set()]
    libc, libc_version = _libc(sections)
    speeds = _speeds(sections["cpus"])
    cores = _cores(sections["online"], cpuinfo["processor"], status["Cpus_allowed_list"])
    return DeviceInfo(
        name=link.name,
        model=_model(sections, cpuinfo),
        system="android" if sections["android"] else "linux",
        system_version=_system_version(sections),
        arch=arch,
        libc=libc,
        libc_version=libc_version,
        cpu_features=cpu_features(
            arch, _bytes(sections["auxv"]), set.intersection(*flags), _midrs(sections["cpus"])
        ),
        cores=cores,
        unavailable_cores=tuple(sorted(speeds.keys() - cores)),
        clusters=_clusters({cpu: speeds.get(cpu, (0, 0)) for cpu in cores}),
        memory_bytes=_kibibytes(status["MemTotal"]),
        available_memory_bytes=_kibibytes(status["MemAvailable"]),
        temperature_c=_temperature(sections["zones"], sections["thermalservice"]),
        core_name=core_to_plan_for(_core_models(sections["cpus"], cpuinfo)),
    )


def _sections(completed: Completed) -> dict[str, str]:
    parts = re.split(r"^@@(\S+)\n", completed.stdout.replace("\0", ""), flags=re.MULTILINE)
    return defaultdict(str, zip(parts[1::2], map(str.strip, parts[2::2]), strict=True))


def _bytes(dump: str) -> bytes:
    try:
        return bytes.fromhex(dump)
    except ValueError:
        return b""


def _fields(text: str) -> dict[str, list[str]]:
    fields = defaultdict(list)
    for line in text.splitlines():
        name, _, value = line.partition(":")
        fields[name.strip()].append(value.strip())
    return fields


def _kibibytes(values: list[str]) -> int | None:
    match = re.fullmatch(r"([0-9]+) kB", "".join(values))
    return int(match[1]) << 10 if match else None


def _arch(name: str, machine: str, elf: bytes) -> str:
    """uname names the kernel, and Raspberry Pi OS runs 32-bit programs on a 64-bit one."""
    has_header = len(elf) == 20 and elf.startswith(b"\x7fELF")
    arch = _ELF_ARCHES.get((elf[4], elf[18])) if has_header else _KERNEL_ARCHES.get(machine)
    if arch is None or machine.startswith(("armv5", "armv6")):
        bits = f" with {32 * elf[4]}-bit programs" if has_header else ""
        raise DeviceError(
            f"{name} is {machine or 'of an unknown architecture'}{bits}, which tvmdeploy does not "
            "support. Use an x86-64, AArch64 or ARMv7 device."
        )
    return arch


def _libc(sections: dict[str, str]) -> tuple[str, tuple[int, ...] | None]:
    if sections["android"]:
        level = sections["build.version.sdk"]
        return "bionic", (int(level),) if level.isdecimal() else None
    path, _, banner = sections["libc"].partition("\n")
    if not path:
        return "unknown", None
    version = re.search(r"(?:[Vv]ersion|glibc) ([0-9]+(?:\.[0-9]+)+)", banner)
    numbers = tuple(map(int, version[1].split("."))) if version else None
    return "musl" if "ld-musl" in path else "glibc", numbers


def _model(sections: dict[str, str], cpuinfo: dict[str, list[str]]) -> str:
    device = sections["product.model"] or sections["board"]
    chip = sections["soc.model"] or next(iter(cpuinfo["Hardware"] + cpuinfo["model name"]), "")
    return f"{device} ({chip})" if device and chip else device or chip or "unknown"


def _system_version(sections: dict[str, str]) -> str:
    pretty = re.search(r"""^PRETTY_NAME=["']?([^"'\n]*)""", sections["release"], re.MULTILINE)
    name = pretty[1] if pretty else "Linux"
    if sections["android"]:
        name = f"Android {sections['build.version.release']}".strip()
    return f"{name}, kernel {sections['kernel'] or 'unknown'}"


def _cores(online: str, processors: list[str], allowed: list[str]) -> tuple[int, ...]:
    cores = parse_cpus(online) or parse_cpus(",".join(processors)) or (0,)
    mask = parse_cpus("".join(allowed))
    return tuple(cpu for cpu in cores if cpu in mask) or cores


def _speeds(listing: str) -> dict[int, tuple[int, int]]:
    """Each core's capacity and highest kHz, 0 where unknown."""
    rows = re.findall(r"^([0-9]+),([0-9]*),([0-9]*)", listing, re.MULTILINE)
    return {int(cpu): (int(capacity or 0), int(khz or 0)) for cpu, capacity, khz in rows}


def _midrs(listing: str) -> list[int | None]:
    """Each ARM core's identification register, which an offline core does not show."""
    texts = re.findall(r"^[0-9]+,.*,(?:0x([0-9a-f]+))?$", listing, re.MULTILINE)
    return [int(text, 16) if text else None for text in texts]


def _core_models(listing: str, cpuinfo: dict[str, list[str]]) -> list[int]:
    """The online cores' MIDRs. A 32-bit kernel gives their parts only in /proc/cpuinfo."""
    texts = zip(cpuinfo["CPU implementer"], cpuinfo["CPU part"], strict=False)
    listed = [pair for pair in texts if all(re.fullmatch("0x[0-9a-f]+", text) for text in pair)]
    parts = [int(maker, 16) << 24 | int(part, 16) << 4 for maker, part in listed]
    return list(filter(None, _midrs(listing))) or parts


def _clusters(cores: dict[int, tuple[int, int]]) -> tuple[Cluster, ...]:
    speeds = {cpu: capacity for cpu, (capacity, _) in cores.items()}
    # Some kernels report the same capacity for cores that differ.
    if not all(speeds.values()) or len(set(speeds.values())) == 1:
        speeds = {cpu: khz for cpu, (_, khz) in cores.items()}
    if not all(speeds.values()):
        speeds = dict.fromkeys(cores, 1)
    groups: list[list[int]] = []
    for cpu in sorted(cores, key=speeds.__getitem__):
        if not groups or speeds[groups[-1][0]] < speeds[cpu] * _SAME_CLUSTER_SHARE:
            groups.append([])
        groups[-1].append(cpu)
    return tuple(
        Cluster(tuple(sorted(cpus)), speeds[cpus[-1]], cores[cpus[-1]][1] // 1000 or None)
        for cpus in groups
    )


def _temperature(zones: str, thermalservice: str) -> float | None:
    """That of the hottest CPU sensor. A sensor that is off reads as 0, negative or huge."""
    readings = re.findall(r"^([0-9]+) (.*)$", zones, re.MULTILINE)
    degrees = [_degrees(kind, int(value)) for value, kind in readings]
    # The cached temperatures that are listed before these may be hours old. Type 0 is the CPU.
    _, _, current = thermalservice.partition("Current temperatures from HAL:")
    degrees += map(float, re.findall(r"Temperature\{mValue=([0-9]+\.?[0-9]*), mType=0,", current))
    return max((value for value in degrees if 0 < value < 150), default=None)


def _degrees(kind: str, value: int) -> float:
    """Zones count thousandths of a degree. Some older CPU sensors count tenths or whole ones."""
    if value >= 1500:
        return value / 1000
    # In any other zone, so small a number is a percentage or a level.
    if not re.search("tsens|cpu", kind, re.IGNORECASE):
        return 0
    return value / 10 if value >= 150 else value
