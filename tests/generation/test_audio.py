import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tvmdeploy import InputError
from tvmdeploy.generation.audio import RATE, is_silent, read_audio, windows


def tone(hertz, rate, seconds=2):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def assert_is_the_tone(samples, tolerance):
    wanted, inner = tone(440, RATE), slice(2000, 30_000)
    assert samples.dtype == np.float32
    assert np.abs(samples[inner] - wanted[inner]).max() < tolerance


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "tolerance"),
    [
        ("a.wav", 16_000, 1, "PCM_16", 1e-4),
        ("a.wav", 8_000, 1, "PCM_U8", 2e-2),
        ("a.wav", 44_100, 2, "FLOAT", 1e-4),
        ("a.flac", 96_000, 6, "PCM_24", 1e-4),
        ("a.aiff", 22_051, 1, "PCM_16", 1e-4),
        ("a.ogg", 48_000, 2, "VORBIS", 5e-2),
        ("a.mp3", 44_100, 2, "MPEG_LAYER_III", 5e-2),
    ],
)
def test_any_usual_file_gives_the_same_sound(tmp_path, name, rate, channels, subtype, tolerance):
    soundfile.write(tmp_path / name, np.tile(tone(440, rate)[:, None], channels), rate, subtype)
    samples = read_audio(tmp_path / name)
    assert samples.size == 2 * RATE
    assert_is_the_tone(samples, tolerance)


def test_what_is_too_high_for_16_khz_is_removed_and_not_folded_down(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 48_000) + tone(9000, 48_000), 48_000, "FLOAT")
    assert_is_the_tone(read_audio(tmp_path / "a.wav"), 1e-4)


def test_a_pipe_is_read(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(440, RATE), RATE)
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[(tmp_path / "a.flac").read_bytes()])
    writer.start()
    assert_is_the_tone(read_audio(pipe), 1e-4)
    writer.join()


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_ffmpeg_reads_other_formats(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile(tone(440, 44_100)[:, None], 2), 44_100)
    subprocess.run(["ffmpeg", "-v", "error", "-i", "a.wav", "a.m4a"], cwd=tmp_path, check=True)
    assert_is_the_tone(read_audio(tmp_path / "a.m4a"), 5e-2)


@pytest.mark.parametrize(
    ("content", "phrase"), [(None, "No such file"), (b"", "is empty"), (b"words" * 99, "as audio")]
)
def test_a_bad_file_is_explained(tmp_path, content, phrase):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=phrase):
        read_audio(tmp_path / "a.wav")


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 500), st.integers(1, 100), st.integers(1, 9))
def test_windows_hold_every_sample_once_however_the_file_is_read(length, size, blocks):
    samples = np.random.default_rng(length).random(length, np.float32)
    found = list(windows(np.array_split(samples, blocks), size))
    assert all(0 < window.size <= size for window in found)
    assert np.array_equal(np.concatenate([samples[:0], *found]), samples)
    assert [each.size for each in found] == [each.size for each in windows([samples], size)]
    assert len(found) == 1 or not 0 < length <= size


def test_a_cut_falls_in_a_pause_and_not_in_a_consonant():
    samples = tone(200, RATE, 40).astype(np.float32)
    samples[int(23.0 * RATE) : int(23.5 * RATE)] *= 0.05
    samples[int(28.0 * RATE) : int(28.06 * RATE)] = 0
    first, _ = windows([samples], 30 * RATE)
    assert 23.1 < first.size / RATE < 23.4


def test_a_rooms_noise_is_silence_but_a_faint_word_in_it_is_not():
    noise = np.random.default_rng(0).normal(0.1, 5e-4, 30 * RATE)
    assert is_silent(np.zeros(99)) and is_silent(noise)
    assert not is_silent(noise * 100)
    noise[RATE : RATE + 3200] += tone(200, RATE, 0.2) / 100
    assert not is_silent(noise)
