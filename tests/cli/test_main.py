"""The command as a process: what it imports, and how it ends."""

import os
import signal
import subprocess
import sys

import pytest

import tvmdeploy
from tvmdeploy.cli import run as run_verb

COMMAND = [sys.executable, "-m", "tvmdeploy"]


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tvmdeploy", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.split("|")[-1].strip().split(".")[0] for line in process.stderr.splitlines()}
    assert "tvmdeploy" in modules
    return modules


@pytest.mark.parametrize("verb", [[], ["compile"], ["run"], ["doctor"]])
def test_help_imports_nothing_heavy(verb):
    assert not imported_by(*verb, "--help") & {
        "numpy",
        "tvm",
        "onnx",
        "adbutils",
        "paramiko",
        "rich",
    }


def test_running_a_package_imports_no_compiler(classifier, phone):
    unwanted = {"tvm", "onnx", "onnxruntime", "adbutils", "paramiko"}
    assert not imported_by("run", classifier, "--on=adb") & unwanted


def test_version(cli):
    assert cli("--version").stdout == f"tvmdeploy {tvmdeploy.__version__}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["fly"],
        ["run"],
        ["run", "net.tar", "--unknown"],
        ["run", "net.tar", "--threads", "0"],
        ["compile", "net.onnx", "-f", "mlf"],
        ["compile", "net.onnx", "--input-shapes", "x:1,3"],
    ],
    ids=" ".join,
)
def test_usage_errors_exit_with_2(cli, arguments):
    cli(*arguments).assert_refused(2, "usage:")


def test_verbose_logs_to_stderr_on_either_side_of_the_verb(cli, classifier):
    assert cli("run", classifier.path).stderr == ""
    assert "running on local" in cli("-v", "run", classifier.path).stderr
    assert "running on local" in cli("run", classifier.path, "-v").stderr


def test_a_bug_is_not_mistaken_for_a_failed_check(cli, monkeypatch):
    monkeypatch.setattr(run_verb, "execute", lambda _: 1 / 0)
    outcome = cli("run", "net.tar")
    assert outcome.status == 70
    assert "ZeroDivisionError" in outcome.stderr


def test_a_closed_pipe_is_silent_and_keeps_the_files(classifier, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "run", classifier, "--profile", "-o", tmp_path / "out.npz"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (128 + signal.SIGPIPE, b"")
    assert (tmp_path / "out.npz").exists()
