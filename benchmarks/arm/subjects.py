"""A model in one precision, and how each side gets to run it."""

import argparse
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.cases import Case, find_case, with_fixed_shapes
from benchmarks.peers import conversion
from benchmarks.peers.runtimes import LITERT, MNN
from benchmarks.peers.worker import SideError

FLOAT32, INT8, FLOAT16 = "float32", "int8", "float16"
# The most that a side's outputs may be from the float32 model's, as a relative RMS error.
_TOLERANCES = {FLOAT32: 0.01, FLOAT16: 0.05, INT8: 0.2}
# MiniLM in int8 is a fifth off on every runtime.
_DYNAMIC_TOLERANCE = 0.4
# Signed and unsigned int8 operators, as by default, and float16 throughout.
_XNNPACK_FLOAT16 = 0x1 | 0x2 | 0x4
# With it, MNN quantizes activations as it runs, for weights in int8. It ignores the word "low".
_MNN_LOW_MEMORY = 2


@dataclass(frozen=True)
class Job:
    """What a peer loads, and its settings."""

    file: Path
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Subject:
    """`original` is the float32 model. `cache` holds the peers' conversions."""

    case: Case
    original: Case
    precision: str
    cache: Path

    @property
    def tolerance(self) -> float:
        return _DYNAMIC_TOLERANCE if self.is_dynamic else _TOLERANCES[self.precision]

    @property
    def is_dynamic(self) -> bool:
        """Whether activations are quantized at run time, by scales that depend on the sums."""
        return self.case.name in models.DYNAMIC_MODELS

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        """The RMS difference from the float32 model's outputs, over their RMS."""
        expected = list(self.original.expected.values())
        if [each.shape for each in outputs] != [each.shape for each in expected]:
            return math.inf
        found, wanted = (
            np.concatenate([each.ravel() for each in side], dtype=np.float64)
            for side in (outputs, expected)
        )
        error = float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) or 1))
        return math.inf if math.isnan(error) else error

    def job(self, peer: str) -> Job:
        """Converts the model if need be. MNN quantizes the float32 model itself."""
        if peer == LITERT:
            return self._litert_job()
        return self._mnn_job() if peer == MNN else Job(self._fixed.model)

    @functools.cached_property
    def _fixed(self) -> Case:
        return with_fixed_shapes(self.case)

    def _litert_job(self) -> Job:
        if self.precision == INT8 and not self.case.tflite:
            raise SideError("cannot convert: onnx2tf makes no int8 products of such a model")
        extra = {"xnnpack_flags": _XNNPACK_FLOAT16} if self.precision == FLOAT16 else {}
        return Job(conversion.litert_model(self._fixed, self.cache), extra)

    def _mnn_job(self) -> Job:
        name, tflite = self.original.name, self.original.tflite
        if self.is_dynamic:
            model = with_fixed_shapes(self.original).model
            file = conversion.mnn_model(name, model, self.cache, "--weightQuantBits", "8")
            return Job(file, {"settings": {"memory": _MNN_LOW_MEMORY}})
        # "low" makes float16 of whatever is not in int8.
        settings = {} if self.precision == FLOAT32 else {"precision": "low"}
        if tflite:
            file = conversion.mnn_model(name, tflite, self.cache)
            if self.precision == INT8:
                file = conversion.mnn_int8_model(name, file, self.cache)
            return Job(file, {"settings": settings, "layout": "NHWC"})
        if self.precision == INT8:
            raise SideError("cannot convert: its quantizer is set up only for the Keras models")
        return Job(
            conversion.mnn_model(name, self._fixed.model, self.cache), {"settings": settings}
        )


def find_subject(model: str, half: bool, options: argparse.Namespace) -> Subject:
    case, cache = find_case(model, options), options.model_folder or models.default_folder()
    if model in models.ORIGINALS:
        return Subject(case, find_case(models.ORIGINALS[model], options), INT8, cache)
    return Subject(case, case, FLOAT16 if half else FLOAT32, cache)
