"""Errors that are small for their tensor, but that are not rounding and that later nodes magnify.

One is the residue that a fast convolution leaves where the sum is exactly zero, once it is divided
by its own norm.
"""

import functools
from collections.abc import Sequence

import numpy as np

from tvmdeploy.verification.comparison import Comparison, distance, special_values_differ
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.movement import Injection, Leeway, leeway
from tvmdeploy.verification.references import Reference


class Differences:
    """The outputs that differ from the reference's for `inputs`."""

    def __init__(self, reference: Reference, inputs: Arrays, outputs: Sequence[Comparison]) -> None:
        self._reference, self._inputs = reference, inputs
        self._outputs = {each.name: each for each in outputs if not each.matches}

    def __bool__(self) -> bool:
        return bool(self._outputs)

    def loses_values(self) -> bool:
        """Whether NaN or infinity comes or goes where it never does in the reference."""
        for name, each in self._outputs.items():
            if each.actual.shape == each.expected.shape:
                lost = special_values_differ(each.actual, each.expected)
                if lost.any() and not (self._leeway and np.isinf(self._leeway[name][lost]).all()):
                    return True
        return False

    def are_rounding(self) -> bool:
        """Whether the reference itself moves as far. In lower precision that says too little."""
        model = self._reference.model
        if model.is_quantized or model.precision.name != "float32" or not self._leeway:
            return False
        return all(
            name in self._leeway.resized
            if each.actual.shape != each.expected.shape
            else not (
                each.beyond(each.actual)
                & (distance(each.actual, each.expected) > self._leeway[name])
            ).any()
            for name, each in self._outputs.items()
        )

    def cause(self, residues: Arrays) -> str | None:
        """The first tensor whose residue, in the reference, makes the outputs differ likewise."""
        if not residues:
            return None
        injection = Injection(self._reference, self._inputs, residues)
        together = injection.run(*residues)
        if together is not None and not self._recur(together):
            return None
        alone = (name for name in residues if self._recur(injection.run(name)))
        return next(alone, None if together is None else next(iter(residues)))

    def _recur(self, results: Arrays | None) -> bool:
        """Whether `results` are wrong where the package is, and the reference is steady there."""
        if results is None:
            return False
        for name, each in self._outputs.items():
            result, expected = results[name], each.expected
            if each.actual.shape != expected.shape:
                is_wrong = result.shape != expected.shape
                if is_wrong and self._leeway and name not in self._leeway.resized:
                    return True
            elif result.shape == expected.shape:
                wrong = each.beyond(each.actual) & each.beyond(result)
                if wrong.any() and self._leeway:
                    errors = np.minimum(distance(each.actual, expected), distance(result, expected))
                    if (wrong & (errors > self._leeway[name])).any():
                        return True
        return False

    @functools.cached_property
    def _leeway(self) -> Leeway | None:
        expected = {name: each.expected for name, each in self._outputs.items()}
        return leeway(self._reference, self._inputs, expected)
