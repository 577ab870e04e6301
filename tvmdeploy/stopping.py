"""Ending a process by unwinding it, which stops its runners and removes its temporary files."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator

# The longest that a clean-up goes on before it is interrupted too, as by a second Ctrl-C.
CLEANUP_S = 30.0
_CHECK_S = 0.1


@contextlib.contextmanager
def stopped_by(*numbers: signal.Signals) -> Iterator[None]:
    """These signals end the block: SIGINT with KeyboardInterrupt, and the others with SystemExit.

    A handler's exception lands wherever the main thread is. A finalizer or a bare `except` drops
    it, and it can leave a lock held that the clean-up needs. So it is raised until the block ends.
    """
    stop, report = _Stop(), sys.unraisablehook
    handlers = {number: signal.getsignal(number) for number in (*numbers, signal.SIGALRM)}
    sys.unraisablehook = lambda lost: None if stop.caused(lost.exc_value) else report(lost)
    try:
        for number in numbers:
            # A background job is meant to ignore Ctrl-C.
            if (number, handlers[number]) != (signal.SIGINT, signal.SIG_IGN):
                signal.signal(number, stop.begin)
        yield
    finally:
        stop.is_over = True
        if stop.raised:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
        sys.unraisablehook = report
        if stop.raised:
            raise stop.raised[-1]


class _Stop:
    def __init__(self) -> None:
        self.raised: list[BaseException] = []
        self.is_over = False

    def begin(self, number: int, _frame: object = None) -> None:
        self._number, self._deadline = number, time.monotonic() + CLEANUP_S
        error = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        self.raised.append(error)
        if not self.is_over:
            signal.signal(signal.SIGALRM, self._check)
            signal.setitimer(signal.ITIMER_REAL, _CHECK_S, _CHECK_S)
            raise error

    def caused(self, error: BaseException | None) -> bool:
        while error is not None and error not in self.raised:
            error = error.__context__
        return error is not None

    def _check(self, *_: object) -> None:
        if not self.caused(sys.exception()) or time.monotonic() > self._deadline:
            self.begin(self._number)
