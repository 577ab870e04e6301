"""Pausing while a device is hot, since a throttled one makes good kernels look slow."""

import logging
import math
import time
from collections.abc import Callable

_CHECK_EVERY_S = 2.0
_MAX_PAUSE_S = 120.0
_MARGIN_C = 5.0

_log = logging.getLogger(__name__)


class Thermostat:
    def __init__(self, limit_c: float, sleep: Callable[[float], bool]) -> None:
        """`sleep` returns True to end a pause early."""
        self._limit_c, self._sleep = limit_c, sleep
        self._checked = -math.inf

    def wait_until_cool(self, read: Callable[[], float | None]) -> None:
        if time.monotonic() - self._checked < _CHECK_EVERY_S:
            return
        if (temperature := read()) is not None and temperature > self._limit_c:
            _log.warning("the device is at %.0f C; pausing until it cools", temperature)
            self._pause(read)
        self._checked = time.monotonic()

    def _pause(self, read: Callable[[], float | None]) -> None:
        for _ in range(int(_MAX_PAUSE_S / _CHECK_EVERY_S)):
            if self._sleep(_CHECK_EVERY_S):
                return
            if (temperature := read()) is None or temperature <= self._limit_c - _MARGIN_C:
                return
        if temperature is not None and temperature > self._limit_c:
            # It is this warm even when idle, so more waiting would gain nothing.
            self._limit_c = temperature + 2 * _MARGIN_C
            _log.warning("the device does not cool; the limit is now %.0f C", self._limit_c)
