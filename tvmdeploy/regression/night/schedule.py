"""A whole night: prepare every case, then measure on all devices at once."""

import contextlib
import functools
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.devices import DeviceInfo, probe_device, retry_if_lost
from tvmdeploy.errors import CheckError, DeviceError, Error
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.deploy import deploy
from tvmdeploy.progress import Progress, Step
from tvmdeploy.regression.history import History
from tvmdeploy.regression.history.artifacts import ArtifactStore
from tvmdeploy.regression.night.case_run import run_case
from tvmdeploy.regression.night.deployed import DeployedCase
from tvmdeploy.regression.night.output_check import BrokenBuildError
from tvmdeploy.regression.night.preparation import Prepared, prepare_case
from tvmdeploy.regression.night.processes import Send, Task, run_queues
from tvmdeploy.regression.outcome import Evidence, Night, Outcome, Status
from tvmdeploy.regression.suite import Case, Suite

_log = logging.getLogger(__name__)


def run_night(
    suite: Suite, history: History, label: str = "", progress: Progress = lambda step: None
) -> Night:
    """Each case is recorded as it ends, so an interrupted night keeps what it had finished."""
    return _Night(suite, history, label, progress).execute()


@dataclass(frozen=True)
class _Failure:
    status: Status
    message: str

    @classmethod
    def of(cls, case: Case, error: Exception) -> "_Failure":
        if isinstance(error, MemoryError):
            return cls(Status.ERROR, "This machine ran out of memory. Free some.")
        if not isinstance(error, Error | OSError):
            _log.error("%s failed; please report this bug", case.name, exc_info=error)
            return cls(Status.ERROR, f"{error!r}. This is a bug in tvmdeploy.")
        # A generator is checked against its reference while it is compiled.
        if isinstance(error, CheckError if case.phase else BrokenBuildError):
            return cls(Status.WRONG, str(error))
        is_device = isinstance(error, DeviceError)
        return cls(Status.DEVICE_ERROR if is_device else Status.ERROR, str(error))


class _Night:
    """`_prepare` and `_measure` run in a process for each case, and send their results back."""

    def __init__(self, suite: Suite, history: History, label: str, progress: Progress) -> None:
        self._suite, self._history, self._show = suite, history, progress
        self._run = history.start_run(label)
        self._devices: dict[tuple[str, Path | None], DeviceInfo | Error] = {}
        self._prepared: list[Prepared] = []
        self._outcomes: dict[Case, Outcome] = {}

    def execute(self) -> Night:
        with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
            for position, case in enumerate(self._suite.cases):
                self._prepare_in_child(case, Path(folder, str(position)))
            # One queue for each device, even if the suite names it in several ways.
            queues = defaultdict(list)
            for prepared in self._prepared:
                task = self._task(prepared.case, "measured", self._measure, prepared)
                queues[self._device(prepared.case).name].append(task)
            run_queues(list(queues.values()))
        try:
            ArtifactStore(self._history).prune()
        except (Error, OSError) as error:
            _log.warning("the kept packages were not pruned: %s", error)
        for case in self._suite.cases:
            if case not in self._outcomes:
                self._fail(case, _Failure(Status.ERROR, "Its process ended without a result."))
        return Night(self._run, tuple(self._outcomes[case] for case in self._suite.cases))

    def _prepare_in_child(self, case: Case, folder: Path) -> None:
        try:
            self._device(case)
        except Exception as error:
            self._fail(case, _Failure.of(case, error))
            return
        settings = self._suite.settings
        limit_s = settings.compile_timeout_s + settings.lock_timeout_s
        run_queues([[self._task(case, "prepared", self._prepare, case, folder, limit_s=limit_s)]])

    def _task(
        self,
        case: Case,
        verb: str,
        work: Callable[..., None],
        *arguments: object,
        limit_s: float = float("inf"),
    ) -> Task:
        def guarded(send: Send) -> None:
            try:
                work(send, *arguments)
            except Exception as error:
                send(_Failure.of(case, error))

        def crashed(how: str) -> None:
            self._fail(case, _Failure(Status.ERROR, f"The process that {verb} it {how}."))

        return Task(guarded, functools.partial(self._receive, case), crashed, limit_s)

    def _receive(self, case: Case, message: Step | Prepared | Outcome | _Failure) -> None:
        if isinstance(message, Step):
            self._show(message)
        elif isinstance(message, Prepared):
            self._prepared.append(message)
        elif isinstance(message, Outcome):
            self._outcomes[case] = message
        else:
            self._fail(case, message)

    def _device(self, case: Case) -> DeviceInfo:
        """Failures are cached too, so an absent device is probed once and not for each case."""
        key = (case.on, case.ssh_config)
        if key not in self._devices:
            try:
                self._devices[key] = probe_device(case.on, ssh_config=case.ssh_config)
            except Error as error:
                self._devices[key] = error
        if isinstance(found := self._devices[key], Error):
            raise found
        return found

    def _prepare(self, send: Send, case: Case, folder: Path) -> None:
        settings = self._suite.settings
        send(prepare_case(case, self._device(case), folder, settings, self._prepared, send))

    def _measure(self, send: Send, prepared: Prepared) -> None:
        case, settings = prepared.case, self._suite.settings
        send(Step(f"Measuring {case.name} on {case.on}"))
        access = DeviceAccess(
            case.on, case.ssh_config, lock_timeout_s=settings.lock_timeout_s, progress=send
        )
        # SQLite's connections must not be used across a fork.
        with History(self._history.path) as history, access.connect() as link:

            def attempt() -> None:
                info = self._device(case)
                with (
                    deploy(link, info, prepared.package, access, prepared.inputs) as deployment,
                    tempfile.TemporaryDirectory(dir=prepared.folder) as folder,
                ):
                    artifacts = ArtifactStore(history)
                    deployed = DeployedCase(prepared, deployment, settings, artifacts, Path(folder))
                    send(run_case(deployed, history, self._run))

            retry_if_lost(link, attempt)

    def _fail(self, case: Case, failure: _Failure) -> None:
        message, history, alarm = failure.message, self._history, None
        if case in self._outcomes:
            _log.warning("after measuring %s on %s: %s", case.name, case.on, message)
            return
        self._prepared = [each for each in self._prepared if each.case != case]
        # The failure being recorded may be that the baseline is damaged.
        with contextlib.suppress(Error):
            alarm = history.baseline(case.name, case.on).alarm
        if alarm:
            message += f" Its {alarm.status} is still open."
        since = alarm.since if alarm else None
        self._outcomes[case] = Outcome(case.name, case.on, failure.status, message, since=since)
        try:
            history.record(self._run, self._outcomes[case], Evidence())
        except Error as error:
            _log.warning("the failure of %s on %s was not recorded: %s", case.name, case.on, error)
