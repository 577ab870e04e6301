"""A night as plain text, for a terminal, a job's log or cron's mail."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

from tvmdeploy.files import StrPath
from tvmdeploy.regression.outcome import Night, Outcome
from tvmdeploy.regression.report import wording

_HEADINGS = ["Case", "Median ms", "p90 ms", "Change"]
_GAP = "  "
_NARROWEST_NAME = 16


def format_summary(night: Night, history: StrPath, width: int = 80) -> str:
    """A table for each device, what is wrong with each red case, and the totals.

    Only the accept commands exceed `width`, so that they can be copied whole.
    """
    blocks = [_wrapped(f"Run {night.run.id}: {wording.run_text(night.run)}", width)]
    blocks += _tables(night.outcomes, width)
    for outcome in filter(wording.needs_explaining, wording.worst_first(night.outcomes)):
        status = wording.status_text(outcome.status).upper()
        lines = _wrapped(wording.visible(f"{status}: {outcome.case} on {outcome.device}"), width)
        for line in wording.explanation(outcome):
            lines += _wrapped(f"  {line}", width)
        if command := wording.accept_command(outcome, history):
            lines += [*_wrapped(f"  {wording.accept_lead(outcome)}", width), f"    {command}"]
        blocks.append(lines)
    blocks.append(_wrapped(wording.tally(night), width))
    return "\n\n".join("\n".join(lines) for lines in blocks) + "\n"


def _tables(outcomes: Sequence[Outcome], width: int) -> Iterator[list[str]]:
    """The device is a heading, not a column, which leaves room for long names."""
    devices: dict[str, list[list[str]]] = {}
    with_rates = wording.has_rates(outcomes)
    headings = [*_HEADINGS, *["Tokens/s"] * with_rates, "Status"]
    for outcome in outcomes:
        status = wording.status_text(outcome.status)
        devices.setdefault(outcome.device, [headings]).append(
            [
                wording.visible(outcome.case),
                *wording.latency_cells(outcome, with_rates),
                status.upper() if wording.is_red(outcome) else status,
            ]
        )
    every_row = [headings, *(row for rows in devices.values() for row in rows)]
    name_width, *widths = (max(map(cell_len, column)) for column in zip(*every_row, strict=True))
    room = width - sum(widths) - len(_GAP) * len(headings)
    name_width = min(name_width, max(room, _NARROWEST_NAME))
    for device, rows in devices.items():
        lines = _wrapped(f"On {wording.visible(device)}", width)
        for name, *numbers, status in rows:
            first, *rest = chop_cells(name, name_width) or [""]
            padded = first + " " * (name_width - cell_len(first))
            lines.append(_GAP.join(["", padded, *map(str.rjust, numbers, widths), status]))
            lines += [_GAP + part for part in rest]
        yield lines


def _wrapped(line: str, width: int) -> list[str]:
    indent = " " * (min(len(line) - len(line.lstrip()), 4) + 2)
    lines = textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False)
    # textwrap counts characters, and some take two columns.
    return [part for each in lines for part in chop_cells(each, width)]
