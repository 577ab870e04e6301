"""What holds on every kind of device."""

import pytest

from tvmdeploy import UsageError
from tvmdeploy.devices import Completed, find_device

AWKWARD = ["a b", "it's", '"q"', "$(echo no)", "`echo no`", "; echo no", "*", "é模型", "", "a\nb"]


def test_streams_and_status_come_back_apart(on):
    with find_device(on) as device:
        completed = device.execute(["sh", "-c", "echo out; echo err >&2; exit 7"], 60)
    assert completed == Completed(7, "out\n", "err\n")


def test_a_signal_shows_in_the_status(on):
    with find_device(on) as device:
        assert device.execute(["sh", "-c", "kill -9 $$"], 60).status == 128 + 9


def test_arguments_stay_text(on):
    with find_device(on) as device:
        completed = device.execute(["printf", "<%s>", *AWKWARD], 60)
    assert completed.stdout == "".join(f"<{text}>" for text in AWKWARD)


@pytest.mark.parametrize("size", [0, 1_000_003])
def test_files_travel_both_ways(on, tmp_path, size):
    source = tmp_path / "it's $(a) é, b"
    source.write_bytes((bytes(range(251)) * 4000)[:size])
    with find_device(on) as device:
        device.download(device.upload(source), tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == source.read_bytes()


def test_each_run_has_a_folder_that_goes_with_it(on):
    with find_device(on) as outer:
        with pytest.raises(KeyboardInterrupt), find_device(on) as inner:
            assert outer.execute(["touch", f"{inner.folder}/file"], 60).status == 0
            raise KeyboardInterrupt
        assert outer.execute(["test", "-e", inner.folder], 60).status == 1
        assert outer.execute(["test", "-d", outer.folder], 60).status == 0


def test_a_command_that_never_ends_times_out(on):
    with find_device(on) as device, pytest.raises(TimeoutError):
        device.execute(["sleep", "1000"], 0.3)


@pytest.mark.parametrize("where", ["", "phone", "adb:", "local:1", "ADB"])
def test_unknown_places_are_refused(where):
    with pytest.raises(UsageError, match="adb:SERIAL"):
        find_device(where)
