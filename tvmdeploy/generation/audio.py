"""Audio files as a speech model takes them: mono, 16 kHz, in windows that end between words."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import soxr

from tvmdeploy.errors import InputError, MissingDependencyError
from tvmdeploy.files import StrPath
from tvmdeploy.generation.terminal import harmless

RATE = 16_000

_BLOCK_FRAMES = 1 << 16
# Longer than the closure of a consonant, so that the quietest such stretch lies between words.
_PAUSE_SAMPLES = RATE * 3 // 10
# -70 dB of full scale: digital silence, or its dither.
_SILENT_PEAK = 3e-4
# A room's noise stays below -46 dB, and within 6 dB of itself. Speech, however faint, swings more.
_NOISE_LEVEL, _NOISE_SWING = 5e-3, 2.0
_SYLLABLE_SAMPLES = RATE // 10


def read_audio(path: StrPath) -> np.ndarray:
    """All of a file, as float32 samples."""
    return np.concatenate([np.zeros(0, np.float32), *audio_blocks(path)])


def audio_blocks(path: StrPath) -> Iterator[np.ndarray]:
    """A file's samples in pieces, so that its length does not matter."""
    try:
        import soundfile
    except OSError as error:
        raise MissingDependencyError(
            f"cannot load libsndfile, which reads audio ({error}). Install it: libsndfile1."
        ) from error

    class Sound(soundfile.SoundFile):
        def seekable(self) -> bool:
            # Otherwise soundfile seeks after each read, and an MP3 decoder then loses its frames.
            return False

    try:
        with Path(path).open("rb") as opened, _seekable(opened) as file:
            if not file.read(1):
                raise InputError(f"the audio file {path} is empty. Name a recording.")
            file.seek(0)
            try:
                sound = Sound(file)
            except soundfile.LibsndfileError as error:
                yield from _through_ffmpeg(path, file, error.error_string)
                return
            with sound:
                yield from _resampled(_mono_blocks(sound), sound.samplerate)
    except OSError as error:
        raise InputError(
            f"cannot read the audio file {path}: {error.strerror}. Check the path."
        ) from error
    except soundfile.LibsndfileError as error:
        raise _unreadable(path, error.error_string, "It may be damaged or cut short.") from error


def windows(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Every sample once, in pieces of at most `size`. Each cut is at a pause in the last third."""
    # A scrap of a window at the end would have too little context, and invite made-up words.
    shortest = size // 10
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while held.size > size + shortest:
            cut = _quietest(held, size * 2 // 3, size)
            yield held[:cut]
            held = held[cut:]
    if held.size > size:
        cut = _quietest(held, size * 2 // 3, held.size - shortest)
        yield held[:cut]
        held = held[cut:]
    if held.size:
        yield held


def is_silent(samples: np.ndarray) -> bool:
    """Whether there is nothing but faint, steady noise, for which models make up words."""
    parts = np.array_split(samples, max(samples.size // _SYLLABLE_SAMPLES, 1))
    levels = [part.std() for part in parts]
    is_noise = max(levels) < min(_NOISE_LEVEL, _NOISE_SWING * np.quantile(levels, 0.1))
    return bool(is_noise or np.ptp(samples) < 2 * _SILENT_PEAK)


def _quietest(samples: np.ndarray, low: int, high: int) -> int:
    """The middle of the quietest stretch between two positions. Of equal ones, the last."""
    part = samples[low:high].astype(np.float64)
    width = min(_PAUSE_SAMPLES, part.size // 2)
    if not width:
        return high
    sums = np.cumsum((part - part.mean()) ** 2)
    energies = sums[width:] - sums[:-width]
    return high - int(np.argmin(energies[::-1])) - (width + 1) // 2


def _mono_blocks(sound: Any) -> Iterator[np.ndarray]:
    # Until nothing comes: the length in a header is a guess for MP3, and wrong if it was streamed.
    while (block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)).size:
        yield block.mean(axis=1)


def _resampled(blocks: Iterator[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    if rate == RATE:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, RATE, 1, "float32", "HQ")
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _seekable(file: IO[bytes]) -> IO[bytes]:
    """Decoders jump about in a file, so what comes from a pipe is copied to one."""
    if file.seekable():
        return file
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _through_ffmpeg(path: StrPath, file: IO[bytes], problem: str) -> Iterator[np.ndarray]:
    """For what libsndfile lacks, such as AAC and the sound of a video."""
    if not (program := shutil.which("ffmpeg")):
        remedy = "Give WAV, FLAC, MP3, Ogg or AIFF, or install ffmpeg for M4A and others."
        raise _unreadable(path, problem, remedy)
    # A playlist could otherwise name addresses to fetch.
    source = ["-protocol_whitelist", "file", "-i", "file:/dev/stdin"]
    result = ["-vn", "-ac", "1", "-rematrix_maxval", "1", "-ar", str(RATE), "-f", "f32le", "-"]
    command = [program, "-nostdin", "-loglevel", "error", *source, *result]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        while data := process.stdout.read(4 * _BLOCK_FRAMES):
            yield np.frombuffer(data, "<f4", len(data) // 4)
        if process.wait():
            log.seek(0)
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            reason = harmless(said.rpartition(": ")[2]) or problem
            raise _unreadable(path, reason, "Name a file that holds sound.")


def _unreadable(path: StrPath, problem: str, remedy: str) -> InputError:
    return InputError(f"cannot read {path} as audio: {problem.rstrip('.')}. {remedy}")
