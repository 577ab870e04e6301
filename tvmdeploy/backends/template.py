"""What a template is, and how one becomes a kernel."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import tvm_ffi

from tvmdeploy.backends.packing import Packed
from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.tir.builder import Buffer, KernelBuilder
from tvmdeploy.backends.tir.store import Store
from tvmdeploy.sizes import Size
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.workload import Workload

Argument = tuple[str, Size]  # dtype and element count
# Marks a configuration's field that older tuning records lack. They leave it out at its default.
ADDED_KNOB = {"added": True}


_P = TypeVar("_P", bound=Processor)
_B = TypeVar("_B", bound=KernelBuilder)


class Template(Workload, Generic[_P, _B]):
    """One back end's way to compute a workload, whose class it also extends.

    The code is a pure function of the workload, a configuration, the processor and the epilogue.
    """

    # Raise it when a configuration comes to mean other code, so that old tuning records are unused.
    version = 1
    # What tuning records call a configuration that is a plain number.
    knob = "value"

    @classmethod
    def implementing(cls, workload: Any) -> Self:
        return cls(**{each.name: getattr(workload, each.name) for each in fields(workload)})

    @abstractmethod
    def emit(self, code: _B, config: Any, buffers: list[Buffer], store: Store) -> None:
        """Write the kernel. `buffers` holds the inputs, then the scratch buffers."""

    def configs(self, machine: _P) -> Sequence[Hashable]:
        """Every valid configuration."""
        return [None]

    def estimate(self, config: Any, machine: _P) -> float:
        """Cycles on one core, by a model that only has to rank the configurations."""
        return 0.0

    def estimated_configs(self, machine: _P) -> Sequence[Hashable]:
        """The configurations that `estimate` can rank. Only tuning tries the others."""
        return self.configs(machine)

    def default_config(self, machine: _P) -> Any:
        configs = self.estimated_configs(machine)
        return min(configs, key=lambda config: self.estimate(config, machine))

    def default_cycles(self, machine: _P) -> float:
        return self.estimate(self.default_config(machine), machine)

    def pack(self, config: Any, weight: np.ndarray) -> np.ndarray | Packed:
        """Rearrange the constant weight, which is the last input, for `config`.

        Variants can share one copy of a weight whose packing is described, as a `Packed`.
        """
        return weight

    def extensions(self, config: Any) -> frozenset[str]:
        """The AArch64 extensions that `emit` uses if the CPU has them. It is shown no others."""
        return frozenset()

    def added_weight_bytes(self, config: Any) -> int:
        """How much larger `pack` makes the weight, apart from padding."""
        return 0

    def scratch(self, config: Any) -> list[Argument]:
        """Buffers that all threads share for the length of one call."""
        return []


@dataclass(frozen=True)
class Kernel:
    """Everything that decides a kernel's code, so that equal kernels are compiled once."""

    template: Template[Any, Any]
    config: Hashable
    inputs: tuple[Argument, ...]
    epilogue: Epilogue
    # The arguments that are known to hold no large number, so that a sum may start from them.
    modest: frozenset[int] = frozenset()

    @property
    def extensions(self) -> frozenset[str]:
        """Those of its template, and half arithmetic if it has such values."""
        dtypes = {each.dtype for each in self.epilogue.instructions}
        has_half = "float16" in (getattr(self.template, "dtype", None), *dtypes)
        return self.template.extensions(self.config) | ({"fullfp16"} if has_half else set())

    def write(self, code: KernelBuilder) -> None:
        """The arguments are the inputs, the epilogue's operands, the output, then any scratch."""
        domain = self.template.domain(self.epilogue)
        assert domain is not None
        code.modest = self.modest
        inputs = [code.parameter(*argument) for argument in self.inputs]
        store = Store(code, self.epilogue, domain)
        scratch = [code.parameter(*argument) for argument in self.template.scratch(self.config)]
        with code.reading_sizes():
            self.template.emit(code, self.config, inputs + scratch, store)


@dataclass(frozen=True, eq=False)
class ImportedKernel:
    """A PrimFunc from TVM's importer, equal to any other with the same code."""

    function: Any
    unaligned: tuple[int, ...] = ()  # the arguments that are aligned only to their elements

    extensions: ClassVar[frozenset[str]] = frozenset()

    def __hash__(self) -> int:
        return int(tvm_ffi.structural_hash(self.function))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ImportedKernel)
            and self.unaligned == other.unaligned
            and bool(tvm_ffi.structural_equal(self.function, other.function))
        )
