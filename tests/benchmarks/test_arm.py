"""Counting and pricing what AArch64 code executes, and judging the comparison."""

import subprocess
from collections import Counter

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from benchmarks.arm.cores import CORES
from benchmarks.arm.emulation import Stretch, count_instructions
from benchmarks.arm.inference import RUNNER, count_inference
from benchmarks.arm.pricing import price
from benchmarks.arm.products import count_products, hollow, restore
from benchmarks.arm.report import Figure, Result, missed_goals, print_results, speed_ups
from benchmarks.cases import make_case, read_arrays, seeded_inputs
from benchmarks.cli import main
from benchmarks.peers.runtimes import LITERT, MNN, OURS

PRODUCTS = {
    "fp32": ["fmla v0.4s, v1.4s, v2.4s", "fmls v3.2s, v4.2s, v31.s[3]"],
    "fp16": ["fmla v0.8h, v1.8h, v2.8h", "fmla v31.8h, v1.8h, v15.h[7]"],
    "fp16fml": ["fmlal v0.4s, v1.4h, v2.4h", "fmlal2 v0.4s, v1.4h, v2.h[5]"],
    "dotprod": ["sdot v0.4s, v1.16b, v2.16b", "udot v0.4s, v1.16b, v30.4b[3]"],
    "i8mm": ["smmla v0.4s, v1.16b, v2.16b", "usdot v0.4s, v1.16b, v2.4b[1]"],
}
# Addresses may come from the integer ones, and the others share opcodes with the products.
OTHERS = ["mla v0.4s, v1.4s, v2.4s", "fmla s0, s1, v2.s[0]", "fmul v0.4s, v1.4s, v2.s[1]"]
OTHERS += ["ssra v0.4s, v1.4s, 3", "fmov v0.4s, 1.0", "prfm pldl1keep, [x0]", "ret"]
NOP, RETURN = "1f2003d5", "c0035fd6"


def assembled(lines, folder):
    command = ["aarch64-linux-gnu-as", "-march=armv8.6-a+fp16fml", "-o", folder / "code.o"]
    subprocess.run(command, input="\n".join([*lines, ""]), text=True, check=True)
    return folder / "code.o"


def code_of(path):
    with path.open("rb") as file:
        return ELFFile(file).get_section_by_name(".text").data()


@pytest.mark.parametrize("family", PRODUCTS)
def test_only_multiply_adds_are_counted_and_left_out(family, tmp_path):
    code = code_of(path := assembled([*PRODUCTS[family], *OTHERS], tmp_path))
    assert count_products({code: 3}) == {family: 6}
    (library,), originals = hollow([path.read_bytes()])
    path.write_bytes(library)
    assert not count_products({code_of(path): 1}) and code_of(path)[8:] == code[8:]
    assert restore(code_of(path), originals) == code


def test_a_block_that_qemu_cut_is_joined_again():
    """Two of the second part's seven runs came from a branch to it."""
    lines = [f"1000 7 {NOP}{RETURN}", f"ff8 2 {NOP}{NOP}", f"ff8 3 {NOP}{NOP}", f"1008 1 {RETURN}"]
    runs = {code.hex(): times for code, times in Stretch(None, lines).runs().items()}
    assert runs == {3 * NOP + RETURN: 5, NOP + RETURN: 2, RETURN: 1}


def test_a_hollow_run_counts_what_an_exact_one_does(net, tmp_path):
    case = make_case("net", net, seeded_inputs(net, {"x": (1, 3, 16, 16)}), tmp_path)
    package = case.compile("arm", target="android-arm64", verify=False)
    counted, errors = [], []
    for exact in (True, False):
        flags = [f"--input={case.inputs_file}", f"--output={tmp_path / 'y.npz'}"]
        counted.append(count_inference(package, CORES["a76"], flags, exact=exact))
        errors.append(case.error(read_arrays(tmp_path / "y.npz")))
    assert errors[0] < 1e-5 < errors[1]
    (first, runner), *kernels = counted[0].calls
    assert first == RUNNER and count_instructions(runner) < 5000
    assert kernels == counted[1].calls[1:]
    products = count_products(counted[0].runs())
    assert 1 <= products["fp32"] * 4 / (8 * 14 * 14 * 27) < 2


def result(model, side, cycles, precision="int8", failure=""):
    figures = dict.fromkeys(["a55", "a76"], Figure(cycles, Counter(dotprod=9, fp32=0)))
    return Result(model, precision, side, figures, failure=failure)


def test_the_best_right_peer_sets_the_speed_up_and_the_goals(capsys):
    results = [result("a", OURS, 10), result("a", LITERT, 16), result("a", MNN, 20)]
    results += [result("b", OURS, 10), result("b", LITERT, 11)]
    results += [result("b", MNN, 1, failure="wrong outputs")]
    results += [result("b", OURS, 10, "float16"), result("b", MNN, 10, "float16")]
    assert list(speed_ups(results, "a76").values()) == [1.6, 1.1, 1]
    assert not list(missed_goals(results))
    print_results(results)
    printed = capsys.readouterr().out
    assert "| A76 | float32 and int8 | 2 | 1.33 | 1.10 (b) |" in printed
    assert "| b | int8 | MNN | wrong outputs |" in printed
    results[4] = result("b", LITERT, 9)
    missed = ["b in int8 on a55", "b in int8 on a76", "the geometric mean on a76"]
    assert list(missed_goals(results)) == missed


@pytest.mark.slow
@pytest.mark.parametrize(("core", "units"), [("a76", 2), ("x2", 4)])
def test_independent_multiply_adds_run_at_the_core_s_peak(core, units, tmp_path):
    code = code_of(assembled([f"fmla v{n}.4s, v30.4s, v31.4s" for n in range(24)], tmp_path))
    runs = Counter({code: 10})
    np.testing.assert_allclose(price(CORES[core], runs).cycles(runs), 240 / units, rtol=0.03)


@pytest.mark.slow
def test_the_commands_print_their_tables(net, tmp_path, capsys):
    flags = ["--input-shapes=x:[1,3,16,16]", f"--model-folder={tmp_path}", f"--folder={tmp_path}"]
    main(["arm", str(net), *flags, "--peers", "mnn", "--cores", "a76", "--half"])
    printed = capsys.readouterr().out
    assert "| A76 | float32 | 1 |" in printed and "Left out" not in printed
    (package,) = tmp_path.glob("net-*/ours.tar")
    assert main(["cycles", str(package), "--cores", "a53", "--assembly=.*"]) == 0
    printed = capsys.readouterr().out
    assert "| Total |" in printed and "    fmla v" in printed
