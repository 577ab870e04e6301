"""One replayed tensor, computed again with the small changes that rounding could make."""

import contextlib
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from tvmdeploy.frontend.onnx_order import names_read
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.movement import Movement
from tvmdeploy.verification.references import CannotRunError, Reference

_JITTERS, _JITTER_EPSILONS = 3, 2


class Variations:
    """Runs only the nodes between `name` and the `feeds`, so that a large model stays cheap.

    `margins` are further feeds: what may be added to the argument of each step function.
    """

    def __init__(
        self, whole: Reference, name: str, expected: np.ndarray, feeds: Arrays, margins: Arrays
    ) -> None:
        self.name, self._expected = name, expected
        read, nodes = {name}, []
        for node in reversed(whole.nodes):
            if not read.isdisjoint(node.output):
                nodes.append(node)
                read.update(names_read(node))
        self._reference = Reference(whole.runtime, whole.model, [name], nodes[::-1])
        self._feeds = {each: array for each, array in feeds.items() if each in read}
        self._margins = {each: array for each, array in margins.items() if each in read}

    @functools.cached_property
    def nudged(self) -> list[np.ndarray]:
        """With every near-tie decided one way, and then the other."""
        return self._runs(self._feeds | nudges(self._margins, n) for n in (-1, 1) if self._margins)

    def jittered(self, exact: Iterable[str]) -> list[np.ndarray]:
        """With other last bits in the feeds that are not `exact`."""
        random, kept = np.random.default_rng(0), set(exact)
        reach = _JITTER_EPSILONS * self._reference.model.precision.epsilon

        def jitter(name: str, array: np.ndarray) -> np.ndarray:
            if array.dtype.kind != "f" or name in kept:
                return array
            with np.errstate(over="ignore"):
                factors = 1 + random.uniform(-reach, reach, array.shape)
                return np.array(array * factors, array.dtype)

        feeds, still = self._feeds.items(), nudges(self._margins, 0)
        return self._runs({n: jitter(n, a) for n, a in feeds} | still for _ in range(_JITTERS))

    @functools.cached_property
    def movement(self) -> Movement:
        feeds = self._feeds | nudges(self._margins, 0)
        return Movement(self._reference, feeds, {self.name: self._expected})

    def _runs(self, trials: Iterable[Arrays]) -> list[np.ndarray]:
        """Without those in which a size changes so that it no longer fits a traced tensor."""
        results = []
        for feeds in trials:
            with contextlib.suppress(CannotRunError):
                results.append(self._reference.run(feeds)[self.name])
        return results


def nudges(margins: Mapping[str, np.ndarray], sign: int) -> dict[str, np.ndarray]:
    return {name: np.array(sign * size, size.dtype) for name, size in margins.items()}
