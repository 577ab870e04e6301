"""How far a right result may be from the reference. Every such number is chosen here."""

import math
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from tvmdeploy.errors import UsageError
from tvmdeploy.package import Package
from tvmdeploy.verification.pieces import finite_pieces

# A few huge values, such as those of a mask, must not hide errors in the others.
_MOST_MEDIANS = 100
# They may be most of a tensor, so a large scale is bounded by the first percentile too.
_LARGE_SCALE, _MOST_PERCENTILES = 100.0, 1e4
_SCALE_SAMPLE = 1 << 16
_FLOAT32_EPSILON = 2**-23


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `atol + share * scale_of(tensor) + rtol * abs(its reference)`."""

    rtol: float
    share: float
    atol: float = 0.0

    def absolute(self, reference: np.ndarray) -> float:
        return self.atol + self.share * scale_of(reference)

    def overridden(self, rtol: float | None, atol: float | None) -> "Tolerance":
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
                raise UsageError(f"{name} is {value!r}. Give a finite number, from 0.")
        chosen = self if rtol is None else replace(self, rtol=rtol)
        return chosen if atol is None else replace(chosen, share=0.0, atol=atol)


@dataclass(frozen=True)
class Precision:
    name: str
    output: Tolerance  # after the whole model
    kernel: Tolerance  # after one kernel that has the same inputs as the reference
    epsilon: float
    # A bound on a kernel's relative RMS error, which sees a small fault that is spread wide.
    kernel_rms: float = math.inf

    @property
    def tiny(self) -> float:
        """A device may take anything smaller for zero."""
        return float(np.finfo(np.float16 if self.name == "float16" else np.float32).tiny)

    @property
    def jitter(self) -> float:
        """The share by which a right runtime's function, or term of a sum, may be off."""
        return max(self.epsilon, 8 * _FLOAT32_EPSILON)

    @property
    def product_jitter(self) -> float:
        """Likewise for convolutions and matrix products, whose fast algorithms round more."""
        if self.name == "float16":
            # ARM adds up to 64 products in float16, and rounds the growing sum at each of them.
            return 4 * self.epsilon
        return max(self.epsilon, 128 * _FLOAT32_EPSILON)


# The most precise comes first.
PRECISIONS = (
    Precision("float32", Tolerance(1e-3, 1e-4), Tolerance(1e-4, 5e-5), 2**-23),
    Precision("float16", Tolerance(1e-2, 5e-3), Tolerance(4e-3, 2e-3), 2**-10),
    Precision("bfloat16", Tolerance(5e-2, 4e-2), Tolerance(3e-2, 1.5e-2), 2**-7),
)
# Where only the weights are rounded, once each, and the arithmetic is float32.
BFLOAT16_WEIGHTS = replace(PRECISIONS[2], kernel_rms=2**-7)
# Runtimes approximate functions such as the sigmoid to an absolute error, however small the result.
SATURATION_ATOL = 1e-6
# An operator that rounds inside itself may give the result for a scale that is off by this share.
RESULT_SCALE_RTOL = 1e-3
# An element may be off by this many times the most that the reference moves under that jitter.
MOVEMENT_MARGIN = 4
# With 8-bit activations, a logit may be off by this share of the logits' standard deviation.
ROUNDED_LOGITS_SHARE = 0.5
# The least signal-to-noise ratio against float32, in dB: errors of 32% and 10% of the signal.
MIN_SQNR_QUANTIZED, MIN_SQNR_HALF = 10.0, 20.0
# Its counterpart for a model that generates, in nats for a token.
MAX_KL_DIVERGENCE = 1.0


def precision_of(dtypes: set[str]) -> Precision:
    """That of the coarsest type in a computation."""
    return next((each for each in reversed(PRECISIONS) if each.name in dtypes), PRECISIONS[0])


def reduced_dtypes(package: Package) -> set[str]:
    """The short float types that the package may use where its model does not."""
    options = package.manifest.precision
    mixed = {"float16"} if options.get("mixed_precision") else set()
    return mixed | {str(options.get("weight_dtype"))} & {"float16", "bfloat16"}


def scale_of(tensor: np.ndarray) -> float:
    """The magnitude that rounding errors in `tensor` are proportional to."""
    stride = int(np.count_nonzero(tensor)) // _SCALE_SAMPLE | 1
    largest, samples = 0.0, []
    for (piece,) in finite_pieces(tensor):
        if (sizes := np.abs(piece[piece != 0])).size:
            largest = max(largest, float(sizes.max()))
            samples.append(sizes[::stride].copy())
    if not samples:
        return 0.0
    low, median = map(float, np.quantile(np.concatenate(samples), [0.01, 0.5]))
    return min(largest, _MOST_MEDIANS * median, max(_MOST_PERCENTILES * low, _LARGE_SCALE))
