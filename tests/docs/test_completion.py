"""The scripts of `tvmdeploy completion`, in the real shells."""

import os
import pty
import shlex
import subprocess
from pathlib import Path

import pytest

CASES = {
    "tvmdeploy comp": {"compile", "completion"},
    "tvmdeploy run net.tar --print-t": {"--print-time", "--print-top"},
    "tvmdeploy run net.tar --fill-mode ": {"random", "zeros", "ones"},
    "tvmdeploy -v run net.tar --on a": {"adb"},
    "tvmdeploy compile net.onnx --target android-a": {"android-arm64", "android-armv7"},
    "tvmdeploy compile ne": {"net.onnx", "net.tar"},
    "tvmdeploy verify net.onnx net.t": {"net.tar"},
    "tvmdeploy run net.tar -i my": {"my $(inputs).npz"},
    # Flags that --help leaves out are not offered.
    "tvmdeploy compile net.onnx --exec": set(),
}


@pytest.fixture
def script(cli):
    for name in ("net.onnx", "net.tar", "my $(inputs).npz"):
        Path(name).touch()

    def write(shell):
        outcome = cli("completion", shell)
        assert (outcome.status, outcome.stderr) == (0, "")
        Path("_tvmdeploy").write_text(outcome.stdout)

    return write


def offered(*command):
    environment = {**os.environ, "HOME": str(Path.cwd())}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert done.stderr == ""
    return {line.split("\t")[0] for line in done.stdout.splitlines() if line}


def test_bash(script):
    script("bash")
    for line, expected in CASES.items():
        words = line.split(" ")
        program = f"""
            source ./_tvmdeploy
            COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
            "$(complete -p tvmdeploy | sed -E 's/.* -F ([^ ]+) .*/\\1/')"
            printf '%s\\n' "${{COMPREPLY[@]}}"
        """
        assert offered("bash", "-c", program) == expected, line


def test_fish(script):
    script("fish")
    for line, expected in CASES.items():
        program = f"source ./_tvmdeploy; complete --do-complete {shlex.quote(line)}"
        # fish also offers whatever merely contains the letters.
        found = offered("fish", "--no-config", "-c", program)
        assert {word for word in found if word.startswith(line.split(" ")[-1])} == expected, line


def test_zsh_completes_as_tab_is_pressed(script):
    script("zsh")
    Path(".zshrc").write_text(
        "fpath=($PWD $fpath); autoload -U compinit; compinit -u -D\n"
        "tvmdeploy() { print -l -- $@ >typed; exit }\n"
    )
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "wb") as screen:
        keys.write(b"tvmdeploy ru\tnet.t\t--fill-m\tz\t\nexit\n")
        subprocess.run(
            ["zsh", "--no-globalrcs", "-i"],
            env={**os.environ, "ZDOTDIR": str(Path.cwd()), "TERM": "xterm"},
            stdin=screen,
            stdout=screen,
            stderr=screen,
            start_new_session=True,
            timeout=120,
        )
    assert Path("typed").read_text().split() == ["run", "net.tar", "--fill-mode", "zeros"]


def test_an_unknown_shell_is_refused(cli):
    cli("completion", "csh").assert_refused(2, "bash", "zsh", "fish")
