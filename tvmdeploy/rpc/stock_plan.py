"""A package's CPU plan as this machine drives it on a stock TVM server, one kernel at a time."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.package import Package
from tvmdeploy.package.dimensions import sizes_set_by
from tvmdeploy.package.manifest import Variant
from tvmdeploy.package.plan import (
    SCRATCH,
    CheckStep,
    ControlStep,
    DerivedWeight,
    Ref,
    SizeStep,
    Step,
    Tensor,
    ViewStep,
)
from tvmdeploy.package.sizes import DTYPES
from tvmdeploy.rpc.wire import RemoteTensor
from tvmdeploy.sizes import Size, evaluate, round_up, substitute, upper

_ALIGNMENT = 64
_REMEDY = "Serve the device with `tvmdeploy serve`"
_DRIVEN_FEATURES = {"symbols", "derived_weights"}


class StockPlan:
    """The default method, with all its blocks in one arena, which the inputs' `shapes` lay out."""

    def __init__(self, package: Package, shapes: Mapping[str, tuple[int, ...]]) -> None:
        method = package.methods[0]
        fitting = list(filter(_can_be_driven, method.variants))
        if not fitting:
            raise InputError(
                f"{package.path} has no CPU plan that a stock TVM server can run. {_REMEDY}, "
                "which also runs OpenCL."
            )
        self.plan, self._symbols = fitting[0].plan, {each.name: each for each in method.symbols}
        self.values = sizes_set_by(method.inputs, shapes)
        controls = (node for node in self.plan.nodes if isinstance(node, ControlStep))
        ends = self._ends()
        if ends is None or not all(isinstance(each, SizeStep | CheckStep) for each in controls):
            raise InputError(
                f"a stock TVM server cannot run {package.path}: it has a branch, a loop, a random "
                f"operator, or a size from the data that has no bound. {_REMEDY}."
            )
        most_sizes = max((len(step.info.sizes) for step in self.plan.steps if step.info), default=0)
        # The arena starts with the place for a kernel's sizes.
        self._starts, self.size = {}, round_up(4 * most_sizes + 1, _ALIGNMENT)
        for storage, end in ends.items():
            self._starts[storage] = self.size
            self.size += round_up(end, _ALIGNMENT)

    def _ends(self) -> dict[int, int] | None:
        """The most bytes that each block can need."""
        ends: dict[int, int] = {}
        for tensor in self.plan.tensors:
            end = upper(substitute(tensor.offset + tensor.nbytes, self.values))
            if end == float("inf"):
                return None
            ends[tensor.storage] = max(ends.get(tensor.storage, 0), int(end))
        return ends

    def number(self, size: Size) -> int:
        return evaluate(size, self.values)

    def remote(self, arena: int, tensor: Tensor) -> RemoteTensor:
        shape = tuple(max(self.number(size), 0) for size in tensor.shape)
        offset = 0 if 0 in shape else self.number(tensor.offset)
        return RemoteTensor(arena + self._starts[tensor.storage] + offset, tensor.dtype, shape)

    def arguments(self, arena: int, step: Step) -> list[RemoteTensor]:
        tensors = [*map(self.plan.tensor, step.inputs), *step.outputs]
        count = len(step.info.sizes) if step.info else 0
        sizes = [RemoteTensor(arena, "int32", (count,))] if count else []
        return [*(self.remote(arena, tensor) for tensor in tensors), *sizes]

    def steps(self, read: Callable[[Ref], int]) -> Iterator[Step]:
        """Those that have results. Run each before taking the next, which may `read` from it."""
        for node in self.plan.nodes:
            if isinstance(node, SizeStep):
                value = read(node.inputs[0]) if node.value is None else self.number(node.value)
                symbol = self._symbols[node.symbol]
                if not symbol.low <= value <= symbol.high:
                    raise _refusal(f"the computed size {value} is out of range", node.sources)
                self.values[node.symbol] = value
            elif isinstance(node, CheckStep):
                excess = self.number(node.left - node.right)
                if excess > 0 or (excess and node.relation == "=="):
                    raise _refusal(node.message, node.sources)
            elif isinstance(node, Step) and not isinstance(node, ViewStep):
                results = node.info.results if node.info else None
                if results is None or self.number(results) > 0:
                    yield node


class DerivingRoom:
    """Where the stored tensors, sizes and scratch blocks of a derived weight's steps lie."""

    def __init__(self, weight: DerivedWeight, stored: Mapping[str, bytes | memoryview]) -> None:
        self.size = 0
        self.contents: list[tuple[int, bytes | memoryview]] = []  # each at its offset
        self._steps: list[tuple[str, list[RemoteTensor | None]]] = []
        places: dict[str, RemoteTensor] = {}
        for step in weight.steps:
            for name in set(step.inputs) - places.keys():
                places[name] = self._holding(stored[name], "uint8", len(stored[name]))
            tensors: list[RemoteTensor | None] = [places[name] for name in step.inputs]
            if step.scratch_bytes:
                places[SCRATCH] = self._block("uint8", step.scratch_bytes)
            tensors.append(places[SCRATCH] if step.scratch_bytes else None)
            if step.sizes:
                sizes = np.array(step.sizes, np.int32)
                tensors.append(self._holding(sizes.tobytes(), "int32", sizes.size))
            self._steps.append((step.function, tensors))

    def _block(self, dtype: str, count: int) -> RemoteTensor:
        start, self.size = self.size, self.size + round_up(count * DTYPES[dtype], _ALIGNMENT)
        return RemoteTensor(start, dtype, (count,))

    def _holding(self, data: bytes | memoryview, dtype: str, count: int) -> RemoteTensor:
        self.contents.append((self.size, data))
        return self._block(dtype, count)

    def calls(self, start: int, weight: RemoteTensor) -> Iterator[tuple[str, list[RemoteTensor]]]:
        """Each step's function and arguments, if the room is at the address `start`."""
        for function, tensors in self._steps:
            yield (
                function,
                [
                    RemoteTensor(start + t.address, t.dtype, t.shape) if t else weight
                    for t in tensors
                ],
            )


def _can_be_driven(variant: Variant) -> bool:
    """The server reports no CPU features, so it gets the baseline."""
    needs = variant.requires
    is_baseline = variant.device == "cpu" and not needs.cpu_features
    return is_baseline and _DRIVEN_FEATURES.issuperset(needs.runner_features)


def _refusal(reason: str, sources: tuple[str, ...]) -> InputError:
    place = f", at {', '.join(map(repr, sources))}" if sources else ""
    return InputError(f"the model does not run on these inputs: {reason}{place}. Give others.")
