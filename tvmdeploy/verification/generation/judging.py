"""Repeats the reference's trials with a package, and compares the logits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmdeploy.execution.generation import RunnerGenerator
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_order import all_nodes
from tvmdeploy.package import Package
from tvmdeploy.package.generation import LOGITS, SOURCE, TOKENS
from tvmdeploy.verification.cases import Case
from tvmdeploy.verification.comparison import compare
from tvmdeploy.verification.generation.trials import Trial
from tvmdeploy.verification.quantized import is_quantized
from tvmdeploy.verification.tolerance import (
    MOVEMENT_MARGIN,
    ROUNDED_LOGITS_SHARE,
    Tolerance,
    precision_of,
    reduced_dtypes,
)

INT8 = "int8"


def precision_name(model: GenerativeModel, package: Package) -> str:
    """The coarsest type that the package or its model computes in."""
    graphs = [source.proto.graph for source in (model.decoder, model.encoder) if source]
    nodes = list(all_nodes(node for graph in graphs for node in graph.node))
    levels = (a.i for node in nodes for a in node.attribute if a.name == "accuracy_level")
    if is_quantized(nodes) or 4 in levels:
        return INT8
    dtypes = {dtype_name(tensor.data_type) for graph in graphs for tensor in graph.initializer}
    dtypes.update(spec.dtype for spec in package.manifest.state)
    return precision_of(dtypes | reduced_dtypes(package)).name


def judge_trials(
    trials: Sequence[Trial],
    generator: RunnerGenerator,
    precision: str,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[Case]:
    """Without `rtol` and `atol`, logits may differ as far as rounding moves the reference's."""
    cases = []
    for trial in trials:
        actual = comparable(_repeat(trial, generator), precision)
        expected = comparable(trial.logits, precision)
        allowed = logit_tolerance(expected, precision).overridden(rtol, atol)
        found, note = compare(LOGITS, actual, expected, allowed), ""
        if not found.matches and rtol is None and atol is None:
            widened = allowed.atol + MOVEMENT_MARGIN * _movement(trial, precision)
            found = compare(LOGITS, actual, expected, replace(allowed, atol=widened))
        if len(wrong := found.indices()):
            kept, tokens = trial.turns[wrong[0][0]]
            note = f"The first is after {len(tokens)} new token(s), with {kept} in the cache."
        inputs = {TOKENS: np.array(trial.turns[0][1])}
        inputs |= {} if trial.source is None else {SOURCE: trial.source}
        cases.append(Case(trial.name, inputs, (found,), found.matches, note=note))
    return cases


def comparable(logits: np.ndarray, precision: str) -> np.ndarray:
    """Rounded activations shift all of a token's logits together, which changes no probability."""
    if precision != INT8:
        return logits
    return logits - np.mean(logits, axis=-1, keepdims=True, where=np.isfinite(logits))


def logit_tolerance(logits: np.ndarray, precision: str) -> Tolerance:
    if precision != INT8:
        return precision_of({precision}).output
    spreads = [row[np.isfinite(row)].std() for row in logits]
    return Tolerance(0, 0, ROUNDED_LOGITS_SHARE * float(max(spreads)))


def _repeat(trial: Trial, generator: RunnerGenerator) -> np.ndarray:
    if trial.source is not None:
        generator.encode(trial.source)
    rows = []
    for kept, tokens in trial.turns:
        generator.rewind(kept)
        generator.append(tokens)
        rows.append(generator.logits())
    return np.stack(rows)


def _movement(trial: Trial, precision: str) -> float:
    """One flipped 8-bit level flips others, so any nudge shows how far right results scatter."""
    share = precision_of({"float16" if precision == INT8 else precision}).jitter
    moved = comparable(trial.nudged_logits(share), precision) - comparable(trial.logits, precision)
    return float(np.max(abs(moved), where=np.isfinite(moved), initial=0))
