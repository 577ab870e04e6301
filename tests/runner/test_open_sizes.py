"""rtvm on plans with symbols and control steps."""

import json
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.runner.open_packages import OpenGraph, branches, counting_loop, noise, open_sum


def pairs(n):
    return np.arange(2 * n, dtype=np.float32).reshape(n, 2)


@pytest.mark.parametrize("flags", [[], ["--zero-copy", "--profile", "--run-count=2"]])
@pytest.mark.parametrize("n", [0, 1, 100_001])
def test_outputs_follow_the_inputs_sizes(rtvm, n, flags):
    y = rtvm.run(open_sum().build(), {"a": pairs(n), "b": pairs(n) + 1}, *flags)["y"]
    np.testing.assert_array_equal(y, 3 * pairs(n) + 1, strict=True)


@pytest.mark.parametrize(("flags", "n", "calls"), [([], 3, 1), (["--dim", "n=0"], 0, 0)])
def test_report_is_at_the_sizes_of_the_made_up_inputs(rtvm, flags, n, calls):
    report = rtvm.report(open_sum().build(), "--kernel-times", *flags)
    assert report["symbols"] == {"n": n}
    assert report["outputs"] == [{"name": "y", "shape": [n, 2]}]
    assert [(k["flops"], k["calls"]) for k in report["kernels"]] == [(2 * n, calls)] * 2


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((9, 2), (9, 2), "Axis 0 is the dimension 'n', which must be 1 to 8, not 9"),
        ((0, 2), (1, 2), "--dim n=LOW..HIGH"),
        ((2,), (1, 2), "'a' has the shape [2], and the model takes float32 [n, 2]. Give it 2 axes"),
        ((1, 3), (1, 2), "Axis 1 must be 2"),
        ((3, 2), (4, 2), "dimension 'n': axis 0 of 'a' is 3, and axis 0 of 'b' is 4"),
    ],
)
def test_wrong_shapes_are_named(rtvm, a, b, expected):
    assert expected in rtvm.refuse(open_sum(8).build(), {"a": np.zeros(a), "b": np.zeros(b)})


@pytest.mark.parametrize(
    ("flags", "code", "expected"),
    [
        (["--dim=m=1"], 4, "no open dimension 'm'. Give --dim one of 'n'"),
        (["--dim=n"], 2, "--dim takes a name and a size"),
        (["--dim=n=1", "--input=in.npz"], 2, "exclude each other"),
        (["--seed=-1"], 2, "--seed takes a whole number"),
        (["--memory-limit=0"], 2, "--memory-limit takes a number of bytes"),
        (
            ["--dim=n=100000", "--memory-limit=1K"],
            4,
            "the input 'a' passes the memory limit of 1024",
        ),
        (["--dim=n=100", "--memory-limit=2K"], 4, "Step 'step2' ('first') needs 800 bytes"),
    ],
)
def test_wrong_flags_are_refused(rtvm, flags, code, expected):
    assert expected in rtvm.refuse(open_sum().build(), None, *flags, code=code)


def test_repeated_steps_are_summed_and_dump_their_last_pass(rtvm):
    flags = ["--kernel-times", "--json=report.json", "--dump-steps=steps.npz"]
    y = rtvm.run(counting_loop().build(), {"count": 300}, *flags)["y"]
    assert y.tolist() == [[i] for i in range(300)]
    (kernel,) = json.loads((rtvm.folder / "report.json").read_text())["kernels"]
    assert kernel["calls"] == kernel["flops"] == 300
    assert {k: v.tolist() for k, v in np.load(rtvm.folder / "steps.npz").items()} == {"0.0": [299]}


@pytest.mark.parametrize(("flag", "expected", "key"), [(1, [7] * 2, "0.0"), (0, [9] * 5, "1.0")])
def test_one_branch_runs(rtvm, flag, expected, key):
    y = rtvm.run(branches().build(), {"flag": flag}, "--dump-steps=steps.npz")["y"]
    assert y.tolist() == expected
    assert list(np.load(rtvm.folder / "steps.npz")) == [key]


def test_size_from_data_keeps_to_its_range(rtvm):
    error = rtvm.refuse(counting_loop().build(), {"count": -3})
    assert "('loop') computed -3 for the size 'trips', which must be at least 0" in error


def test_seed_starts_splitmix64_before_each_inference(rtvm):
    files = noise().build()
    assert rtvm.run(files, None, "--seed=0", "--profile")["y"] == 0xE220A8397B1DCDAF >> 33
    assert len({rtvm.run(files)["y"].item() for _ in range(3)}) > 1


def test_failed_check_names_the_inputs_behind_it(rtvm):
    graph = OpenGraph()
    graph.input("other", "float32", [graph.symbol("m")])
    x = graph.input("audio", "float32", [1, graph.symbol("t")])
    graph.control("__size", symbol=graph.symbol("half"), value=graph.formula("//", "t", 2))
    settings = {"relation": "<=", "message": "the window is too long", "sources": ["conv"]}
    graph.control("__check", left=4, right="half", **settings)
    graph.output("y", graph.copy(x))
    assert rtvm.run(graph.build(), None, "--dim=t=8")["y"].shape == (1, 8)
    assert (
        "('conv') cannot take these sizes: the window is too long (4 is above 3). "
        "Here 't' is 7 (axis 1 of 'audio'). Check"
    ) in rtvm.refuse(graph.build(), None, "--dim=t=7")


@pytest.mark.parametrize(
    ("operator", "left", "right", "expected"),
    [("//", -7, 2, -4), ("//", 7, -2, -4), ("//", 7, 0, 0), ("//", 7, -1, -7), ("max", -1, -2, -1)],
)
def test_formulas_round_down(rtvm, operator, left, right, expected):
    graph = OpenGraph()
    sizes = [graph.formula(operator, left, right)]
    graph.output("y", *graph.call("fill_with_size", [], [("int32", [])], sizes=sizes))
    assert rtvm.run(graph.build())["y"] == expected


def view_of(kind, shape, offset):
    """Copies a view of 16 bytes of an input or a weight, or of a block of its own. `n` is 5."""
    graph = OpenGraph()
    graph.input("x", "float32", [graph.symbol("n", typical=5)])
    graph.symbol("unset")
    graph.formulas = [["*", "n", 4], ["-", 0, [0]], ["*", "n", 2**62], ["*", "n", 2**29]]
    if kind == "weight":
        source = graph.weight("w", np.zeros(4, np.float32))
    else:
        source = graph.input(
            "w", "float32", [graph.symbol("m", typical=4) if kind == "open" else 4]
        )
    graph.output("y", graph.copy(graph.view(source, shape, offset)))
    return graph.build()


@pytest.mark.parametrize(
    ("kind", "shape", "offset", "expected"),
    [
        ("weight", ["n"], 0, "damaged mod.json: a tensor reaches outside its block"),
        ("fixed", [1], [0], "reaches outside its block"),
        ("open", [5], 0, "reaches outside its block"),
        ("open", [1], [1], "has the offset -20"),
        ("open", [1], "n", "has the offset 5"),
        ("open", ["unset"], 0, "damaged mod.json: the symbol 'unset' is read before it is set"),
        ("open", [[2]], 0, "has a size that overflows"),
        ("open", [[3], [3]], 0, "more than 2130706432 elements"),
        ("open", [[4]], 0, "formula 4"),
    ],
)
def test_no_step_leaves_its_memory(rtvm, kind, shape, offset, expected):
    assert expected in rtvm.refuse(view_of(kind, shape, offset))


def test_offset_of_an_empty_tensor_means_nothing(rtvm):
    assert rtvm.run(view_of("weight", [[1], 3], [1]))["y"].shape == (0, 3)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_an_endless_loop(rtvm, stop):
    graph = OpenGraph()
    graph.control("__loop", condition=1, body_nodes=0)
    model = graph.build().write(rtvm.folder / "model")
    with subprocess.Popen([rtvm.program, f"--model={model}", "--device=cpu"]) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
        process.send_signal(stop)
        assert process.wait(10) == -stop


def test_overrun_of_an_open_block_stops_a_sanitized_runner(rtvm):
    if b"__asan_init" not in Path(rtvm.program).read_bytes():
        pytest.skip("only a runner with AddressSanitizer has guard pages")
    graph = OpenGraph()
    x = graph.input("x", "float32", [graph.symbol("n", high=1000, typical=5)])
    graph.output("y", *graph.call("overrun", [x], [("float32", ["n"])]))
    graph.reserved = [[graph.heads[0].storage, 4000]]
    assert "AddressSanitizer: SEGV" in rtvm.attempt(graph.build()).stderr
