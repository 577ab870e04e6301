"""Sessions on packages whose sizes and loops a run decides."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tests import tiny_models
from tests.rig import PATIENCE_S, wait_until
from tvmdeploy import InputError, InterruptedRunError, Session, UsageError

ENDLESS = 2**62


def feeds(rows, trips=2, copies=1):
    x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    return {"x": x, "shift": np.ones((rows, 1), np.float32), "trips": trips, "copies": [copies, 1]}


def assert_right(outputs, given):
    expected = np.tile(given["x"] + given["trips"] * given["shift"], given["copies"])
    np.testing.assert_array_equal(outputs["y"], expected, strict=True)


@pytest.fixture
def session(open_package):
    with Session(open_package, threads=2, memory_limit=1 << 20) as opened:
        yield opened


@pytest.fixture(scope="module")
def open_package(tmp_path_factory):
    return tiny_models.compile_open_model(tmp_path_factory.mktemp("open"))


def test_one_session_takes_every_size(session):
    assert [each.shape for each in session.get_inputs()][:2] == [["n", 3], ["n", 1]]
    assert session.get_outputs()[0].shape == [None, None]
    for given in (feeds(5), feeds(64, copies=3), feeds(1, trips=0), feeds(7, copies=0)):
        assert_right(session.run(given), given)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (feeds(65), "'x'.*'n'"),
        ({"shift": np.ones((4, 1), np.float32)}, "(?=.*'x')(?=.*'shift').*'n'"),
        ({"x": np.ones(15, np.float32)}, "'x'"),
        ({"copies": [10**6, 1]}, "memory limit"),
    ],
)
def test_a_refused_size_leaves_the_session_usable(session, change, phrase):
    with pytest.raises(InputError, match=phrase):
        session.run(feeds(5) | change)
    assert_right(session.run(feeds(6)), feeds(6))


def test_kept_inputs_may_be_left_out(session):
    given = feeds(5)
    rest = {name: value for name, value in given.items() if name != "x"}
    with pytest.raises(InputError, match="lack"):
        session.run(rest)
    session.keep({"x": (x := given["x"].copy())})
    x[:] = -1
    assert_right(session.run(rest), given)
    session.run(given := given | {"x": x})
    assert_right(session.run(rest), given)


def test_a_seed_repeats_the_random_numbers(session, open_package):
    session.seed(7)
    first, second = (session.run(feeds(5))["noise"] for _ in range(2))
    assert not np.array_equal(first, second)
    with Session(open_package, seed=7) as other:
        np.testing.assert_array_equal(other.run(feeds(5))["noise"], first)
    with pytest.raises(UsageError, match="seed"):
        session.seed(-1)


def test_another_thread_ends_an_endless_loop(session):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, feeds(2, trips=ENDLESS))
        while not wait([running], 0.01).done:
            session.interrupt()
    assert isinstance(running.exception(), InterruptedRunError)
    assert_right(session.run(feeds(3)), feeds(3))


def test_ctrl_c_ends_an_endless_loop(session):
    main = threading.main_thread().ident
    timer = threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        session.run(feeds(2, trips=ENDLESS))
    assert_right(session.run(feeds(3)), feeds(3))


def test_ctrl_c_while_a_loop_is_starting(session, monkeypatch):
    submit = ThreadPoolExecutor.submit

    def interrupted(*arguments):
        wait_until(submit(*arguments).running)
        raise KeyboardInterrupt

    def rescue():
        rescued.set()
        session.interrupt()

    rescued, timer = threading.Event(), threading.Timer(PATIENCE_S, rescue)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ThreadPoolExecutor, "submit", interrupted)
        timer.start()
        session.run(feeds(2, trips=ENDLESS))
    timer.cancel()
    assert not rescued.is_set()
    assert_right(session.run(feeds(3)), feeds(3))
