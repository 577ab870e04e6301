"""A model compiled for a target: the variants of its methods, and their code."""

import math
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tvmdeploy.backends.backend import KernelCode
from tvmdeploy.backends.cpu.llvm_target import features_of
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.opencl.backend import OpenClBackend
from tvmdeploy.compiler.choices import Choices
from tvmdeploy.compiler.codegen import build_library, write_program
from tvmdeploy.compiler.pipeline import Module, PassOptions, optimize_graph
from tvmdeploy.compiler.steps import Call, cpu_features_of
from tvmdeploy.compiler.trace import Trace
from tvmdeploy.compiler.variants import Variants, plan_methods
from tvmdeploy.graph.ir import Graph
from tvmdeploy.package import PackageTarget
from tvmdeploy.package.generation import Generation
from tvmdeploy.package.manifest import MAIN, OpenClProgram
from tvmdeploy.toolchain.link import CrossCompiler
from tvmdeploy.toolchain.target import BASELINE, Target, host_target

_C = TypeVar("_C", bound=Call)


def package_target(target: Target) -> PackageTarget:
    features = tuple(sorted(features_of(target)))
    return PackageTarget(str(target), target.triple, target.arch, features)


def machine_of(target: Target) -> Machine:
    """Of a portable target, the level that most devices have."""
    features = features_of(target.levels()[target.commonest_level])
    return Machine.of(target.arch, features, is_amd=target.is_amd, core=target.core or target.cpu)


@dataclass(frozen=True)
class Model:
    """The graph of each method, the default first, and what the package carries besides."""

    graphs: Mapping[str, Graph]
    generation: Generation | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # for `generation`, by name

    @staticmethod
    def of(graph: Graph) -> "Model":
        return Model({MAIN: graph})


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

    @property
    def cpu_features(self) -> dict[str, frozenset[str]]:
        """The extensions that each variant uses, in any method."""
        methods = self.methods.values()
        return {
            name: cpu_features_of([call for each in methods for call in each[name].calls])
            for name in self.variants
        }

    def calls_on(self, device: str) -> list[Call]:
        modules = (module for variants in self.methods.values() for module in variants.values())
        return [call for module in modules for call in module.calls_on(device)]


def build_code(
    model: Model, target: Target, options: PassOptions, linker: CrossCompiler | None = None
) -> Build:
    """Run every pass, which changes the model's graphs, then generate and link the code."""
    for graph in model.graphs.values():
        optimize_graph(graph, options)
    methods = _plan_methods(model, target, options)
    return _with_code(Build(model, target, linker, options, methods))


def rebuild(build: Build, options: PassOptions) -> Build:
    """The same optimized graphs with other choices, or other limits of the GPU."""
    methods = _plan_methods(build.model, build.target, options)
    return _with_code(replace(build, options=options, methods=methods))


def emulate(build: Build, names: Container[str] | None) -> Build:
    """The named variants' plans, kernels and packed weights, in code that this machine can run.

    Without names, the same graphs are planned for the CPU alone, untuned.
    """
    options, methods = replace(build.options, trace=Trace()), build.methods
    if names is None:
        options = replace(options, offload=None, choices=Choices())
        methods = plan_methods(build.model.graphs, {BASELINE: options.cpu}, options)
    methods = {
        method: {n: _emulated(each) for n, each in variants.items() if names is None or n in names}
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


def _plan_methods(model: Model, target: Target, options: PassOptions) -> dict[str, Variants]:
    levels = {name: machine_of(level) for name, level in target.levels().items()}
    return plan_methods(model.graphs, levels, options)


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
    def emulated(call: _C) -> _C:
        backend = call.backend and call.backend.emulated()
        return replace(call, backend=backend, derivations=[*map(emulated, call.derivations)])

    calls = [*map(emulated, module.calls)]
    return replace(module, calls=calls)
