"""docs/inspecting.md shows what the tool really prints and draws."""

import re
import shlex
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def steady(text):
    """Without the release number and the size of the code, which follows the toolchain."""
    return re.sub(r"[\d.]+ k?B(?= for the CPU| of OpenCL C)|(?<=tvmdeploy )\d\S*", "N", text)


def test_the_examples_are_real(cli):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (DOCS / "inspecting.md").read_text(), re.DOTALL)
    compared = 0
    for language, block in blocks:
        if language == "python":
            exec(block, {})
        elif "gelu" in block:
            command, _, shown = block.replace("\\\n", "").removeprefix("$ ").partition("\n")
            outcome = cli(*shlex.split(command)[1:])
            assert outcome.status == 0, outcome.stderr
            if language == "console":
                assert steady(outcome.stdout) == steady(shown)
                compared += 1
    assert compared == 3
    assert Path("gelu.svg").read_bytes() == (DOCS / "gelu.svg").read_bytes()
