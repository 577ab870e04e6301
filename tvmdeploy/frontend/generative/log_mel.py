"""The log-mel features that a speech encoder takes, as nodes in front of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative.editing import Dims, Editor

_RATE = 16000
_EXTRACTOR = "WhisperFeatureExtractor"
_DEFAULTS = {"feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
_LARGEST = {"feature_size": 1024, "n_fft": 4096, "hop_length": 4096, "chunk_length": 3600}
_FLOOR, _DECADES = 1e-10, 8  # the least power, and how far below the loudest one a feature may be
# Slaney's scale is linear up to a knee, and then has 27 mels for every factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


@dataclass(frozen=True)
class LogMel:
    bands: int
    window: int
    hop: int
    samples: int

    @classmethod
    def described(cls, config: Mapping[str, Any], file: Path) -> "LogMel":
        kind = config.get("feature_extractor_type", _EXTRACTOR)
        if not config or kind != _EXTRACTOR or config.get("sampling_rate", _RATE) != _RATE:
            raise InputError(
                f"{file} takes neither tokens nor the log-mel features of 16 kHz audio that "
                f"{_EXTRACTOR} computes, and other sources are not supported. If it takes those, "
                "put its preprocessor_config.json into the model's folder."
            )
        sizes = {key: config.get(key, default) for key, default in _DEFAULTS.items()}
        for key, size in sizes.items():
            if type(size) is not int or not 0 < size <= _LARGEST[key]:
                raise InputError(
                    f"the preprocessor_config.json of {file} has a {key} of {size!r}. "
                    "Download or export it again."
                )
        bands, window, hop, seconds = sizes.values()
        return cls(bands, window, hop, seconds * _RATE)

    @property
    def frames(self) -> int:
        return self.samples // self.hop

    def fits(self, dims: Dims) -> bool:
        pairs = zip(dims[1:], (self.bands, self.frames), strict=False)
        return len(dims) == 3 and all(isinstance(dim, str) or dim == n for dim, n in pairs)

    def add_to(self, model: Editor, samples: str) -> str:
        """[1, bands, frames]. Both products are convolutions, which `--quantize` leaves exact."""

        def number(value: float) -> np.ndarray:
            return np.array(value, np.float32)

        half, bins = self.window // 2, self.window // 2 + 1
        padded = model.add("Pad", samples, [half, half], mode="reflect")
        used = model.add("Slice", padded, [0], [(self.frames - 1) * self.hop + self.window])
        # With runs of samples as its channels, the transform is a dense product with few taps.
        run = math.gcd(self.window, self.hop)
        runs = model.add("Transpose", model.add("Reshape", used, [1, -1, run]), perm=[0, 2, 1])
        waves = self._waves().reshape(2 * bins, -1, run).transpose(0, 2, 1)
        parts = model.add("Conv", runs, waves, strides=[self.hop // run])
        real, imaginary = (model.add("Slice", parts, [at], [at + bins], [1]) for at in (0, bins))
        power = model.add(
            "Add", model.add("Mul", real, real), model.add("Mul", imaginary, imaginary)
        )
        mels = model.add(
            "Max", model.add("Conv", power, self._filters()[..., None]), number(_FLOOR)
        )
        decades = model.add("Mul", model.add("Log", mels), number(1 / math.log(10)))
        least = model.add("Sub", model.add("ReduceMax", decades), number(_DECADES))
        return model.add(
            "Add", model.add("Mul", model.add("Max", decades, least), number(0.25)), number(1)
        )

    def _waves(self) -> np.ndarray:
        """The cosines and then the sines, under a periodic Hann window."""
        turn = 2 * np.pi * np.arange(self.window) / self.window
        angles = np.arange(self.window // 2 + 1)[:, None] * turn
        waves = np.concatenate([np.cos(angles), np.sin(angles)]) * np.sin(turn / 2) ** 2
        return waves.astype(np.float32)

    def _filters(self) -> np.ndarray:
        """Triangles of equal area, evenly spaced in mels."""
        top = _KNEE_MELS + math.log(_RATE / 2 / _KNEE_HZ) / _LOG_STEP
        mels = np.linspace(0, top, self.bands + 2)
        above_knee = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)[:, None]
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.linspace(0, _RATE / 2, self.window // 2 + 1)
        slopes = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
        return (np.maximum(slopes, 0) * 2 / (high - low)).astype(np.float32)
