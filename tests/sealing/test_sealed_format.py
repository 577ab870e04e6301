"""The host's reader, the runner's and the manual's agree on what they accept."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvmdeploy
from tests.tiny_models import assert_classifier_outputs, classifier_inputs
from tvmdeploy.errors import InputError
from tvmdeploy.package import Package, write_package
from tvmdeploy.package.npz import write_npz
from tvmdeploy.package.sealing import read_key, seal_file, unseal
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner import host_runner
from tvmdeploy.toolchain.runner_build import build_runner

HEADER, CHUNK = 32, (1 << 20) + 16
HEX = bytes(range(200, 232)).hex()


def rtvm(model, key_file, *flags):
    command = [host_runner(), f"--model={model}", "--device=cpu", f"--key-file={key_file}", *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def large(classifier, key_file, tmp_path_factory):
    """A tar of four chunks, and its sealed form."""
    folder = tmp_path_factory.mktemp("large")
    plain = folder / "plain.tar"
    plain.write_bytes(classifier.path.read_bytes() + bytes(3 << 20))
    seal_file(plain, folder / "sealed", read_key(key_file))
    return plain, folder / "sealed"


def changes(good, other):
    chunks = [good[at : at + CHUNK] for at in range(HEADER, len(good), CHUNK)]
    for at in [*range(HEADER + 1), HEADER + CHUNK - 1, HEADER + CHUNK, len(good) - 1]:
        yield good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
    yield from (good[:size] for size in (0, 8, HEADER, HEADER + CHUNK, len(good) - 1))
    yield good + b"\0"
    yield b"".join([good[:HEADER], chunks[0], chunks[2], chunks[1], chunks[3]])
    yield good[: HEADER + CHUNK] + other[HEADER + CHUNK :]
    for count in (0, 1):  # cut short, with a size to match
        yield good[:12] + (count << 20).to_bytes(8, "little") + good[20 : HEADER + count * CHUNK]


def test_any_change_is_refused_by_the_host_and_the_runner(large, key_file, tmp_path):
    plain, good = large
    assert rtvm(good, key_file).returncode == 0
    path = tmp_path / "changed"
    seal_file(plain, path, read_key(key_file))
    for changed in changes(good.read_bytes(), path.read_bytes()):
        path.write_bytes(changed)
        with pytest.raises(InputError, match="changed"):
            Package(path, key_file=key_file)
        assert rtvm(path, key_file).returncode == 4


@pytest.mark.parametrize(
    ("arch", "emulator"),
    [
        ("x86_64", "qemu-x86_64 -cpu Nehalem"),  # No AES instructions.
        ("x86_64", "qemu-x86_64 -cpu Westmere"),  # AES, but no AVX.
        ("x86_64", "qemu-x86_64 -cpu max"),
        ("aarch64", "qemu-aarch64 -cpu cortex-a53"),
        ("armv7", "qemu-arm -cpu cortex-a8"),
    ],
)
def test_a_runner_opens_it_on_any_cpu(arch, emulator, classifier_model, key_file, tmp_path):
    target = "linux-armv7" if arch == "armv7" else f"llvm -mtriple={arch}-linux-gnu"
    plain = tvmdeploy.compile(
        classifier_model, tmp_path / "plain.tar", target=target, verify=False
    ).path
    plain.write_bytes(plain.read_bytes() + bytes(3 << 20))
    seal_file(plain, sealed := tmp_path / "sealed", read_key(key_file))
    write_npz(tmp_path / "in.npz", classifier_inputs())
    program = (
        host_runner() if arch == platform.machine() else build_runner(ZigBuild(arch, static=True))
    )
    runner = [*emulator.split(), program]
    subprocess.run([*runner, "--probe-sealing"], check=True)
    command = [*runner, "--model=sealed", "--device=cpu", f"--key-file={key_file}", "--threads=3"]
    subprocess.run([*command, "--input=in.npz", "--output=out.npz"], cwd=tmp_path, check=True)
    assert_classifier_outputs(dict(np.load(tmp_path / "out.npz")), classifier_inputs())
    sealed.write_bytes(sealed.read_bytes()[:-20] + bytes(20))
    assert subprocess.run(command, cwd=tmp_path).returncode == 4


def test_members_are_read_across_chunks(classifier, key_file, tmp_path):
    weights = {"w": np.random.default_rng(0).integers(0, 256, 5 << 19, np.uint8)}
    plain = write_package(tmp_path / "p.tar", b"code", classifier.manifest, weights, b"programs")
    seal_file(plain.path, tmp_path / "sealed", read_key(key_file))
    package = Package(tmp_path / "sealed", key_file=key_file)
    assert package.graph == plain.graph
    for name, member in plain.members.items():
        assert package.members[name].sha256() == member.sha256()
    assert repr(read_key(key_file)) not in repr(vars(package))


@pytest.mark.parametrize("size", [1, 1 << 20, (1 << 20) + 1])
def test_sizes_at_the_edge_of_a_chunk(size, key_file, tmp_path):
    (tmp_path / "plain").write_bytes(content := np.random.default_rng(0).bytes(size))
    seal_file(tmp_path / "plain", tmp_path / "sealed", key := read_key(key_file))
    assert b"".join(unseal(tmp_path / "sealed", key)) == content


@pytest.mark.parametrize("text", [HEX, f"{HEX.upper()}\r\n", f"\ufeff{HEX}\n"])
def test_key_files_as_editors_write_them(text, sealed, tmp_path):
    (tmp_path / "key").write_bytes(text.encode())
    assert read_key(tmp_path / "key").hex() == HEX
    assert rtvm(sealed, tmp_path / "key").returncode == 0


def test_the_runner_names_the_encoding_that_it_cannot_read(sealed, tmp_path):
    (tmp_path / "key").write_text(f"{HEX}\r\n", "utf-16")
    ended = rtvm(sealed, tmp_path / "key")
    assert ended.returncode == 4 and "UTF-16" in ended.stderr


@pytest.mark.parametrize("text", ["", HEX[1:], HEX + "0", f"0x{HEX[2:]}", f"-1{HEX[2:]}", None])
def test_a_bad_key_file_is_refused_and_not_repeated(text, sealed, tmp_path):
    path = HEX  # the key in place of its file
    if text is not None:
        (path := tmp_path / "key").write_text(text)
    with pytest.raises(InputError, match="key file") as refusal:
        read_key(path)
    ended = rtvm(sealed, path)
    assert ended.returncode == 4
    assert HEX[8:24] not in f"{refusal.value}{ended.stderr}"


def test_the_runner_needs_the_right_key_and_dumps_nothing(sealed, classifier, key_file, tmp_path):
    (tmp_path / "other").write_text("0" * 64)
    keyless = [host_runner(), f"--model={sealed}", "--device=cpu"]
    for ended, status, phrase in [
        (rtvm(sealed, tmp_path / "other"), 4, "another key"),
        (subprocess.run(keyless, capture_output=True, text=True), 4, "--key-file"),
        (rtvm(classifier.path, key_file), 4, "not sealed"),
        (rtvm(sealed, key_file, f"--dump-steps={tmp_path}/steps.npz"), 2, "--dump-steps is off"),
        (rtvm(sealed, key_file, f"--output={key_file}"), 2, "would overwrite the key file"),
    ]:
        assert (ended.returncode, phrase in ended.stderr) == (status, True), ended.stderr


@pytest.mark.slow
def test_the_manual_s_java_decrypts_a_package(large, key_file, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/sealing.md").read_text()
    (source,) = re.findall(r"```java\n(.*?)```", manual, re.DOTALL)
    main = """public static void main(String[] paths) throws Exception {
        byte[] key = java.util.HexFormat.of().parseHex(paths[1]);
        ByteBuffer tar = open(new FileInputStream(paths[0]), new SecretKeySpec(key, "AES"));
        new FileOutputStream(paths[2]).getChannel().write(tar);
    }}"""
    (tmp_path / "Sealed.java").write_text(source.rstrip().removesuffix("}") + main)

    def java(path):
        command = ["java", tmp_path / "Sealed.java", path, HEX, tmp_path / "out.tar"]
        return subprocess.run(command, capture_output=True, text=True)

    plain, good = large
    ended = java(good)
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / "out.tar").read_bytes() == plain.read_bytes()
    content = bytearray(good.read_bytes())
    content[-1] ^= 1
    (tmp_path / "changed").write_bytes(content)
    assert "AEADBadTagException" in java(tmp_path / "changed").stderr
