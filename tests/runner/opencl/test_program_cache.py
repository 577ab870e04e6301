import json
import os
import struct
import subprocess
import tarfile
import zlib

import numpy as np
import pytest

from tests.runner.opencl.packages import SOURCE, X, add_on_device
from tests.runner.packages import BIAS

CACHE = "--pre-compiled=programs.bin"
NO_COMPILER = {"NO_COMPILER": 1}


@pytest.fixture
def cache(rtvm):
    """A valid cache of `add_on_device()`."""
    report = rtvm.add(add_on_device(), CACHE)
    assert (report["program_cache"], report["notes"]) == ("miss", [])
    return rtvm.folder / "programs.bin"


def assert_rebuilt(rtvm, files, reason, extra=0, shim=None):
    report = rtvm.add(files, CACHE, extra=extra, shim=shim)
    assert report["program_cache"] == "rebuilt"
    (note,) = report["notes"]
    assert f"'programs.bin' {reason}" in note
    assert report["stderr"] == f"Note: {note}\n"
    shim = NO_COMPILER | (shim or {})
    shim.pop("REFUSE_BINARY", None)
    assert rtvm.add(files, CACHE, extra=extra, shim=shim)["program_cache"] == "hit"


def test_a_hit_needs_no_compiler_and_writes_nothing(rtvm, cache, monkeypatch):
    monkeypatch.setenv("POCL_CACHE_DIR", str(rtvm.folder / "empty"))
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    before = cache.stat()
    report = rtvm.add(add_on_device(), CACHE, shim=NO_COMPILER)
    assert (report["program_cache"], report["stderr"]) == ("hit", "")
    assert (cache.stat().st_ino, cache.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_it_is_saved_once_after_the_first_inference(rtvm):
    repeat = ("--profile", "--dry-run=1", "--run-count=1", "--no-kernel-times")
    rtvm.add(add_on_device(), CACHE, *repeat, shim={"TRACE": "trace"})
    assert (rtvm.folder / "trace").read_text() == "wkr|Bwkr|"


def test_the_file_is_as_documented(cache):
    content = cache.read_bytes()
    assert struct.unpack_from("<8sII", content) == (b"TVMDPROG", 1, zlib.crc32(content[16:]))
    fields, rest = [], content[16:]
    while rest:
        end = 8 + int.from_bytes(rest[:8], "little")
        fields.append(rest[8:end])
        rest = rest[end:]
    _device, _driver, options, source, launches, _binary = fields
    assert (options, source, launches) == (b"-DEXTRA=0", SOURCE.encode(), b"add 1000 1 1 8 1 1\n")


def flip(content, position):
    changed = bytearray(content)
    changed[position] ^= 4
    return changed


def with_valid_checksum(content):
    return content[:12] + struct.pack("<I", zlib.crc32(content[16:])) + content[16:]


OLD_RTVM_CACHE = struct.pack("<QQ3sQ6s", 1, 3, b"add", 6, b"binary")


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda content: b"", "is damaged"),
        (lambda content: content[:-1], "is damaged"),
        (lambda content: flip(content, 16), "is damaged"),
        (lambda content: flip(content, -1000), "is damaged"),
        (lambda content: with_valid_checksum(content[:-1000]), "is damaged"),
        (lambda content: flip(content, 8), "is in another format"),
        (lambda content: OLD_RTVM_CACHE, "is in another format"),
    ],
)
def test_a_damaged_cache_is_rebuilt(rtvm, cache, damage, reason):
    cache.write_bytes(damage(cache.read_bytes()))
    assert_rebuilt(rtvm, add_on_device(), reason)


@pytest.mark.parametrize(
    ("build", "extra", "reason"),
    [
        ({"source": SOURCE.replace("EXTRA", "1")}, 1, "other kernels"),
        ({"options": "-DEXTRA=2"}, 2, "other build options"),
        ({"local": 4}, 0, "other work-group shapes"),
    ],
)
@pytest.mark.usefixtures("cache")
def test_the_cache_of_another_model_or_tuning_is_rebuilt(rtvm, build, extra, reason):
    assert_rebuilt(rtvm, add_on_device(**build), f"was made for {reason}", extra=extra)


@pytest.mark.parametrize(
    ("shim", "reason"),
    [
        ({"DRIVER": "99.0"}, "was made for another driver"),
        ({"NAME": "Other"}, "was made for another device"),
        ({"REFUSE_BINARY": 1}, "was refused by the driver"),
    ],
)
@pytest.mark.usefixtures("cache")
def test_the_cache_of_another_driver_is_rebuilt(rtvm, shim, reason):
    assert_rebuilt(rtvm, add_on_device(), reason, shim=shim)


# Permissions do not stop root, who runs CI, but nobody can make a file in /proc.
@pytest.mark.parametrize("folder", ["/proc", "absent"])
def test_a_folder_that_cannot_be_written_is_only_a_note(rtvm, folder):
    report = rtvm.add(add_on_device(), f"--pre-compiled={folder}/programs.bin", "--quiet")
    assert (report["program_cache"], report["stderr"]) == ("miss", "")
    (note,) = report["notes"]
    assert "was not saved" in note
    assert f"{folder}/programs.bin" in note


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_path_that_is_no_file_is_only_a_note(rtvm, make):
    make(rtvm.folder / "programs.bin")
    (note,) = rtvm.add(add_on_device(), CACHE)["notes"]
    assert "is not a regular file" in note


def test_the_cache_may_not_replace_another_file_of_the_run(rtvm):
    assert "would overwrite" in rtvm.refuse("net.tar", None, "--pre-compiled=net.tar", code=2)


def test_two_runners_may_write_one_cache(rtvm):
    np.savez(rtvm.folder / "in.npz", x=X)
    models = [
        add_on_device(options=f"-DEXTRA={extra}").write(rtvm.folder / f"model{extra}")
        for extra in (0, 2)
    ]
    common = [rtvm.program, "--device=cl", "--input=in.npz", "--quiet", CACHE]
    for _ in range(2):
        runners = [
            subprocess.Popen(
                [*common, f"--model={model}", f"--output={model}.npz", f"--json={model}.json"],
                cwd=rtvm.folder,
            )
            for model in models
        ]
        assert [runner.wait(120) for runner in runners] == [0, 0]
        for model, extra in zip(models, (0, 2), strict=True):
            np.testing.assert_array_equal(np.load(f"{model}.npz")["y"], X + BIAS + extra)
            assert "damaged" not in str(json.loads(model.with_suffix(".json").read_text())["notes"])
    # The last writer's file is whole.
    attempts = [rtvm.attempt(model, None, CACHE, shim=NO_COMPILER) for model in models]
    assert sorted(attempt.returncode for attempt in attempts) == [0, 3]
    assert not list(rtvm.folder.glob(".rtvm*"))


def test_embedded_programs_hit_in_a_folder_and_in_a_tar(rtvm, cache):
    folder = add_on_device().write(rtvm.folder / "embedded")
    cache.rename(folder / "mod.programs")
    with tarfile.open(rtvm.folder / "net.tar", "w") as tar:
        for member in folder.iterdir():
            tar.add(member, member.name)
    for model in (folder, "net.tar"):
        assert rtvm.add(model, CACHE, shim=NO_COMPILER)["program_cache"] == "hit"
    assert not cache.exists()


def test_embedded_programs_of_another_driver_give_way_to_the_cache_file(rtvm, cache):
    folder = add_on_device().write(rtvm.folder / "embedded")
    cache.rename(folder / "mod.programs")
    report = rtvm.add(folder, CACHE, shim={"DRIVER": "99.0"})
    assert report["program_cache"] == "miss"
    assert "mod.programs was made for another driver" in report["stderr"]
    report = rtvm.add(folder, CACHE, shim={"DRIVER": "99.0", **NO_COMPILER})
    assert (report["program_cache"], report["stderr"]) == ("hit", "")
