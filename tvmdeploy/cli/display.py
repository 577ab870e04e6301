"""The text that `run` prints. The times and the top values keep tvmc's layout, for its scripts."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tvmdeploy.execution.report import KernelTime, Result
from tvmdeploy.extents import show_dims
from tvmdeploy.inspection.wording import printable

_TIME_COLUMNS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean (ms)": statistics.fmean,
    "median (ms)": statistics.median,
    "max (ms)": max,
    "min (ms)": min,
    "std (ms)": statistics.pstdev,
}
_UNLIMITED_WIDTH = 1_000_000


def print_outputs(result: Result) -> None:
    opencl_device = result.report.document.get("opencl_device")
    place = f"{result.on} ({opencl_device})" if opencl_device else result.on
    if result.report.variant != result.report.device:
        place += f", as {printable(result.report.variant)},"
    print(f"Ran on {place} in {result.report.first_run_ms:.2f} ms. Save the outputs with -o.")
    if result.dims:
        print_sizes(result.dims)
    for name, array in result.outputs.items():
        print(f"  {name}: {array.dtype} {list(array.shape)}")


def print_sizes(dims: Mapping[str, int]) -> None:
    print(f"Sizes: {printable(show_dims(dims))}")


def print_variant(name: str) -> None:
    print(f"Variant: {printable(name)}")


def print_times(samples_ms: Sequence[float]) -> None:
    print("Execution time summary:")
    print(" ".join(f"{heading:^12}" for heading in _TIME_COLUMNS))
    print(" ".join(f"{reduce(samples_ms):^12.4f}" for reduce in _TIME_COLUMNS.values()) + " " * 15)


def print_plans(result: Result) -> None:
    """Print each plan's times, and how far its outputs are from the first plan's."""
    row = "{:<8}{:>11}{:>11}{:>14}{:>16}  {}".format
    print(row("Plan", "Median ms", "Load ms", "First run ms", "Max difference", "Ran on"))
    for name, plan in result.plans.items():
        report = plan.report
        place = report.document.get("opencl_device", "the CPU")
        print(
            row(
                name,
                f"{report.median_ms:.3f}",
                f"{report.load_ms['total']:.1f}",
                f"{report.first_run_ms:.1f}",
                _largest_difference(result, plan),
                f"{place}, as a fallback" if report.fallback_reason else place,
            )
        )


def _largest_difference(first: Result, second: Result) -> str:
    differences = [0.0]
    for a, b in zip(first.outputs.values(), second.outputs.values(), strict=True):
        if a.shape != b.shape:
            return "other shapes"
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        differences.append(np.abs(a[differs].astype(np.float64) - b[differs]).max(initial=0))
    return f"{np.max(differences):.2g}"


def print_top(output: np.ndarray, count: int) -> None:
    """Print a row of indices and a row of values, from the first item of the batch."""
    scores = (output[:1] if output.ndim > 1 else output).astype(np.float64).ravel()
    indices = np.argsort(-scores, kind="stable")[:count]
    print(np.array2string(np.stack([indices, scores[indices]]), threshold=sys.maxsize))


def print_profile(kernels: Sequence[KernelTime]) -> None:
    """Print the kernels, slowest first."""
    from rich.console import Console
    from rich.table import Column, Table

    total_ms = sum(kernel.median_ms for kernel in kernels)
    # Only a plan with OpenCL steps needs to say where each one ran.
    devices = ["Device"] if any(kernel.device != "cpu" for kernel in kernels) else []
    # Nor does one without branches or loops need to say how often.
    calls = ["Calls"] if any(kernel.calls != 1 for kernel in kernels) else []
    figures = ("ms", "Share", "GFLOP/s", *calls)
    table = Table(
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        *(Column(name, no_wrap=True) for name in (*devices, "Template", "Kernel")),
        Column("Model nodes", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for kernel in sorted(kernels, key=lambda kernel: -kernel.median_ms):
        has_rate = kernel.flops and kernel.median_ms
        table.add_row(
            f"{kernel.median_ms:.4f}",
            f"{kernel.median_ms / total_ms:.1%}" if total_ms else "",
            f"{kernel.flops / kernel.median_ms / 1e6:.1f}" if has_rate else "",
            *[str(kernel.calls)] * len(calls),
            *[kernel.device] * len(devices),
            kernel.template,
            kernel.name,
            ", ".join(kernel.sources),
        )
    table.add_row(
        f"{total_ms:.4f}", "", "", *[""] * len(calls + devices), "", f"total of {len(kernels)}", ""
    )
    # Node names are the model's text, not markup, and a file or pipe gets one line per kernel.
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())
