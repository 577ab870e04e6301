"""Keeps the harnesses of scripts/fuzz.sh in step with the parsers."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUNNER = ROOT / "runner_cpp"
HARNESSES = {path.stem.removesuffix("_fuzzer") for path in RUNNER.glob("fuzz/*_fuzzer.cc")}


def fuzz(build, *arguments):
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "BUILD_DIR": str(build), "PATH": search_path}
    command = [ROOT / "scripts/fuzz.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)


def test_the_harnesses_compile():
    # As one file, each header is parsed once. npz_fuzzer.cc alone needs zlib's.
    sources = [path for path in sorted(RUNNER.glob("fuzz/*.cc")) if path.name != "npz_fuzzer.cc"]
    unit = "".join(
        f'#define Fuzz Fuzz_{path.stem}\n#include "{path}"\n#undef Fuzz\n'
        if path.stem.endswith("_fuzzer")
        else f'#include "{path}"\n'
        for path in sources
    )
    headers = Path(importlib.util.find_spec("tvm_ffi").origin).parent / "include"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-", "-isystem", headers]
    command += [f"-I{RUNNER / folder}" for folder in ("include", "src", "tools", "fuzz")]
    unit = '#include "harness.h"\n' + unit
    result = subprocess.run(command, input=unit, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_each_harness_has_seeds(tmp_path):
    command = [sys.executable, "-m", "runner_cpp.fuzz.write_seeds", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert {seed.parent.name for seed in tmp_path.glob("*/*")} == HARNESSES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["json"], "'json' is not a number"), (["1", "yaml"], "no harness 'yaml'")],
)
def test_a_wrong_argument_is_named(tmp_path, arguments, message):
    result = fuzz(tmp_path, *arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.slow
def test_each_harness_links_and_passes_its_seeds(tmp_path):
    result = fuzz(tmp_path, "0")
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"(\w+): nothing found in [1-9]", result.stdout)) == HARNESSES
