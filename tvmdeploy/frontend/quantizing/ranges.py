"""The smallest and largest values that tensors take on the samples."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnxruntime

from tvmdeploy.errors import Error, InputError
from tvmdeploy.frontend.quantizing.draft import Draft
from tvmdeploy.frontend.quantizing.samples import Samples

Range = tuple[np.ndarray, np.ndarray]

# Larger weights are fed like inputs, which avoids copies and protobuf's limit of 2 GB.
_MOST_INLINE_BYTES = 1 << 16


def measure_ranges(
    draft: Draft, samples: Samples, whole: Collection[str], by_channel: Collection[str]
) -> tuple[dict[str, Range], dict[str, np.ndarray]]:
    """The ranges, to which NaN spreads, and the mean squares of `by_channel`.

    For `by_channel`, both are vectors along the last axis.
    """
    names = list(dict.fromkeys([*whole, *by_channel]))
    ranges: dict[str, Range] = {}
    squares = {name: np.zeros(()) for name in by_channel}
    has_signal = False
    for tensors in _runs(draft, samples, [name for name in names if name not in draft.inputs]):
        has_signal = has_signal or any(tensors[name].any() for name in draft.inputs)
        for name in names:
            array = tensors[name]
            axes = tuple(range(array.ndim - 1)) if name in by_channel else None
            low, high = ranges.get(name, (np.float32(0), np.float32(0)))
            lowest, highest = array.min(axes, initial=0), array.max(axes, initial=0)
            ranges[name] = np.minimum(low, lowest), np.maximum(high, highest)
            if name in squares and array.size:
                squares[name] = squares[name] + np.square(array, dtype=float).mean(axes)
    if not has_signal:
        raise InputError("every calibration sample is all zeros. Give typical inputs of the model.")
    return ranges, {name: total / len(samples) for name, total in squares.items()}


def _runs(draft: Draft, samples: Samples, names: Sequence[str]) -> Iterator[dict[str, np.ndarray]]:
    if not names:
        yield from samples
        return
    fed = {
        name: np.ascontiguousarray(array)
        for name, array in draft.weights().items()
        if array.nbytes > _MOST_INLINE_BYTES and array.dtype.isbuiltin == 1
    }
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    failure = "load {}, which calibration needs: {}. Compile it without --quantize."
    try:
        content = draft.model(names, list(fed)).SerializeToString()
        session = onnxruntime.InferenceSession(
            content, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        for number, sample in enumerate(samples):
            failure = f"run {{}} on calibration sample {number}: {{}}. Give inputs that it accepts."
            yield sample | dict(zip(names, session.run(None, sample | fed), strict=True))
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(f"ONNX Runtime cannot {failure.format(draft.origin, reason)}") from error
