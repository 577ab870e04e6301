"""What `inspect` knows about a model or a package. The fields are the keys of its JSON."""

from dataclasses import dataclass
from typing import Any

SCHEMA = 1


@dataclass
class Tensor:
    name: str
    dtype: str | None = None
    shape: list[int | str] | None = None  # text stands for an open size

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)


@dataclass
class Dimension:
    """One that the inputs leave open. Both limits are inclusive."""

    name: str
    min: int
    max: int | None
    typical: int


@dataclass
class Total:
    """All the nodes of one operator, or all the kernels of one template."""

    name: str
    count: int
    flops: int | None


@dataclass
class ModelNode:
    name: str
    operator: str
    inputs: list[str]
    outputs: list[Tensor]
    inner_nodes: list[str]  # those of its function or subgraphs
    constant: bool = False
    flops: int | None = None


@dataclass
class Blocker:
    reason: str
    nodes: list[str]


@dataclass
class GenerationFacts:
    context: int
    chunk: int
    vocabulary: int
    source: str | None
    start_tokens: list[int]
    stop_tokens: list[int]
    sampling: dict[str, float]
    cache: list[Tensor]  # when it is full, and with whatever an encoder leaves for the decoder
    cache_bytes: dict[str, int]  # by type
    files: list[str]


@dataclass
class ModelFacts:
    path: str
    producer: str
    opsets: dict[str, int]
    inputs: list[Tensor]
    frozen_inputs: list[Tensor]
    outputs: list[Tensor]
    dimensions: list[Dimension]
    open_inputs: list[str]  # of unknown rank
    weight_count: int
    weight_bytes: int
    flops: int
    operators: list[Total]
    blockers: list[Blocker]
    working_outputs: list[str]  # where a blocked model can be cut
    nodes: list[ModelNode]  # producers come first
    generation: GenerationFacts | None = None


@dataclass
class KernelFacts:
    name: str
    template: str
    device: str
    flops: int
    sources: list[str]
    after: list[str]  # the kernels whose results it reads
    inputs: list[str]  # the model's inputs that it reads
    outputs: list[str]  # the model's outputs that it writes
    median_ms: float | None = None

    @property
    def is_transfer(self) -> bool:
        return self.template == "copy"


@dataclass
class PlanFacts:
    method: str
    variant: str
    device: str
    sizes: dict[str, int]  # of the open dimensions, for which the figures are
    control_steps: dict[str, int]  # counts, by kind
    flops: int
    weight_bytes: int
    derived_weight_bytes: int  # the part of them that is computed at load
    input_output_bytes: int
    arena_bytes: dict[str, int]
    workspace_bytes: int
    reserved_bytes: int  # for the open blocks of memory that have a bound
    templates: list[Total]
    kernels: list[KernelFacts]

    @property
    def total_ms(self) -> float | None:
        """None unless a profile has given the kernels their times."""
        times = [kernel.median_ms for kernel in self.kernels if kernel.median_ms is not None]
        return sum(times) if times else None


@dataclass
class VariantFacts:
    name: str
    device: str
    requires: dict[str, list[str]]


@dataclass
class MethodFacts:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    dimensions: list[Dimension]
    variants: list[VariantFacts]


@dataclass
class PackageFacts:
    path: str
    producer: str
    target: dict[str, Any]
    inputs: list[Tensor]
    frozen_inputs: list[Tensor]
    outputs: list[Tensor]
    dimensions: list[Dimension]
    code_bytes: dict[str, int]
    tuning: dict[str, Any] | None
    checks: dict[str, str]
    placement: list[dict[str, str]]
    methods: list[MethodFacts]
    plans: list[PlanFacts]
    generation: GenerationFacts | None = None

    def title_of(self, plan: PlanFacts) -> str:
        """The variant's name, with its method's where there are several."""
        return plan.variant if len(self.methods) == 1 else f"{plan.method}/{plan.variant}"


def totals(items: list[tuple[str, int | None]]) -> list[Total]:
    """Counts and FLOPs by name, the most work first. FLOPs are None if no item's are known."""
    found: dict[str, Total] = {}
    for name, flops in items:
        total = found.setdefault(name, Total(name, 0, None))
        total.count += 1
        if flops is not None:
            total.flops = (total.flops or 0) + flops
    return sorted(found.values(), key=lambda each: (-(each.flops or 0), -each.count, each.name))
