import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmdeploy import InputError
from tvmdeploy.execution.npz import read_npz, write_npz

VALUES = np.arange(40, dtype=np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("npz")


def test_any_name_survives_and_numpy_reads_the_file(folder):
    names = ["file", "allow_pickle", "/a/b:0", "é 模型", "x.npy"]
    write_npz(folder / "names", {name: np.array(index) for index, name in enumerate(names)})
    with np.load(folder / "names") as loaded:
        for arrays in (loaded, read_npz(folder / "names")):
            assert [(name, arrays[name].item()) for name in arrays] == list(
                zip(names, range(len(names)), strict=True)
            )


@given(st.sampled_from([np.savez, np.savez_compressed]), st.data())
def test_a_changed_byte_is_refused_or_harmless(folder, save, data):
    path = folder / "changed.npz"
    save(path, x=VALUES)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        for array in read_npz(path).values():
            np.testing.assert_array_equal(array, VALUES)


def test_pickled_objects_are_not_loaded(folder):
    np.savez(folder / "objects.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="not an npz file of numbers"):
        read_npz(folder / "objects.npz")
