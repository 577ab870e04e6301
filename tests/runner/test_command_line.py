import json
import os
import platform
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvmdeploy
from tests.rig import wait_until
from tests.runner.packages import add_bias, call_counter, identity


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "--model is required"),
        (["--model=m"], "--device is required"),
        (["--model=m", "--device=cuda"], "not 'cuda'"),
        (["--model", "--device=cpu"], "--model needs a value"),
        (["--input="], "--input needs a value"),
        (["--profil"], "Unknown flag '--profil'"),
        (["model.tar"], "Unexpected argument 'model.tar'"),
        (["--profile=1"], "takes no value"),
        (["--threads=0"], "from 1 to 64"),
        (["--threads=65"], "from 1 to 64"),
        *(([f"--cpus={bad}"], "such as 0,2-3") for bad in ("big", "0,", "3-1", "1-", "0-9999")),
        (["--run-count=5x"], "not '5x'"),
        (["--dry-run", "-1"], "not '-1'"),
        (["--number=99999999999999999999"], "--number takes"),
        (["--model=m", "--device=cpu", "--kernel-times", "--no-kernel-times"], "exclude"),
        (
            ["--model=m", "--device=cpu", "--json=f", "--output=f"],
            "--json would overwrite the file of --output",
        ),
    ],
)
def test_usage_errors(rtvm, arguments, expected):
    assert expected in rtvm.error_of(rtvm.call(*arguments), code=2)


def test_values_may_follow_a_space(rtvm, tmp_path):
    model = add_bias().write(tmp_path / "a model")
    result = rtvm.call("--model", model, "--device", "llvm", "--threads", 3, "--pre-compiled", "f")
    assert result.returncode == 0
    assert "on 3 threads" in result.stdout


def test_version_is_that_of_the_python_package(rtvm):
    assert rtvm.call("--version").stdout == f"rtvm {tvmdeploy.__version__}\n"


def test_every_flag_in_the_help_is_documented(rtvm):
    flags = set(re.findall(r"^  (--[a-z-]+)", rtvm.call("--help").stdout, re.MULTILINE))
    page = (Path(__file__).parents[2] / "docs" / "rtvm.md").read_text()
    assert "--model" in flags
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", page, re.MULTILINE))


def test_probe_agrees_with_the_kernel(rtvm):
    probe = json.loads(rtvm.call("--probe").stdout)
    assert (probe["schema"], probe["arch"]) == (1, platform.machine())
    assert probe["cpus"] == sorted(os.sched_getaffinity(0))
    listed = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    kernel_names = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "neon": "asimd"}
    kernel_names |= {"fullfp16": "asimdhp", "fp16fml": "asimdfhm", "dotprod": "asimddp"}
    kernel_names |= {"rdm": "asimdrdm", "lse": "atomics"}
    reported = {kernel_names.get(name, name.replace(".", "")) for name in probe["cpu_features"]}
    assert reported <= listed
    assert listed & {"avx2", "fma", "avx512f", "avx512vnni", "asimd", "asimddp"} <= reported


def test_default_threads_follow_the_affinity_mask(rtvm):
    def use_one_cpu():
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    assert rtvm.report(add_bias(), preexec_fn=use_one_cpu)["threads"] == 1
    assert rtvm.report(add_bias(), "--threads=5", preexec_fn=use_one_cpu)["threads"] == 5


def test_cpus_restricts_the_cores_and_sets_the_threads(rtvm, tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    listed = f"--cpus={cpus[0]}-{cpus[0]},{cpus[-1]},{cpus[0]}"
    assert rtvm.report(add_bias(), listed)["threads"] == len(cpus)
    assert rtvm.report(add_bias(), f"--cpus={cpus[-1]}")["threads"] == 1
    assert "Core 1023 is absent" in rtvm.refuse(add_bias(), None, "--cpus=1023", code=3)

    model = add_bias().write(tmp_path / "model")
    flags = [f"--cpus={cpus[-1]}", "--threads=3", "--profile", "--number=10000000"]
    with subprocess.Popen([rtvm.program, f"--model={model}", "--device=cpu", *flags]) as process:
        try:
            tasks = Path(f"/proc/{process.pid}/task")
            wait_until(lambda: len(list(tasks.iterdir())) >= 3)
            masks = [os.sched_getaffinity(int(task.name)) for task in tasks.iterdir()]
        finally:
            process.kill()
    assert all(mask == {cpus[-1]} for mask in masks)


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ("", 1),
        ("--json=r.json --run-count=5 --number=3", 1),
        ("--profile", 10 + 50),
        ("--profile --dry-run=0 --run-count=2", 1 + 2),
        ("--profile --dry-run=4 --run-count=5 --number=3", 4 + 15),
        ("--profile --dry-run=4 --run-count=5 --json=r.json", 4 + 5 + 5),
        ("--profile --dry-run=4 --run-count=5 --json=r.json --no-kernel-times", 4 + 5),
        ("--kernel-times", 1 + 20),
    ],
)
def test_number_of_inferences(rtvm, flags, calls):
    assert rtvm.run(call_counter(), None, *flags.split())["calls"] == calls


def test_profile_labels(rtvm):
    text = rtvm.succeed(add_bias(), None, "--profile", "--run-count=3").stdout
    assert re.sub(r"\d+\.\d+", "T", text.replace(str(rtvm.folder), "")).splitlines() == [
        *["Exec Time:T"] * 3,
        "Performance Stats:/model",
        "    Module Load              :T ms",
        "    Graph Runtime Create     :T ms",
        "    Params Read              :T ms",
        "    Params Set               :T ms",
        "    Pre Compiled Progs Load  :T ms",
        "Total Load Time     :T ms",
        "Average ExecTime :T ms",
        "Unload Time      :T ms",
    ]
    *samples, average = map(float, re.findall(r"Exec ?Time ?:([\d.]+)", text))
    assert average == pytest.approx(np.mean(samples), abs=2e-6)
    assert average > 0


def test_dump_meta_prints_the_signature_and_runs(rtvm):
    files = identity(image=("uint8", [1, 3]), scale=("float64", []))
    lines = [line.strip() for line in rtvm.succeed(files, None, "--dump-meta").stdout.splitlines()]
    tensors = ["{}:image", "DType:uint8", "Shape:[1, 3]", "{}:scale", "DType:float64", "Shape:[]"]
    assert lines[:-1] == [
        f"Meta Information:{rtvm.folder / 'model'}",
        "Number of Inputs:2",
        "Number of Outputs:2",
        *[line.format(side) for side in ("Input", "Output") for line in ["{} MetaInfo:", *tensors]],
    ]
    assert list(rtvm.outputs()) == ["image", "scale"]


def test_quiet_prints_nothing(rtvm):
    flags = ["--quiet", "--profile", "--dump-meta", "--kernel-times"]
    assert rtvm.succeed(add_bias(), None, *flags).stdout == ""


def test_report_of_a_single_run(rtvm):
    report = rtvm.report(add_bias(), "--threads=2")
    assert (report["schema"], report["device"], report["threads"]) == (1, "cpu", 2)
    assert report["samples_ms"] == [report["first_run_ms"]] == [report["median_ms"]]
    assert report["program_cache"] == "off"
    assert report["unload_ms"] > 0
    assert "kernels" not in report
    total = report["load_ms"].pop("total")
    phases = ["module", "graph", "params_read", "params_set", "program_cache"]
    assert list(report["load_ms"]) == phases
    assert 0 < sum(report["load_ms"].values()) <= total


def test_report_of_a_profile(rtvm):
    sources = ['a "node"\\\n', "né/\U0001f600"]
    files = add_bias()
    files.manifest["metadata"]["plans"][0]["kernels"][0]["sources"] = sources
    report = rtvm.report(files, "--profile", "--run-count=6")
    assert len(report["samples_ms"]) == 6
    assert report["median_ms"] == pytest.approx(np.median(report["samples_ms"]), abs=2e-6)
    (kernel,) = report["kernels"]
    assert kernel.pop("median_ms") > 0
    assert kernel.pop("device") == "cpu"
    assert kernel.pop("calls") == 1
    assert kernel == {"name": "step2", "template": "add", "sources": sources, "flops": 2**40}


def test_kernel_table_names_the_models_nodes(rtvm):
    text = rtvm.succeed(add_bias(), None, "--kernel-times").stdout
    assert re.search(r"100\.0% .* step2 +add +conv, relu\n", text)


def test_peak_memory_is_not_the_parents(rtvm):
    ballast = np.ones(200 << 20, np.uint8)
    assert 0 < rtvm.report(add_bias())["peak_rss_bytes"] < ballast.nbytes / 2


def test_random_inputs_are_seeded_and_valid(rtvm):
    reals = ["float16", "bfloat16", "float32", "float64"]
    files = identity(**{name: (name, [3000]) for name in [*reals, "bool", "uint8", "int64"]})
    first, second = rtvm.run(files), rtvm.run(files)
    for name, values in first.items():
        assert np.array_equal(values, second[name])
        if name in reals:
            assert -1 <= values.min() < -0.9
            assert 0.9 < values.max() <= 1
        else:
            assert set(values.tolist()) == {0, 1}


@pytest.mark.parametrize("flag", ["--output", "--json"])
@pytest.mark.parametrize("path", ["absent/file", ".", "x" * 300])
def test_unwritable_path_is_found_before_the_model_is_read(rtvm, flag, path):
    assert f"Cannot write '{path}'" in rtvm.refuse("absent.tar", None, f"{flag}={path}")


def test_failed_write_keeps_the_earlier_file(rtvm, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    earlier = tmp_path / "earlier.npz"
    earlier.write_bytes(b"earlier")
    files = identity(x=("float32", [1 << 20]))
    message = rtvm.refuse(files, None, f"--output={earlier}", code=3, preexec_fn=limit_file_size)
    assert "Free some space" in message
    assert earlier.read_bytes() == b"earlier"


def test_output_replaces_the_file_behind_a_link(rtvm, tmp_path):
    link, target = tmp_path / "link.npz", tmp_path / "target.npz"
    np.savez(target, old=1)
    link.symlink_to(target)
    rtvm.succeed(add_bias(), None, f"--output={link}")
    assert link.is_symlink()
    with np.load(target) as arrays:
        assert arrays.files == ["y"]


def test_report_can_go_to_a_pipe(rtvm):
    result = rtvm.succeed(add_bias(), None, "--quiet", "--json=/proc/self/fd/1")
    assert json.loads(result.stdout)["schema"] == 1
