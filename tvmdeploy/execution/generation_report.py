"""What a generator has measured."""

from dataclasses import dataclass, field
from typing import Any

from tvmdeploy.execution.report import KernelTime, parse_kernel


@dataclass(frozen=True)
class Phase:
    """The runs of a model for one purpose. An encoder of audio counts samples as `tokens`.

    `kernels` is empty without profiling, and its figures are sums over the phase.
    """

    runs: int
    tokens: int
    ms: float
    kernels: tuple[KernelTime, ...] = ()

    @property
    def tokens_per_s(self) -> float:
        return 1000 * self.tokens / self.ms if self.ms else 0.0


@dataclass(frozen=True)
class GenerationReport:
    """The runner's totals. `document` is its JSON report, whole."""

    variant: str
    threads: int
    load_ms: dict[str, float]
    peak_rss_bytes: int
    encode: Phase
    prefill: Phase
    decode: Phase
    document: dict[str, Any] = field(repr=False)


def parse_generation_report(document: dict[str, Any]) -> GenerationReport:
    return GenerationReport(
        variant=document["variant"],
        threads=document["threads"],
        load_ms=document["load_ms"],
        peak_rss_bytes=document["peak_rss_bytes"],
        encode=_parse_phase(document["encode"]),
        prefill=_parse_phase(document["prefill"]),
        decode=_parse_phase(document["decode"]),
        document=document,
    )


def _parse_phase(phase: dict[str, Any]) -> Phase:
    kernels = tuple(parse_kernel(kernel) for kernel in phase.get("kernels", []))
    return Phase(phase["runs"], phase["tokens"], phase["ms"], kernels)
