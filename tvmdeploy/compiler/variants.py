"""Plans a model once for each device and CPU level that would run other kernels."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tvmdeploy.backends.cpu.backend import CpuBackend
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.compiler.pipeline import Module, PassOptions, plan_variant
from tvmdeploy.compiler.planning.sharing import share_weights
from tvmdeploy.compiler.steps import cpu_features_of
from tvmdeploy.graph.ir import Graph
from tvmdeploy.toolchain.target import variant_device, variant_name

Variants = dict[str, Module]  # in order of preference
_Methods = dict[str, Module]


def plan_methods(
    graphs: Mapping[str, Graph], levels: Mapping[str, Machine], options: PassOptions
) -> dict[str, Variants]:
    """Every method gets the same variants, so that one name chooses for the whole model."""

    def plan() -> dict[str, _Methods]:
        variants = dict(_for_levels(graphs, levels, options))
        device, offload = options.preferred.name, options.offload
        modules = (module for methods in variants.values() for module in methods.values())
        # A model that stays wholly on the CPU should not need a driver to run.
        if offload and (offload.cpu_fallback or not any(m.calls_on(device) for m in modules)):
            variants |= _for_levels(graphs, levels, replace(options, offload=None))
        return variants

    variants = plan()
    if options.choices.reconsider():
        variants = plan()
    if options.small_package:
        with options.trace.timing("configure"):
            _share_weights(variants, levels, options)
    return {method: {n: each[method] for n, each in variants.items()} for method in graphs}


def _share_weights(
    variants: Mapping[str, _Methods], levels: Mapping[str, Machine], options: PassOptions
) -> None:
    """The stored layout is that of the CPU variant which most devices run."""
    machines = {
        variant_name(device, level): machine
        for device in map(variant_device, variants)
        for level, machine in levels.items()
    }

    def rank(name: str) -> tuple[bool, bool]:
        return variant_device(name) != "cpu", not machines[name].features <= options.cpu.features

    share_weights(
        (module.calls, CpuBackend(machines[name]))
        for name in sorted(variants, key=rank)
        for module in variants[name].values()
    )


def _for_levels(
    graphs: Mapping[str, Graph], levels: Mapping[str, Machine], options: PassOptions
) -> Iterator[tuple[str, _Methods]]:
    """A plan stands for every level that has what its kernels use, and is named for the lowest."""
    remaining = list(levels)
    while remaining:
        own = replace(options, cpu=levels[remaining[0]])
        methods = {name: plan_variant(graph, own) for name, graph in graphs.items()}
        used = cpu_features_of([call for module in methods.values() for call in module.calls])
        served = [level for level in remaining if used <= levels[level].features]
        yield variant_name(options.preferred.name, served[-1]), methods
        remaining = remaining[len(served) :]
