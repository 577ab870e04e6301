"""The accuracy that lower precision costs, against the float32 model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmdeploy.verification.comparison import compare, finite_rms, rms_error
from tvmdeploy.verification.model import Arrays, ReferenceModel
from tvmdeploy.verification.movement import Injection
from tvmdeploy.verification.pieces import pieces
from tvmdeploy.verification.quantized import Grid, grid_of
from tvmdeploy.verification.references import Reference
from tvmdeploy.verification.replay import Replay
from tvmdeploy.verification.tolerance import Tolerance
from tvmdeploy.verification.traces import Trace

# What ONNX Runtime's quantizer appends to the names of the float model's tensors.
_SUFFIX = re.compile(r"_(quantized|(Dequantize|Quantize)Linear_(Input|Output)(_\d+)?)$")


@dataclass(frozen=True)
class Loss:
    """One output. A figure that has no meaning for it is None."""

    name: str
    rms_error: float | None = None
    sqnr_db: float | None = None  # infinite if there is no error
    cosine: float | None = None
    top_1: float | None = None
    top_k: float | None = None
    equal: float | None = None  # the share of equal elements, for integers and booleans
    overflowed: int = 0  # elements that are finite only in the float32 model

    def complaint(self, min_sqnr: float) -> str:
        if self.overflowed:
            return (
                f"Output {self.name!r} has {self.overflowed} values that are NaN or infinite, "
                "and finite in float32."
            )
        if self.sqnr_db is not None and self.sqnr_db < min_sqnr:
            return (
                f"Output {self.name!r} has an SQNR of {self.sqnr_db:.1f} dB against float32, "
                f"which is below {min_sqnr:g} dB."
            )
        return ""


@dataclass(frozen=True)
class NodeLoss:
    """A tensor of the float32 model, which `node` computes and `kernel` writes."""

    node: str
    tensor: str
    kernel: str
    dtype: str  # as it is stored
    sqnr_db: float | None
    own_sqnr_db: float | None  # against float32 arithmetic on the kernel's own inputs
    output_sqnr_db: float | None  # of the worst output, if this were the model's only error


def as_document(loss: Loss | NodeLoss) -> dict[str, Any]:
    """JSON has no infinity."""
    fields = vars(loss).items()
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields}


def output_losses(actual: Arrays, exact: Arrays) -> tuple[Loss, ...]:
    return tuple(_loss(name, actual[name], exact[name]) for name in exact)


def _loss(name: str, actual: np.ndarray, exact: np.ndarray) -> Loss:
    if actual.shape != exact.shape or not exact.size:
        return Loss(name)
    if exact.dtype.kind != "f":
        return Loss(name, equal=float((actual == exact).mean()))
    found = compare(name, actual, exact, Tolerance(0, 0))
    return Loss(
        name,
        rms_error(actual, exact),
        _sqnr(actual, exact),
        found.cosine,
        found.top_1,
        found.top_k,
        overflowed=_overflowed(actual, exact),
    )


def _overflowed(actual: np.ndarray, exact: np.ndarray) -> int:
    return sum(int((np.isfinite(b) & ~np.isfinite(a)).sum()) for a, b in pieces(actual, exact))


def _sqnr(actual: np.ndarray, exact: np.ndarray) -> float | None:
    if actual.shape != exact.shape or not (signal := finite_rms(exact)):
        return None
    if _overflowed(actual, exact):
        return -math.inf
    noise = rms_error(actual, exact)
    return 20 * (math.log10(signal) - math.log10(noise)) if noise else math.inf


def node_losses(
    traces: Sequence[Trace], compiled: ReferenceModel, original: Reference, inputs: Arrays
) -> tuple[NodeLoss, ...]:
    """In execution order. `compiled` is the model that names the traced tensors."""
    makers = {name: node.name or name for node in original.model.nodes for name in node.output}
    grids, aliases = _grids(compiled)
    absorbed = _absorbed_activations(compiled, original.model)
    found: dict[str, tuple[Trace, np.ndarray]] = {}
    for each in traces:
        names = (*aliases.get(each.tensor, ()), each.tensor, _SUFFIX.sub("", each.tensor))
        name = next((name for name in names if name in makers), None)
        if name is not None and each.tensor in grids:
            # It replaces a float of that name, which may lack a ReLU that the grid stands in for.
            found[absorbed.get(name, name)] = each, grids[each.tensor].real(each.value)
        elif name is not None and each.value.dtype.kind == "f":
            found.setdefault(name, (each, each.value))
    values = {name: value for name, (_, value) in found.items()}
    replay = Replay(original, inputs, values)
    fitting = {n: value for n, value in values.items() if value.shape == replay.unforced[n].shape}
    effects = _effects(original, inputs, fitting, replay.expected)
    return tuple(
        NodeLoss(
            makers[name],
            name,
            each.kernel.name,
            each.value.dtype.name,
            _sqnr(value, replay.unforced[name]),
            _sqnr(value, replay.expected[name]),
            effects.get(name),
        )
        for name, (each, value) in sorted(found.items(), key=lambda item: item[1][0].kernel.step)
    )


def _effects(
    original: Reference, inputs: Arrays, actual: Arrays, expected: Arrays
) -> dict[str, float]:
    """The outputs' SQNR when the float32 model gets just one tensor's own error.

    A tensor's SQNR alone misleads: one huge channel keeps it high while the others are lost.
    """
    errors = {}
    for name, value in actual.items():
        if value.shape == (wanted := expected[name]).shape and wanted.dtype.kind == "f":
            with np.errstate(all="ignore"):
                errors[name] = np.where(np.isfinite(wanted), value - wanted, 0).astype(wanted.dtype)
    injection = Injection(original, inputs, errors)
    exact, effects = injection.run() or {}, {}
    for name, error in errors.items():
        if not np.isfinite(error).all():
            effects[name] = -math.inf
            continue
        if (outputs := injection.run(name) if error.any() else exact) is None:
            continue
        ratios = (_sqnr(outputs[n], each) for n, each in exact.items() if each.dtype.kind == "f")
        if known := [ratio for ratio in ratios if ratio is not None]:
            effects[name] = min(known)
    return effects


def _absorbed_activations(compiled: ReferenceModel, original: ReferenceModel) -> dict[str, str]:
    """The result of each ReLU or Clip that a grid's ends stand in for, by its input."""
    kept = {_SUFFIX.sub("", name) for node in compiled.nodes for name in node.output}
    return {
        node.input[0]: node.output[0]
        for node in original.nodes
        if node.op_type in ("Relu", "Clip") and node.output[0] not in kept
    }


def _grids(model: ReferenceModel) -> tuple[dict[str, Grid], dict[str, list[str]]]:
    """For each quantized tensor, its grid and the floats that it stands for, the last first."""
    grids: dict[str, Grid] = {}
    aliases: dict[str, list[str]] = {}
    for node in model.nodes:
        if grid := grid_of(node, model.weights):
            ends = node.input[0], node.output[0]
            real, integers = ends[::-1] if node.op_type == "DequantizeLinear" else ends
            grids.setdefault(integers, grid)
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                aliases.setdefault(integers, []).insert(0, real)
    return grids, aliases
