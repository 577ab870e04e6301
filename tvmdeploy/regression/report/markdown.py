"""A night as a pull request's comment, in GitHub's Markdown.

All of the users' text is set as code. Backslashes would stop the markup, but not @mentions,
#references or :emoji:.
"""

import re
from collections.abc import Iterable

from tvmdeploy.files import StrPath
from tvmdeploy.regression.outcome import Night, Outcome
from tvmdeploy.regression.report import wording

# GitHub refuses a comment of more than 65,536 characters. The rest is for the fixed text.
_DETAIL_BYTES = 30_000
_TABLE_BYTES = 30_000
_LONGEST_NAME = 200
_LONGEST_LINE = 400
_MOST_LINES = 30
_OPEN_ROWS = 20


def format_markdown(night: Night, history: StrPath) -> str:
    """The worst cases come first, and are the last to be left out of a long comment."""
    outcomes = wording.worst_first(night.outcomes)
    explained = [outcome for outcome in outcomes if wording.needs_explaining(outcome)]
    details = _fitting((_details(outcome, history) for outcome in explained), _DETAIL_BYTES)
    with_rates = wording.has_rates(outcomes)
    rows = _fitting((_row(outcome, with_rates) for outcome in outcomes), _TABLE_BYTES)
    table = _header(with_rates) + "\n".join(rows)
    if len(rows) > _OPEN_ROWS:
        table = f"<details><summary>The cases</summary>\n\n{table}\n\n</details>"
    blocks = [
        f"## tvmdeploy bench, {wording.tally(night)}",
        f"Run {night.run.id}: {_code(wording.run_text(night.run))}",
        table,
        *details,
    ]
    if len(rows) < len(outcomes) or len(details) < len(explained):
        blocks.append(
            f"Left out to fit a comment: {len(outcomes) - len(rows)} rows and "
            f"{len(explained) - len(details)} explanations. The job's log has them all."
        )
    return "\n\n".join(blocks) + "\n"


def _fitting(parts: Iterable[str], room: int) -> list[str]:
    kept = []
    for part in parts:
        if (size := len(part.encode()) + 2) <= room:
            kept.append(part)
            room -= size
    return kept


def _header(with_rates: bool) -> str:
    figures = ["Median ms", "p90 ms", "Change", *["Tokens/s"] * with_rates]
    rule = "|---" * 3 + "|---:" * len(figures)
    return f"| Status | Case | Device | {' | '.join(figures)} |\n{rule}|\n"


def _row(outcome: Outcome, with_rate: bool) -> str:
    status = wording.status_text(outcome.status)
    cells = [
        f"**{status}**" if wording.is_red(outcome) else status,
        _code(outcome.case),
        _code(outcome.device),
        *wording.latency_cells(outcome, with_rate),
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _details(outcome: Outcome, history: StrPath) -> str:
    status = wording.status_text(outcome.status).capitalize()
    blocks = [f"### {status}: {_code(outcome.case)} on {_code(outcome.device)}"]
    if lines := [wording.shortened(line, _LONGEST_LINE) for line in wording.explanation(outcome)]:
        cut = ["…"] if lines[_MOST_LINES:] else []
        blocks.append(_fenced("\n".join(lines[:_MOST_LINES] + cut), "text"))
    if command := wording.accept_command(outcome, history):
        blocks += [wording.accept_lead(outcome), _fenced(command, "sh")]
    return "\n\n".join(blocks)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    shown = wording.shortened(wording.visible(text), _LONGEST_NAME) or " "
    # Markdown drops one space from each end of a code span, unless it has only spaces.
    padding = " " if shown.strip() and shown != shown.strip("` ") else ""
    return f"{_ticks(shown, 1)}{padding}{shown}{padding}{_ticks(shown, 1)}"


def _fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
