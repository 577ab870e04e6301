"""The sizes at which a package with open dimensions is compared: varied, allowed and affordable."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum

from tvmdeploy.package import Method
from tvmdeploy.package.dimensions import open_dimensions
from tvmdeploy.package.plan import BranchStep, CheckStep, LoopStep, Plan
from tvmdeploy.sizes import Size, Symbol, evaluate, product, symbols_in

Sizes = dict[str, int]

# One comparison may take this many FLOPs, and write this many elements. Comparing kernel by kernel
# keeps every tensor and runs the reference dozens of times.
_BUDGET, _KERNEL_BUDGET = (4e10, 4e8), (1e10, 3.2e7)
# A dimension whose typical size is no larger, such as a batch, counts items and not positions.
_MOST_ITEMS = 4
_LEAST_LENGTHS = (1, 8, 32, 64, 128, 512, 4096, 16384)
_MULTIPLES = (8, 32, 64)
_SEARCHED_DISTANCE = 512
_MOST_REPAIRS = 16


class Kind(Enum):
    """In the order in which they run, which lets each one's cost follow from the one before."""

    SMALLEST = "smallest"
    ODD = "odd"
    TYPICAL = "typical"
    LARGER = "larger"


class TrialSizes:
    """Suggests sizes for the dimensions that are not `pinned`, and learns from those that ran."""

    def __init__(self, method: Method, plan: Plan, pinned: Mapping[str, int]) -> None:
        self._pinned = dict(pinned)
        self._inputs = inputs = open_dimensions(method.inputs)
        self._free = {name: symbol for name, symbol in inputs.items() if name not in pinned}
        self._computed = [symbol for symbol in method.symbols if symbol.name not in inputs]
        self._checks = [
            check
            for check in _unconditional_checks(plan)
            if all(each.name in inputs for each in symbols_in((check.left, check.right)))
        ]
        self._input_sizes = [product(spec.sizes) for spec in method.inputs if spec.dims]
        self._flops = Counter(step.info.flops for step in plan.steps if step.info)
        self._elements = Counter(tensor.size for step in plan.steps for tensor in step.outputs)
        self._ran: list[Sizes] = []
        self._values: list[Sizes] = []  # of every symbol, in each of those runs
        self._budget = _BUDGET

    def compares_kernels(self) -> None:
        self._budget = _KERNEL_BUDGET

    def is_large(self, sizes: Sizes) -> bool:
        """Whether comparing its kernels one by one would pass the budget for that."""
        return self._load(sizes, _KERNEL_BUDGET) > 1

    def note_run(self, sizes: Sizes, symbols: Mapping[str, int]) -> None:
        self._ran.append(sizes)
        self._values.append({**symbols, **sizes})

    def suggestions(self, kind: Kind) -> Iterator[Sizes]:
        """The best first. The others are for a model that does not run at those before."""
        seen = list(self._ran)
        for wanted in self._smallest() if kind is Kind.SMALLEST else self._near(kind):
            sizes = self._allowed(wanted)
            if sizes is not None and sizes not in seen:
                seen.append(sizes)
                yield sizes
            elif sizes in self._ran:
                return

    def typical(self) -> Sizes:
        """Whether or not the package allows them."""
        return self._in_range({name: symbol.typical for name, symbol in self._free.items()})

    def _smallest(self) -> Iterator[Sizes]:
        yield self._in_range(dict.fromkeys(self._free, 0))
        for least in _LEAST_LENGTHS:
            sizes = {name: least if _is_length(each) else 1 for name, each in self._free.items()}
            if least == 1 or self._load(self._in_range(sizes)) <= 1:
                yield self._in_range(sizes)
        yield self.typical()

    def _near(self, kind: Kind) -> Iterator[Sizes]:
        sizes = self._target(kind)
        if kind is not Kind.TYPICAL or self._ran:
            if (affordable := self._shrunk(sizes)) is None:
                return
            sizes = affordable
        yield sizes
        # The model may need equal lengths, multiples of its strides, or a batch of one.
        lengths = [name for name, symbol in self._free.items() if _is_length(symbol)]
        equal = sizes | dict.fromkeys(lengths, min((sizes[name] for name in lengths), default=0))
        rounded = [sizes | {n: -(-sizes[n] // unit) * unit for n in lengths} for unit in _MULTIPLES]
        single = {n: size if n in lengths else self.typical()[n] for n, size in sizes.items()}
        for each in map(self._in_range, (equal, *rounded, single)):
            if self._load(each) <= 2:
                yield each

    def _target(self, kind: Kind) -> Sizes:
        sizes, least = {}, self._least()
        for position, (name, symbol) in enumerate(self._free.items()):
            # Sizes differ from each other, so that mistaking one for another shows.
            span = int(min(max(symbol.typical, 4 * least[name]), symbol.high))
            if kind is Kind.TYPICAL:
                sizes[name] = max(symbol.typical, least[name])
            elif not _is_length(symbol):
                sizes[name] = least[name] + (2 if kind is Kind.ODD else 1)
            elif kind is Kind.ODD:
                sizes[name] = (least[name] + (span - least[name]) * 3 // 10 | 1) + 2 * (
                    position % 4
                )
            elif symbol.high <= 4 * span:
                sizes[name] = int(symbol.high)
            else:
                sizes[name] = (span * 13 // 10 | 1) + 2 * (position % 4)
        return self._in_range(sizes)

    def _shrunk(self, sizes: Sizes) -> Sizes | None:
        """Within the budget. None if that leaves nothing much larger than what has run."""
        least, is_shrunk = self._least(), False
        while self._load(sizes) > 1:
            halved = {
                name: min(size, (least.get(name, size) + size) // 2 | 1)
                for name, size in sizes.items()
            }
            lengths = {n: halved[n] for n, symbol in self._free.items() if _is_length(symbol)}
            # A second size is compared whatever it costs, so it must stay above the first.
            floor = {name: least[name] + 2 * (len(self._ran) == 1) for name in lengths}
            smaller = sizes | {n: min(sizes[n], max(size, floor[n])) for n, size in lengths.items()}
            if smaller == sizes:
                smaller = sizes | {n: least[n] for n in self._free if n not in lengths}
            if smaller == sizes or (smaller in self._ran and len(self._ran) == 1):
                return sizes if len(self._ran) == 1 else None
            sizes, is_shrunk = smaller, True
        largest = max(map(self._input_elements, self._ran), default=0)
        is_repeat = is_shrunk and self._ran[1:] and self._input_elements(sizes) < 1.5 * largest
        return None if is_repeat else sizes

    def _least(self) -> Sizes:
        first = self._ran[0] if self._ran else {}
        return {name: first.get(name, int(symbol.low)) for name, symbol in self._free.items()}

    def _in_range(self, sizes: Mapping[str, int]) -> Sizes:
        wanted, symbols = {**sizes, **self._pinned}, self._inputs.items()
        return {name: int(min(max(wanted[name], each.low), each.high)) for name, each in symbols}

    def _load(self, sizes: Sizes, budget: tuple[float, float] | None = None) -> float:
        """The share of the budget."""
        values = sizes | {symbol.name: self._predicted(symbol, sizes) for symbol in self._computed}
        costs = (_total(each, values) for each in (self._flops, self._elements))
        return max(cost / limit for cost, limit in zip(costs, budget or self._budget, strict=True))

    def _predicted(self, symbol: Symbol, sizes: Sizes) -> int:
        """A size from the data, on the line through its last two values, or through 0 and one."""
        if not self._values:
            return symbol.typical
        points = [(self._input_elements(run), run.get(symbol.name, 0)) for run in self._values]
        (before, earlier), (last, value) = [(0, 0), *points][-2:]
        slope = max((value - earlier) / (last - before), 0) if last != before else 0
        predicted = value + slope * (self._input_elements(sizes) - last)
        return int(min(max(predicted, symbol.low), symbol.high))

    def _input_elements(self, sizes: Mapping[str, int]) -> int:
        return sum(evaluate(size, sizes) for size in self._input_sizes)

    def _allowed(self, sizes: Sizes) -> Sizes | None:
        """The nearest that pass the package's checks, as that a mask is as long as the keys."""
        for _ in range(_MOST_REPAIRS):
            if not (failing := _failing(self._checks, sizes)):
                return sizes
            passing = [check for check in self._checks if check not in failing]
            options = [each for each in self._repairs(failing[0], sizes, passing) if each]
            if not options:
                return None
            sizes = min(options, key=lambda each: (len(_failing(failing, each)), _gap(each, sizes)))
        return None

    def _repairs(
        self, check: CheckStep, sizes: Sizes, passing: list[CheckStep]
    ) -> Iterator[Sizes | None]:
        """For each dimension of `check`, and for all at once, the nearest sizes that pass it."""
        excess = check.left - check.right
        names = [name for name, symbol in self._free.items() if symbol in symbols_in(excess)]
        for group in [*([name] for name in names), *([names] if names[1:] else [])]:
            start = max(sizes[name] for name in group)
            at, after = (evaluate(excess, sizes | dict.fromkeys(group, start + d)) for d in (0, 1))
            root = [start - at // (after - at)] if after != at else []
            distances = range(_SEARCHED_DISTANCE)
            nearby = (start + sign * distance for distance in distances for sign in (1, -1))
            tried = (sizes | dict.fromkeys(group, size) for size in itertools.chain(nearby, root))
            allowed = (
                each
                for each in tried
                if each == self._in_range(each)
                and not _failing([check], each)
                and not _failing(passing, each)
            )
            yield next(allowed, None)


def _is_length(symbol: Symbol) -> bool:
    return symbol.typical > _MOST_ITEMS


def _total(counts: Mapping[Size, int], values: Sizes) -> int:
    return sum(count * max(evaluate(size, values), 0) for size, count in counts.items())


def _gap(first: Sizes, second: Sizes) -> int:
    return sum(abs(first[name] - second[name]) for name in first)


def _failing(checks: Iterable[CheckStep], sizes: Sizes) -> list[CheckStep]:
    excesses = ((check, evaluate(check.left - check.right, sizes)) for check in checks)
    return [check for check, n in excesses if n > 0 or (n < 0 and check.relation == "==")]


def _unconditional_checks(plan: Plan) -> Iterator[CheckStep]:
    end = 0  # of the outermost body so far
    for position, node in enumerate(plan.nodes):
        if position < end:
            continue
        if isinstance(node, BranchStep):
            end = position + 1 + node.then_nodes + node.else_nodes
        elif isinstance(node, LoopStep):
            end = position + 1 + node.body_nodes
        elif isinstance(node, CheckStep):
            yield node
