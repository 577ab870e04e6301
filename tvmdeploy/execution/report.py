"""What a run gives back."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmdeploy.errors import DeviceError

SCHEMA = 1


@dataclass(frozen=True)
class KernelTime:
    name: str
    template: str
    device: str
    sources: tuple[str, ...]
    flops: int
    median_ms: float
    calls: int = 1  # in one run; `flops` and `median_ms` are the sums over them


@dataclass(frozen=True)
class Report:
    """The runner's measurements. `document` is its JSON report, whole.

    `device` is that of the plan that ran. `fallback_reason` says why the CPU stood in for OpenCL.
    `symbols` has the value of each open size in the last run.
    """

    device: str
    fallback_reason: str | None
    notes: tuple[str, ...]
    threads: int
    load_ms: dict[str, float]
    first_run_ms: float
    samples_ms: tuple[float, ...]
    median_ms: float
    unload_ms: float
    peak_rss_bytes: int
    program_cache: str
    kernels: tuple[KernelTime, ...]
    document: dict[str, Any] = field(repr=False)
    symbols: dict[str, int] = field(default_factory=dict)

    @property
    def variant(self) -> str:
        """The name of the variant that ran."""
        return str(self.document.get("variant", self.device))


@dataclass(frozen=True)
class Result:
    """The outputs, in the model's order, and the measurements of the run on device `on`.

    After `device="all"`, `plans` has each plan's own result, and the rest is the first plan's.
    `dims` has the size that each open dimension of the inputs had.
    """

    outputs: dict[str, np.ndarray]
    report: Report
    on: str
    plans: dict[str, "Result"] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)


@contextlib.contextmanager
def reading_runner_json(text: bytes | str) -> Iterator[dict[str, Any]]:
    """Yield the parsed document. Whatever the block finds amiss in it becomes a DeviceError."""
    try:
        document = json.loads(text)
        if document["schema"] != SCHEMA:
            raise ValueError(f"schema {document['schema']} instead of {SCHEMA}")
        yield document
    except (LookupError, TypeError, ValueError) as error:
        raise DeviceError(
            f"cannot read the runner's report ({error!r}). "
            "Reinstall tvmdeploy, so that its rtvm is of the same version."
        ) from error


def parse_report(text: bytes) -> Report:
    with reading_runner_json(text) as document:
        return Report(
            device=document["device"],
            fallback_reason=document["fallback"]["reason"] if "fallback" in document else None,
            notes=tuple(document["notes"]),
            threads=document["threads"],
            load_ms=document["load_ms"],
            first_run_ms=document["first_run_ms"],
            samples_ms=tuple(document["samples_ms"]),
            median_ms=document["median_ms"],
            unload_ms=document["unload_ms"],
            peak_rss_bytes=document["peak_rss_bytes"],
            program_cache=document["program_cache"],
            kernels=tuple(parse_kernel(kernel) for kernel in document.get("kernels", [])),
            document=document,
            symbols=dict(document.get("symbols", {})),
        )


def parse_kernel(kernel: dict[str, Any]) -> KernelTime:
    return KernelTime(
        name=kernel["name"],
        template=kernel["template"],
        device=kernel["device"],
        sources=tuple(kernel["sources"]),
        flops=kernel["flops"],
        median_ms=kernel["median_ms"],
        calls=kernel.get("calls", 1),
    )
