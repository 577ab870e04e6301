"""The compile cache, and sealed compiles, which stay out of it."""

import inspect
import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests import tiny_models
from tvmdeploy import version
from tvmdeploy.api import building
from tvmdeploy.api.caching import key as keys
from tvmdeploy.api.caching.store import PackageStore
from tvmdeploy.demo.networks import self_test_network
from tvmdeploy.devices import Store
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.package.sealing import read_key, unseal

HIT = "from the cache"
REAL_SOFTWARE = keys._software


@pytest.fixture(autouse=True)
def cache_on(tmp_path, monkeypatch, classifier_model):
    monkeypatch.delenv("TVMDEPLOY_NO_CACHE")
    # A checkout may be edited while the suite runs.
    monkeypatch.setattr(keys, "_software", lambda: "fixed")
    monkeypatch.chdir(tmp_path)
    shutil.copy(classifier_model, "net.onnx")


@pytest.fixture
def compiled(cli):
    def invoke(*flags, model="net.onnx"):
        outcome = cli("compile", model, "--cache-dir", "cache", *flags)
        assert outcome.status == 0, outcome.stderr
        return outcome

    return invoke


def entries():
    return sorted(Path("cache/packages").glob("*"))


class FoundKeyError(Exception):
    pass


@pytest.fixture
def key_of(monkeypatch):
    def stop(store, key, path):
        raise FoundKeyError(key)

    monkeypatch.setattr(PackageStore, "fetch", stop)

    def find(model="net.onnx", **options):
        with pytest.raises(FoundKeyError) as found:
            tvmdeploy.compile(model, **options)
        return str(found.value)

    return find


OPENCL = {"target": "opencl, llvm"}
# For each option: what it needs beside it, and a value that has to change the key.
KEYED = {
    "model": ({}, "other.onnx"),
    "input_shapes": ({}, {"x": (1, np.int64(2))}),
    "dims": ({"dims": {"n": "1..8"}}, {"n": range(1, 10)}),
    "context": ({"context": 64}, 128),
    "input_values": ({"input_values": {"x": np.float32(1)}}, {"x": np.int32(1065353216)}),
    "outputs": ({}, ["sum"]),
    "model_format": ({}, "tflite"),
    "quantize": ({}, "int8"),
    "calibration": ({"calibration": [{"x": np.zeros((2, 3))}]}, [{"x": np.zeros((3, 2))}]),
    "mixed_precision": ({}, True),
    "weight_dtype": ({}, "float16"),
    "target": ({}, "android-arm64"),
    "target_host": ({"target": "opencl"}, "android-arm64"),
    "on": ({}, "adb"),
    "cross_compiler": ({}, "cc"),
    "cross_compiler_options": ({"cross_compiler": "cc"}, "-s"),
    "tuning_records": ({}, "other.onnx"),
    "verify": ({}, False),
    "min_sqnr": ({}, 5),
    "accept_conversion": ({}, True),
    "opt_level": ({}, 2),
    "disabled_pass": ({}, ["fuse"]),
    "pass_config": ({}, {"tir.disable_vectorize": True}),
    "pin_cpu": (OPENCL, ["Relu"]),
    "cpu_fallback": (OPENCL, True),
    "precompile": (OPENCL | {"on": "local"}, True),
    "opencl_library": (OPENCL | {"on": "local"}, "libother.so"),
    "opencl_device": (OPENCL | {"on": "local"}, 1),
    "cache_key": ({}, "sysroot 2"),
}
NO_EFFECT_ON_THE_PACKAGE = {"output", "dump_offloads", "lock_timeout_s", "progress", "cache_dir"}
NO_EFFECT_ON_THE_PACKAGE |= {"ssh_config"}  # what the device answers is in the key
NO_EFFECT_ON_THE_PACKAGE |= {"check_timeout_s"}  # a check that ran out of time is not kept
NEVER_SERVED = {"cache", "key_file", "dump_code"}


def test_every_option_is_in_the_key_or_known_not_to_matter(key_of, monkeypatch):
    options = set(inspect.signature(tvmdeploy.compile).parameters)
    assert options == KEYED.keys() | NO_EFFECT_ON_THE_PACKAGE | NEVER_SERVED
    phone = SimpleNamespace(system="android", arch="aarch64", libc="", cpu_features=frozenset())
    vars(phone).update(name="adb:1", model="A phone", platform="Android", libc_version=(30,))
    phone.core_name = ""
    monkeypatch.setattr(DeviceAccess, "probe", lambda access: phone)
    monkeypatch.setattr("tvmdeploy.api.opencl.find_device", lambda *_, **__: None)
    Path("other.onnx").write_bytes(b"other")
    for name, (others, value) in KEYED.items():
        assert key_of(**others) == key_of(**others) != key_of(**others | {name: value}), name


def test_the_key_follows_the_content_of_every_file_that_is_read(key_of, monkeypatch):
    # Small chunks cut the name of the external file at every place.
    monkeypatch.setattr("tvmdeploy.frontend.external_data._CHUNK_BYTES", 7)
    weights = "w" * 150
    model = tiny_models.classifier()
    onnx.save(model, "split.onnx", save_as_external_data=True, location=weights, size_threshold=0)
    Path("saved/variables").mkdir(parents=True)
    Path("samples").mkdir()
    Path("cc").write_text("#!/bin/sh\n")
    Path("cc").chmod(0o755)
    for file, options in {
        "net.onnx": {},
        weights: {"model": "split.onnx"},
        "saved/saved_model.pb": {"model": "saved"},
        "saved/variables/variables.index": {"model": "saved"},
        "values.npz": {"input_values": "values.npz"},
        "samples/a.npz": {"calibration": "samples"},
        "records.jsonl": {"tuning_records": Path("records.jsonl")},
        "cc": {"cross_compiler": "./cc"},
        "link.ld": {"cross_compiler": "./cc", "cross_compiler_options": "-Wl,-T,link.ld"},
    }.items():
        Path(file).touch()
        before = key_of(**options)
        with Path(file).open("ab") as changed:
            changed.write(b"#")
        assert key_of(**options) != before, file


def test_our_sources_and_the_libraries_count(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(keys, "_SOURCES", tmp_path)
    (tmp_path / "kernel.py").write_text("a")
    with pytest.raises(keys.NoKeyError, match="changed since"):
        keys._software()
    monkeypatch.setattr(version, "IMPORTED_NS", 2**63)
    first = keys._software()
    (tmp_path / "kernel.py").write_text("b")
    second = keys._software()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert first != second != keys._software()


def test_a_hit_repeats_the_package_the_summary_and_the_warnings(compiled):
    Path("empty.jsonl").touch()
    first = compiled("--tuning-records", "empty.jsonl", "--dump-offloads", "first.json")
    Path("net.onnx").rename("moved.onnx")
    Path("empty.jsonl").rename("moved.jsonl")
    flags = ["--tuning-records", "moved.jsonl", "--dump-offloads", "again.json", "-o", "again.tar"]
    again = compiled(*flags, model="moved.onnx")
    assert HIT in again.stdout and HIT not in first.stdout
    assert Path("again.tar").read_bytes() == Path("module.tar").read_bytes()
    assert again.stdout.splitlines()[1:] == first.stdout.splitlines()[1:]
    assert "Checked against" in again.stdout and "compiling untuned: moved.jsonl" in again.stderr
    assert again.stderr == first.stderr.replace("empty", "moved")
    assert json.loads(Path("again.json").read_text()) == json.loads(Path("first.json").read_text())


def test_what_is_not_served(compiled, monkeypatch):
    compiled("--no-verify", "--no-cache")
    assert not entries()
    compiled("--no-verify")
    assert "Checked against" in compiled().stdout
    assert HIT not in compiled("--no-verify", "--dump-code", "relax").stdout
    assert Path("module.tar.relax").exists()
    assert "# IR after fuse" in compiled("--no-verify", "--print-ir-after", "fuse").stdout
    assert "import" in compiled("--no-verify", "--print-pass-times").stdout
    monkeypatch.setenv("TVMDEPLOY_NO_CACHE", "1")
    assert HIT not in compiled("--no-verify").stdout


def test_a_damaged_entry_is_compiled_again(compiled):
    compiled("--no-verify")
    package, (entry,) = Path("module.tar").read_bytes(), entries()
    entry.write_bytes(entry.read_bytes().replace(b"ELF", b"ELK"))
    assert HIT not in compiled("--no-verify").stdout
    assert HIT in compiled("--no-verify").stdout
    assert Path("module.tar").read_bytes() == package


def test_an_unwritable_cache_is_a_warning(compiled):
    Path("cache").touch()
    assert "cannot keep the package in the cache" in compiled("--no-verify").stderr


def test_a_model_that_changes_while_it_compiles_is_not_kept(compiled, monkeypatch):
    build = building.build_package

    def change_then_build(*arguments):
        onnx.save(tiny_models.classifier(3), "net.onnx")
        return build(*arguments)

    monkeypatch.setattr(building, "build_package", change_then_build)
    compiled("--no-verify")
    assert not entries()


def test_recording_leaves_python_s_own_printing_of_warnings_alone(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("tvmdeploy"), "propagate", False)
    Path("empty.jsonl").touch()
    for _ in range(2):
        tvmdeploy.compile("net.onnx", tuning_records="empty.jsonl", verify=False, cache_dir="cache")
        assert capsys.readouterr().err.count("compiling untuned") == 1


def test_a_bad_limit_is_refused(cli, monkeypatch):
    monkeypatch.setenv("TVMDEPLOY_COMPILE_CACHE_MB", "lots")
    cli("compile", "net.onnx").assert_refused(2, "TVMDEPLOY_COMPILE_CACHE_MB")


def test_any_changed_byte_or_cut_of_an_entry_is_a_miss():
    store, package, key = PackageStore(Path("cache/packages"), 1000), Path("p"), "a" * 64
    package.write_bytes(b"package")
    store.add(key, package, {"n": 1})
    (entry,) = entries()
    whole = entry.read_bytes()
    assert store.fetch(key, Path("out"))["n"] == 1
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert store.fetch(key, Path("out")) is None


def test_the_least_recently_used_and_abandoned_drafts_go():
    store, package = PackageStore(Path("cache/packages"), 2500), Path("p")
    package.write_bytes(bytes(1000))
    for letter in "ab":
        store.add(letter * 64, package, {})
    for name in (f"{'d' * 64}.{'0' * 16}.part", "users.entry"):
        (store.folder / name).write_bytes(bytes(9000))
    for age, path in enumerate(entries()):
        os.utime(path, (age, age))
    assert store.fetch("a" * 64, Path("out"))
    store.add("c" * 64, package, {})
    package.write_bytes(bytes(3000))
    store.add("e" * 64, package, {})
    assert [path.name[0] for path in entries()] == ["a", "c", "u"]


def test_a_writer_that_is_killed_leaves_no_entry():
    code = """if True:
        import os, pathlib
        from tvmdeploy.api.caching import store
        store._mark_used = lambda path: os.kill(os.getpid(), 9)
        store.PackageStore(pathlib.Path("cache/packages"), 1 << 20).add(
            "a" * 64, pathlib.Path("net.onnx"), {})
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    store = PackageStore(Path("cache/packages"), 1 << 20)
    assert entries() and store.fetch("a" * 64, Path("out")) is None
    store.add("a" * 64, Path("net.onnx"), {})
    assert store.fetch("a" * 64, Path("out"))


def test_racing_writers_readers_and_evictions_never_mix_entries():
    store = PackageStore(Path("cache/packages"), 250_000)

    def work(number):
        hits, package, out = 0, Path(f"p{number}"), Path(f"out{number}")
        for turn in range(40):
            digit = str((number + turn) % 3)
            package.write_text(digit * 100_000)
            store.add(digit * 64, package, {})
            if store.fetch(digit * 64, out):
                assert out.read_text() == digit * 100_000
                hits += 1
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4)))


def test_a_hit_in_another_process_loads_neither_tvm_nor_onnx(classifier_model, monkeypatch):
    monkeypatch.setattr(keys, "_software", REAL_SOFTWARE)
    monkeypatch.setattr(version, "IMPORTED_NS", 2**63)
    tvmdeploy.compile(classifier_model, target="llvm", cache_dir="cache")
    code = (
        "import sys; from tvmdeploy.cli.main import main; assert not main();"
        "assert not {'tvm', 'onnx', 'onnxruntime'} & sys.modules.keys()"
    )
    flags = ["compile", "net.onnx", "--target=llvm", "--cache-dir=cache"]
    assert HIT in subprocess.check_output([sys.executable, "-c", code, *flags], text=True)


@pytest.mark.slow
def test_processes_folders_and_hash_seeds_give_the_same_bytes_and_a_hit_is_light(compiled):
    def process(seed, *flags):
        code = (
            "import sys; from tvmdeploy.cli.main import main; assert not main();"
            "print('heavy:', [m for m in ('tvm', 'onnx', 'onnxruntime') if m in sys.modules])"
        )
        folder = Path(f"folder {seed}")
        folder.mkdir()
        shutil.copy("net.onnx", folder / f"{seed}.onnx")
        command = [sys.executable, "-c", code, "compile", f"{seed}.onnx", *flags]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        text = subprocess.check_output(command, cwd=folder, env=environment, text=True)
        assert (folder / "module.tar").read_bytes() == Path("module.tar").read_bytes()
        return text

    flags = ["--target", "linux-x86-64", "--no-verify"]
    compiled(*flags, "--no-cache")
    assert HIT not in process("1", *flags, "--cache-dir", "../cache")
    again = process("2", *flags, "--cache-dir", "../cache")
    assert HIT in again and "heavy: []" in again


@pytest.mark.slow
def test_a_whole_network_is_the_same_under_any_hash_seed():
    onnx.save(self_test_network(), "net.onnx")
    code = """if True:
        import numpy, sys, tvmdeploy
        def compile(name, **options):
            path = f"{sys.argv[1]}/{name}.tar"
            return tvmdeploy.compile("net.onnx", path, cache=False, verify=False, **options)
        random = numpy.random.default_rng(0)
        samples = {each.name: random.random(each.shape, "f") for each in compile("cpu").inputs}
        compile("int8", quantize="int8", calibration=samples)
        gpu = "opencl -device=adreno, llvm -mtriple=aarch64-linux-android"
        compile("gpu", target=gpu, cpu_fallback=True, mixed_precision=True)
    """
    for seed in "12":
        Path(seed).mkdir()
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", code, seed], env=environment, check=True)
    for name in ("cpu.tar", "int8.tar", "gpu.tar"):
        assert Path("1", name).read_bytes() == Path("2", name).read_bytes(), name


@pytest.mark.slow
def test_a_device_gets_only_sealed_drafts(monkeypatch):
    Path("key").write_text("5a" * 32)
    install, sent = Store.install_package, []

    def watched(store, package, *others, **options):
        sent.append(package.seal)
        return install(store, package, *others, **options)

    monkeypatch.setattr(Store, "install_package", watched)
    package = tvmdeploy.compile("net.onnx", key_file="key", precompile=True, **OPENCL)
    assert sent and all(sent)
    inputs = tiny_models.classifier_inputs()
    tiny_models.assert_classifier_outputs(tvmdeploy.Session(package).run(inputs), inputs)


def test_a_sealed_compile_leaves_no_plain_text(compiled, cli, monkeypatch, classifier):
    Path("key").write_text("5a" * 32)
    build, drafts = building.build_package, []

    def watched(request, path, *others):
        drafts.append(path)
        assert path.parent.stat().st_mode & 0o077 == 0
        return build(request, path, *others)

    monkeypatch.setattr(building, "build_package", watched)
    assert "sealed" in compiled("--key-file", "key").stdout
    assert b"".join(unseal(Path("module.tar"), read_key("key"))) == classifier.path.read_bytes()
    assert sorted(os.listdir()) == ["key", "module.tar", "net.onnx"]  # noqa: PTH208
    assert not drafts[0].parent.exists()
    sealing = ("compile", "absent.onnx", "--key-file")
    cli(*sealing, "net.onnx").assert_refused(4, "64 hex digits")
    cli(*sealing, "key", "--dump-code", "asm").assert_refused(2, "--dump-code")
    cli(*sealing, "key", "-o", "key").assert_refused(2, "replace the key")
