import os
import stat

import pytest

from tvmdeploy import InputError
from tvmdeploy.files import atomic_write, check_writable, draft_of


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_permissions_follow_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_write(tmp_path / "out") as file:
        file.write(b"new")
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


def test_a_pipe_is_written_into_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with atomic_write(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new"
    assert stat.S_ISFIFO(pipe.stat().st_mode)


@pytest.mark.parametrize(
    ("name", "phrase"), [(".", "is a folder"), ("absent/out", "no folder"), ("x" * 300, "too long")]
)
def test_unwritable_paths_are_refused_early(tmp_path, name, phrase):
    with pytest.raises(InputError, match=phrase):
        check_writable(tmp_path / name)


def test_checking_creates_nothing(tmp_path):
    check_writable(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_error_about_a_draft_names_the_file_and_keeps_its_class(tmp_path):
    class SpecialError(InputError):
        pass

    with (
        pytest.raises(SpecialError, match=r"net\.tar is bad"),
        draft_of(tmp_path / "net.tar") as draft,
    ):
        draft.touch()
        raise SpecialError(f"{draft} is bad")
    assert not list(tmp_path.iterdir())
