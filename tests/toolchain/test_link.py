import ctypes
import os
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import tvmdeploy
from tests import tiny_models
from tests.reference import Net
from tests.toolchain.elf import read_elf
from tvmdeploy.backends.tir import functions
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.commands import run_commands, zig_path
from tvmdeploy.toolchain.link import CrossCompiler, link_library
from tvmdeploy.toolchain.sources import kernel_imports
from tvmdeploy.toolchain.target import host_target


def library_of(package):
    with tarfile.open(package) as archive:
        return archive.extractfile("mod.so").read()


@pytest.mark.parametrize(
    ("target", "machine", "libm"),
    [
        ("android-arm64", "EM_AARCH64", "libm.so"),
        ("android-armv7", "EM_ARM", "libm.so"),
        ("android-x86-64", "EM_X86_64", "libm.so"),
        ("linux-arm64", "EM_AARCH64", "libm.so.6"),
        ("linux-armv7", "EM_ARM", "libm.so.6"),
        ("linux-x86-64", "EM_X86_64", "libm.so.6"),
    ],
)
def test_a_library_is_aligned_and_imports_only_libm(tmp_path, target, machine, libm):
    net = Net()
    whole = net.input(9, dtype="int64")
    outputs = net.op("Div", whole, whole), net.op("Sin", net.input(9))
    package = tvmdeploy.compile(
        net.save(tmp_path, *outputs), tmp_path / "n.tar", target=target, verify=False
    )
    elf = read_elf(library_of(package.path))
    assert (elf.machine, elf.needed, elf.is_stripped) == (machine, {libm}, True)
    assert elf.imports <= kernel_imports()


def test_the_runner_supplies_what_the_kernels_call():
    names = functions._LIBM | functions._VECTOR_MATH.keys() - {"sigmoid"}
    assert {name + suffix for name in names for suffix in ("", "f")} <= kernel_imports()


def test_an_import_that_the_runner_lacks_is_named(tmp_path):
    source = b"int puts(const char*); float erff(float); int f(void) { return puts(0) + erff(1); }"
    command = ["cc", "-w", "-fPIC", "-c", "-xc", "-", "-o", tmp_path / "a b.o"]
    subprocess.run(command, input=source, check=True)
    with pytest.raises(tvmdeploy.InputError, match="imports puts, which"):
        link_library([tmp_path / "a b.o"], host_target(), tmp_path)


@pytest.mark.parametrize("compiler", [None, "cc", "cc -fuse-ld=lld"])
def test_odd_characters_in_the_folder(tmp_path, compiler):
    folder = tmp_path / os.fsdecode(b"job%2Fmain, 'a' \"b\" \\c\n@$d \xe9")
    folder.mkdir()
    command = ["cc", "-fPIC", "-c", "-xc", "-", "-o", folder / "a.o"]
    subprocess.run(command, input=b"int answer(void) { return 42; }", check=True)
    (tmp_path / "ld.lld").write_text(f'#!/bin/sh\nexec "{zig_path()}" ld.lld "$@"\n')
    (tmp_path / "ld.lld").chmod(0o700)
    linker = compiler and CrossCompiler("cc", (f"-B{tmp_path}", *compiler.split()[1:]))
    library = link_library([folder / "a.o"], host_target(), folder, linker)
    (tmp_path / "a.so").write_bytes(library)
    assert ctypes.CDLL(tmp_path / "a.so").answer() == 42


def test_zig_writes_to_a_cache_with_a_percent_sign(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMDEPLOY_CACHE_DIR", str(tmp_path / "job%2Fmain"))
    script = f'"{zig_path()}" ar rc "$ZIG_GLOBAL_CACHE_DIR/libc.a"'
    run_commands([["sh", "-c", script]])
    assert (tmp_path / "job%2Fmain/zig/libc.a").is_file()


@pytest.mark.slow
def test_helpers_and_a_c_library_build_in_such_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMDEPLOY_CACHE_DIR", str(folder := tmp_path / "job%2Fmain, 'a'"))
    net = Net()
    whole = net.input(9, dtype="int64")
    model = net.save(tmp_path, net.op("Div", whole, whole))
    tvmdeploy.compile(model, tmp_path / "n.tar", target="linux-armv7", verify=False)
    assert list(folder.rglob("helpers.a"))
    run_commands(ZigBuild("aarch64", static=True).prepare(folder), folder)
    assert read_elf((folder / "empty").read_bytes()).machine == "EM_AARCH64"


def test_tvmcs_flags_link_with_the_users_compiler(cli, classifier_model, phone):
    flags = ["--target", "llvm -mcpu=cortex-a53", "--target-llvm-mtriple", "aarch64-linux-gnu"]
    flags += ["--target-llvm-mcpu=cortex-a72", "--cross-compiler", "aarch64-linux-gnu-gcc"]
    outcome = cli("compile", classifier_model, *flags, "--cross-compiler-options='-Wl,-Map=a map'")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert "-mtriple=aarch64-linux-gnu -mcpu=cortex-a72" in outcome.stdout
    assert Path("a map").is_file()
    assert read_elf(library_of("module.tar")).machine == "EM_AARCH64"
    # The phone has no AArch64 glibc, so this takes the static runner.
    inputs = tiny_models.classifier_inputs()
    outputs = tvmdeploy.run("module.tar", inputs, on=phone.on).outputs
    tiny_models.assert_classifier_outputs(outputs, inputs)


def test_the_users_compiler_links_a_plan_without_cpu_kernels():
    net = Net()
    net.check(net.op("Neg", net.input(8)), target="opencl, llvm", cross_compiler="g++")


@pytest.mark.parametrize(
    ("flags", "status", "phrase"),
    [
        (["--cross-compiler=absent-cc"], 5, "absent-cc"),
        (["--cross-compiler=cc", "--target=linux-armv7"], 4, "armv7-linux-gnueabihf"),
        (["--cross-compiler=true"], 4, "true failed"),
        (["--cross-compiler=cc", "--cross-compiler-options='"], 2, "quot"),
        (["--cross-compiler-options=-s"], 2, "needs --cross-compiler"),
        (["--target-opencl-device=adreno"], 2, "has no opencl"),
        (["--target-llvm-opt-level=fast"], 2, "whole number"),
    ],
)
def test_bad_flags(cli, classifier_model, flags, status, phrase):
    outcome = cli("compile", classifier_model, *flags)
    assert outcome.status == status
    assert phrase in outcome.stderr
    assert not list(Path().iterdir())


def test_an_android_phone_gets_an_android_package(classifier_model, tmp_path, monkeypatch):
    phone = SimpleNamespace(
        system="android", arch="aarch64", libc="bionic", cpu_features=frozenset({"dotprod", "sve"})
    )
    phone.core_name = "cortex-a76"
    monkeypatch.setattr("tvmdeploy.execution.access.DeviceAccess.probe", lambda access: phone)
    target = tvmdeploy.compile(classifier_model, tmp_path / "n.tar", on="adb", verify=False).target
    assert (target.triple, target.cpu_features) == ("aarch64-linux-android", ("neon",))
    assert str(target).endswith("-mattr=+neon,+dotprod -keys=cortex-a76")


def test_the_device_picks_the_target(cli, classifier_model, remote):
    outcome = cli("compile", classifier_model, "--on", remote.on)
    assert f"target  {host_target()}\n" in outcome.stdout
    inputs = tiny_models.classifier_inputs()
    outputs = tvmdeploy.run("module.tar", inputs, on=remote.on).outputs
    tiny_models.assert_classifier_outputs(outputs, inputs)
