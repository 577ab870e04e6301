"""Builds configurations of one kernel, each as a package that makes a single call."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmdeploy.compiler.build import package_target
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.codegen import build_library, write_program
from tvmdeploy.compiler.packaging import Code, write_calls
from tvmdeploy.compiler.planning.transfers import add_transfers
from tvmdeploy.compiler.steps import Call, Head, Program, RunnerStep, Step
from tvmdeploy.compiler.views import Block, Region
from tvmdeploy.package import Package
from tvmdeploy.package.plan import SizeStep
from tvmdeploy.sizes import evaluate, symbols_in
from tvmdeploy.toolchain.link import CrossCompiler
from tvmdeploy.toolchain.target import Target

OUTPUT = "output"


class CandidateBuilder:
    def __init__(self, target: Target, linker: CrossCompiler | None, folder: Path) -> None:
        self._target, self._linker, self._folder = target, linker, folder
        self._no_code = Code(package_target(target), *build_library([], target, linker))
        self._numbers = itertools.count()

    def build(self, step: Step, configs: Sequence[Any], sizes: Mapping[str, int]) -> list[Package]:
        """The packages share one library, because linking takes as long as compiling.

        An open kernel stays open, and its package sets the symbols to `sizes`.
        """
        candidates, code = [_alone(step, config, sizes) for config in configs], self._no_code
        if step.device == "cpu":
            calls = [call for _, call in candidates]
            code = Code(code.target, *build_library(calls, self._target, self._linker))
        return [self._write(program, call, code) for program, call in candidates]

    def _write(self, program: Program, call: Call, code: Code) -> Package:
        if call.device != "cpu":
            code = replace(code, opencl=write_program([call], self._target))
        settings = [s.configure(Choices()) for s in program.steps if isinstance(s, RunnerStep)]
        path = self._folder / f"candidate{next(self._numbers)}.tar"
        return write_calls(program, [*settings, call], code, path)


def _alone(step: Step, config: Any, sizes: Mapping[str, int]) -> tuple[Program, Call]:
    """The step with blocks of its own: constants keep their data, and the rest become inputs."""

    def own(region: Region) -> Region:
        start, count = (max(evaluate(n, sizes), 0) for n in (region.start, region.count))
        if (data := region.block.data) is not None:
            return Block.holding(np.resize(data.reshape(-1)[start:][:count], count)).whole
        return Block(region.block.dtype, (count,)).whole

    step = replace(
        step,
        inputs=[own(region) for region in step.inputs],
        operands=[own(region) for region in step.operands],
        output=own(step.output),
    )
    variables = (region.block for region in step.reads if region.block.data is None)
    inputs = {f"input{number}": block for number, block in enumerate(variables)}
    (call,) = add_transfers([step.configure(Choices({step.decision: config}))], inputs.values())
    symbols = sorted(symbols_in((step.workload, step.epilogue)), key=str)
    settings = [RunnerStep(SizeStep("size", (), (), s.name, sizes[s.name]), ()) for s in symbols]
    heads = [Head(OUTPUT, step.output.block, step.output.block.shape)]
    return Program(inputs, heads, [*settings, step], symbols=symbols), call
