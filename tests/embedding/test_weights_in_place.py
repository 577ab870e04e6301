"""Packages at any address, as assets are in an APK: what is copied, and that results hold."""

import ctypes
import json
import mmap
import struct
import subprocess
import tarfile
from contextlib import contextmanager
from ctypes import byref, c_int64, c_size_t, c_void_p

import numpy as np
import psutil
import pytest

import tvmdeploy
from tests.quantized import Quantized, integer_workloads
from tests.reference import Net, assert_close, runnable_targets
from tests.runner.packages import Files, Graph
from tvmdeploy.embedding import c_api
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner_build import build_runner

OFFSETS = [*range(0, 64, 4), 1, 2, 7, 63]
# One offset of each alignment, and one at which even the second element is on the next cache line.
ALIGNMENTS = [0, 1, 2, 4, 8, 16, 32, 60]


@contextmanager
def opened(function, *source, device="cpu"):
    api, env, session = c_api.library(), c_void_p(), c_void_p()
    options = c_api.SessionOptions(device=c_api.DEVICES.index(device))
    c_api.check(api.tvmr_env_create(byref(c_api.EnvOptions(threads=2)), byref(env)))
    try:
        c_api.check(getattr(api, function)(env, *source, byref(options), byref(session)))
        yield session
    finally:
        api.tvmr_session_release(session)
        api.tvmr_env_release(env)


@contextmanager
def as_asset(tar, offset, **options):
    """The session, and the file that holds the package `offset` bytes into its second page."""
    apk, start = tar.with_name("app.apk"), mmap.PAGESIZE + offset
    apk.write_bytes(bytes(start) + tar.read_bytes())
    with apk.open("rb") as file:
        source = file.fileno(), c_int64(start), c_int64(0)
        with opened("tvmr_session_open_fd", *source, **options) as session:
            yield session, str(apk)


def run(session, feeds, like):
    results, arguments = [np.empty_like(each) for each in like], []
    for arrays in (feeds, results):
        addresses = (c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))
        sizes = (c_size_t * len(arrays))(*(each.nbytes for each in arrays))
        arguments += [addresses, sizes, len(arrays)]
    c_api.check(c_api.library().tvmr_session_run_with(session, *arguments))
    return results


def mapping_of(path):
    """From /proc/self/smaps."""
    (mapping,) = (m for m in psutil.Process().memory_maps(grouped=False) if m.path == path)
    return mapping


@pytest.mark.parametrize("declared", [4, None])
def test_which_weights_stay_in_place(tmp_path, declared):
    graph, dtypes = Graph(), ["int8", "float16", "float32", "int64"]
    weights = [graph.weight(dtype, np.ones(9, dtype)) for dtype in dtypes]
    graph.output("addresses", *graph.call("addresses", weights, [("uint64", [5])]))
    files = graph.build()
    if declared:
        files.manifest["metadata"]["weight_alignment"] = declared
    tar = files.write_tar(tmp_path / "net.tar")
    content = tar.read_bytes()

    def placed_in(session, start, stop):
        addresses = run(session, [], [np.zeros(5, np.uint64)])[0][:4].tolist()
        inside = [start <= address < stop for address in addresses]
        assert all(kept or a % 64 == 0 for kept, a in zip(inside, addresses, strict=True))
        return inside

    for offset in OFFSETS:
        expected = [offset % max(declared or 64, np.dtype(t).itemsize) == 0 for t in dtypes]
        with as_asset(tar, offset) as (session, apk):
            bounds = (int(bound, 16) for bound in mapping_of(apk).addr.split("-"))
            assert placed_in(session, *bounds) == expected, offset

        memory = mmap.mmap(-1, offset + len(content))
        memory[offset:] = content
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory, offset))
        with opened("tvmr_session_open_memory", c_void_p(start), c_size_t(len(content))) as session:
            assert placed_in(session, start, start + len(content)) == expected, offset


@pytest.mark.parametrize("options", [{}, {"target": "opencl, llvm", "pin_cpu": ["MatMul"]}])
def test_the_weights_of_a_compiled_asset_are_pages_of_the_file(tmp_path, options):
    net = Net()
    weight = net.random(1024, 2048)
    output = net.op("MatMul", net.input(1, 1024), weight)
    model = net.save(tmp_path, output)
    package = tvmdeploy.compile(model, tmp_path / "net.tar", verify=False, **options)
    for offset in (0, 4, 60, 1):
        with as_asset(package.path, offset, device=package.plans[0]) as (session, apk):
            run(session, list(net.feeds.values()), net.expected(output))
            mapping = mapping_of(apk)
            assert mapping.anonymous == 0
            # A copy leaves the file's pages free.
            assert mapping.rss < weight.nbytes / 2 if offset % 4 else mapping.rss >= weight.nbytes


def every_kind_of_weight(folder, **options):
    """A package whose templates and imported kernels read weights of every element size."""
    net = Quantized()
    image, rows = net.input(1, 48, 30, 30), net.input(8, 8, 32)
    words = net.feed(np.int32([[3, 0, 15, 7]]))
    embedding = [net.random(16, 32), net.random(4, 32), "", net.random(32), net.random(32)]
    embedded, _ = net.op(
        "EmbedLayerNormalization", words, "", *embedding, outputs=2, domain="com.microsoft"
    )
    outputs = [
        net.op("Conv", image, net.random(48, 48, 3, 3), net.random(48), pads=[1] * 4),
        net.op("Conv", image, net.random(48, 1, 3, 3), net.random(48), group=48),
        net.op("Conv", image, net.random(16, 48, 1, 1)),
        net.op("MatMul", rows, net.random(32, 40)),
        net.op("LayerNormalization", rows, net.random(32), net.random(32)),
        net.op("Gather", net.random(16, 32, dtype="float16"), words),
        net.op("Gather", rows, np.int64([5, 1, 0, 2]), axis=1),
        *(
            net.op("Add", net.input(32, dtype=dtype), net.random(32, dtype=dtype))
            for dtype in ("int64", "float64", "float32")
        ),
        # The same imported function, first without a weight and then with one.
        *(
            net.op("Einsum", rows, other, equation="iij,ij->ij")
            for other in (net.input(8, 32), net.random(8, 32))
        ),
        net.op("ScatterND", net.random(8, 32), np.int64([[2], [5]]), net.input(2, 32)),
        embedded,
    ]
    expected = net.expected(*outputs)
    model = net.save(folder, *outputs, *integer_workloads(net))
    package = tvmdeploy.compile(model, folder / "net.tar", verify=False, **options)
    templates = {kernel["template"] for kernel in package.graph["metadata"]["plans"][0]["kernels"]}
    assert {"generic", "gemm", "conv", "depthwise"} <= templates
    return package, {spec.name: net.feeds[spec.name] for spec in package.inputs}, expected


def assert_right_at_every_offset(run_at, expected, offsets=OFFSETS):
    aligned = run_at(0)
    for got, wanted in zip(aligned, expected, strict=False):
        assert_close(got, wanted, 5e-5)
    for offset in offsets[1:]:
        for got, wanted in zip(run_at(offset), aligned, strict=True):
            np.testing.assert_array_equal(got, wanted, f"at offset {offset}")


@pytest.mark.parametrize(
    "target", [*runnable_targets(), pytest.param("opencl, llvm", marks=pytest.mark.slow)]
)
def test_an_asset_gives_the_same_results_at_every_offset(tmp_path, target):
    package, feeds, expected = every_kind_of_weight(tmp_path, target=target)
    like = [np.empty(spec.shape, spec.dtype) for spec in package.outputs]

    def run_at(offset):
        with as_asset(package.path, offset, device=package.plans[0]) as (session, _):
            return run(session, list(feeds.values()), like)

    assert_right_at_every_offset(run_at, expected)


def with_weights_moved(package, offset):
    """rtvm maps whole files, so this moves the weights by lengthening the first filler's name."""
    with tarfile.open(package.path) as tar:
        library, manifest, params = (tar.extractfile(member).read() for member in tar)
    (length,) = struct.unpack_from("<Q", params, 24)
    params = params[:24] + struct.pack("<Q", length + offset) + b"_" * offset + params[32:]
    files = Files(library, json.loads(manifest), params)
    files.update_checksums()
    return files


@pytest.mark.parametrize(
    ("emulator", "target", "half"),
    [
        ("qemu-arm", "android-armv7", False),  # faults where an alignment hint is wrong
        ("qemu-aarch64", "android-arm64", False),
        pytest.param("qemu-aarch64", "raspberry-pi-5", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "offsets", [ALIGNMENTS, pytest.param(OFFSETS, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_arm_kernels_give_the_same_results_at_every_offset(
    tmp_path, emulator, target, half, offsets
):
    package, feeds, expected = every_kind_of_weight(tmp_path, target=target, mixed_precision=half)
    runner = build_runner(ZigBuild(package.target.arch, static=True))
    np.savez(tmp_path / "in.npz", **feeds)

    def run_at(offset):
        with_weights_moved(package, offset).write(tmp_path / "moved")
        flags = ["--model=moved", "--device=cpu", "--input=in.npz", "--output=out.npz"]
        subprocess.run([emulator, runner, *flags], cwd=tmp_path, check=True, timeout=120)
        with np.load(tmp_path / "out.npz") as results:
            return [results[spec.name] for spec in package.outputs]

    assert_right_at_every_offset(run_at, [] if half else expected, offsets)
