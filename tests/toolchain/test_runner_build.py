import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import tvmdeploy
from tests.reference import Net
from tests.rig import PATIENCE_S, wait_until
from tests.toolchain.elf import read_elf
from tvmdeploy.package import PackageTarget
from tvmdeploy.toolchain import objects
from tvmdeploy.toolchain.builds import NDK_VARIABLE, NdkBuild, ZigBuild
from tvmdeploy.toolchain.cache import CACHE_VARIABLE, cached_file
from tvmdeploy.toolchain.runner import choose_build
from tvmdeploy.toolchain.runner_build import build_runner
from tvmdeploy.toolchain.sources import runner_sources

MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64", "armv7": "EM_ARM"}
HOST_GLIBC = tuple(map(int, platform.libc_ver()[1].split(".")))


def build_name(triple, libc, version, device_arch):
    target = PackageTarget(triple, triple, triple.partition("-")[0], ())
    build = choose_build(target, libc, version, device_arch)
    return build.name if build else "host"


@pytest.mark.parametrize(
    ("triple", "device", "expected"),
    [
        ("x86_64-linux-gnu", ("glibc", HOST_GLIBC, "x86_64"), "host"),
        ("x86_64-linux-gnu", ("glibc", (2, 17), "x86_64"), "x86_64-glibc"),
        ("x86_64-linux-gnu", ("bionic", (34,), "x86_64"), "x86_64-android"),
        ("x86_64-linux-android", ("glibc", HOST_GLIBC, "x86_64"), "x86_64-static"),
        ("aarch64-linux-android", ("bionic", (24,), "aarch64"), "aarch64-android"),
        ("aarch64-linux-android", ("bionic", None, "aarch64"), "aarch64-android"),
        ("aarch64-linux-android", ("bionic", (23,), "aarch64"), "aarch64-static"),
        ("aarch64-linux-android", ("bionic", (34,), "armv7"), "aarch64-static"),
        ("aarch64-linux-android", ("bionic", (34,), "x86_64"), "aarch64-static"),
        ("aarch64-linux-gnu", ("bionic", (34,), "aarch64"), "aarch64-android"),
        ("armv7-linux-androideabi", ("bionic", (34,), "armv7"), "armv7-static"),
        ("aarch64-linux-gnu", ("glibc", (2, 36), "aarch64"), "aarch64-glibc"),
        ("aarch64-linux-gnu", ("glibc", (2, 36), "x86_64"), "aarch64-glibc"),
        ("aarch64-linux-gnu", ("glibc", (2, 36), "armv7"), "aarch64-static"),
        ("aarch64-linux-gnu", ("glibc", None, "aarch64"), "aarch64-static"),
        ("aarch64-linux-gnu", ("musl", (1, 2, 4), "aarch64"), "aarch64-static"),
        ("aarch64-linux-musl", ("glibc", (2, 36), "aarch64"), "aarch64-static"),
        ("armv7-linux-gnueabihf", ("glibc", (2, 28), "armv7"), "armv7-glibc"),
        ("armv7-linux-gnueabihf", ("glibc", (2, 13), "armv7"), "armv7-static"),
        ("armv7-linux-gnueabihf", ("glibc", (2, 36), "aarch64"), "armv7-static"),
        ("armv7-linux-gnueabi", ("glibc", (2, 36), "armv7"), "armv7-static"),
    ],
)
def test_the_package_and_the_c_library_choose_the_build(triple, device, expected, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK_HOME", "/ndk")
    assert build_name(triple, *device) == expected


def test_a_requested_ndk_serves_android_except_for_hard_float_packages(monkeypatch):
    monkeypatch.setenv(NDK_VARIABLE, "/ndk")
    assert build_name("aarch64-linux-android", "bionic", (34,), "aarch64") == "aarch64-ndk"
    assert build_name("aarch64-linux-gnu", "bionic", (34,), "aarch64") == "aarch64-ndk"
    assert build_name("armv7-linux-gnueabihf", "bionic", (34,), "aarch64") == "armv7-static"
    assert build_name("aarch64-linux-android", "glibc", (2, 36), "aarch64") == "aarch64-static"


@pytest.mark.parametrize(
    ("arch", "static"),
    [
        ("aarch64", True),
        ("aarch64", False),
        ("armv7", True),
        ("x86_64", True),
        pytest.param("armv7", False, marks=pytest.mark.slow),
        pytest.param("x86_64", False, marks=pytest.mark.slow),
    ],
)
def test_a_runner_is_small_aligned_and_portable(arch, static):
    content = build_runner(ZigBuild(arch, static)).read_bytes()
    elf = read_elf(content)
    assert (elf.machine, elf.is_stripped) == (MACHINES[arch], True)
    assert len(content) < 800_000
    if static:
        assert not elf.needed
    else:
        assert max(elf.glibc_versions) <= (2, 17)
        assert all(
            name.startswith(("libc.", "libm.", "libdl.", "libpthread.", "ld-"))
            for name in elf.needed
        )


@pytest.mark.slow
def test_the_static_runner_passes_the_tests_of_rtvm():
    runner = build_runner(ZigBuild(platform.machine(), static=True))
    root = Path(__file__).parents[2]
    files = [f"tests/runner/test_{name}.py" for name in ("plans", "bad_packages", "npz")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    environment = {**os.environ, "TEST_RTVM": str(runner)}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def run_under_qemu(folder, emulator, runner, target):
    """Computes floor(x / 2) with a library call or two, depending on the CPU."""
    net, x = Net(), np.float32([1.5, -7, 300])
    output = net.op("Floor", net.op("Div", net.feed(x), net.feed(np.full(3, 2, np.float32))))
    package = tvmdeploy.compile(
        net.save(folder, output), folder / "n.tar", target=target, verify=False
    )
    np.savez(folder / "in.npz", **net.feeds)
    flags = [f"--model={package.path}", "--device=cpu", "--input=in.npz", "--output=out.npz"]
    result = subprocess.run([*emulator, runner, *flags], cwd=folder, capture_output=True, text=True)
    if result.returncode == 0:
        np.testing.assert_array_equal(np.load(folder / "out.npz")[output], np.floor(x / 2))
    return result


def with_pages(size):
    """With -R, qemu places mappings itself. Otherwise it asks the host, whose random addresses
    seldom suit a larger page, and after a few tries it fails an mmap that no kernel would."""
    return f"qemu-aarch64 -p {size} -R 4G"


# As the static runner's malloc does, it hints at an address that may be taken.
TAKEN_HINTS = r"""
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
int main(void) {
  void* last = NULL;
  printf("%d\n", getpagesize());
  for (int i = 0; i < 100; i++) {
    last = mmap(last, getpagesize(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (last == MAP_FAILED) return 1;
    printf("%lu\n", (unsigned long)last);
  }
}
"""


@pytest.mark.parametrize("size", [16384, 65536])
def test_emulated_pages_do_not_depend_on_the_host_s_addresses(tmp_path, size):
    program = tmp_path / "hints"
    command = ["aarch64-linux-gnu-gcc", "-static", "-xc", "-", "-o", program]
    subprocess.run(command, input=TAKEN_HINTS, text=True, check=True)
    first, second = (subprocess.check_output([*with_pages(size).split(), program]) for _ in "12")
    assert first == second
    page, *addresses = map(int, first.split())
    assert page == size and not any(address % size for address in addresses)


@pytest.mark.parametrize(
    ("emulator", "target", "lacking"),
    [
        (f"{with_pages(16384)} -cpu cortex-a53", "android-arm64", None),
        (f"{with_pages(65536)} -cpu cortex-a72", "raspberry-pi-4", None),
        ("qemu-aarch64 -cpu cortex-a72", "raspberry-pi-5", None),  # float32 uses no extension
        ("qemu-aarch64 -cpu cortex-a76", "raspberry-pi-5 -mattr=+sve", "sve"),
        ("qemu-arm -cpu cortex-a8", "linux-armv7", None),
        ("qemu-arm -cpu cortex-a15", "linux-armv7 -mcpu=cortex-a53", None),
        ("qemu-arm -cpu cortex-a9", "linux-armv7 -mcpu=cortex-a7", "hwdiv-arm, vfp4"),
    ],
)
def test_other_page_sizes_and_older_cpus(tmp_path, emulator, target, lacking):
    runner = build_runner(ZigBuild("aarch64" if "aarch64" in emulator else "armv7", static=True))
    result = run_under_qemu(tmp_path, emulator.split(), runner, target)
    assert result.returncode == (4 if lacking else 0), result.stderr
    assert not lacking or f"lacks: {lacking}." in result.stderr


@pytest.mark.slow
def test_the_armv7_glibc_runner(tmp_path):
    emulator = ["qemu-arm", "-L", "/usr/arm-linux-gnueabihf"]
    runner = build_runner(ZigBuild("armv7", static=False))
    assert run_under_qemu(tmp_path, emulator, runner, "linux-armv7").returncode == 0


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def fake_ndk(folder, script='while [ "$1" != -o ]; do shift; done; echo made >"$2"'):
    """Its compiler logs each command line, then runs `script`."""
    compiler = folder / "my ndk/toolchains/llvm/prebuilt/linux-x86_64/bin/clang++"
    compiler.parent.mkdir(parents=True, exist_ok=True)
    compiler.write_text(f'#!/bin/sh\necho "$*" >>"{folder}/log"\n{script}\n')
    compiler.chmod(0o755)
    return folder / "my ndk"


@pytest.mark.parametrize(
    ("arch", "target"),
    [("aarch64", "aarch64-linux-android24"), ("armv7", "armv7a-linux-androideabi24")],
)
def test_the_ndk_commands(tmp_path, cache, arch, target):
    messages = []
    runner = build_runner(NdkBuild(arch, fake_ndk(tmp_path)), messages.append)
    assert runner.is_relative_to(cache)
    *compilations, link = (line.split() for line in (tmp_path / "log").read_text().splitlines())
    sources = {Path(words[words.index("-c") + 1]) for words in compilations}
    root = runner_sources()
    shared = {*root.glob("src/**/*.cc")} - {*root.glob("src/api/*.cc")}
    assert sources == {*shared, *root.glob("tools/*.cc")}
    for words in compilations:
        assert {f"--target={target}", "-std=c++17", "-fPIC"} <= {*words}
        assert "-DTVMDEPLOY_STATIC" not in words
        assert any(word.endswith(words[-1]) for word in link)
    assert {f"--target={target}", "-pie", "-static-libstdc++", "-ldl", "-s"} <= {*link}
    assert "-Wl,-z,max-page-size=16384" in link and "-Wl,-z,common-page-size=16384" in link
    steps = sum(word.endswith(".o") for word in link) + 1
    assert messages[-1].endswith(f"{steps}/{steps}")


def test_a_runner_is_rebuilt_only_when_its_sources_change(tmp_path, cache, monkeypatch):
    sources = shutil.copytree(runner_sources(), tmp_path / "sources")
    monkeypatch.setattr(objects, "runner_sources", lambda: sources)
    build = NdkBuild("aarch64", fake_ndk(tmp_path))
    first = build_runner(build)
    (sources / "tools/rtvm.cc").touch()
    assert build_runner(build, progress=pytest.fail) == first
    (tmp_path / "log").unlink()
    (sources / "tools/rtvm.cc").write_text("// Changed.")
    second = build_runner(build)
    assert second != first
    assert len((tmp_path / "log").read_text().splitlines()) == 2  # That source, and the link.
    (tmp_path / "log").unlink()
    (sources / "src/seal/aes_gcm.h").write_text("// Changed.")
    assert build_runner(build) not in (first, second)
    compiled = set(re.findall(r"-c \S+/(\w+\.cc)", (tmp_path / "log").read_text()))
    # The last two through secrecy.h.
    assert compiled == {"aes_gcm.cc", "seal.cc", "secrecy.cc", "generate.cc"}


def test_a_failed_build_names_the_cause_and_leaves_nothing(tmp_path, cache):
    with pytest.raises(tvmdeploy.MissingDependencyError, match="no NDK compiler"):
        build_runner(NdkBuild("aarch64", tmp_path))
    with pytest.raises(tvmdeploy.MissingDependencyError, match=f"(?s)no sysroot.*{NDK_VARIABLE}"):
        build_runner(NdkBuild("aarch64", fake_ndk(tmp_path, "echo no sysroot >&2; exit 1")))
    assert [path.name for path in cache.glob("runners/*/*")] == [".lock"]


def test_ctrl_c_ends_the_compilers_and_the_next_build_works(tmp_path, cache):
    ndk = fake_ndk(tmp_path, "sleep 600")
    script = (
        "import pathlib, sys; from tvmdeploy.toolchain import builds, runner_build;"
        "runner_build.build_runner(builds.NdkBuild('aarch64', pathlib.Path(sys.argv[1])))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, ndk], stderr=subprocess.DEVNULL
    ) as process:

        def sleepers():
            try:
                found = [each for each in builder.children(True) if each.name() == "sleep"]
            except psutil.NoSuchProcess:  # A real compiler has just finished.
                return []
            return found if len(found) >= min(len(os.sched_getaffinity(0)), 30) else []

        builder = psutil.Process(process.pid)
        started = wait_until(sleepers)
        # Until it waits for them, it may not yet know of the last one.
        wait_until(lambda: builder.status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == -signal.SIGINT
    wait_until(lambda: not any(map(is_alive, started)))
    assert [path.name for path in cache.glob("runners/*/*")] == [".lock"]
    assert build_runner(NdkBuild("aarch64", fake_ndk(tmp_path))).read_text() == "made\n"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_concurrent_builds_share_one_result(cache):
    someone_waits, builds = threading.Event(), []

    def build(folder):
        builds.append(folder)
        assert someone_waits.wait(PATIENCE_S)
        (folder / "made").write_text("whole")
        return folder / "made"

    def fetch(_):
        return cached_file("things/one", build, lambda _: someone_waits.set()).read_text()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fetch, range(3))) == ["whole"] * 3
    assert len(builds) == 1


def test_an_unusable_cache_names_the_variable(cache):
    cache.write_text("a file")
    with pytest.raises(tvmdeploy.InputError, match=CACHE_VARIABLE):
        build_runner(ZigBuild("aarch64", static=True))
