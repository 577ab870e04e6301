"""A package's modelled cycles for each kernel, and the assembly of its hottest blocks."""

import argparse
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from benchmarks.arm.cores import CORES, Core, by_extensions
from benchmarks.arm.emulation import Runs, count_instructions
from benchmarks.arm.inference import Inference, count_inference
from benchmarks.arm.pricing import Prices, disassemble, price
from benchmarks.arm.products import count_products
from benchmarks.tables import print_table


def _millions(count: float) -> str:
    return f"{count / 1e6:.3f}"


def _kernels(inference: Inference, by_kind: bool) -> dict[str, tuple[int, Runs]]:
    """Each kernel's calls and blocks, in the order of the first calls."""
    kernels: dict[str, tuple[int, Runs]] = {}
    for symbol, runs in inference.calls:
        name = re.sub(r"_\d+_[0-9a-f]+$" if by_kind else r"_[0-9a-f]{8}$", "", symbol)
        calls, total = kernels.get(name, (0, Counter()))
        total.update(runs)
        kernels[name] = (calls + 1, total)
    return kernels


def _row(name: str, calls: int, runs: Runs, prices: Mapping[str, Prices]) -> list[object]:
    products = ", ".join(f"{k} {_millions(n)}" for k, n in count_products(runs).most_common())
    cycles = (_millions(each.cycles(runs)) for each in prices.values())
    return [name, calls, *cycles, _millions(count_instructions(runs)), products]


def _print_blocks(name: str, runs: Runs, prices: Mapping[str, Prices], count: int) -> None:
    last = list(prices.values())[-1]
    hot = sorted(runs, key=lambda code: -last.of(code) * runs[code])[:count]
    for code, lines in zip(hot, disassemble(hot), strict=True):
        share = last.of(code) * runs[code] / last.cycles(runs)
        cycles = ", ".join(f"{each.of(code):.1f} on {core}" for core, each in prices.items())
        print(
            f"{name}, {share:.0%}: {runs[code]} runs of {len(lines)} instructions; cycles {cycles}"
        )
        print("".join(f"    {line}\n" for line in lines))


def _profile(package: Path, cores: list[Core], options: argparse.Namespace) -> None:
    flags = [f"--{name}={value}" for name in ("input", "variant") if (value := vars(options)[name])]
    inference = count_inference(
        package, cores[0], flags, exact=options.exact, runner=options.runner
    )
    whole, kernels = inference.runs(), _kernels(inference, options.by_kind)
    prices = {core.name: price(core, whole) for core in cores}
    rows = [_row(name, calls, runs, prices) for name, (calls, runs) in kernels.items()]
    print_table(
        f"{package.name}, variant {inference.variant}: modelled cycles, in millions",
        ["Kernel", "Calls", *prices, "Instructions", "Multiply-add instructions"],
        [*rows, _row("Total", len(inference.calls) - 1, whole, prices)],
    )
    for name, (_, runs) in kernels.items():
        if options.assembly and re.fullmatch(options.assembly, name):
            _print_blocks(name, runs, prices, options.blocks)


def run(options: argparse.Namespace) -> None:
    for package in options.packages:
        for cores in by_extensions(CORES[name] for name in options.cores):
            _profile(package, cores, options)
