"""Showing the library's progress on standard error."""

import contextlib
import sys
from collections.abc import Iterator

from tvmdeploy.progress import Progress, Step

# A smaller transfer is over before it could be read about.
_SMALLEST_SHOWN_BYTES = 4_000_000
_BAR_WIDTH = 20


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    """Each step gets a line. On a terminal, that of a transfer holds a bar that fills."""
    printer = _Printer()
    try:
        yield printer.show
    finally:
        printer.end_line()


class _Printer:
    def __init__(self) -> None:
        self._text = ""
        self._percent: int | None = None

    def show(self, step: Step) -> None:
        if step.total_bytes is not None and step.total_bytes < _SMALLEST_SHOWN_BYTES:
            return
        if step.text != self._text:
            self.end_line()
            self._text = step.text
            size = f" ({step.total_bytes / 1e6:.1f} MB)" if step.total_bytes else ""
            print(step.text + size, file=sys.stderr)
        if step.total_bytes and sys.stderr.isatty():
            percent = 100 * step.done_bytes // step.total_bytes
            if percent != self._percent:
                bar = "#" * (percent * _BAR_WIDTH // 100)
                print(
                    f"  [{bar:<{_BAR_WIDTH}}] {percent:3}%", end="\r", file=sys.stderr, flush=True
                )
                self._percent = percent
            if percent == 100:
                self.end_line()

    def end_line(self) -> None:
        if self._percent is not None:
            print(file=sys.stderr)
            self._percent = None
