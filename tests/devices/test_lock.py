import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.rig import PATIENCE_S, wait_until
from tvmdeploy import DeviceError
from tvmdeploy.devices import Job, connect

# Runs a program that holds a lock of its own on the file "held", for as long as it lives.
HOLDER = """
import sys
from tvmdeploy.devices import Job, connect, keeper
keeper.LEASE_S, keeper.HEARTBEAT_S = int(sys.argv[2]), 0.05
with connect(sys.argv[1]) as link, Job(link) as job:
    job.require("make a file", ": >held")
    print(job.folder, flush=True)
    job.execute(["sh", "-c", "exec 3<held; flock 0 <&3; : >started; sleep 1000 <&3"], 1000)
"""


@contextlib.contextmanager
def holder(on, lease_s):
    """Yields the holder's process, and a stream that ends when the holder's program has."""
    command = [sys.executable, "-c", HOLDER, on, str(lease_s)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            folder = process.stdout.readline().strip()
            with connect(on) as link:
                wait_until(lambda: link.run(f"test -e {folder}/started").status == 0)
                with link.start(f"exec <{folder}/held; echo open; flock 0") as program:
                    wait_until(lambda: program.poll(0.1) or program.stdout)
                    yield process, program
                assert link.run(f"test -e {folder}").status == 1
        finally:
            process.kill()


def take_lock(on, timeout_s=PATIENCE_S):
    with connect(on) as link, Job(link, lock_timeout_s=timeout_s):
        pass


def test_a_second_job_says_whom_it_waits_for(on, caplog):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with connect(on) as link, Job(link):
            second = pool.submit(take_lock, on)
            wait_until(lambda: f"in use by process {os.getpid()} of " in caplog.text)
            assert not second.done()
        second.result()


def test_a_killed_holder_frees_the_device_and_leaves_nothing(on):
    with holder(on, lease_s=1000) as (process, program):
        with pytest.raises(DeviceError, match=f"still in use by process {process.pid} "):
            take_lock(on, 0)
        process.kill()
        take_lock(on)
        assert program.wait(PATIENCE_S).status == 0


def test_a_holder_that_falls_silent_loses_the_device(remote):
    with holder(remote.on, lease_s=2) as (process, program):
        process.send_signal(signal.SIGSTOP)
        take_lock(remote.on)
        assert program.wait(PATIENCE_S).status == 0
        process.send_signal(signal.SIGCONT)
        assert "lost the connection" in process.communicate(timeout=PATIENCE_S)[1]


def test_the_lock_is_the_device_s_whatever_the_way_there(board):
    with connect("ssh://board") as link, Job(link), pytest.raises(DeviceError, match="in use"):
        take_lock("ssh://inner", 0)
