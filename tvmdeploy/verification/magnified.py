"""Errors that are small for their tensor, but that are not rounding and that later nodes magnify.

One is the residue that a fast convolution leaves where the sum is exactly zero, once it is divided
by its own norm.
"""

from collections.abc import Sequence

import numpy as np

from tvmdeploy.verification.comparison import Comparison, distance, special_values_differ
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.movement import Injection, Leeway, Movement
from tvmdeploy.verification.references import Reference


class Differences:
    """The outputs that differ from the reference's for `inputs`."""

    def __init__(self, reference: Reference, inputs: Arrays, outputs: Sequence[Comparison]) -> None:
        self._reference, self._inputs = reference, inputs
        self._outputs = {each.name: each for each in outputs if not each.matches}
        expected = {name: each.expected for name, each in self._outputs.items()}
        self._movement = Movement(reference, inputs, expected)

    def __bool__(self) -> bool:
        return bool(self._outputs)

    def loses_values(self) -> bool:
        """Whether NaN or infinity comes or goes where it never does in the reference."""
        lost = {
            name: special_values_differ(each.actual, each.expected)
            for name, each in self._outputs.items()
            if each.actual.shape == each.expected.shape
        }
        return any(each.any() for each in lost.values()) and not self._movement.allows(
            lambda leeway: all(np.isinf(leeway[name][at]).all() for name, at in lost.items())
        )

    def are_rounding(self, most_runs: int | None = None) -> bool:
        """Whether the reference itself moves as far. In lower precision that says too little."""
        model = self._reference.model
        is_precise = not model.is_quantized and model.precision.name == "float32"
        return is_precise and self.are_within_movement(most_runs)

    def are_within_movement(self, most_runs: int | None = None) -> bool:
        errors = {
            name: np.where(each.beyond(each.actual), distance(each.actual, each.expected), 0)
            for name, each in self._outputs.items()
            if each.actual.shape == each.expected.shape
        }

        def is_enough(leeway: Leeway) -> bool:
            return all(
                (errors[name] <= leeway[name]).all() if name in errors else name in leeway.resized
                for name in self._outputs
            )

        return self._movement.allows(is_enough, most_runs)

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
                if result.shape != expected.shape and not self._movement.allows_size(name):
                    return True
            elif result.shape == expected.shape:
                wrong = each.beyond(each.actual) & each.beyond(result)
                errors = np.minimum(distance(each.actual, expected), distance(result, expected))
                left = self._movement.exceeded(name, errors, wrong) if wrong.any() else None
                if left is not None and left.any():
                    return True
        return False
