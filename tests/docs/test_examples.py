"""Each page's commands and Python, run in their order on a tiny model and the rig's devices."""

import functools
import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import pytest

import tvmdeploy
from tests.docs import manual, reader_files
from tests.rig import PATIENCE_S
from tvmdeploy.rpc.tracker import LocalTracker

TRIALS = 2

# By a part of the command. These are only parsed here.
NOT_RUN = {
    "tvmdeploy demo": "tests/cli/test_demo.py runs it",
    "tvmdeploy sdk": "a first build takes a minute; scripts/check_install.sh runs it",
    "net.tflite": "it needs TensorFlow; tests/frontend/formats converts such models",
    "compile HuggingFaceTB/": "it needs torch and a download; slow tests export checkpoints",
    "compile openai/": "as above",
    "tvmdeploy accept": "it needs a regression; tests/regression accepts some",
}
# The rig's phone has no OpenCL driver, and its board has this machine's.
OPENCL_PAGES = ("docs/opencl.md",)


def pages():
    for page in manual.PAGES:
        if manual.commands(page) or any(kind == "python" for kind, _ in manual.blocks(page)):
            yield page


class Reader:
    """Follows a page. Only the devices' addresses and the length of tuning are changed."""

    def __init__(self, page, cli, request):
        self._page, self._cli, self._request = page, cli, request
        self._tracker = None
        self._names = {
            "tvmdeploy": tvmdeploy,
            "numpy": numpy,
            "onnx": onnx,
            "x": reader_files.X,
            "images": reader_files.IMAGES,
            "chunks": numpy.ones((2, 1, 512), numpy.float32),
        }

    def follow(self):
        for language, text in manual.blocks(self._page):
            if language == "python":
                for name in re.findall(r'"([\w.]+)"', text):
                    reader_files.provide(name)
                exec(text, self._names)
            for words in manual.commands_in(language, text):
                if not any(part in shlex.join(words) for part in NOT_RUN):
                    self._run(words)

    def _run(self, words):
        for before, word in itertools.pairwise(words):
            if before != "-o" and (words[1], before) != ("bench", "--history"):
                reader_files.provide(word.rpartition("=")[2].rstrip("/"))
        words = self._on_the_rig(words)
        if words[0] == "rtvm":
            done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            assert done.returncode == 0, f"{shlex.join(words)}\n{done.stderr}"
        elif words[1] == "serve":
            server = subprocess.Popen([sys.executable, "-m", *words], stdout=subprocess.PIPE)
            self._request.addfinalizer(
                lambda: (server.terminate(), server.communicate(timeout=PATIENCE_S))
            )
            assert server.stdout.readline().startswith(b"Serving")
        else:
            outcome = self._cli(*words[1:])
            assert outcome.status == 0, f"{shlex.join(words)}\n{outcome.stdout}{outcome.stderr}"
            if "-o" in words:
                assert Path(words[words.index("-o") + 1]).exists()

    def _on_the_rig(self, words):
        replacements = {"ssh://pi@board": "ssh://board"}
        if self._page in OPENCL_PAGES or "cl" in words:
            replacements["adb"] = "ssh://board"
        if "--rpc-tracker" in words:
            replacements[words[words.index("--rpc-tracker") + 1]] = self._tracker_address()
            words = [*words, f"--lock-timeout={PATIENCE_S}"]
        if words[1] == "tune":
            words = [*words, f"--trials={TRIALS}"]
        return [replacements.get(word, word) for word in words]

    def _tracker_address(self):
        if self._tracker is None:
            self._tracker = LocalTracker()
            self._request.addfinalizer(self._tracker.__exit__)
        return "{}:{}".format(*self._tracker.address)


@pytest.mark.parametrize("page", list(pages()))
def test_examples_work(page, cli, phone, board, request, monkeypatch):
    monkeypatch.setattr(tvmdeploy, "tune", functools.partial(tvmdeploy.tune, trials=TRIALS))
    if page == "docs/compiling.md":
        reader_files.text_model("net.onnx")
    Reader(page, cli, request).follow()


def test_each_exception_is_still_needed():
    everything = [shlex.join(words) for page in manual.PAGES for words in manual.commands(page)]
    for part in NOT_RUN:
        assert any(part in command for command in everything), part
