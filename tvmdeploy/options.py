"""Choices, defaults and checks that the library and the command line share."""

import re
from collections.abc import Collection
from numbers import Integral, Real

from tvmdeploy.errors import UsageError

# tvmc and rtvm spell these differently, so both spellings work.
PROCESSORS = {"cpu": "cpu", "llvm": "cpu", "cl": "opencl", "opencl": "opencl"}
EVERY_PLAN = "all"
FILL_MODES = ("random", "zeros", "ones")
OUTPUT_KEYS = ("name", "position")
REFERENCES = ("onnxruntime", "openvino")
# For runs whose results are compared, if the model has random operators.
COMPARED_SEED = 0

DEFAULT_OUTPUT = "module.tar"
DEFAULT_REPEAT = 10
DEFAULT_TIMEOUT_S = 600.0
DEFAULT_LOCK_TIMEOUT_S = 1800.0
# Where `python -m tvm.exec.rpc_tracker` listens. tvmc assumed 9090, which is that of a server.
DEFAULT_TRACKER_PORT = 9190

_LONGEST_TIMEOUT_S = 1_000_000


def check_timeout(name: str, seconds: float) -> None:
    if not (isinstance(seconds, Real) and 0 < seconds <= _LONGEST_TIMEOUT_S):
        raise UsageError(
            f"{name} is {seconds!r}. Give seconds above 0, up to {_LONGEST_TIMEOUT_S}."
        )


def byte_count(name: str, given: object) -> int:
    """From a number, or from text such as 512M. K, M and G are powers of 1,024, as for rtvm."""
    text = str(given) if isinstance(given, str | Integral) else ""
    if written := re.fullmatch(r"([0-9]{1,19})([KMG]?)", text, re.IGNORECASE):
        count = int(written[1]) << 10 * ["", "K", "M", "G"].index(written[2].upper())
        if 0 < count < 1 << 63:
            return count
    raise UsageError(f"{name} is {given!r}. Give a number of bytes above 0, such as 512M or 2G.")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Choose among {', '.join(choices)}.")
