import base64
import traceback

import pytest

from tvmdeploy import InputError
from tvmdeploy.package.sealing import read_key

KEY = bytes(range(65, 97))


@pytest.mark.parametrize(
    "given",
    [
        KEY,
        bytearray(KEY),
        KEY.hex().encode(),
        f"0x{KEY.hex()}",
        f'"{KEY.hex()}"\n',
        f"\ufeff{KEY.hex()}",
        KEY.hex(":"),
        base64.b64encode(KEY).decode(),
    ],
)
def test_a_key_given_as_the_file_is_not_repeated(given):
    with pytest.raises(InputError, match="looks like a key") as caught:
        read_key(given)
    shown = "".join(traceback.format_exception(caught.value))
    assert (given if isinstance(given, str) else given.decode()).strip() not in shown


def test_a_missing_file_in_a_folder_named_by_a_digest_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read key file .*model\.key"):
        read_key(tmp_path / KEY.hex() / "model.key")
