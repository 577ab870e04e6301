"""Plans with steps on OpenCL: their results, their waits, and their checks at load."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.runner.opencl.packages import LIKE_X, OpenClGraph, X, add_on_device
from tests.runner.packages import BIAS

REPEAT = ("--profile", "--dry-run=1", "--run-count=2")


def trace(rtvm, files, *flags):
    """The calls made: w(rite), k(ernel), r(ead), in capitals if they block, and | for a wait."""
    rtvm.succeed(files, {"x": X}, *flags, shim={"TRACE": "trace"})
    return (rtvm.folder / "trace").read_text()


def split_graph():
    """y = 2 * ((x + x) + BIAS) on the device, between sums on the CPU: z = y + x."""
    graph = OpenClGraph()
    x = graph.input("x", *LIKE_X)
    bias = graph.on_device(graph.weight("bias", BIAS))
    doubled = graph.on_device(graph.copy(*graph.call("add", [x, x], [LIKE_X])))
    y = graph.launch(["add", "scale"], [doubled, bias])
    graph.output("y", y)
    graph.output("z", *graph.call("add", [graph.copy(y), x], [LIKE_X]))
    return graph


@pytest.mark.parametrize("flags", [(), REPEAT, (*REPEAT, "--zero-copy"), (*REPEAT, "--no-copies")])
def test_inputs_weights_and_heads_on_the_device(rtvm, flags):
    report = rtvm.add(add_on_device(), *flags, shim={"IS_GPU": 1})
    assert (report["device"], report["program_cache"], report["stderr"]) == ("opencl", "off", "")
    assert report["opencl_device"]
    assert "fallback" not in report


@pytest.mark.parametrize("flags", [(), (*REPEAT, "--zero-copy")])
def test_a_plan_split_between_the_devices(rtvm, flags):
    outputs = rtvm.run(split_graph().build(), {"x": X}, *flags)
    np.testing.assert_array_equal(outputs["y"], 2 * (X + X + BIAS))
    np.testing.assert_array_equal(outputs["z"], outputs["y"] + X)


def test_oclgrind_finds_no_misuse_of_the_api(rtvm):
    model = split_graph().build().write(rtvm.folder / "model")
    flags = [f"--model={model}", "--device=cl", "--zero-copy", "--kernel-times", "--quiet", *REPEAT]
    # The oclgrind command would preload this, which AddressSanitizer does not allow.
    library = f"--opencl-library={next(Path('/usr/lib').glob('oclgrind/liboclgrind-rt.so'))}"
    checks = os.environ | {"OCLGRIND_CHECK_API": "1", "OCLGRIND_DATA_RACES": "1"}
    result = rtvm.call(*flags, library, "--json=report.json", env=checks)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Oclgrind" in (rtvm.folder / "report.json").read_text()


def test_offsets_views_copies_and_empty_tensors_on_the_device(rtvm):
    graph = OpenClGraph()
    x = graph.on_device(graph.input("x", *LIKE_X))
    half = ("float32", (5, 100))
    top, bottom = (graph.step("__nop", [x], [(*half, x.storage, at)])[0] for at in (0, 2000))
    total = graph.launch(["add"], [top, bottom], (*half, 99, 64), local=4)
    graph.output("copied", graph.on_device(graph.copy(total)))
    graph.output("fetched", graph.copy(total))
    empty = graph.on_device(graph.weight("empty", np.zeros(0, np.float32)))
    graph.output("empty", graph.on_device(graph.copy(empty)))
    outputs = rtvm.run(graph.build(), {"x": X}, "--zero-copy")
    np.testing.assert_array_equal(outputs["copied"], X[:5] + X[5:])
    np.testing.assert_array_equal(outputs["fetched"], X[:5] + X[5:])
    assert outputs["empty"].shape == (0,)


def test_an_output_and_its_length_on_the_device(rtvm):
    graph = OpenClGraph()
    x = graph.on_device(graph.copy(graph.input("x", *LIKE_X)))
    graph.output("y", x, graph.on_device(graph.copy(graph.input("n", "int64", ()))), axis=1)
    outputs = rtvm.run(graph.build(), {"x": X, "n": np.int64(7)})
    np.testing.assert_array_equal(outputs["y"], X[:, :7])


@pytest.mark.parametrize(
    ("flag", "calls"), [("--zero-copy", "wkr|" * 3), ("--no-copies", "wkr|kr|kr|")]
)
def test_an_inference_on_the_device_waits_once(rtvm, flag, calls):
    assert trace(rtvm, add_on_device(), *REPEAT, flag) == calls


def test_a_cpu_step_waits_for_its_input(rtvm):
    assert trace(rtvm, split_graph().build()) == "wkkr|r|"


@pytest.mark.parametrize(("offset", "calls"), [(0, "w|kr|"), (X.nbytes, "wkr|")])
def test_a_cpu_step_waits_only_to_overwrite_what_is_being_uploaded(rtvm, offset, calls):
    graph = OpenClGraph()
    x = graph.input("x", *LIKE_X)
    (doubled,) = graph.call("add", [x, x], [(*LIKE_X, 99, 0)])
    uploaded = graph.on_device(graph.copy(doubled))
    graph.step("__copy", [x], [(*LIKE_X, 99, offset)])
    graph.output("y", graph.launch(["add"], [uploaded, uploaded]))
    assert trace(rtvm, graph.build()) == calls
    np.testing.assert_array_equal(rtvm.outputs()["y"], 4 * X)


def test_an_upload_waits_for_the_download_of_its_source(rtvm):
    graph = OpenClGraph()
    fetched = graph.copy(graph.on_device(graph.input("x", *LIKE_X)))
    graph.output("y", graph.on_device(graph.copy(fetched)))
    assert trace(rtvm, graph.build()) == "wr|wr|"


def test_the_kernel_pass_times_each_step_on_its_device(rtvm):
    kernels = rtvm.report(split_graph().build(), *REPEAT)["kernels"]
    assert [(kernel["template"], kernel["device"]) for kernel in kernels] == [
        ("add", "cpu"),
        ("copy", "opencl"),
        ("on_device", "opencl"),
        ("copy", "opencl"),
        ("add", "cpu"),
    ]
    assert all(kernel["median_ms"] > 0 for kernel in kernels)


def test_weights_are_resident_once_on_a_gpu_and_stay_in_the_file_on_a_cpu(rtvm):
    def peak(count, **shim):
        graph = OpenClGraph()
        for index in range(count):
            graph.on_device(graph.weight(f"w{index}", np.ones(16 << 20, np.uint8)))
        graph.output("y", graph.copy(graph.input("x", *LIKE_X)))
        return rtvm.report(graph.build(), shim=shim)["peak_rss_bytes"]

    baseline = peak(0)
    assert 0.8 < (peak(4, IS_GPU=1) - baseline) / (64 << 20) < 1.6
    assert (peak(4) - baseline) / (64 << 20) < 0.5


def test_a_cpu_step_that_fails_ends_the_run_cleanly(rtvm):
    graph = split_graph()
    graph.call("fail", [], [("int64", ())])
    assert "out of range" in rtvm.refuse(graph.build(), None, "--zero-copy")


def _kernel(manifest):
    return manifest["metadata"]["plans"][0]["kernels"][0]


def _launch(manifest):
    return _kernel(manifest)["launches"][0]


def _devices(manifest):
    return manifest["attrs"]["device_index"][1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m["metadata"]["opencl"].update(source="//"), "does not match its checksum"),
        (lambda m: m["metadata"].pop("opencl"), "opencl"),
        (lambda m: _kernel(m).pop("launches"), "lists no launches"),
        (lambda m: _launch(m).update(function="absent"), "program lacks 'absent'"),
        (lambda m: _launch(m).update(local=[7, 1, 1]), "1000 work items into groups of 7"),
        (lambda m: _launch(m).update(local=[8, 0, 1]), "groups of 0"),
        (lambda m: _launch(m).update(local=[8]), "damaged mod.json"),
        (lambda m: _devices(m).__setitem__(0, 1), "tensors on two devices"),
        (lambda m: _devices(m).__setitem__(0, 2), "on device type 2"),
    ],
)
def test_a_damaged_plan_is_refused_and_not_hidden_by_a_fallback(rtvm, damage, message):
    files = add_on_device(with_cpu_plan=True)
    damage(files.manifest)
    assert message in rtvm.refuse(files)


def test_a_function_must_take_the_tensors_of_its_step(rtvm):
    graph = OpenClGraph()
    graph.output("y", graph.launch(["add"], [graph.on_device(graph.input("x", *LIKE_X))]))
    assert "'add' does not take 2 tensors" in rtvm.refuse(graph.build())


def test_a_block_is_on_one_device(rtvm):
    graph = OpenClGraph()
    x = graph.on_device(graph.input("x", *LIKE_X))
    graph.output("y", graph.copy(*graph.step("__nop", [x], [(*LIKE_X, x.storage, 0)])))
    files = graph.build()
    _devices(files.manifest)[1] = 1
    assert "is on two devices" in rtvm.refuse(files)
