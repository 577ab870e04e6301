"""The compiler's passes, in order. Compiling and tuning both run this list."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tvmdeploy.backends.backend import Backend
from tvmdeploy.backends.cpu.backend import CpuBackend
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.opencl.backend import OpenClBackend
from tvmdeploy.backends.opencl.device import Gpu
from tvmdeploy.compiler.analysis.algorithms import FastProducts
from tvmdeploy.compiler.choices import Choices, WithoutWinograd
from tvmdeploy.compiler.failures import working_on
from tvmdeploy.compiler.fusion.attention import fuse_attention
from tvmdeploy.compiler.fusion.bottlenecks import fuse_bottlenecks
from tvmdeploy.compiler.fusion.epilogues import fuse_epilogues
from tvmdeploy.compiler.fusion.literals import lift_literals
from tvmdeploy.compiler.fusion.widening import fuse_widening
from tvmdeploy.compiler.listing import calls_listing, graph_listing, program_listing
from tvmdeploy.compiler.lowering.lower import lower
from tvmdeploy.compiler.lowering.weight_budget import within_budget
from tvmdeploy.compiler.passes.attention import attend_in_place
from tvmdeploy.compiler.passes.block_weights import expand_block_weights
from tvmdeploy.compiler.passes.half import lower_precision
from tvmdeploy.compiler.passes.integers import use_integers
from tvmdeploy.compiler.passes.placement import Placement, all_on_cpu, place
from tvmdeploy.compiler.passes.rewrite import simplify
from tvmdeploy.compiler.passes.rounding import declared_types, skip_rounding
from tvmdeploy.compiler.passes.streamed_weights import shrink_weights
from tvmdeploy.compiler.planning.memory import Arenas, plan_arenas
from tvmdeploy.compiler.planning.transfers import add_transfers
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.compiler.steps import Call, Program, Step, with_derivations
from tvmdeploy.compiler.trace import Trace
from tvmdeploy.graph.ir import Graph
from tvmdeploy.workloads.block_products import BlockGemm


@dataclass(frozen=True)
class Offload:
    gpu: Gpu
    pins: Sequence[str] = ()  # names of nodes and operators that stay on the CPU
    cpu_fallback: bool = False

    @property
    def backend(self) -> Backend:
        return OpenClBackend(self.gpu)


@dataclass(frozen=True)
class PassOptions:
    """All that the passes know besides the graph."""

    cpu: Machine
    offload: Offload | None = None
    precision: Precision = field(default_factory=Precision)
    choices: Choices = field(default_factory=Choices)
    disabled: frozenset[str] = frozenset()  # of `pass_names.OPTIONAL_PASSES`
    trace: Trace = field(default_factory=Trace)
    # Each weight is stored once, in its plain size. `planning/sharing.py` then finishes the plans.
    small_package: bool = False

    @property
    def host(self) -> Backend:
        return CpuBackend(self.cpu)

    @property
    def preferred(self) -> Backend:
        """The back end that runs whatever it can."""
        return self.offload.backend if self.offload else self.host


@dataclass
class Module:
    """A model on its way through the passes. Each field is empty until its pass has run."""

    graph: Graph
    # The model's nodes that had a 16-bit float type before `widen`, and that type.
    declared: dict[str, str] = field(default_factory=dict)
    placement: Placement | None = None
    program: Program = field(default_factory=lambda: Program({}, [], []))
    calls: list[Call] = field(default_factory=list)
    arenas: Arenas = field(default_factory=dict)

    def calls_on(self, device: str) -> list[Call]:
        """The calls that need code for `device`."""
        calls = with_derivations(self.calls)
        return [call for call in calls if call.kernel is not None and call.device == device]

    def listing(self) -> str:
        """The most lowered form so far, as text."""
        if self.calls:
            return calls_listing(self.program, self.calls, self.arenas)
        if self.program.outputs:
            return program_listing(self.program)
        return graph_listing(self.graph, self.placement)


def _prune(module: Module, options: PassOptions) -> None:
    # Bodies go first, since what they read decides which symbols are needed around them.
    for graph in reversed(module.graph.family()):
        graph.operators = module.graph.operators
        graph.remove_dead_nodes()


def _widen(module: Module, options: PassOptions) -> None:
    for graph in module.graph.family():
        module.declared |= declared_types(graph)
        skip_rounding(graph)


def _integers(module: Module, options: PassOptions) -> None:
    for graph in module.graph.family():
        if not options.preferred.supports(BlockGemm):
            expand_block_weights(graph)
        use_integers(graph, options.cpu.byte_dtype, has_fma=options.cpu.has_fma)


def _attention(module: Module, options: PassOptions) -> None:
    if module.graph.state:
        attend_in_place(module.graph)


def _rewrite(module: Module, options: PassOptions) -> None:
    simplify(module.graph, for_gpu=not options.preferred.has_cheap_calls)


def _half(module: Module, options: PassOptions) -> None:
    has_half = options.preferred.max_half_terms > 0
    lower_precision(module.graph, options.precision, module.declared, has_half=has_half)
    if module.graph.state:
        shrink_weights(module.graph)


def _place(module: Module, options: PassOptions) -> None:
    graph, offload = module.graph, options.offload
    module.placement = place(graph, offload.backend, offload.pins) if offload else all_on_cpu(graph)


def _lower(module: Module, options: PassOptions) -> None:
    assert module.placement is not None
    graph, backend, on_cpu = module.graph, options.preferred, module.placement.reasons
    nodes = (node for each in graph.family() for node in each.nodes)
    offloaded = {node: backend for node in nodes if node not in on_cpu}
    # Only outside of bodies, where all of a product's readers are in sight.
    fast = FastProducts.of(graph)
    backends = within_budget(graph, offloaded, options.host, fast.winograd)
    module.program = lower(graph, *backends, options.choices, fast)


def _fuse(module: Module, options: PassOptions) -> None:
    for program in module.program.family():
        fuse_epilogues(program)
        fuse_widening(program)
        fuse_attention(program)
        fuse_bottlenecks(program)
        lift_literals(program)


def _configure(module: Module, options: PassOptions) -> None:
    for step in module.program.in_order():
        with working_on(step.sources):
            if isinstance(step, Step):
                call = step.configure(options.choices, packs_later=options.small_package)
            else:
                call = step.configure(options.choices)
        module.calls.append(call)


def _transfer(module: Module, options: PassOptions) -> None:
    module.calls = add_transfers(module.calls, module.program.inputs.values())


def _memory(module: Module, options: PassOptions) -> None:
    module.arenas = plan_arenas(module.program, module.calls)


class Pass(NamedTuple):
    name: str
    run: Callable[[Module, PassOptions], None]


# The passes before `place` change the graph, once. The others only read it, and run again for
# each variant of the package and for each set of configurations that the tuner tries.
PASSES = (
    Pass("prune", _prune),
    Pass("widen", _widen),
    Pass("integers", _integers),
    Pass("attention", _attention),
    Pass("rewrite", _rewrite),
    Pass("half", _half),
    Pass("place", _place),
    Pass("lower", _lower),
    Pass("fuse", _fuse),
    Pass("configure", _configure),
    Pass("transfer", _transfer),
    Pass("memory", _memory),
)
PASS_NAMES = tuple(each.name for each in PASSES)
_FIRST_VARIANT_PASS = PASS_NAMES.index("place")


def optimize_graph(graph: Graph, options: PassOptions) -> None:
    """Run the passes that all variants share. They change `graph` in place."""
    _run(PASSES[:_FIRST_VARIANT_PASS], Module(graph), options)


def plan_variant(graph: Graph, options: PassOptions) -> Module:
    """Run the remaining passes: which kernels run, in what order, and on what memory."""
    if "winograd" in options.disabled:
        options = replace(options, choices=WithoutWinograd(options.choices))
    module = Module(graph)
    _run(PASSES[_FIRST_VARIANT_PASS:], module, options, options.preferred.name)
    return module


def _run(passes: Iterable[Pass], module: Module, options: PassOptions, variant: str = "") -> None:
    for name, run in passes:
        options.trace.offer("before", name, module.listing, variant)
        if name not in options.disabled:
            with options.trace.timing(name):
                run(module, options)
        options.trace.offer("after", name, module.listing, variant)
