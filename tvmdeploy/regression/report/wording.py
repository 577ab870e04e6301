"""The words that the terminal summary, the JUnit file and the Markdown share."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from tvmdeploy.files import StrPath
from tvmdeploy.regression.outcome import Change, KernelChange, Night, Outcome, Run, Status

_METRICS = {
    "median_ms": "Median latency",
    "p90_ms": "p90 latency",
    "p99_ms": "p99 latency",
    "load_ms": "Load time",
    "first_run_ms": "First run",
    "peak_rss_bytes": "Peak memory",
    "package_bytes": "Package size",
}
_ACCEPTABLE = (Status.REGRESSION, Status.DRIFT, Status.DEVICE_SLOWER, Status.WRONG)
_MOST_KERNELS = 5
_MOST_SOURCES = 4


def visible(text: str) -> str:
    """Spell out line breaks, terminal escapes, direction marks and whatever XML forbids."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def is_red(outcome: Outcome) -> bool:
    return outcome.status.is_failure or outcome.status.is_error


def needs_explaining(outcome: Outcome) -> bool:
    is_unsure = outcome.status in (Status.INCONCLUSIVE, Status.DEVICE_SLOWER)
    return is_red(outcome) or is_unsure or outcome.conditions.throttled


def worst_first(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return sorted(
        outcomes,
        key=lambda each: (not each.status.is_failure, not is_red(each), not needs_explaining(each)),
    )


def status_text(status: Status) -> str:
    return status.value.replace("-", " ")


def tally(night: Night) -> str:
    counts = Counter(outcome.status for outcome in worst_first(night.outcomes))
    parts = ", ".join(f"{count} {status_text(status)}" for status, count in counts.items())
    total = len(night.outcomes)
    return f"{total} case{'s' * (total != 1)}{': ' * bool(parts)}{parts}"


def milliseconds(value: float) -> str:
    return f"{value:.{4 if value < 0.1 else 3 if value < 10 else 2 if value < 100 else 1}f}"


def amount(metric: str, value: float) -> str:
    if not metric.endswith("_bytes"):
        return f"{milliseconds(value)} ms"
    return f"{value / 1e6:.2f} MB" if value >= 1e6 else f"{value / 1e3:.1f} kB"


def percent(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}"


def run_text(run: Run) -> str:
    started = datetime.fromtimestamp(run.started, UTC).strftime("%Y-%m-%d %H:%M UTC")
    return f"{visible(run.label)} ({started})" if run.label else started


def has_rates(outcomes: Sequence[Outcome]) -> bool:
    """Whether their table has a column of tokens per second."""
    return any(outcome.tokens_per_s for outcome in outcomes)


def rate_text(outcome: Outcome) -> str:
    return f"{outcome.tokens_per_s:.1f}" if outcome.tokens_per_s else "-"


def latency_cells(outcome: Outcome, with_rate: bool) -> list[str]:
    """The median, the p90, the change in those, and perhaps the tokens per second."""
    metrics, change = outcome.metrics, outcome.change
    times = [milliseconds(metrics.median_ms), milliseconds(metrics.p90_ms)] if metrics else []
    rate = [rate_text(outcome)] * with_rate
    return [*(times or ["-", "-"]), percent(change.ratio) if change else "-", *rate]


def measurements(outcome: Outcome) -> list[str]:
    if outcome.metrics is None:
        return []
    lines = [
        f"{title}: {amount(metric, getattr(outcome.metrics, metric))}"
        for metric, title in _METRICS.items()
    ]
    return lines + [f"Tokens per second: {rate_text(outcome)}"] * bool(outcome.tokens_per_s)


def explanation(outcome: Outcome) -> Iterator[str]:
    """Printable lines: what went wrong, by how much, since when, where, and perhaps why."""
    yield from (visible(line) for line in outcome.message.split("\n") if line.strip())
    yield from map(_change_text, outcome.regressions)
    for overrun in outcome.overruns:
        yield (
            f"{_METRICS[overrun.metric]}: {amount(overrun.metric, overrun.value)}, "
            f"over the budget of {amount(overrun.metric, overrun.limit)}"
        )
        if overrun.metric == "median_ms" and (rate := outcome.tokens_per_s):
            least = rate * overrun.value / overrun.limit
            yield f"Tokens per second: {rate:.1f}, under the budget of {least:.1f}"
    if outcome.since:
        yield f"Since: {run_text(outcome.since)}"
    if slower := [each for each in outcome.kernel_changes if each.after_ms > each.before_ms]:
        yield "Kernels:"
        yield from map(_kernel_text, slower[:_MOST_KERNELS])
        if rest := slower[_MOST_KERNELS:]:
            yield f"  and {len(rest)} more"
    if outcome.causes:
        yield "Possible causes:"
    for cause in outcome.causes:
        yield visible(f"  {cause.what}: {cause.before or 'none'} -> {cause.after or 'none'}")


def accept_lead(outcome: Outcome) -> str:
    if outcome.status is Status.WRONG:
        return "If the case is held to its last good night, you can accept the new outputs:"
    return "If this is intended, accept it:"


def accept_command(outcome: Outcome, history: StrPath) -> str | None:
    """None where `accept` would not help, as for budgets and errors."""
    if outcome.status not in _ACCEPTABLE or (
        outcome.status is Status.WRONG and not outcome.metrics
    ):
        return None
    path = os.fspath(history)
    options = ["--history", f"./{path}" if path.startswith("-") else path, "--on", outcome.device]
    name = ["--", outcome.case] if outcome.case.startswith("-") else [outcome.case]
    return " ".join(map(_shell_word, ["tvmdeploy", "accept", *options, *name]))


def _shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    spelled = (chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in data)
    return f"$'{''.join(spelled)}'"


def _change_text(change: Change) -> str:
    spread = f"{percent(change.low)} to {percent(change.high)}, " * (change.low != change.high)
    against = "the last good package, run in turns" if change.interleaved else "the history"
    return (
        f"{_METRICS[change.metric]}: {amount(change.metric, change.before)} -> "
        f"{amount(change.metric, change.after)}, {percent(change.ratio)} "
        f"({spread}against {against})"
    )


def _kernel_text(kernel: KernelChange) -> str:
    before = milliseconds(kernel.before_ms) if kernel.before_ms else "new"
    sources = ", ".join(kernel.sources[:_MOST_SOURCES])
    if rest := kernel.sources[_MOST_SOURCES:]:
        sources += f" and {len(rest)} more"
    return visible(
        f"  +{milliseconds(kernel.after_ms - kernel.before_ms)} ms  {kernel.name} "
        f"({before} -> {milliseconds(kernel.after_ms)} ms){', from ' * bool(sources)}{sources}"
    )
