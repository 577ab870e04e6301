"""The model's tensors as a package's kernels really wrote them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.subject import Subject

# The runner holds a dump in memory, so a long model is dumped in several runs.
_MOST_DUMPED_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Kernel:
    step: int
    name: str
    nodes: tuple[str, ...]  # the model's nodes that it computes


@dataclass(frozen=True)
class Trace:
    kernel: Kernel
    tensor: str
    value: np.ndarray = field(repr=False)


def trace(subject: Subject, inputs: Arrays) -> tuple[list[Kernel], list[Trace]]:
    """The plan's kernels and the tensors that they are known to write, in execution order."""
    document = subject.package.graph
    try:
        plan = next(p for p in document["metadata"]["plans"] if p["device"] == subject.plan)
        graph, entries = plan.get("graph", document), plan["kernels"]
        kernels = [
            Kernel(step, graph["nodes"][entry["node"]]["name"], tuple(entry["sources"]))
            for step, entry in enumerate(entries)
        ]
        if not any("holds" in entry for entry in entries):
            raise InputError(
                "the package does not record which tensors its kernels write. Compile it again."
            )
        traces = []
        for steps in _batches(graph, entries):
            dump = subject.dump(inputs, steps)
            for step in steps:
                for held in entries[step].get("holds", []):
                    memory = dump[f"{step}.{held.get('output', 0)}"]
                    traces.append(Trace(kernels[step], held["tensor"], _tensor(memory, held)))
    except (LookupError, TypeError, ValueError) as error:
        raise InputError("the package's list of kernels is damaged. Compile it again.") from error
    return kernels, traces


def _batches(graph: dict[str, Any], entries: list[dict[str, Any]]) -> Iterator[range]:
    shapes, firsts = graph["attrs"]["shape"][1], graph["node_row_ptr"]
    start, total = 0, 0
    for step, entry in enumerate(entries):
        size = sum(map(math.prod, shapes[firsts[entry["node"]] : firsts[entry["node"] + 1]]))
        if total and total + size > _MOST_DUMPED_ELEMENTS:
            yield range(start, step)
            start, total = step, 0
        total += size
    yield range(start, len(entries))


def _tensor(memory: np.ndarray, held: dict[str, Any]) -> np.ndarray:
    size = memory.itemsize
    strides = [stride * size for stride in held["strides"]] if "strides" in held else None
    # Unlike as_strided, this refuses a view that leaves the memory.
    view = np.ndarray(
        held["shape"], memory.dtype, memory.data, held.get("offset", 0) * size, strides
    )
    return view.copy()
