"""What `generate` prints: the text on standard output, and all else on standard error."""

import contextlib
import logging
import sys
from typing import Self

from tvmdeploy.api.generate import Generated, reading_phase
from tvmdeploy.execution.decoding import CONTEXT_FULL
from tvmdeploy.execution.generation_report import Phase
from tvmdeploy.files import write_json
from tvmdeploy.generation.terminal import harmless
from tvmdeploy.inspection.wording import counted, printable

_log = logging.getLogger(__name__)


class TextPrinter:
    """Leaving ends the last line. A file or a pipe gets the text as the model wrote it."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._is_in_line = False

    def write(self, piece: str) -> None:
        if shown := harmless(piece) if self._is_terminal else piece:
            print(shown, end="", flush=True)
            self._is_in_line = not shown.endswith("\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_in_line:
            print(flush=True)


def show_result(result: Generated, context: int, json_path: str | None) -> None:
    if json_path:
        write_json(json_path, result.to_json())
    if result.finish == CONTEXT_FULL:
        _log.warning(
            "the context of %d tokens is full, so generation stopped. "
            "Compile with a larger --context for more.",
            context,
        )
    print(_summary(result), file=sys.stderr)
    for name in ("encode", "prefill", "decode"):
        _print_profile(name, getattr(result.report, name))


def _summary(result: Generated) -> str:
    report, parts = result.report, []
    if result.audio_s is not None:
        language = f" ({result.language})" if result.language else ""
        parts.append(f"Audio: {result.audio_s:.1f} s{language} in {result.total_ms / 1000:.2f} s")
    if read := reading_phase(report, result.audio_s is not None).tokens:
        rate = result.prefill_tokens_per_s
        parts.append(f"Prefill: {counted(read, 'token')} at {rate:.1f} tokens/s")
    if result.tokens:
        # The first token comes from the prefill, so one alone has no rate.
        speed = f" at {result.decode_tokens_per_s:.1f} tokens/s" if report.decode.runs else ""
        parts.append(f"Decoding: {counted(len(result.tokens), 'token')}{speed}")
        parts.append(f"First token: {result.first_token_ms:.0f} ms")
    parts.append(f"Peak memory: {result.peak_rss_bytes / 1e6:.0f} MB")
    if report.variant not in ("cpu", "opencl"):
        parts.append(f"Variant: {printable(report.variant)}")
    return ". ".join(parts) + "."


def _print_profile(name: str, phase: Phase) -> None:
    if phase.kernels and phase.runs:
        from tvmdeploy.cli.display import print_profile

        with contextlib.redirect_stdout(sys.stderr):
            print(f"Kernels of {name}, summed over {counted(phase.runs, 'run')}:")
            print_profile(phase.kernels)
