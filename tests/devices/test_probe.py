"""The real script, run by the rig phone's mksh and toybox, on trees in real devices' formats."""

import json
import struct
import subprocess

import pytest

from tests.devices.arm_chips import CHIPS, midr_files
from tvmdeploy import DeviceError, UsageError
from tvmdeploy.devices import Cluster, connect, probe_device
from tvmdeploy.devices.cpu_features import cpu_features
from tvmdeploy.devices.probe import probe
from tvmdeploy.toolchain.runner import host_runner

CPU = "sys/devices/system/cpu"
THERMALSERVICE = """Thermal Status: 0
Cached temperatures:
\tTemperature{mValue=99.0, mType=0, mName=BIG, mStatus=3}
HAL Ready: true
Current temperatures from HAL:
\tTemperature{mValue=41.5, mType=0, mName=BIG, mStatus=0}
\tTemperature{mValue=38.0, mType=0, mName=LITTLE, mStatus=0}
\tTemperature{mValue=55.0, mType=1, mName=G3D, mStatus=0}
Current cooling devices from HAL:
\tCoolingDevice{mValue=100, mType=0, mName=fan}
"""
ARMV8_FLAGS = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"


def elf(bits, machine):
    return b"\x7fELF" + bytes([bits // 32, 1, 1]) + bytes(9) + struct.pack("<HH", 3, machine)


def auxv(bits, hwcap, hwcap2=0):
    return struct.pack("<8Q" if bits == 64 else "<8I", 6, 4096, 16, hwcap, 26, hwcap2, 0, 0)


def cpuinfo(cores, flags):
    return "".join(
        f"processor\t: {core}\nBogoMIPS\t: 49.15\nFeatures\t: {flags}\nCPU implementer\t: 0x41\n\n"
        for core in cores
    )


def program(script):
    return f"#!/bin/sh\n{script}\n"


def armv9_phone():
    """4 + 3 + 1 cores with one offline, SVE disabled, and thermal zones closed to the shell."""
    properties = {"build.version.sdk": 34, "build.version.release": 14}
    properties |= {"product.model": "Phone 9", "soc.model": "SM8550"}
    cases = "".join(f"ro.{name}) echo '{value}';; " for name, value in properties.items())
    files = {
        "system/bin/linker64": "",
        "bin/getprop": program(f"case $1 in {cases}esac"),
        "bin/dumpsys": program(f"echo '{THERMALSERVICE}'"),
        "proc/self/exe": elf(64, 183),
        "proc/self/auxv": auxv(64, 0x00919FFF, 1 << 13 | 1 << 14),
        "proc/self/status": "Name:\tcat\nCpus_allowed:\tff\nCpus_allowed_list:\t0-7\n",
        "proc/cpuinfo": cpuinfo([0, 1, 2, 3, 4, 5, 7], f"{ARMV8_FLAGS} sve sve2"),
        "proc/meminfo": "MemTotal:        7640268 kB\nMemAvailable:    3145728 kB\n",
        f"{CPU}/online": "0-5,7\n",
        f"{CPU}/cpufreq/boost": "0\n",
        "sys/class/thermal/thermal_zone0/type": "cpu-1-0\n",
    }
    speeds = [(280, 2016000)] * 4 + [(855, 2803200)] * 3 + [(1024, 3187200)]
    for core, (capacity, khz) in enumerate(speeds):
        files[f"{CPU}/cpu{core}/online"] = f"{int(core != 6)}\n"
        if core != 6:
            files[f"{CPU}/cpu{core}/cpu_capacity"] = f"{capacity}\n"
            files[f"{CPU}/cpu{core}/cpufreq/cpuinfo_max_freq"] = f"{khz}\n"
    return files


def raspberry_pi_with_32_bit_programs():
    libc = "usr/lib/arm-linux-gnueabihf/libc-2.31.so"
    return {
        "bin/uname": program("case $1 in -m) echo aarch64;; *) echo 6.1.21-v8+;; esac"),
        "proc/self/exe": elf(32, 40),
        "proc/self/auxv": auxv(32, 0x37B0D6, 0x10),
        "proc/self/maps": f"f7c7e000-f7dbd000 r-xp 00000000 b3:02 4135       /{libc}\n",
        libc: program("echo 'GNU C Library (Debian GLIBC 2.31-13) stable release version 2.31.'"),
        "proc/cpuinfo": cpuinfo(range(4), "fp asimd evtstrm crc32 cpuid"),
        "proc/device-tree/model": b"Raspberry Pi 4 Model B Rev 1.4\0",
        "etc/os-release": 'PRETTY_NAME="Raspbian GNU/Linux 11 (bullseye)"\nID=raspbian\n',
        "sys/class/thermal/thermal_zone0/type": "cpu-thermal\n",
        "sys/class/thermal/thermal_zone0/temp": "48686\n",
    }


@pytest.fixture
def probed(phone):
    def probe_tree(files):
        for name, content in files.items():
            path = phone.storage / "tree" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            path.chmod(0o755)
        top = "/data/local/tmp/tree"
        with connect(phone.on) as link:
            run = link.run
            link.run = lambda script: run(f"PATH={top}/bin:$PATH\n{script}")
            return probe(link, top)

    return probe_tree


def test_the_probe_agrees_with_the_runner(on):
    runner = json.loads(subprocess.check_output([host_runner(), "--probe"]))
    info = probe_device(on)
    assert (info.system, info.libc, info.arch) == ("linux", "glibc", runner["arch"])
    assert info.libc_version >= (2, 17)
    assert info.cpu_features == set(runner["cpu_features"])
    assert list(info.cores) == runner["cpus"]
    assert info.memory_bytes > info.available_memory_bytes > 0


def test_a_phone_with_unequal_and_offline_cores(probed):
    info = probed(armv9_phone())
    assert (info.platform, info.model) == ("aarch64 android (bionic 34)", "Phone 9 (SM8550)")
    assert info.system_version.startswith("Android 14, kernel ")
    assert info.cpu_features == {
        *("neon", "lse", "fullfp16", "rdm", "dotprod", "fp16fml", "i8mm", "bf16")
    }
    assert info.clusters == (
        Cluster((0, 1, 2, 3), 280, 2016),
        Cluster((4, 5), 855, 2803),
        Cluster((7,), 1024, 3187),
    )
    assert info.unavailable_cores == (6,)
    assert (info.available_memory_bytes, info.temperature_c) == (3 << 30, 41.5)
    assert info.choose_cpus("big") == (4, 5, 7)
    assert info.choose_cpus("little") == (0, 1, 2, 3)
    assert info.choose_cpus("7,0-1,1") == (0, 1, 7)
    for choice, phrase in (("4-7", "CPU 6 .* offline.* 0-5,7"), ("8", "absent"), ("3-1", "list")):
        with pytest.raises(UsageError, match=phrase):
            info.choose_cpus(choice)


def test_an_older_phone_has_only_frequencies_and_odd_sensors(probed):
    files = {name: text for name, text in armv9_phone().items() if "capacity" not in name}
    del files["proc/self/auxv"]
    files["proc/cpuinfo"] = cpuinfo([0], ARMV8_FLAGS) + cpuinfo([4], f"{ARMV8_FLAGS} asimddp")
    files["proc/self/status"] = "Cpus_allowed_list:\t0-6\n"
    for core in (4, 5):
        files[f"{CPU}/cpu{core}/cpufreq/cpuinfo_max_freq"] = "3000000\n"
    sensors = {"tsens_tz_sensor4": 452, "cpu0-silver": -40000, "battery": 60000}
    sensors |= {"cpu-1-0-step": 110000, "soc": 97}
    info = probed(files | zones(sensors))
    assert (info.cpu_features, info.temperature_c) == ({"neon"}, 45.2)
    assert (info.choose_cpus("big"), info.unavailable_cores) == ((4, 5), (6, 7))


def zones(readings):
    files = {}
    for number, (kind, value) in enumerate(readings.items(), 1):
        files[f"sys/class/thermal/thermal_zone{number}/type"] = f"{kind}\n"
        files[f"sys/class/thermal/thermal_zone{number}/temp"] = f"{value}\n"
    return files


NOT_THE_CPU = {
    # Qualcomm: the battery's drain and charge, limits, a current, a voltage, and other parts.
    **{"socd": 80, "soc": 20, "cpu-hw-trip-0": 105000, "cpu-1-0-step": 110000, "vbat": 3900},
    **{"pm8550-bcl-lvl0": 1, "pm8550b-ibat-lvl0": 1400, "mdm-core-usr": 70000, "gpuss-0": 75000},
    # Pixel: current limits in milliamperes.
    **{"soft_ocp_cpu1": 6900, "ocp_cpu2": 11900, "battery_cycle": 120},
    # Zones of no known phone, whose numbers are too small for thousandths of a degree.
    **{"soc-level": 90, "core-load": 100},
}


@pytest.mark.parametrize(
    ("cpu_zones", "expected"),
    [
        ({"cpu-1-0": 35200, "cpuss-0-usr": 34100}, 35.2),
        ({"mtktscpu": 36000}, 36),
        ({"soc_max": 37000}, 37),
        ({"soc-thermal": 38000, "bigcore0-thermal": 39000}, 39),
        ({"BIG": 33000, "LITTLE": 31000}, 33),
        ({"tsens_tz_sensor1": 34}, 34),
    ],
)
def test_only_temperatures_of_the_cpu_count(probed, cpu_zones, expected):
    assert probed(armv9_phone() | zones(NOT_THE_CPU | cpu_zones)).temperature_c == expected


def test_the_thermal_service_is_asked_when_no_zone_has_a_temperature(probed):
    readings = {"socd": 80, "soft_ocp_cpu1": 6900, "cpu-0-0": -273000}
    assert probed(armv9_phone() | zones(readings)).temperature_c == 41.5


@pytest.mark.parametrize("chip", CHIPS)
def test_what_an_old_kernel_reports_is_corrected(probed, chip):
    midrs, features = CHIPS[chip]
    # Linux 4.9 on any of them: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp.
    files = armv9_phone() | {"proc/self/auxv": auxv(64, 0x7FF)} | midr_files(midrs)
    assert probed(files).cpu_features == features


def test_the_core_is_named_by_its_register_or_else_by_cpuinfo(probed):
    listed = {"proc/cpuinfo": "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd08\n"}
    assert probed(armv9_phone() | listed).core_name == "cortex-a72"
    registers = midr_files([0x51DF805E, 0x51DF804E])
    assert probed(armv9_phone() | listed | registers).core_name == "cortex-a76"


def test_32_bit_programs_on_a_64_bit_kernel(probed):
    info = probed(raspberry_pi_with_32_bit_programs())
    assert info.platform == "armv7 linux (glibc 2.31)"
    assert info.model == "Raspberry Pi 4 Model B Rev 1.4"
    assert info.system_version == "Raspbian GNU/Linux 11 (bullseye), kernel 6.1.21-v8+"
    assert info.cpu_features == {"neon", "vfp3", "vfp4", "hwdiv-arm"}
    assert (info.choose_cpus("big"), info.temperature_c) == ((0, 1, 2, 3), 48.686)
    with pytest.raises(UsageError, match="no little cores"):
        info.choose_cpus("little")


def test_a_musl_board_that_says_little(probed):
    banner = "echo 'musl libc (aarch64)\nVersion 1.2.5' >&2; exit 1"
    uname = program("echo aarch64")
    info = probed({"bin/uname": uname, "lib/ld-musl-aarch64.so.1": program(banner)})
    assert info.platform == "aarch64 linux (musl 1.2.5)"
    assert (info.model, info.memory_bytes, info.temperature_c) == ("unknown", None, None)


@pytest.mark.parametrize(
    ("machine", "header"), [("riscv64", elf(64, 243)), ("armv6l", elf(32, 40))]
)
def test_other_architectures_are_named(probed, machine, header):
    with pytest.raises(DeviceError, match=f"is {machine} .*does not support"):
        probed({"bin/uname": program(f"echo {machine}"), "proc/self/exe": header})


def test_vfp_with_16_registers_is_not_llvm_s_vfp3():
    assert cpu_features("armv7", b"", ["vfp", "vfpv3", "vfpv3d16"]) == set()
    assert cpu_features("armv7", b"", ["vfp", "vfpv3", "vfpd32"]) == {"vfp3"}
