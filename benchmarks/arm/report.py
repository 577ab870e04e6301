"""The comparison's tables and goals."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.arm.cores import Core
from benchmarks.arm.emulation import Runs
from benchmarks.arm.pricing import price
from benchmarks.arm.products import count_products
from benchmarks.arm.subjects import FLOAT16, FLOAT32, INT8
from benchmarks.peers.runtimes import OURS
from benchmarks.tables import print_table

# The least geometric mean over float32 and int8, by core.
_GOALS = {"a76": 1.3, "x2": 1.3}
_GROUPS = {
    "float32 and int8": (FLOAT32, INT8),
    FLOAT32: (FLOAT32,),
    INT8: (INT8,),
    FLOAT16: (FLOAT16,),
}


@dataclass(frozen=True)
class Figure:
    """One inference on one core. `products` counts the multiply-add instructions by family."""

    cycles: float
    products: Counter[str] = field(default_factory=Counter)
    variant: str = ""

    @classmethod
    def of(cls, core: Core, runs: Runs, variant: str = "") -> "Figure":
        return cls(price(core, runs).cycles(runs), count_products(runs), variant)


@dataclass
class Result:
    """One side on one model, with a figure for each core. After a `failure`, none counts."""

    model: str
    precision: str
    side: str
    figures: dict[str, Figure] = field(default_factory=dict)
    error: float = 0
    failure: str = ""


def speed_ups(results: Sequence[Result], core: str) -> dict[tuple[str, str], float]:
    """Over the best peer, by model and precision."""
    ours: dict[tuple[str, str], float] = {}
    peers: dict[tuple[str, str], list[float]] = {}
    for result in results:
        if core in result.figures and not result.failure:
            key, cycles = (result.model, result.precision), result.figures[core].cycles
            if result.side == OURS:
                ours[key] = cycles
            else:
                peers.setdefault(key, []).append(cycles)
    return {key: min(peers[key]) / cycles for key, cycles in ours.items() if key in peers}


def missed_goals(results: Sequence[Result]) -> Iterator[str]:
    for core in _cores(results):
        ratios = speed_ups(results, core)
        yield from (f"{m} in {p} on {core}" for (m, p), ratio in ratios.items() if ratio < 1)
        full = [ratio for (_, precision), ratio in ratios.items() if precision != FLOAT16]
        if full and statistics.geometric_mean(full) < _GOALS.get(core, 1):
            yield f"the geometric mean on {core}"


def print_results(results: Sequence[Result]) -> None:
    sides = list(dict.fromkeys(each.side for each in results))
    rows: dict[tuple[str, str], dict[str, Result]] = {}
    for each in results:
        rows.setdefault((each.model, each.precision), {})[each.side] = each
    for core in _cores(results):
        ratios = speed_ups(results, core)
        print_table(
            f"Modelled cycles on the {core.upper()}, in millions",
            ["Model", "Precision", *sides, "Speed-up"],
            (
                [*key, *(_cycles(row.get(side), core) for side in sides), _ratio(ratios.get(key))]
                for key, row in rows.items()
            ),
        )
    headings = ["Core", "Precision", "Models", "Geometric mean", "Least"]
    print_table("Speed-up over the best peer", headings, _summary(results))
    cores = _cores(results)
    print_table(
        "Each side's error, and its commonest multiply-add instructions",
        ["Model", "Precision", "Side", "Error", *(core.upper() for core in cores)],
        (
            [r.model, r.precision, r.side, f"{r.error:.0e}", *(_kernels(r, c) for c in cores)]
            for r in results
            if not r.failure
        ),
    )
    if failures := [[r.model, r.precision, r.side, r.failure] for r in results if r.failure]:
        print_table("Left out", ["Model", "Precision", "Side", "Why"], failures)


def _cores(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(core for each in results for core in each.figures))


def _cycles(result: Result | None, core: str) -> str | None:
    if result is None or result.failure or core not in result.figures:
        return None
    return f"{result.figures[core].cycles / 1e6:.1f}"


def _ratio(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}"


def _kernels(result: Result, core: str) -> str | None:
    """The families with a tenth of the multiply-add instructions or more."""
    if (figure := result.figures.get(core)) is None:
        return None
    products = figure.products
    common = [name for name, count in products.most_common() if count >= products.total() / 10]
    return ", ".join(common) + (f" ({figure.variant})" if figure.variant else "")


def _summary(results: Sequence[Result]) -> Iterator[list[object]]:
    for core in _cores(results):
        ratios = speed_ups(results, core)
        for name, precisions in _GROUPS.items():
            if found := [(ratio, m) for (m, p), ratio in ratios.items() if p in precisions]:
                mean, (least, model) = statistics.geometric_mean(r for r, _ in found), min(found)
                yield [core.upper(), name, len(found), f"{mean:.2f}", f"{least:.2f} ({model})"]
