"""Open dimensions through the command line: compile, run, inspect and bench."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import tvmdeploy
from tests.rig import PATIENCE_S, wait_until
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.regression.history import History

MODEL = """(float[batch, length] x, float[batch, length] y, int64[batch] x_lens)
    => (both, found, noise, lengths) {
    total = Add(x, y)
    both = Concat <axis = 1> (total, y)
    found = NonZero(x)
    noise = RandomUniformLike(x)
    lengths = Identity(x_lens)
}"""
ENDLESS = """(float[4] x, bool forever) => (y) {
    y = Loop(, forever, x) <body = body (int64 i, bool going, float[4] a) => (on, b) {
        on = Identity(going)
        b = Tanh(a)
    }>
}"""


def build(folder, text, **options):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> net {text}')
    onnx.save(model, folder / "net.onnx")
    return tvmdeploy.compile(folder / "net.onnx", folder / "net.tar", **options).path


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return build(tmp_path_factory.mktemp("open"), MODEL, dims={"length": range(2, 513)})


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return build(tmp_path_factory.mktemp("endless"), ENDLESS)


def test_the_summary_and_the_cache_tell_ranges_apart(package, cli, monkeypatch):
    monkeypatch.delenv("TVMDEPLOY_NO_CACHE")

    def compiled(*flags):
        model = package.with_suffix(".onnx")
        return cli("compile", model, "--outputs=found", "--no-verify", "--cache-dir=c", *flags)

    first = compiled("--input-shapes", "x:[1,1..9]").stdout
    assert "found: int64 [2, <=9]" in first and "dim     length: 1..9, typically 9" in first
    other = compiled("--input-shapes", "x:[1,?]", "--dim", "length=8..").stdout
    assert "found: int64 [2, ?]" in other and "from the cache" not in other


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--dim", "n"], "cannot read 'n'"),
        (["--dim", "n=5..2"], "empty range"),
        (["--dim", "n=-3"], "is negative"),
        (["--dim", "n=1", "--dim", "n=2"], "appears twice"),
        (["--input-shapes", "x:[1,..4]"], "'..4' of 'x'"),
        (["--dim", "length=2..4"], "only a model can be compiled for"),
        (["--dim", "width=4"], "Choose among 'batch', 'length'"),
        (["--dim", "length=4", "--input-shapes", "x:[1,5]"], "disagree on 'length'"),
        (["--seed", "-1"], "seed is -1"),
        (["--memory-limit", "lots"], "such as 512M"),
    ],
)
def test_malformed_options_are_refused(package, cli, flags, phrase):
    cli("run", package, *flags).assert_refused(2, phrase)


@pytest.mark.parametrize(
    ("x", "y", "phrases"),
    [
        ((1, 513), (1, 513), ["axis 1 of input 'x'", "2..512", "'length'"]),
        ((1, 4), (1, 5), ["axis 1 of input 'y'", "axis 1 of input 'x'", "'length'"]),
        ((4,), (1, 4), ["'x' has shape [4]", "[batch, length], of rank 2"]),
    ],
)
def test_wrong_sizes_are_named_before_any_device_is_asked(package, cli, x, y, phrases):
    np.savez("in.npz", x=np.ones(x), y=np.ones(y), x_lens=[1])
    cli("run", package, "-i", "in.npz", "--on", "adb").assert_refused(4, *phrases)


def test_made_up_inputs_follow_the_given_ones_then_dims_then_typical_sizes(package, caplog):
    assert tvmdeploy.run(package, dims={"batch": 3}).dims == {"batch": 3, "length": 128}
    assert tvmdeploy.run(package, input_shapes={"y": (2, 5)}).dims == {"batch": 2, "length": 5}
    result = tvmdeploy.run(package, {"x": np.ones((2, 7))}, fill_mode="random", dims={"length": 9})
    assert result.outputs["both"].shape == (2, 14) and list(result.outputs["lengths"]) == [7, 7]
    assert "--dim length=9 is unused" in caplog.text
    with pytest.raises(InputError, match="more than 2147483647 elements"):
        tvmdeploy.run(package, dims={"batch": 10**12})
    with pytest.raises(UsageError, match="Give a dict"):
        tvmdeploy.run(package, dims=[1])


def test_the_seed_and_the_memory_limit_reach_the_runner(package, on):
    def noise(**options):
        return tvmdeploy.run(package, on=on, **options).outputs["noise"].tolist()

    assert noise(seed=0) == noise(seed=0, repeat=2) != noise(seed=1)
    with pytest.raises(InputError, match="--memory-limit"):
        noise(dims={"batch": 64, "length": 512}, memory_limit="300K")


def test_a_profile_and_inspect_state_their_sizes(package, cli):
    ran = cli("run", package, "--dim", "length=9", "--profile", "--json", "times.json")
    assert ran.stdout.startswith("Sizes: batch=1, length=9\n")
    shown = cli("inspect", package.with_suffix(".onnx"), package, "--profile", "times.json").stdout
    assert shown.count("both: float32 [batch, 2*length]") == 2
    assert shown.count("found: int64 [2, ?]") == 2
    assert shown.count("length: 2..512, typically 128") == 2
    assert "batch=1, length=9;" in shown and "#" not in shown

    def facts(length):
        document = json.loads(cli("inspect", package, f"--dim=length={length}", "--json").stdout)
        return document["package"]["plans"][0]

    assert facts(2)["input_output_bytes"] < facts(500)["input_output_bytes"]
    assert facts(2)["control_steps"].items() >= {"size": 1, "random": 2}.items()


def test_a_loop_is_inspected_and_its_calls_counted(endless, cli):
    shown = cli("inspect", endless.with_suffix(".onnx"), endless, "--svg", "both.svg").stdout
    assert "Nothing blocks compiling." in shown and "1 loop" in shown
    assert "Calls" in cli("run", endless, "--fill-mode=zeros", "--profile").stdout


def test_ctrl_c_ends_an_endless_loop(endless, remote):
    command = [sys.executable, "-m", "tvmdeploy", "run", endless, "--fill-mode=ones"]
    with subprocess.Popen([*command, "--on", remote.on]) as process:
        try:
            wait_until(lambda: remote.pids("rtvm"))
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_S) == 128 + signal.SIGINT
        finally:
            process.kill()
    assert not remote.pids("rtvm") and not remote.run_folders()


def test_a_suite_measures_one_package_at_each_stated_size(package, cli):
    Path("suite.toml").write_text(
        f"""[settings]\nlaunches = 3\nruns = 3
        [[case]]\nmodel = "{package.with_suffix(".onnx")}"\nthreads = 1\noutputs = "both"
        input_shapes.x = [1, "1..64"]\nmatrix.dims = [{{ length = 5 }}, {{ length = 64 }}]"""
    )
    ran = cli("bench", "suite.toml", "--history", "h.db")
    assert ran.status == 0, ran.stdout + ran.stderr
    with History("h.db") as history:
        nights = {s.case: history.evidence(history.points(s)[0].id) for s in history.series()}
    assert {name: night.context["sizes"] for name, night in nights.items()} == {
        "net/dims=length:5": "length=5",
        "net/dims=length:64": "length=64",
    }
    assert len({night.package for night in nights.values()}) == 1
