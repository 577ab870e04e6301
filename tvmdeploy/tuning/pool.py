"""Runs jobs on a farm's devices, and carries on when one crashes, overheats or goes away."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvmdeploy.errors import DeviceError
from tvmdeploy.rpc import Farm, TrialError, Worker
from tvmdeploy.tuning.cooling import Thermostat

# Tuning ends once it has been without any device for this long.
PATIENCE_S = 60.0

_LEASE_WAIT_S = 3.0
# A lease is renewed this often, so that others who share the farm get their turn well before
# their patience ends.
_RENEW_S = PATIENCE_S / 3
_SESSION_S = 6 * 3600
_POLL_S = 0.1
_MAX_LOSSES_PER_JOB = 3

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


@dataclass
class _Job:
    work: Callable[[Worker], Any]
    future: Future[Any] = field(default_factory=Future)
    crashes: int = 0
    losses: int = 0


class DevicePool:
    """A thread for each device. `admit` sees each newly leased one, and may raise to end all."""

    def __init__(
        self, farm: Farm, size: int, max_temperature_c: float, admit: Callable[[Worker], None]
    ) -> None:
        self.size = size
        self.shares_host = farm.is_on_host
        self._farm, self._admit, self._max_temperature_c = farm, admit, max_temperature_c
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._failure: BaseException | None = None
        self._leases = 0
        self._last_lease = time.monotonic()
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(size)]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callable[[Worker], _T]) -> Future[_T]:
        """The future raises TrialError if the work itself is at fault."""
        job = _Job(work)
        self._enqueue(job)
        return job.future

    def close(self) -> None:
        """Work that is still running ends with its farm."""
        self._fail(DeviceError("tuning has ended."))
        deadline = time.monotonic() + 1
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _enqueue(self, job: _Job) -> None:
        with self._lock:
            if self._failure is None:
                self._jobs.put(job)
            else:
                job.future.set_exception(self._failure)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            self._closed.set()
        while job := self._next_job(0):
            job.future.set_exception(self._failure)

    def _next_job(self, wait_s: float) -> _Job | None:
        try:
            return self._jobs.get(timeout=wait_s)
        except queue.Empty:
            return None

    def _serve(self) -> None:
        thermostat = Thermostat(self._max_temperature_c, self._closed.wait)
        while not self._closed.is_set():
            try:
                with self._farm.lease(wait_s=_LEASE_WAIT_S, session_s=_SESSION_S) as worker:
                    self._admit(worker)
                    self._count_lease(1)
                    try:
                        self._use(worker, thermostat)
                    finally:
                        self._count_lease(-1)
            except (DeviceError, TrialError) as error:
                _log.info("no device: %s", error)
                if not self._leases and time.monotonic() - self._last_lease > PATIENCE_S:
                    reason = "Its measurements are saved, so the same command resumes"
                    self._fail(DeviceError(f"tuning has no device left. {reason}. Cause: {error}"))
                self._closed.wait(_POLL_S)
            except BaseException as error:
                self._fail(error)

    def _count_lease(self, change: int) -> None:
        with self._lock:
            self._leases += change
            self._last_lease = time.monotonic()

    def _use(self, worker: Worker, thermostat: Thermostat) -> None:
        renewal = time.monotonic() + _RENEW_S
        while not self._closed.is_set() and time.monotonic() < renewal:
            if (job := self._next_job(_POLL_S)) and not self._run(job, worker, thermostat):
                return

    def _run(self, job: _Job, worker: Worker, thermostat: Thermostat) -> bool:
        """Whether the worker is still usable."""
        try:
            thermostat.wait_until_cool(worker.temperature_c)
            job.future.set_result(job.work(worker))
            return True
        except TrialError as error:
            # A dropped link can look like a crash, so only the second one is blamed on the work.
            job.crashes += 1
            failure: BaseException | None = error if error.timed_out or job.crashes > 1 else None
        except DeviceError as error:
            if not self._closed.is_set():
                _log.warning("a device was lost, so its work is queued again: %s", error)
            job.losses += 1
            failure = error if job.losses >= _MAX_LOSSES_PER_JOB else None
        except BaseException as error:
            failure = error
        if failure is None:
            self._enqueue(job)
        else:
            job.future.set_exception(failure)
        return False
