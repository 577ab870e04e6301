import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.test_assembly import assembly, innermost_loops
from tests.backends.drawing import any_config, finish, seeds
from tests.block_weights import BlockNet, every_form
from tests.reference import runnable_targets
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.toolchain.builds import ZigBuild
from tvmdeploy.toolchain.runner import build_runner

ROWS = {"n": [1, 2, 3, 7, 8, 13, 29, 300]}
X86 = [*runnable_targets(), "llvm -mcpu=x86-64"]
ARM = "-mtriple=aarch64-linux-gnu"
slow = pytest.mark.slow


def check_any_product(draw):
    net, pick = BlockNet(seed=draw(seeds)), lambda *choices: draw(st.sampled_from(choices))
    depth, columns = pick(32, 5, 40, 256, 700, 1100), pick(16, 1, 7, 24, 41, 160)
    rows, level, bits = pick("n", 1, 3, 8, 50, 270), pick(4, 0), pick(4, 8, 2)
    zeros = pick(None, "packed", *["float"] * (bits == 4))
    block, short = pick(32, 16, 64, 256), draw(st.booleans())
    x = net.input(*pick([], [2]), rows, depth)
    matrix = net.matrix(depth, columns, bits, block, zeros, short=short)
    y = net.product(x, matrix, level, pick(None, net.random(columns)))
    with any_config(draw(seeds)):
        kernels = net.check(finish(net, draw, y, [columns]), sizes=ROWS, target=pick(*X86))
    assert kernels[-1] == ("int_block_gemm" if level else "block_gemm")


@settings(max_examples=3)
@given(st.data())
def test_products(data):
    check_any_product(data.draw)


@slow
@settings(max_examples=40)
@given(st.data())
def test_many_products(data):
    check_any_product(data.draw)


@pytest.mark.parametrize("target", [None, *(pytest.param(t, marks=slow) for t in X86[1:])])
def test_the_most_extreme_sums_do_not_overflow(target):
    net, outputs = BlockNet(), []
    x = net.input(9, 64, make=lambda shape, _: np.resize([1, -1, 1], shape[::-1]).T)
    for bits in (4, 8):
        (levels, scales), attributes = net.matrix(64, 16, bits, 64)
        levels[::2], levels[1::2] = 255, 0
        outputs.append(net.product(x, ([levels, scales], attributes)))
    net.check(*outputs, target=target)


def test_zeros_stay_zeros_and_a_row_that_is_not_finite_spoils_no_other():
    net = BlockNet()
    x = net.random(5, 64)
    x[0], x[1, 3], x[2, 40], x[3] = 0, np.nan, np.inf, x[3] * 1e-38
    (y,) = net.run(net.product(net.feed(x), net.matrix(64, 16)))
    assert not y[0].any() and not np.isfinite(y[1:3]).any()
    assert np.abs(y[3]).max() < 1e-30 and np.isfinite(y[4]).all()


@pytest.mark.parametrize(
    ("arch", "features"),
    [
        pytest.param("x86_64", {"avx", "avx2", "avx512f", "avx512vnni"}, marks=slow),
        pytest.param("aarch64", {"dotprod", "i8mm"}, marks=slow),
        ("x86_64", {"avx", "avx2", "avxvnni"}),
        pytest.param("x86_64", {"ssse3", "avx", "avx2", "avx512f", "avx512bw"}, marks=slow),
        pytest.param("aarch64", set(), marks=slow),
    ],
)
def test_the_kernels_of_other_cpus_with_emulated_instructions(arch, features, monkeypatch):
    machine = replace(Machine.of(arch, frozenset(features)), is_emulated=True)
    monkeypatch.setattr(Machine, "of", lambda *_, **__: machine)
    net = BlockNet()
    net.check(*every_form(net)[1:3], sizes={"n": [1, 31]})


@pytest.mark.parametrize(
    ("emulator", "options"),
    [
        ("qemu-aarch64 -cpu max", f"{ARM} -mattr=+dotprod,+i8mm"),
        pytest.param("qemu-aarch64 -cpu cortex-a76", f"{ARM} -mcpu=cortex-a76", marks=slow),
        pytest.param("qemu-aarch64 -cpu cortex-a53", f"{ARM} -mcpu=cortex-a53", marks=slow),
        pytest.param("qemu-arm -cpu cortex-a8", "-mtriple=armv7l-linux-gnueabihf", marks=slow),
    ],
)
def test_on_arm(emulator, options, tmp_path):
    runner = build_runner(ZigBuild("aarch64" if "aarch64" in emulator else "armv7", static=True))
    net = BlockNet()

    def execute(package, threads):
        np.savez(tmp_path / "in.npz", **net.feeds)
        flags = [f"--model={package.path}", "--device=cpu", "--input=in.npz", "--output=out.npz"]
        subprocess.run([*emulator.split(), runner, *flags], cwd=tmp_path, check=True)
        return dict(np.load(tmp_path / "out.npz"))

    net.execute = execute
    net.check(*every_form(net), sizes={"n": [1, 7, 31]}, target=f"llvm {options}")


@slow
@pytest.mark.parametrize(
    ("options", "multiply", "least_share"),
    [
        ("-mcpu=x86-64-v3", r"vpmaddubsw.*ymm", 0.26),  # each has an addition
        ("-mcpu=alderlake", r"vpdpbusd.*ymm", 0.36),
        ("-mcpu=cascadelake", r"vpdpbusd.*zmm", 0.55),
        (f"{ARM} -mcpu=cortex-a53", r"smlal", 0.36),
        (f"{ARM} -mcpu=cortex-a76", r"sdot", 0.46),
        (f"{ARM} -mattr=+dotprod,+i8mm", r"smmla", 0.26),
    ],
)
def test_many_rows_spend_their_instructions_on_products(options, multiply, least_share, tmp_path):
    net = BlockNet()
    model = net.save(tmp_path, net.product(net.input(240, 576), net.matrix(576, 64)))
    loops = innermost_loops(assembly(model, options, "int_block_gemm"))
    shares = (sum(bool(re.search(multiply, line)) for line in loop) / len(loop) for loop in loops)
    assert max(shares) >= least_share
