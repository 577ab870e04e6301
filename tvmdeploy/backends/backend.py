"""What the compiler asks of a back end."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.template import ImportedKernel, Kernel, Template
from tvmdeploy.backends.tir import functions
from tvmdeploy.graph.cell import Cell
from tvmdeploy.graph.ir import Node
from tvmdeploy.package.plan import Launch
from tvmdeploy.sizes import Size
from tvmdeploy.toolchain.target import Target
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import IntegerGemm, TileShape
from tvmdeploy.workloads.winograd import Convolution, Winograd
from tvmdeploy.workloads.workload import Workload


class Job(NamedTuple):
    """One kernel to generate. It holds no weights, so it is cheap to send to the child process."""

    symbol: str
    kernel: Kernel | ImportedKernel
    processor: Any
    sources: tuple[str, ...]  # the model's nodes, to name if it fails


@dataclass(frozen=True)
class KernelCode:
    """A generated kernel: an object file for mod.so, or source and launches for a driver."""

    symbol: str
    object_file: bytes = b""
    workspace_bytes: Size = 0  # for each thread
    source: str = ""
    launches: tuple[Launch, ...] = ()
    computes_in_half: bool = False
    sizes: tuple[Size, ...] = ()  # what it takes after its tensors


def with_sizes(symbol: str, count: int) -> str:
    """A job's symbol, with its signature's checksum continued over a last argument of sizes."""
    if not count:
        return symbol
    label, _, checksum = symbol.rpartition("_")
    return f"{label}_{zlib.crc32(f',int32:{count}'.encode(), int(checksum, 16)):08x}"


@dataclass(frozen=True)
class Backend(ABC):
    """The templates of one kind of device, for one processor of that kind."""

    processor: Processor

    name: ClassVar[str]  # of the device, in packages and tuning records
    title: ClassVar[str]  # in messages
    templates: ClassVar[Mapping[type[Workload], type[Template[Any, Any]]]]
    # Whether a call costs so little that several small kernels may replace one pass over memory.
    has_cheap_calls: ClassVar[bool] = False
    # Whether a kernel's output may share its memory with an operand of the epilogue.
    works_in_place: ClassVar[bool] = False
    # Whether a float32 `Reduce` may be given float16 values.
    reduces_halves: ClassVar[bool] = False
    # The workloads that may store their filters in several runs, as a depth to space does. Their
    # kernels start each vector at a multiple of its width, so that it never spans two runs.
    splits_filters: ClassVar[tuple[type[Workload], ...]] = ()

    # What it can run.

    def why_not(self, node: Node) -> str | None:
        """The reason, for the placement report, if it cannot run `node`."""
        return None

    def supports(self, kind: type[Workload]) -> bool:
        return kind in self.templates

    def template(self, workload: Workload) -> Template[Any, Any]:
        return self.templates[type(workload)].implementing(workload)

    @property
    @abstractmethod
    def max_half_terms(self) -> float:
        """The most float16 terms that its kernels sum in one register; 0 if they take none."""

    @abstractmethod
    def widest_vector(self, dtype: str) -> int:
        """The most lanes in which any configuration stores a product's results."""

    def winograd(self, convolution: Convolution, dtype: str) -> Winograd | None:
        """The Winograd workload for a convolution of `dtype` inputs, if it can run one."""
        return None

    def integer_dot(self, weight: np.ndarray, depth: Access) -> str:
        """For back ends that support `IntegerGemm`: its `dot`."""
        raise NotImplementedError

    def integer_taps(self, weight: np.ndarray) -> np.ndarray:
        """The int16 weights of an `IntegerDepthwise`, as int8 if it is exact with those."""
        return weight

    def integer_product(self, product: IntegerGemm, weight: np.ndarray) -> IntegerGemm:
        """The product, with the instructions that suit its shape and its weights."""
        return replace(product, dot=self.integer_dot(weight, product.left.columns))

    @property
    def gains_from_integer_winograd(self) -> bool:
        """Whether it multiplies int16 nearly as fast as bytes, as `IntegerWinograd` needs."""
        return False

    def recurrent_tile(self, dtype: str, cell: Cell, batch: Size, hidden: int) -> TileShape:
        """For back ends that support `Recurrent`: its `tile`."""
        raise NotImplementedError

    # What things cost. Only the costs of one back end compare with each other.

    def cycles(self, workload: Workload) -> float:
        """The estimate for the default configuration."""
        return self.template(workload).default_cycles(self.processor)

    def epilogue_cycles(self, epilogue: Epilogue) -> float:
        """A rough cost for each vector of results."""
        return functions.epilogue_cycles(epilogue)

    def direct_cycles(self, convolution: Convolution) -> float:
        """The cost that Winograd's algorithm has to beat to become the default."""
        return convolution.groups * self.cycles(convolution.as_gemm())

    def keeps_cached(self, size_bytes: int) -> bool:
        """Whether a tensor of this size stays in a near cache from one kernel to the next."""
        return False

    def with_weight_price(self, price: float) -> Self:
        return replace(self, processor=replace(self.processor, weight_price=price))

    # Code generation.

    @abstractmethod
    def imported_kernel(self, function: Any, weights: tuple[int, ...]) -> ImportedKernel:
        """For a function from TVM's importer, whose arguments at `weights` lie in mod.params.

        Any parameters that it adds to the function are scratch buffers.
        """

    def for_kernel(self, kernel: Kernel | ImportedKernel) -> Self:
        """Without what this kernel does not use, so that processors which differ share its code."""
        return self

    @property
    def cpu_features(self) -> frozenset[str]:
        """The extensions that its code needs of the package's CPU."""
        return frozenset()

    @staticmethod
    @abstractmethod
    def generate(jobs: Sequence[Job], target: Target) -> list[KernelCode]:
        """The code of each job, in order."""

    def emulated(self) -> Self:
        """A back end that writes the same kernels in code which the compiling machine can run."""
        return self
