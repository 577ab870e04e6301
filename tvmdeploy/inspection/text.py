"""The facts as lines for a terminal."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from tvmdeploy.extents import show_dims
from tvmdeploy.inspection.facts import GenerationFacts, ModelFacts, PackageFacts, PlanFacts, Total
from tvmdeploy.inspection.precision import precision_label, precision_summary
from tvmdeploy.inspection.wording import (
    amount,
    counted,
    dimension_text,
    printable,
    share,
    tensor_text,
)
from tvmdeploy.package.checks import DESCRIPTIONS

_SHOWN_KERNELS = 10
_SHOWN_NAMES = 3
_CODE = {"cpu": "for the CPU", "opencl_source": "of OpenCL C", "opencl_binaries": "precompiled"}


def model_lines(model: ModelFacts, names: bool, title: str = "Model") -> Iterator[str]:
    yield printable(f"{title} {model.path}")
    yield _field("producer", model.producer or "not recorded")
    yield _field("opset", ", ".join(f"{name} {version}" for name, version in model.opsets.items()))
    yield from _signature(model)
    yield from _generation(model.generation)
    yield _field(
        "weights", f"{amount(model.weight_bytes, 'B')}, {counted(model.weight_count, 'value')}"
    )
    uncounted = sum(node.flops is None for node in model.nodes)
    if uncounted and not model.flops:
        yield _field("FLOPs", "unknown")
    else:
        rest = f", without {counted(uncounted, 'uncounted node')}" if uncounted else ""
        sizes = show_dims({each.name: each.typical for each in model.dimensions})
        yield _field("FLOPs", amount(model.flops) + f" at {sizes}" * bool(sizes) + rest)
    yield from _totals(("Operator", "Nodes"), model.operators, model.flops)
    if names:
        rows = [
            (node.operator, node.name, "; ".join(map(tensor_text, node.outputs)))
            for node in model.nodes
        ]
        yield from _table(("Operator", "Node", "Output tensors"), "<<<", rows)
    yield ""
    yield from map(printable, _verdict(model, names))
    if not names:
        yield "--names lists every node and tensor."


def _verdict(model: ModelFacts, names: bool) -> Iterator[str]:
    if model.blockers:
        yield f"It does not compile. {counted(len(model.blockers), 'blocker')}:"
    for blocker in model.blockers:
        yield f"  {blocker.reason}"
        if blocker.nodes:
            yield f"    at {_some(blocker.nodes, names)}"
    if model.working_outputs:
        yield "To compile the part before the blockers:"
        yield f"  --outputs {shlex.join(model.working_outputs)}"
    if model.open_inputs:
        example = " ".join(f"{name}:[SIZES]" for name in model.open_inputs)
        if not model.blockers:
            yield "No unsupported operator was found."
        yield "Compiling and the other checks need each input's rank. Write ? for an open size:"
        yield f"  --input-shapes {shlex.quote(example)}"
    elif not model.blockers:
        yield "Nothing blocks compiling."


def package_lines(package: PackageFacts, plans: Sequence[PlanFacts], names: bool) -> Iterator[str]:
    yield printable(f"Package {package.path}")
    yield _field("producer", package.producer or "not recorded")
    yield _field("target", package.target["description"])
    yield _field("CPU needs", " ".join(package.target["cpu_features"]) or "no extensions")
    yield from _signature(package)
    yield from _methods(package)
    yield from _generation(package.generation)
    sizes = (
        f"{amount(size, 'B')} {_CODE[kind]}" for kind, size in package.code_bytes.items() if size
    )
    yield _field("code", ", ".join(sizes))
    if tuning := package.tuning:
        found, kernels = tuning["found"], tuning["kernels"]
        devices = "".join(f", for {device}" for device in tuning["devices"])
        yield _field(
            "tuned", f"{found} of {kernels} kernels ({found / (kernels or 1):.0%}){devices}"
        )
    else:
        yield _field("tuned", "no")
    for variant, way in package.checks.items():
        yield _field("check", f"{variant} plan: {DESCRIPTIONS.get(way, way)}")
    if not package.checks:
        yield _field("check", "not recorded")
    yield from _placement(package)
    if summary := precision_summary(package.placement):
        yield _field("precision", summary)
        running = [node for node in package.placement if names and "precision" in node]
        rows = [(n["operator"], n["name"], n["device"], precision_label(n)) for n in running]
        yield from _table(("Operator", "Node", "Device", "Precision"), "<<<<", rows)
    for plan in plans:
        yield from _plan(package.title_of(plan), plan, names)


def _methods(package: PackageFacts) -> Iterator[str]:
    """Nothing for one method whose variants differ by their device alone."""
    first, *others = package.methods
    if not (others or package.generation) and all(
        v.name == v.device and not v.requires for v in first.variants
    ):
        return
    for method in package.methods:
        yield _field("method", method.name + " (the default)" * (method is first))
        if method is not first:
            yield from (_field("  input", tensor_text(tensor)) for tensor in method.inputs)
            yield from (_field("  output", tensor_text(tensor)) for tensor in method.outputs)
        for variant in method.variants:
            needs = " ".join(name for names in variant.requires.values() for name in names)
            text = f"{variant.name}, on {variant.device}"
            yield _field("  variant", f"{text}, needs {needs}" if needs else text)


def _generation(facts: GenerationFacts | None) -> Iterator[str]:
    if facts is None:
        return
    yield _field(
        "generates", f"from {facts.source}, through an encoder" if facts.source else "text"
    )
    yield _field("context", f"{counted(facts.context, 'token')}, read {facts.chunk:,} at a time")
    sizes = " and ".join(f"{amount(n, 'B')} of {dtype}" for dtype, n in facts.cache_bytes.items())
    yield _field("cache", f"{sizes or 'of unknown size'}, in {counted(len(facts.cache), 'block')}")
    yield _field("vocabulary", counted(facts.vocabulary, "token"))
    if facts.start_tokens:
        yield _field("starts at", ", ".join(map(str, facts.start_tokens)))
    yield _field("stops at", ", ".join(map(str, facts.stop_tokens)) or "no token")
    advised = ", ".join(f"{name.replace('_', '-')} {n:g}" for name, n in facts.sampling.items())
    yield _field("sampling", advised if facts.sampling["temperature"] else "greedy")
    yield _field("files", ", ".join(facts.files) or "none")


def _placement(package: PackageFacts) -> Iterator[str]:
    counts = Counter(node["device"] for node in package.placement)
    places = {"opencl": "on OpenCL", "cpu": "on the CPU", "none": "folded away"}
    if found := [f"{counts[device]} {place}" for device, place in places.items() if counts[device]]:
        yield _field("nodes", ", ".join(found))
    if any(plan.device == "opencl" for plan in package.plans):
        reasons: dict[str, Counter[str]] = {}
        for node in package.placement:
            if node["device"] == "cpu":
                reasons.setdefault(node["reason"], Counter())[node["operator"]] += 1
        for reason, operators in reasons.items():
            listed = ", ".join(f"{count} {name}" for name, count in operators.most_common())
            yield _field("on CPU", f"{listed}: {reason}")


def _plan(title: str, plan: PlanFacts, names: bool) -> Iterator[str]:
    yield ""
    yield printable(f"Plan {title}: {counted(len(plan.kernels), 'kernel')}")
    if plan.sizes:
        yield _field("sizes", f"{show_dims(plan.sizes)}; --dim chooses others")
    if plan.control_steps:
        yield _field(
            "control", ", ".join(f"{n:,} {kind}" for kind, n in plan.control_steps.items())
        )
    yield _field("FLOPs", f"{amount(plan.flops)} in products, pools and reductions")
    weights = amount(plan.weight_bytes, "B")
    if plan.derived_weight_bytes:
        weights += f", of which {amount(plan.derived_weight_bytes, 'B')} derived at load"
    yield _field("weights", weights)
    arenas = (f"{amount(size, 'B')} on {device}" for device, size in plan.arena_bytes.items())
    yield _field("arena", ", ".join(arenas) or "none")
    yield _field("in and out", amount(plan.input_output_bytes, "B"))
    yield _field("workspace", f"{amount(plan.workspace_bytes, 'B')} for each thread")
    if plan.reserved_bytes:
        yield _field(
            "reserved", f"{amount(plan.reserved_bytes, 'B')} at load, for the largest sizes"
        )
    yield from _totals(("Template", "Kernels"), plan.templates, plan.flops)

    kernels = plan.kernels
    is_timed = plan.total_ms is not None
    if not names and len(kernels) > _SHOWN_KERNELS:
        kernels = sorted(kernels, key=lambda k: -(k.median_ms or 0 if is_timed else k.flops))
        kernels = kernels[:_SHOWN_KERNELS]
    rows = [
        (
            k.name,
            k.device,
            amount(k.flops),
            *[f"{k.median_ms or 0:.4f}"] * is_timed,
            _some(k.sources, names),
        )
        for k in kernels
    ]
    headings = ("Kernel", "Device", "FLOPs", *["ms"] * is_timed, "Model nodes")
    yield from _table(headings, "<<>" + ">" * is_timed + "<", rows)
    if len(kernels) < len(plan.kernels):
        yield f"  These are the {'slowest' if is_timed else 'largest'}. --names lists every kernel."


def _signature(facts: ModelFacts | PackageFacts) -> Iterator[str]:
    groups = {"input": facts.inputs, "frozen": facts.frozen_inputs, "output": facts.outputs}
    for label, tensors in groups.items():
        yield from (_field(label, tensor_text(tensor)) for tensor in tensors)
    yield from (_field("dimension", dimension_text(each)) for each in facts.dimensions)


def _some(names: Sequence[str], everything: bool) -> str:
    if everything or len(names) <= _SHOWN_NAMES + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_SHOWN_NAMES])} and {len(names) - _SHOWN_NAMES:,} more"


def _field(label: str, value: str) -> str:
    return f"  {label:<10}  {printable(value)}"


def _totals(headings: tuple[str, str], totals: Sequence[Total], flops: int) -> Iterator[str]:
    rows = [
        (t.name, f"{t.count:,}", "?" if t.flops is None else amount(t.flops), share(t.flops, flops))
        for t in totals
    ]
    return _table((*headings, "FLOPs", "Share"), "<>>>", rows)


def _table(headings: Sequence[str], aligns: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A row is never wrapped or cut, so that names can be searched for and copied."""
    if not rows:
        return
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [min(max(map(len, column)), 72) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        padded = (f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True))
        yield f"  {'  '.join(padded)}".rstrip()
