"""Reads the generated assembly, which also covers instruction sets that cannot run here."""

import re

import numpy as np
import pytest

from tests.reference import Net
from tvmdeploy.backends.cpu.codegen import compile_module, lower_kernel
from tvmdeploy.backends.cpu.llvm_target import required_features, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.compiler.passes.attention import attend_in_place
from tvmdeploy.compiler.passes.integers import use_integers
from tvmdeploy.compiler.pipeline import PassOptions, plan_variant
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import open_model
from tvmdeploy.toolchain.target import parse_target

# The target, its full-width multiply-add, and a vector register moved to or from the stack.
INSTRUCTION_SETS = {
    "neon": ("-mtriple=aarch64-linux-android", r"fmla\s+v\d+\.4s", r"\b[qds]\d+, \[(sp|x29, #-)"),
    "avx2": (
        "-mtriple=x86_64-linux-gnu -mcpu=x86-64-v3",
        r"vfmadd\w+ps.*ymm",
        r"%rsp\).*mm|mm.*%rsp\)",
    ),
    "avx512": (
        "-mtriple=x86_64-linux-gnu -mcpu=x86-64-v4",
        r"vfmadd\w+ps.*zmm",
        r"%rsp\).*mm|mm.*%rsp\)",
    ),
}
WORKLOADS = {
    "gemm": ("gemm", "MatMul", (128, 384), (384, 1536), {}),
    "pointwise": ("conv", "Conv", (1, 256, 14, 14), (1024, 256, 1, 1), {}),
    "strided": ("conv", "Conv", (1, 128, 28, 28), (128, 128, 3, 3), {"strides": [3, 3]}),
    "strided winograd": (
        "winograd",
        "Conv",
        (1, 128, 65, 65),
        (128, 128, 3, 3),
        {"strides": [2, 2]},
    ),
    "few filters": ("conv", "Conv", (1, 64, 34, 34), (2, 64, 3, 3), {}),
    "narrow groups": ("conv", "Conv", (1, 128, 38, 38), (128, 2, 15, 15), {"group": 64}),
    "dilated": (
        "conv",
        "Conv",
        (1, 256, 20, 20),
        (256, 256, 3, 3),
        {"dilations": [12] * 2, "pads": [12] * 4},
    ),
    "winograd": ("winograd", "Conv", (1, 128, 30, 30), (128, 128, 3, 3), {}),
}


def assembly(model, options, template):
    target = parse_target(f"llvm {options}")
    resolved = tvm_target(target)
    machine = Machine.of(target.arch, required_features(target, resolved))
    graph = import_model(open_model(model))
    use_integers(graph, machine.byte_dtype)
    if template == "grouped_attention":
        attend_in_place(graph)
    calls = plan_variant(graph, PassOptions(machine)).calls
    (call,) = (call for call in calls if call.label == template)
    module, _ = lower_kernel(call.job("kernel"), resolved)
    return compile_module(module, resolved).inspect_source("asm")


def innermost_loops(text):
    """The instructions of each basic block that branches back to its own start."""
    _, *parts = re.split(r"^(\.LBB\w+):", text, flags=re.MULTILINE)
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        body, branch, _ = block.partition(f"{label}\n")
        if branch:
            if re.search(r"\t(add|sub)\s+x29,", body):  # not the frame pointer, then
                body = body.replace("x29", "pointer")
            yield [line for line in body.splitlines() if re.match(r"\t[a-z{]", line)]


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_inner_loops_are_multiply_adds_with_no_spills(workload, instruction_set, tmp_path):
    options, multiply_add, spill = INSTRUCTION_SETS[instruction_set]
    template, op, x, weight, attributes = WORKLOADS[workload]
    net = Net()
    model = net.save(
        tmp_path, net.op("Relu", net.op(op, net.input(*x), net.random(*weight), **attributes))
    )

    def count(pattern, loop):
        return sum(bool(re.search(pattern, line)) for line in loop)

    # A tile's loop stores nothing, which tells it from Winograd's transforms. A spill has no index.
    store = r"\tst[pu]?r?\s+q\d+,(?!.*\[(sp|x29))|vmov\w+\s+%[yz]mm\d+, \S*\((?!%rsp\))"
    loops = innermost_loops(assembly(model, options, template))
    tiles = [loop for loop in loops if count(multiply_add, loop) and not count(store, loop)]
    assert tiles
    for loop in tiles:
        assert count(spill, loop) == 0, "\n".join(loop)
        assert count(multiply_add, loop) >= len(loop) / 2, "\n".join(loop)


@pytest.mark.parametrize("instruction_set", [*INSTRUCTION_SETS, "armv7"])
@pytest.mark.parametrize(
    "template", ["attention", pytest.param("grouped_attention", marks=pytest.mark.slow)]
)
def test_attention_spills_in_no_product(template, instruction_set, tmp_path):
    armv7 = (
        "-mtriple=armv7a-linux-gnueabihf",
        r"v(mul|mla|fma)\.f32\s+q",
        r"\tv(ld|st).*(\bsp\b|pill)",
    )
    options, multiply_add, spill = INSTRUCTION_SETS.get(instruction_set, armv7)
    net = Net()
    keys = net.op("Transpose", net.input(2, 197, 64), perm=(0, 2, 1))
    weights = net.op("Softmax", net.op("MatMul", net.input(2, 197, 64), keys))
    model = net.save(tmp_path, net.op("MatMul", weights, net.input(2, 197, 64)))
    loops = ["\n".join(loop) for loop in innermost_loops(assembly(model, options, template))]
    # Only the exponentials take a maximum.
    tiles = [loop for loop in loops if re.search(multiply_add, loop) and "max" not in loop]
    assert len(tiles) >= 2
    for loop in tiles:
        assert not re.search(spill, loop), loop


_X86, _ARM = "-mtriple=x86_64-linux-gnu -mcpu=x86-64", "-mtriple=aarch64-linux-android"
# The target, the largest weight, and the instruction that multiplies.
INTEGER_PATHS = {
    "avx512vnni": (f"{_X86}-v4 -mattr=+avx512vnni", 127, "vpdpbusd.*zmm"),
    "avxvnni": (f"{_X86}-v3 -mattr=+avxvnni", 127, "vpdpbusd.*ymm"),
    "avx2": (f"{_X86}-v3", 65, "vpmaddwd.*ymm"),
    "avx2 with small weights": (f"{_X86}-v3", 64, "vpmaddubsw.*ymm"),
    "sdot": (f"{_ARM} -mattr=+dotprod", 127, r"sdot\s+v\d+\.4s, .*\.4b\[\d\]"),
    "smmla": (f"{_ARM} -mattr=+dotprod,+i8mm", 127, "smmla"),
    "neon": (_ARM, 127, r"smlal2?\s+v\d+\.8h"),
    "neon with weights of -128": (_ARM, -128, "sadalp"),
}


@pytest.mark.parametrize("path", INTEGER_PATHS)
def test_integer_products_use_the_targets_instruction(path, tmp_path):
    options, largest, multiply = INTEGER_PATHS[path]
    net = Net()
    weight = np.full((384, 384), largest, np.int8)
    model = net.save(tmp_path, net.op("MatMulInteger", net.input(120, 384, dtype="uint8"), weight))
    text = assembly(model, options, "int_gemm")
    assert ("vpmaddubsw" in text) == ("vpmaddubsw" in multiply)
    spill = INSTRUCTION_SETS["neon" if options.startswith(_ARM) else "avx2"][2]
    loops = ["\n".join(loop) for loop in innermost_loops(text)]
    tiles = [loop for loop in loops if re.search(multiply, loop)]
    assert tiles
    for loop in tiles:
        assert not re.search(spill, loop), loop
