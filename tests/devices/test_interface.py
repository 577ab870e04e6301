"""What holds on every kind of device."""

import contextlib

import pytest

from tvmdeploy import DeviceError, UsageError
from tvmdeploy.devices import Completed, Job, connect, keeper, link

AWKWARD = ["a b", "it's", '"q"', "$(echo no)", "`echo no`", "; echo no", "*", "é模型", "", "a\nb"]
AWKWARD += ["back\\slash", "-n", "!!", "~"]


@pytest.fixture
def job(on):
    with connect(on) as connection, Job(connection) as started:
        yield started


def test_streams_and_status_come_back_apart(job):
    completed = job.execute(["sh", "-c", "echo out; echo err >&2; exit 7"], 60)
    assert completed == Completed(7, "out\n", "err\n")
    assert job.execute(["sh", "-c", "kill -9 $$"], 60) == Completed(128 + 9, "", "")


def test_large_output_on_both_streams_arrives_whole(job):
    script = "head -c 3000000 /dev/zero >file; cat file >&2; cat file"
    completed = job.execute(["sh", "-c", script], 60)
    assert len(completed.stdout) == 3_000_000
    assert completed.stdout == completed.stderr


def test_arguments_stay_text(job):
    completed = job.execute(["printf", "<%s>", *AWKWARD], 60)
    assert completed.stdout == "".join(f"<{text}>" for text in AWKWARD)


def test_files_travel_both_ways(job, tmp_path):
    source = tmp_path / "it's $(a) é, b"
    for size in (0, 1_000_003):
        source.write_bytes((bytes(range(251)) * 4000)[:size])
        job.download(job.upload(source), tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == source.read_bytes()
    with pytest.raises(DeviceError, match="No such file"):
        job.download(f"{job.folder}/absent", tmp_path / "back")


def test_a_job_s_folder_goes_with_it(on):
    with connect(on) as connection:
        with contextlib.suppress(KeyboardInterrupt), Job(connection) as job:
            assert job.execute(["touch", f"{job.folder}/file"], 60).status == 0
            raise KeyboardInterrupt
        assert connection.run(f"test -e {job.folder}").status == 1


def test_a_timeout_ends_the_command_and_its_children(job):
    # The children hold a lock of their own for as long as any of them lives.
    job.require("make a file", ": >held")
    with pytest.raises(TimeoutError):
        job.execute(["sh", "-c", "exec 3<held; flock 0 <&3; sleep 1000 <&3 & wait"], 0.3)
    assert job.execute(["sh", "-c", "flock 0 <held"], 60).status == 0


def test_a_quiet_command_is_not_taken_for_a_silent_device(remote, monkeypatch):
    monkeypatch.setattr(keeper, "HEARTBEAT_S", 0.05)
    with connect(remote.on) as connection, Job(connection) as job:
        monkeypatch.setattr(link, "SILENCE_S", 2)
        assert job.execute(["sleep", "2.5"], 60).status == 0


@pytest.mark.parametrize("where", ["", "phone", "adb:", "local:1", "ADB", "ssh:board", None])
def test_unknown_places_are_refused(where):
    with pytest.raises(UsageError, match="adb:SERIAL"):
        connect(where)
