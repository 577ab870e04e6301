"""A signal ends a process wherever its exception lands."""

import signal
import threading
import time
import weakref

import pytest

from tests.rig import PATIENCE_S
from tvmdeploy import stopping
from tvmdeploy.cli import devices as devices_verb
from tvmdeploy.regression.night.processes import Task, run_queues

STALLED = "nothing ended the wait"


def stall():
    time.sleep(PATIENCE_S)
    print(STALLED, flush=True)


def in_a_bare_except(number):
    try:  # noqa: SIM105
        signal.raise_signal(number)
    except BaseException:
        pass
    stall()


def in_a_finalizer(number):
    weakref.finalize(set(), signal.raise_signal, number)
    stall()


def just_before_the_end(number):
    weakref.finalize(set(), signal.raise_signal, number)


def with_a_lock_held(number):
    lock = threading.Lock()
    try:
        lock.acquire()
        signal.raise_signal(number)
    finally:
        lock.acquire(timeout=PATIENCE_S)
        print(STALLED)


def with_a_lock_released(number):
    lock = threading.Lock()
    with lock:
        lock.release()
        signal.raise_signal(number)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize(
    "land",
    [in_a_bare_except, in_a_finalizer, just_before_the_end, with_a_lock_held, with_a_lock_released],
)
def test_a_command_ends(cli, monkeypatch, land, number):
    monkeypatch.setattr(stopping, "CLEANUP_S", 0 if land is with_a_lock_held else 2 * PATIENCE_S)
    monkeypatch.setattr(devices_verb, "execute", lambda _: land(number))
    before = signal.getsignal(number)
    outcome = cli("devices")
    assert (outcome.status, outcome.stdout) == (128 + number, "")
    assert outcome.stderr == ("Interrupted.\n" if number == signal.SIGINT else "")
    assert signal.getsignal(number) == before
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_nightly_task_ends(capfd):
    endings = []
    run_queues([[Task(lambda _: in_a_bare_except(signal.SIGTERM), print, endings.append)]])
    assert endings == ["ended with status 143"]
    assert STALLED not in capfd.readouterr().out


def test_a_clean_up_is_left_to_finish():
    finished = False
    with pytest.raises(SystemExit), stopping.stopped_by(signal.SIGTERM):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            try:
                raise OSError
            except OSError:
                time.sleep(0.25)
            finished = True
    assert finished


def test_a_background_job_ignores_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with stopping.stopped_by(signal.SIGINT):
            assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, previous)
