"""Choosing which configurations of a space to measure next."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

# A space of up to this size is walked in the order of its estimates, with no model.
SMALL_SPACE = 32

_MIN_TRAINING_ROWS = 8
_EXPLORED_SHARE = 0.1
# How much a measurement of a similar kernel counts, against one of the kernel itself.
_RELATIVE_WEIGHT = 0.2
_TREES = 40
_BOOSTING = {
    "max_depth": 5,
    "eta": 0.2,
    "min_child_weight": 0,
    "lambda": 0.1,
    "subsample": 0.8,
    "colsample_bylevel": 0.5,
    "tree_method": "exact",
    "nthread": 1,
    "verbosity": 0,
}


class Space:
    """Configurations by number, the default being 0. A failed one has an infinite time."""

    def __init__(self, size: int, features: Callable[[], np.ndarray]) -> None:
        self.size = size
        self.times: dict[int, float] = {}  # in the order of measurement
        self.pending: set[int] = set()
        self._features = features

    @cached_property
    def features(self) -> np.ndarray:
        return self._features()

    @property
    def taken(self) -> int:
        return len(self.pending | self.times.keys())

    @property
    def trials_without_gain(self) -> int:
        times = list(self.times.values())
        return len(times) - 1 - times.index(min(times)) if times else 0

    def untried(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.size), [*self.times, *self.pending]).astype(int)


class RandomSearch:
    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)

    def propose(self, space: Space, count: int, relatives: Sequence[Space] = ()) -> list[int]:
        """Up to `count` untried configurations. `relatives` are spaces with the same features."""
        return self._random.permutation(space.untried())[:count].tolist()


class XgboostSearch(RandomSearch):
    def propose(self, space: Space, count: int, relatives: Sequence[Space] = ()) -> list[int]:
        untried = space.untried()
        by_estimate = untried[np.argsort(space.features[untried, 0], kind="stable")]
        if space.size <= SMALL_SPACE or len(untried) <= count:
            return by_estimate[:count].tolist()
        # The estimate's favourite is always tried, however poor the default is.
        picks = by_estimate[:1].tolist() if space.taken <= 1 else []
        if sum(len(each.times) for each in (space, *relatives)) < _MIN_TRAINING_ROWS:
            ranked = self._random.permutation(by_estimate[: max(len(untried) // 2, count)])
        else:
            ranked = untried[np.argsort(-self._scores(space, relatives)[untried])]
        explored = self._random.binomial(count - len(picks), _EXPLORED_SHARE)
        picks += super().propose(space, explored)
        return list(dict.fromkeys(picks + ranked[: 2 * count].tolist()))[:count]

    def _scores(self, space: Space, relatives: Sequence[Space]) -> np.ndarray:
        """The predicted share of the best speed, with noise that keeps a batch varied."""
        import xgboost

        rows, speeds, weights = [], [], []
        for each in (space, *relatives):
            times = np.array(list(each.times.values()))
            if len(times) > (each is not space) and times.min() < math.inf:
                speed = times.min() / times
                rows.append(each.features[list(each.times)])
                speeds.append(speed)
                # Telling the fast ones apart matters more than knowing how slow the others are.
                weights.append((0.2 + speed) * (1 if each is space else _RELATIVE_WEIGHT))
        noise = self._random.standard_normal(space.size)
        if not rows:
            return noise
        data = xgboost.DMatrix(
            np.concatenate(rows), np.concatenate(speeds), weight=np.concatenate(weights), nthread=1
        )
        seed = int(self._random.integers(2**31))
        model = xgboost.train(_BOOSTING | {"seed": seed}, data, _TREES)
        return np.asarray(model.inplace_predict(space.features) + 0.02 * noise)


SEARCHES = {"xgb": XgboostSearch, "random": RandomSearch}
