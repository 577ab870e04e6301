"""Holds a generator's logits and greedy tokens to those of an earlier night."""

import numpy as np

from tvmdeploy.package import Package
from tvmdeploy.package.generation import LOGITS, TOKENS
from tvmdeploy.package.npz import read_npz
from tvmdeploy.regression.night.generating import GeneratingBuild
from tvmdeploy.regression.night.prompts import Arrays
from tvmdeploy.regression.night.reference import Expectation, has_int8_products
from tvmdeploy.verification.comparison import compare
from tvmdeploy.verification.tolerance import MOVEMENT_MARGIN, precision_of, reduced_dtypes


def find_generated_fault(
    build: GeneratingBuild, inputs: Arrays, actual: Arrays, expectation: Expectation
) -> str:
    """What is wrong with `actual`, the outputs for `inputs`, or nothing."""
    from tvmdeploy.verification.generation.judging import logit_tolerance

    expected, start = (
        read_npz(expectation.outputs),
        f"The outputs differ from {expectation.source}.",
    )
    allowed = logit_tolerance(expected[LOGITS], _precision_name(build.package))
    found = compare(LOGITS, actual[LOGITS], expected[LOGITS], allowed)
    if not found.matches:
        return f"{start} Output {found}."
    if not (differing := np.flatnonzero(actual[TOKENS] != expected[TOKENS])).size:
        return ""
    # Rounding may decide a near tie the other way, and all later tokens follow from that.
    at = int(differing[0])
    new, old = actual[TOKENS][at], expected[TOKENS][at]
    logits = build.logits_after(inputs, actual[TOKENS][:at])
    if abs(logits[new] - logits[old]) <= MOVEMENT_MARGIN * (found.max_abs_error or 0.0):
        return ""
    return f"{start} Greedy token {at + 1} is {new} instead of {old}, and that is no near tie."


def _precision_name(package: Package) -> str:
    if has_int8_products(package):
        return "int8"
    dtypes = {spec.dtype for spec in package.manifest.state}
    return precision_of(dtypes | reduced_dtypes(package)).name
