"""Seeded damage to every file that rtvm parses ends in a result or a clean refusal."""

import random

import numpy as np
import pytest

from tests.runner.packages import BIAS, add_bias, identity

ROUNDS = 120


def mutations(content, span=None):
    """Yields copies that are cut short, or changed within their first `span` bytes."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        damaged = bytearray(content)
        position = rng.randrange(span or len(content))
        match rng.randrange(5):
            case 0:
                del damaged[rng.randrange(len(content)) :]
            case 1:
                damaged[position] ^= 1 << rng.randrange(8)
            case 2:
                damaged[position : position + 4] = b"\xff" * 4
            case 3:
                del damaged[position : position + rng.randrange(1, 9)]
            case 4:
                damaged[position] = rng.choice(b'0123456789-[]{},"')
        yield bytes(damaged)


def check_outcomes(rtvm, results, expected):
    refusals = 0
    for result in results:
        if result.returncode == 0:
            (output,) = rtvm.outputs().values()
            assert np.array_equal(output, expected)
        else:
            rtvm.error_of(result)
            refusals += 1
    assert refusals > ROUNDS // 4


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(rtvm, tmp_path, save):
    x = np.random.default_rng(0).geometric(0.2, 300).astype(np.uint8)
    model, path = identity(x=("uint8", x.shape)).write(tmp_path / "model"), tmp_path / "x.npz"
    save(path, x=x)

    def results():
        for content in mutations(path.read_bytes()):
            path.write_bytes(content)
            yield rtvm.attempt(model, path)

    check_outcomes(rtvm, results(), x)


def test_manifest(rtvm, tmp_path):
    path = add_bias().write(tmp_path / "model") / "mod.json"

    def results():
        for content in mutations(path.read_bytes()):
            path.write_bytes(content)
            yield rtvm.attempt(path.parent, {"x": BIAS}, "--kernel-times")

    check_outcomes(rtvm, results(), 2 * BIAS)


def test_params_whose_checksum_matches(rtvm):
    files = add_bias()

    def results():
        # Only the headers, because a file with other weight values is valid.
        original = files.params
        for content in mutations(original, span=len(original) - BIAS.nbytes - 8):
            files.params = content
            files.update_checksums()
            yield rtvm.attempt(files, {"x": BIAS})

    check_outcomes(rtvm, results(), 2 * BIAS)


def test_tar(rtvm, tmp_path):
    path = add_bias().write_tar(tmp_path / "model.tar")

    def results():
        # The first three blocks are a pax header, its records and the header of mod.so.
        for content in mutations(path.read_bytes(), span=3 * 512):
            path.write_bytes(content)
            yield rtvm.attempt(path, {"x": BIAS})

    check_outcomes(rtvm, results(), 2 * BIAS)
