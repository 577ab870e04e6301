"""A model compiled for a target: the variants of its methods, and their code."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvmdeploy.backends.backend import KernelCode
from tvmdeploy.backends.cpu.llvm_target import required_features, tvm_target
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.opencl.backend import OpenClBackend
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.codegen import build_library, write_program
from tvmdeploy.compiler.pipeline import Module, PassOptions, optimize_graph, plan_variant
from tvmdeploy.compiler.steps import Call
from tvmdeploy.compiler.trace import Trace
from tvmdeploy.graph.ir import Graph
from tvmdeploy.package import PackageTarget
from tvmdeploy.package.generation import Generation
from tvmdeploy.package.manifest import MAIN, OpenClProgram
from tvmdeploy.toolchain.link import CrossCompiler
from tvmdeploy.toolchain.target import Target, host_target


def package_target(target: Target) -> PackageTarget:
    features = required_features(target, tvm_target(target))
    return PackageTarget(str(target), target.triple, target.arch, tuple(sorted(features)))


def machine_of(target: Target) -> Machine:
    features = required_features(target, tvm_target(target))
    return Machine.of(target.arch, features, is_amd=target.is_amd)


@dataclass(frozen=True)
class Model:
    """The graph of each method, the default first, and what the package carries besides."""

    graphs: Mapping[str, Graph]
    generation: Generation | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # for `generation`, by name

    @staticmethod
    def of(graph: Graph) -> "Model":
        return Model({MAIN: graph})


Variants = dict[str, Module]  # in order of preference


@dataclass
class Build:
    """What `build_code` makes, and `packaging.write_build` writes as a package."""

    model: Model
    target: Target
    linker: CrossCompiler | None
    options: PassOptions
    methods: dict[str, Variants]
    library: bytes = b""
    workspace_bytes: int = 0
    opencl: OpenClProgram | None = None
    tuning: dict[str, Any] | None = None  # which kernels tuning records configured
    # Shared with the builds that derive from this one, so that only new kernels are compiled.
    compiled: dict[Hashable, KernelCode] = field(default_factory=dict)

    @property
    def variants(self) -> Variants:
        """Those of the default method."""
        return next(iter(self.methods.values()))

    @property
    def preferred(self) -> Module:
        return next(iter(self.variants.values()))

    def calls_on(self, device: str) -> list[Call]:
        modules = (module for variants in self.methods.values() for module in variants.values())
        return [call for module in modules for call in module.calls_on(device)]


def build_code(
    model: Model, target: Target, options: PassOptions, linker: CrossCompiler | None = None
) -> Build:
    """Run every pass, which changes the model's graphs, then generate and link the code."""
    for graph in model.graphs.values():
        optimize_graph(graph, options)
    return _with_code(Build(model, target, linker, options, _plan_methods(model, options)))


def rebuild(build: Build, options: PassOptions) -> Build:
    """The same optimized graphs with other choices, or other limits of the GPU."""
    methods = _plan_methods(build.model, options)
    return _with_code(replace(build, options=options, methods=methods))


def emulate(build: Build, *, without_opencl: bool = False) -> Build:
    """The same plans, kernels and packed weights, in code that this machine can run.

    `without_opencl` plans the same graphs for the CPU alone, untuned.
    """
    options, methods = replace(build.options, trace=Trace()), build.methods
    if without_opencl:
        options = replace(options, offload=None, choices=Choices())
        methods = _plan_methods(build.model, options)
    methods = {
        method: {name: _emulated(module) for name, module in variants.items()}
        for method, variants in methods.items()
    }
    return _with_library(
        Build(build.model, host_target(), None, options, methods, opencl=build.opencl)
    )


def fit_work_groups(build: Build, limits: Mapping[str, int]) -> bool:
    """Shrink the work-groups that exceed their function's limit; False if none does."""
    changed = False
    for call in build.calls_on("opencl"):
        for launch in call.code.launches:
            limit = limits[launch.function]
            if math.prod(launch.local_size) > limit > 0 and isinstance(call.backend, OpenClBackend):
                call.backend = OpenClBackend(call.backend.processor.limited_to(limit))
                changed = True
    if changed:
        build.opencl = write_program(build.calls_on("opencl"), build.target)
    return changed


def smallest_work_group(build: Build) -> int:
    """The lowest limit on any OpenCL kernel's work-groups, after `fit_work_groups`."""
    backends = (call.backend for call in build.calls_on("opencl"))
    return min(
        each.processor.max_work_group for each in backends if isinstance(each, OpenClBackend)
    )


def _plan_methods(model: Model, options: PassOptions) -> dict[str, Variants]:
    def plan() -> dict[str, Variants]:
        return {name: _plan_variants(graph, options) for name, graph in model.graphs.items()}

    methods = plan()
    return plan() if options.choices.reconsider() else methods


def _plan_variants(graph: Graph, options: PassOptions) -> Variants:
    device, offload = options.preferred.name, options.offload
    variants = {device: plan_variant(graph, options)}
    # A model that stays wholly on the CPU should not need a driver to run.
    if offload and (offload.cpu_fallback or not variants[device].calls_on(device)):
        variants["cpu"] = plan_variant(graph, replace(options, offload=None))
    return variants


def _with_code(build: Build) -> Build:
    with build.options.trace.timing("generate"):
        opencl = write_program(build.calls_on("opencl"), build.target)
    return _with_library(replace(build, opencl=opencl, tuning=build.options.choices.report()))


def _with_library(build: Build) -> Build:
    library, workspace_bytes = build_library(
        build.calls_on("cpu"), build.target, build.linker, build.compiled, build.options.trace
    )
    return replace(build, library=library, workspace_bytes=workspace_bytes)


def _emulated(module: Module) -> Module:
    calls = [
        replace(each, backend=each.backend and each.backend.emulated()) for each in module.calls
    ]
    return replace(module, calls=calls)
