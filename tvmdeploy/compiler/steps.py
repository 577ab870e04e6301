"""The steps of a plan, before and after their kernels are settled."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.kernels.epilogue import Epilogue
from tvmdeploy.kernels.machine import Machine
from tvmdeploy.kernels.template import Kernel, Template


@dataclass(eq=False)
class Call:
    """One call of a finished kernel, which is a `Kernel` or a PrimFunc from TVM's importer."""

    kernel: Any
    reads: list[Region]
    writes: list[Region]
    sources: tuple[str, ...]
    label: str = "generic"
    flops: int = 0
    # Blocks that the first output may overwrite: each element is read once, just before.
    overwritable: list[Block] = field(default_factory=list)


@dataclass(eq=False)
class Step:
    """A use of a template, whose epilogue can still grow."""

    template: Template
    inputs: list[Region]
    weight: np.ndarray | None  # a last input, which the template packs
    epilogue: Epilogue
    operands: list[Region]
    output: Region
    sources: tuple[str, ...]

    @property
    def reads(self) -> list[Region]:
        return self.inputs + self.operands

    @property
    def writes(self) -> list[Region]:
        return [self.output]

    def settle(self, machine: Machine) -> Call:
        config = self.template.default_config(machine)
        inputs = list(self.inputs)
        if self.weight is not None:
            inputs.append(Block.holding(self.template.pack(config, self.weight)).whole)
        kernel = Kernel(self.template, config, tuple(r.argument for r in inputs), self.epilogue)
        scratch = [Block(dtype, (count,)).whole for dtype, count in self.template.scratch(config)]
        return Call(
            kernel,
            inputs + self.operands,
            [self.output, *scratch],
            self.sources,
            self.template.name,
            self.template.flops,
            self._overwritable(),
        )

    def _overwritable(self) -> list[Block]:
        output = self.epilogue.output
        if self.output != self.output.block.whole or output.access.size != output.count:
            return []
        looked_up = {each.operand for each in self.epilogue.instructions if each.lookups}
        blocks = [region.block for region in self.reads]
        return [
            region.block
            for position, region in enumerate(self.operands)
            if self.epilogue.operands[position] == output
            and position not in looked_up
            and region == region.block.whole
            and blocks.count(region.block) == 1
        ]


@dataclass
class Program:
    """Each input and each output fills a row-major block of its own."""

    inputs: dict[str, Block]
    outputs: dict[str, tuple[Block, tuple[int, ...]]]
    steps: list[Step | Call]
