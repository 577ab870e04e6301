"""Collects the steps of a program, with the copies that each kernel's layout calls for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmdeploy.backends.backend import Backend
from tvmdeploy.compiler.choices import AlgorithmDecision, Choices
from tvmdeploy.compiler.steps import AnyStep, Step
from tvmdeploy.compiler.views import Block, View
from tvmdeploy.sizes import Shape, Size, Span, Symbol, product
from tvmdeploy.workloads.access import pitch
from tvmdeploy.workloads.elementwise import Border, Elementwise
from tvmdeploy.workloads.epilogue import Epilogue, Instruction, Lookup, Operand
from tvmdeploy.workloads.workload import Workload

# A constant stays an array until its reader is known, and is then stored in the reader's order.
Tensor = View | np.ndarray


class Emitter:
    def __init__(self, backend: Backend, choices: Choices) -> None:
        self.choices = choices
        self.convolutions: list[tuple[AlgorithmDecision, tuple[str, ...]]] = []
        # New steps take their back end and sources from here. `lower` sets them for each node.
        self.backend = backend
        self.sources: tuple[str, ...] = ()
        self.allows_winograd = self.allows_strassen = False
        self.steps: list[AnyStep] = []
        self.symbols: list[Symbol] = []  # those that the steps set
        self._copies: dict[tuple[View, tuple[int, ...]], View] = {}

    def view(self, tensor: Tensor, order: Sequence[int] | None = None) -> View:
        """A view as it is; a constant stored in `order`, without its broadcast repeats."""
        if isinstance(tensor, View):
            return tensor
        order = range(tensor.ndim) if order is None else order
        distinct = tensor[(*(slice(None if stride else 1) for stride in tensor.strides), ...)]
        stored = View.of(Block.holding(np.array(distinct.transpose(order), order="C", copy=None)))
        return stored.transpose(np.argsort(order).tolist()).broadcast(tensor.shape)

    def run(
        self,
        workload: Workload,
        inputs: Sequence[View],
        output: View,
        order: Sequence[int],
        weight: np.ndarray | None = None,
    ) -> View:
        """Fill `output` with a workload whose domain walks the output's axes in `order`."""
        epilogue = Epilogue((Instruction("result", output.dtype),), (), output.operand(order))
        regions = [view.region for view in inputs]
        self.steps.append(
            Step(workload, regions, weight, epilogue, [], output.region, self.sources, self.backend)
        )
        return output

    def map(self, function: str, tensors: Sequence[Tensor], shape: Shape, dtype: str) -> View:
        output = View.new(dtype, shape, _leading_order(tensors, shape))
        self._elementwise(tensors, output, Instruction(function, dtype, tuple(range(len(tensors)))))
        return output

    def table(self, picks: View, entries: np.ndarray) -> View:
        """The entries are an operand, so that layers with other tables share their kernel."""
        output = View.new(entries.dtype.name, picks.shape, _leading_order([picks], picks.shape))
        data = self.view(entries.reshape(*[1] * (len(picks.shape) - 1), -1))
        last = Instruction("table", output.dtype, (0,))
        self._elementwise([picks], output, last, (data, [len(data.shape) - 1]))
        return output

    def take(self, data: Tensor, indices: dict[int, Tensor], shape: Shape) -> View:
        data = self.view(data)
        output = View.new(data.dtype, shape, data.memory_order())
        picks: list[Tensor] = []
        lookups = []
        for axis, index in indices.items():
            length, checked = data.shape[axis], index.dtype != "uint32"
            if isinstance(index, np.ndarray):
                index = (index % length if isinstance(length, int) else index).astype(np.int32)
                checked = bool((index < 0).any())
            picks.append(index)
            lookups.append(Lookup(length, data.strides[axis], checked))
        last = Instruction("take", data.dtype, tuple(range(len(picks))), lookups=tuple(lookups))
        self._elementwise(picks, output, last, (data, list(indices)))
        return output

    def copy(self, source: Tensor, target: View) -> View:
        self._elementwise([source], target, None)
        return target

    def copy_in_order(self, view: View, order: Sequence[int]) -> View:
        key = (view, tuple(order))
        if key not in self._copies:
            self._copies[key] = self.copy(view, View.new(view.dtype, view.shape, order))
        return self._copies[key]

    def forward(self, tensor: Tensor) -> View:
        """Workloads take no negative strides."""
        view = self.view(tensor)
        return view if view.runs_forward else self.copy_in_order(view, view.memory_order())

    def row_major(self, tensor: Tensor) -> View:
        view = self.view(tensor)
        return view if view.is_row_major else self.copy_in_order(view, view.axes)

    def reshape(self, view: View, shape: Shape) -> View:
        result = view.reshape(shape)
        result = result or self.copy_in_order(view, view.order_for_reshape(shape)).reshape(shape)
        assert result is not None
        return result

    def pad(
        self, view: View, widths: Sequence[tuple[Size, Size]], fill: float, order: Sequence[int]
    ) -> View:
        shape = tuple(n + sum(width) for n, width in zip(view.shape, widths, strict=True))
        output = inside = View.new(view.dtype, shape, order)
        for axis, (before, _) in enumerate(widths):
            inside = inside.slice(axis, Span(before, view.shape[axis]))
        self.copy(view, inside)
        if shape == view.shape:
            return output
        border = Border(output.block.shape, tuple(widths[axis] for axis in order))
        epilogue = Epilogue((_literal(np.array(fill, view.dtype)),), (), output.operand(order))
        self.steps.append(
            Step(border, [], None, epilogue, [], output.region, self.sources, self.backend)
        )
        return output

    def _elementwise(
        self,
        tensors: Sequence[Tensor],
        output: View,
        last: Instruction | None,
        table: tuple[View, list[int]] | None = None,
    ) -> None:
        """Load `tensors`, apply `last`, and store. A "take" looks in `table` along some axes."""
        order = output.memory_order()
        instructions, regions = [], []
        operands: list[Operand] = []
        for tensor in tensors:
            if isinstance(tensor, np.ndarray):
                if tensor.size == 1:
                    instructions.append(_literal(tensor))
                    continue
                tensor = self.view(tensor[(None,) * (len(order) - tensor.ndim)], order)
            instructions.append(Instruction("load", tensor.dtype, operand=len(operands)))
            operands.append(tensor.broadcast(output.shape).operand(order))
            regions.append(tensor.region)
        if table is not None and last is not None:
            data, axes = table
            unindexed = data
            for axis in axes:
                unindexed = unindexed.slice(axis, range(1))
            access = unindexed.broadcast(output.shape).access(order)
            last = replace(last, operand=len(operands))
            operands.append(replace(data.operand(order), access=access))
            regions.append(data.region)
        instructions += [last] if last else []
        epilogue = Epilogue(tuple(instructions), tuple(operands), output.operand(order))
        step = Step(
            Elementwise(), [], None, epilogue, regions, output.region, self.sources, self.backend
        )
        self.steps.append(step)


def _literal(number: np.ndarray) -> Instruction:
    return Instruction("constant", number.dtype.name, literal=number.tobytes())


def _leading_order(tensors: Sequence[Tensor], shape: Shape) -> list[int]:
    """The memory order of the largest operand, so that a layout carries through the graph."""
    views = [tensor.broadcast(shape) for tensor in tensors if isinstance(tensor, View)]
    if not views:
        return list(range(len(shape)))

    def rank(view: View) -> tuple[float, bool]:
        distinct = product(n for n, s in zip(view.shape, view.strides, strict=True) if s)
        # Of two layouts, the one that some kernel chose beats the one that the model came with.
        return pitch(distinct), not view.is_row_major

    return max(views, key=rank).memory_order()
