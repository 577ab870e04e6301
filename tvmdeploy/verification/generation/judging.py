"""Repeats the reference's trials with a package, and compares the logits."""

from collections.abc import Sequence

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
    return [
        _judge(trial, generator, logit_tolerance(trial.logits, precision).overridden(rtol, atol))
        for trial in trials
    ]


def logit_tolerance(logits: np.ndarray, precision: str) -> Tolerance:
    if precision != INT8:
        return precision_of({precision}).output
    spreads = [row[np.isfinite(row)].std() for row in logits]
    return Tolerance(0, 0, ROUNDED_LOGITS_SHARE * float(max(spreads)))


def _judge(trial: Trial, generator: RunnerGenerator, tolerance: Tolerance) -> Case:
    inputs = {TOKENS: np.array([token for _, tokens in trial.turns for token in tokens])}
    if trial.source is not None:
        generator.encode(trial.source)
        inputs[SOURCE] = trial.source
    rows = []
    for kept, tokens in trial.turns:
        generator.rewind(kept)
        generator.append(tokens)
        rows.append(generator.logits())
    found = compare(LOGITS, np.stack(rows), trial.logits, tolerance)
    note = ""
    if not found.matches and len(wrong := found.indices()):
        kept, tokens = trial.turns[wrong[0][0]]
        note = f"The first is after {len(tokens)} new token(s), with {kept} in the cache."
    return Case(trial.name, inputs, (found,), found.matches, note=note)
