"""What tvmc's scripts may hold and `--help` leaves out: abbreviations and dropped flags."""

import argparse
import logging
from typing import Any

from tvmdeploy.errors import UsageError

# An abbreviation means one of these, even if it fits a newer flag too.
_OLD_FLAGS = (
    *("--output", "--output-format", "--input-shapes", "--model-format", "--module-name"),
    *("--opt-level", "--pass-config", "--print-pass-times", "--print-ir-before"),
    *("--print-ir-after", "--cross-compiler", "--cross-compiler-options", "--number"),
    *("--num-cores", "--timeout", "--parallel", "--include-simple-tasks", "--tasks"),
    *("--target", "--trials", "--tuner", "--tuning-records", "--log-estimated-latency"),
)
_MICRO = "microTVM, which TVM no longer has"
# By how the flag begins.
_DROPPED = {
    "--executor-graph-link-params": "weights are always in mod.params, which is mapped in place",
    "--executor-": f"the ahead-of-time executor belonged to {_MICRO}",
    "--runtime-": "mod.so is always a shared library that rtvm loads, never a system library",
    "--workspace-pools": f"memory pools belonged to {_MICRO}. Each device gets one planned arena",
    "--target-": "it is no option of llvm or opencl, the only kinds (docs/targets.md)",
}
_IGNORED_HINTS = (
    *("--cache-line-bytes", "--vector-unit-bytes"),
    *("--max-local-memory-per-block", "--max-vthread-extent"),
)

_log = logging.getLogger(__name__)


class TvmcParser(argparse.ArgumentParser):
    """`takes_old_flags` is for the verbs whose flags have changed since tvmc."""

    takes_old_flags = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        for word in unknown if self.takes_old_flags else ():
            refuse_dropped(word.partition("=")[0])
        return parsed, unknown

    def _get_option_tuples(self, option_string: str) -> Any:
        matches = super()._get_option_tuples(option_string)
        old = sorted((m for m in matches if m[1] in _OLD_FLAGS), key=lambda match: match[1])
        if self.takes_old_flags and old and all(m[1].startswith(old[0][1]) for m in old):
            return old[:1]
        return matches


def refuse_dropped(flag: str) -> None:
    for start, reason in _DROPPED.items():
        if flag.startswith(start):
            raise UsageError(f"{flag} is not supported: {reason}. Remove it.")


def add_old_compile_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in ("--module-name", "--executor", "--runtime"):
        parser.add_argument(flag, help=argparse.SUPPRESS)


def check_old_compile_arguments(arguments: argparse.Namespace) -> None:
    for name, only, micro in (("executor", "graph", "aot"), ("runtime", "cpp", "crt")):
        if (value := getattr(arguments, name)) not in (None, only):
            reason = f"it belonged to {_MICRO}" if value == micro else "there is no such thing"
            raise UsageError(
                f"--{name} {value} is not supported: {reason}. Remove it, or give {only}."
            )


def add_old_tune_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in ("--enable-autoscheduler", "--include-simple-tasks", "--log-estimated-latency"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _IGNORED_HINTS:
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)


def check_old_tune_arguments(arguments: argparse.Namespace) -> None:
    for flag in _IGNORED_HINTS:
        if getattr(arguments, flag) is not None:
            _log.warning("ignoring %s: it was a hint for Ansor, which TVM no longer has", flag)
    if arguments.log_estimated_latency:
        _log.warning("ignoring --log-estimated-latency: the progress line shows the estimate")
