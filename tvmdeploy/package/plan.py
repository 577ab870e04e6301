"""A plan: the steps of one variant, over tensors whose places in memory are decided."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tvmdeploy.package.json_fields import json_key
from tvmdeploy.package.sizes import DTYPES
from tvmdeploy.sizes import Shape, Size, product, typical

BUFFER_SCOPE = "global"
DEVICE_TYPES = {"cpu": 1, "opencl": 4}  # DLPack's numbers
SCRATCH = ""  # among the inputs of a `Derivation`: what the one before it wrote
_MAX_RANK = 64


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: Shape
    storage: int  # the block of memory that it lies in
    offset: Size = 0  # in bytes
    device: str = "cpu"
    scope: str = BUFFER_SCOPE

    def __post_init__(self) -> None:
        numbers = [n for n in (*self.shape, self.offset) if isinstance(n, int)]
        is_valid = self.dtype in DTYPES and len(self.shape) <= _MAX_RANK
        is_small = (
            is_valid
            and product(n for n in self.shape if isinstance(n, int)) * DTYPES[self.dtype] < 1 << 63
        )
        if not (is_small and min(numbers, default=0) >= 0):
            raise ValueError(f"{self.dtype} {list(self.shape)} is not a valid tensor")

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * DTYPES[self.dtype]


class Ref(NamedTuple):
    """One output of one of the plan's nodes."""

    node: int
    output: int = 0


@dataclass(frozen=True)
class HeldTensor:
    """Where a tensor of the model lies in a step's output. Offset and strides count elements."""

    tensor: str
    shape: Shape
    output: int = 0
    strides: tuple[Size, ...] | None = None  # row-major if None
    offset: Size = 0


@dataclass(frozen=True)
class Launch:
    """One enqueued function of the OpenCL program."""

    function: str
    global_size: tuple[Size, ...] = field(metadata=json_key("global"))
    local_size: tuple[int, ...] = field(metadata=json_key("local"))


@dataclass(frozen=True)
class StepInfo:
    """A step's entry in `kernels`."""

    template: str
    sources: tuple[str, ...]  # the model's nodes that it computes
    flops: Size
    holds: tuple[HeldTensor, ...] | None = None  # None if the package does not record them
    launches: tuple[Launch, ...] = ()
    sizes: tuple[Size, ...] = ()  # the kernel's arguments after its tensors
    results: Size | None = None  # the step is skipped if this is 0
    workspace_bytes: Size | None = None  # for each thread, where the plan's may not be enough


@dataclass(frozen=True)
class Node:
    name: str
    inputs: tuple[Ref, ...]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Argument(Node):
    """A tensor that exists before the first step. It has no inputs and one output."""


@dataclass(frozen=True)
class Input(Argument):
    """One of the method's inputs."""


@dataclass(frozen=True)
class Weight(Argument):
    """The tensor of this name in mod.params."""


@dataclass(frozen=True)
class Derivation:
    """A call of a function of mod.so that helps to compute a weight at load."""

    function: str = field(metadata=json_key("func_name"))
    inputs: tuple[str, ...]  # tensors of mod.params, or SCRATCH
    sizes: tuple[int, ...]
    scratch_bytes: int = 0  # if not 0, it writes the scratch block and not the weight


@dataclass(frozen=True)
class DerivedWeight(Weight):
    """It is not in mod.params. Plans that have one of the same name share it."""

    steps: tuple[Derivation, ...] = field(metadata=json_key("derive"))

    def __post_init__(self) -> None:
        writes = [step.scratch_bytes != 0 for step in self.steps]
        reads = [SCRATCH in step.inputs for step in self.steps]
        is_chained = [False, *writes] == [*reads, False] and not any(map(min, reads, writes))
        numbers = (n for step in self.steps for n in (*step.sizes, step.scratch_bytes))
        if not self.steps or not is_chained or min(numbers) < 0:
            raise ValueError(f"the steps of {self.name!r} do not derive it")


@dataclass(frozen=True)
class State(Argument):
    """A block of the manifest's `state`, which steps may write."""


@dataclass(frozen=True)
class Step(Node):
    info: StepInfo | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class KernelStep(Step):
    """Calls a function of mod.so, or enqueues its `info.launches` if its tensors are on OpenCL."""

    function: str = field(metadata=json_key("func_name"))


@dataclass(frozen=True)
class CopyStep(Step):
    """Copies its input to its output, on any two devices."""


@dataclass(frozen=True)
class ViewStep(Step):
    """Runs nothing: its output is memory that its inputs already fill."""


@dataclass(frozen=True)
class ControlStep(Step):
    """The runner does it itself, and it has no outputs."""


@dataclass(frozen=True)
class SizeStep(ControlStep):
    """Sets a symbol to `value`, or else to the one int64 of its input."""

    symbol: str
    value: Size | None = None
    sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class RandomStep(ControlStep):
    """Sets a symbol to 31 bits from the session's generator."""

    symbol: str


@dataclass(frozen=True)
class CheckStep(ControlStep):
    """Ends the run with `message` unless `left` is equal to, or at most, `right`."""

    left: Size
    relation: str
    right: Size
    message: str
    sources: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.relation not in ("==", "<="):
            raise ValueError(f"the relation {self.relation!r} is unknown")


@dataclass(frozen=True)
class BranchStep(ControlStep):
    """Runs the next `then_nodes` nodes if `condition` is not 0, or else the `else_nodes` after."""

    condition: Size
    then_nodes: int
    else_nodes: int


@dataclass(frozen=True)
class LoopStep(ControlStep):
    """Repeats the next `body_nodes` nodes while `condition` is not 0."""

    condition: Size
    body_nodes: int


@dataclass(frozen=True)
class DelegateStep(Step):
    """Hands its inputs to the variant's delegate of this name."""

    delegate: str


class Reservation(NamedTuple):
    """The most that an open block of memory can need."""

    storage: int
    bytes: int


@dataclass(frozen=True)
class Plan:
    """Raises ValueError at a reference that leads nowhere. The runner checks the memory plan."""

    nodes: tuple[Node, ...]  # in execution order
    heads: tuple[Ref, ...]  # the method's outputs, then the lengths of those that have one
    workspace_bytes: int = 0
    reserved: tuple[Reservation, ...] = ()

    def __post_init__(self) -> None:
        for position, node in enumerate(self.nodes):
            self._check_references(node.inputs, position)
            if isinstance(node, Argument) and (node.inputs or len(node.outputs) != 1):
                raise ValueError(f"the node {node.name!r} must have no inputs and one output")
        self._check_references(self.heads, len(self.nodes))
        self._check_bodies()

    def tensor(self, reference: Ref) -> Tensor:
        return self.nodes[reference.node].outputs[reference.output]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for node in self.nodes for tensor in node.outputs]

    @property
    def steps(self) -> list[Step]:
        """Those that run, which views do not. The runner's reports number them in this order."""
        idle = ViewStep | ControlStep
        return [n for n in self.nodes if isinstance(n, Step) and not isinstance(n, idle)]

    def storage_bytes(self) -> dict[int, int]:
        """The size of each block of memory, with the symbols at their typical values."""
        sizes: dict[int, int] = {}
        for tensor in self.tensors:
            end = typical(tensor.offset + tensor.nbytes)
            sizes[tensor.storage] = max(sizes.get(tensor.storage, 0), end)
        return sizes

    def _check_references(self, references: tuple[Ref, ...], limit: int) -> None:
        for node, output in references:
            if not (0 <= node < limit and 0 <= output < len(self.nodes[node].outputs)):
                raise ValueError(f"output {output} of node {node} is read before it exists")

    def _check_bodies(self) -> None:
        ends = [len(self.nodes)]  # of the bodies that are open, the innermost last
        for start, node in enumerate(self.nodes, 1):
            while ends[-1] < start:
                ends.pop()
            if isinstance(node, BranchStep):
                counts = [node.then_nodes + node.else_nodes, node.then_nodes]
            else:
                counts = [node.body_nodes] if isinstance(node, LoopStep) else []
            for count in counts:
                if not start <= start + count <= ends[-1]:
                    raise ValueError(f"the body of {node.name!r} leaves the one around it")
                ends.append(start + count)
