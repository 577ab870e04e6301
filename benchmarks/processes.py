"""Running and timing whole commands: tvmdeploy's, the runner's and any other."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvmdeploy.errors import CheckError


@dataclass(frozen=True)
class Finished:
    """`cpu_s` includes the process's children, and `peak_bytes` is of the largest of them all.

    Linux starts a child's peak at its parent's, so keep the parent small where the peak matters.
    """

    wall_s: float
    cpu_s: float
    peak_bytes: int
    stdout: str
    stderr: str


def run_command(
    command: Sequence[object], env: Mapping[str, str] | None = None, ok: Sequence[int] = (0,)
) -> Finished:
    """`ok` lists the exit codes that are not errors."""
    words = [str(word) for word in command]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=stdout, stderr=stderr, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        process.returncode = code = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if code not in ok:
            said = (stdout.read() + stderr.read()).rstrip()
            raise CheckError(f"{shlex.join(words)} ended with status {code}:\n{said}")
        cpu_s = usage.ru_utime + usage.ru_stime
        return Finished(wall_s, cpu_s, usage.ru_maxrss * 1024, stdout.read(), stderr.read())


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """`make` writes a draft, so that an interrupted step is done again."""
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        drafts = path.with_name(f"{path.name}.drafts")
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir(parents=True)
        try:
            make(drafts / path.name)
            (drafts / path.name).rename(path)
        finally:
            shutil.rmtree(drafts)
    return path


def run_tvmdeploy(
    *arguments: object,
    python: str = sys.executable,
    env: Mapping[str, str] | None = None,
    ok: Sequence[int] = (0,),
) -> Finished:
    # -P keeps a checkout in the current folder from shadowing the interpreter's own tvmdeploy.
    return run_command([python, "-P", "-m", "tvmdeploy", *arguments], env, ok)


def bytecode_environment(folder: Path) -> dict[str, str]:
    """Caches bytecode under `folder`, so that after one run a checkout starts like an install."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def run_rtvm(
    package: Path, inputs: Path | None, *flags: str, device: str = "cpu", runner: Path | None = None
) -> dict[str, Any]:
    """The runner's report, with the whole process's time added as `process_ms`."""
    # Imported here because it loads numpy, which would raise the floor of `peak_bytes`.
    from tvmdeploy.toolchain.runner import host_runner

    command = [runner or host_runner(), f"--model={package}", f"--device={device}", *flags]
    command += [f"--input={inputs}"] if inputs else []
    done = run_command([*command, "--quiet", "--json=-"])
    return {**json.loads(done.stdout), "process_ms": done.wall_s * 1e3}


def timing_flags(warm_ups: int, runs: int) -> list[str]:
    return ["--profile", "--no-kernel-times", f"--dry-run={warm_ups}", f"--run-count={runs}"]
