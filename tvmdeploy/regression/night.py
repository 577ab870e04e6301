"""A whole night: prepare every case, then measure on all devices at once."""

import logging
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tvmdeploy.devices import DeviceInfo, connect, probe_device, retry_if_lost
from tvmdeploy.errors import DeviceError, Error
from tvmdeploy.execution.deploy import deploy
from tvmdeploy.progress import Progress, Step
from tvmdeploy.regression.baseline import read_baseline
from tvmdeploy.regression.history import History
from tvmdeploy.regression.kept import Kept
from tvmdeploy.regression.outcome import Evidence, Night, Outcome, Status
from tvmdeploy.regression.output_check import BrokenBuildError
from tvmdeploy.regression.preparation import Prepared, Workshop
from tvmdeploy.regression.stage import Stage
from tvmdeploy.regression.suite import Case, Suite
from tvmdeploy.regression.trial import run_trial

_log = logging.getLogger(__name__)


def run_night(
    suite: Suite, history: History, label: str = "", progress: Progress = lambda step: None
) -> Night:
    """Each case is recorded as it ends, so an interrupted night keeps what it had finished."""
    return _Night(suite, history, label, progress).execute()


class _Night:
    def __init__(self, suite: Suite, history: History, label: str, progress: Progress) -> None:
        self._suite, self._history, self._show = suite, history, progress
        self._run = history.start_run(label)
        self._stop, self._showing = threading.Event(), threading.Lock()
        self._devices: dict[tuple[str, Path | None], DeviceInfo | Error] = {}
        self._outcomes: dict[Case, Outcome] = {}

    def execute(self) -> Night:
        with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
            queues = self._prepare(Path(folder))
            with ThreadPoolExecutor(len(queues) or 1) as pool:
                try:
                    for future in [pool.submit(self._work, queue) for queue in queues]:
                        future.result()
                finally:
                    self._stop.set()
        try:
            Kept(self._history).prune()
        except (Error, OSError) as error:
            _log.warning("the kept packages were not pruned: %s", error)
        return Night(self._run, tuple(self._outcomes[case] for case in self._suite.cases))

    def _prepare(self, folder: Path) -> list[list[Prepared]]:
        """The cases of each device, however the suite spells it."""
        workshop, queues = Workshop(self._suite.settings, self._progress), defaultdict(list)
        for position, case in enumerate(self._suite.cases):
            try:
                info = self._device(case)
                queues[info.name].append(workshop.prepare(case, info, folder / str(position)))
            except Exception as error:
                self._fail(case, error)
        return list(queues.values())

    def _device(self, case: Case) -> DeviceInfo:
        """A device that is away is asked once, and not for each of its cases."""
        key = (case.on, case.ssh_config)
        if key not in self._devices:
            try:
                self._devices[key] = probe_device(case.on, ssh_config=case.ssh_config)
            except Error as error:
                self._devices[key] = error
        if isinstance(found := self._devices[key], Error):
            raise found
        return found

    def _work(self, queue: list[Prepared]) -> None:
        for prepared in queue:
            if self._stop.is_set():
                return
            try:
                self._measure(prepared)
            except Exception as error:
                self._fail(prepared.case, error)

    def _measure(self, prepared: Prepared) -> None:
        case, settings = prepared.case, self._suite.settings
        self._progress(Step(f"Measuring {case.name} on {case.on}"))
        with connect(case.on, ssh_config=case.ssh_config) as link:

            def attempt() -> None:
                with (
                    deploy(
                        link,
                        self._device(case),
                        prepared.package,
                        prepared.inputs,
                        lock_timeout_s=settings.lock_timeout_s,
                        progress=self._progress,
                    ) as held,
                    tempfile.TemporaryDirectory(dir=prepared.folder) as folder,
                ):
                    kept = Kept(self._history)
                    stage = Stage(prepared, held, settings, kept, self._stop, Path(folder))
                    self._outcomes[case] = run_trial(
                        prepared, held, stage, self._history, self._run, settings
                    )

            retry_if_lost(link, attempt)

    def _fail(self, case: Case, error: Exception) -> None:
        if case in self._outcomes:
            _log.warning("after measuring %s on %s: %s", case.name, case.on, error)
            return
        message = str(error)
        if not isinstance(error, Error | OSError):
            _log.error("%s failed; please report this bug", case.name, exc_info=error)
            message = f"{error!r}. This is a bug in tvmdeploy."
        status = Status.DEVICE_ERROR if isinstance(error, DeviceError) else Status.ERROR
        if isinstance(error, BrokenBuildError):
            status = Status.WRONG
        history = self._history
        if alarm := read_baseline(history, history.find(case.name, case.on)).alarm:
            message += f" Its {alarm.status} is still open."
        outcome = Outcome(case.name, case.on, status, message, since=alarm.since if alarm else None)
        history.record(self._run, outcome, Evidence())
        self._outcomes[case] = outcome

    def _progress(self, step: Step) -> None:
        with self._showing:
            self._show(step)
