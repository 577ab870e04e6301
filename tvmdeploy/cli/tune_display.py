"""The text that `tune` prints: its progress on standard error, and the table at the end."""

import contextlib
import sys
import time
from collections.abc import Iterator

from tvmdeploy.tuning.result import Observer, Status, TuneResult

# Into a file or pipe, a stage gets a new line only this often.
_LOG_EVERY_S = 10
_ERASE_LINE = "\x1b[K"


@contextlib.contextmanager
def shown_status() -> Iterator[Observer]:
    """On a terminal, one line is rewritten in place."""
    is_live = sys.stderr.isatty()
    stage, shown = "", 0.0

    def show(status: Status) -> None:
        nonlocal stage, shown
        if is_live:
            print(_ERASE_LINE + _describe(status), end="\r", file=sys.stderr, flush=True)
        elif status.stage != stage or time.monotonic() - shown > _LOG_EVERY_S:
            print(_describe(status), file=sys.stderr)
            stage, shown = status.stage, time.monotonic()

    try:
        yield show
    finally:
        if is_live:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def _describe(status: Status) -> str:
    if status.seconds_left is None:
        return f"{status.stage}..."
    minutes, seconds = divmod(round(status.seconds_left), 60)
    return (
        f"{status.stage}: {status.trials} trials, {status.untuned_ms:.3f} -> "
        f"about {status.estimated_ms:.3f} ms, {minutes}:{seconds:02} left"
    )


def print_result(result: TuneResult) -> None:
    """The kernels, costliest first, and then the whole model."""
    kernels = sorted(result.kernels, key=lambda kernel: -kernel.default_ms)
    width = max([len("Whole model"), *(len(kernel.description) for kernel in kernels)])

    def row(name: str, *cells: object) -> None:
        print(f"{name:<{width}}" + "{:>6}{:>8}{:>11}{:>10}{:>10}".format(*cells))

    def times(before: float, after: float) -> list[str]:
        return [f"{before:.3f}", f"{after:.3f}", f"{before / after if after else 1:.2f}x"]

    row("Kernel", "Uses", "Trials", "Before ms", "After ms", "Speed-up")
    for each in kernels:
        row(each.description, each.uses, each.trials, *times(each.default_ms, each.tuned_ms))
    total = result.trials + result.resumed_trials
    row("Whole model", "", total, *times(result.untuned_ms, result.tuned_ms))
    if result.changed_algorithms:
        print(f"Convolutions that changed between Winograd and direct: {result.changed_algorithms}")
    if result.tuned_ms == result.untuned_ms:
        print("Nothing was faster in the whole model, so the records choose the defaults.")
    print(
        f"Measured {result.trials} trials in {result.search_s:.0f} s on {result.device}; "
        f"{result.failed_trials} failed, and {result.resumed_trials} were recorded before."
    )
