"""The encoder and the decoder of mod.json (docs/formats.md), less its checksums."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvmdeploy.errors import InputError
from tvmdeploy.package.graph_encoding import decode_plan, encode_plan
from tvmdeploy.package.json_fields import from_json, read, to_json
from tvmdeploy.package.manifest import (
    GRAPH,
    MAIN,
    Manifest,
    Method,
    OpenClProgram,
    Requirements,
    Variant,
)
from tvmdeploy.package.plan import (
    BUFFER_SCOPE,
    Argument,
    ControlStep,
    DelegateStep,
    DerivedWeight,
    Input,
    Plan,
    RandomStep,
    SizeStep,
    State,
    Weight,
)
from tvmdeploy.package.repeats import with_repeats, without_repeats
from tvmdeploy.package.sizes import SizeReader, SizeWriter, encode_symbol
from tvmdeploy.sizes import Symbol

FORMAT_VERSION = 2

_Json = dict[str, Any]
_ENTRIES = tuple[dict[str, Any], ...]
_MAX_PLANS = 1024
_SIGNATURE = ("inputs", "outputs")


def encode_manifest(manifest: Manifest) -> _Json:
    """Raises ValueError if a plan does not fit its method or its variant."""
    methods, plans = [], []
    for method in manifest.methods:
        sizes = SizeWriter(method.symbols)
        methods.append(sizes.spell(to_json(method, without=("variants", "symbols"))))
        for variant in method.variants:
            _check_plan(variant.plan, manifest, method, variant)
            keys, graph = encode_plan(variant.plan)
            own = {"requires": {}} | to_json(variant, without=("plan_source",))
            plan = {"method": method.name, **own, **keys, "graph": graph}
            plans.append(sizes.spell(plan) if method.symbols else plan)
        if method.symbols:
            symbols = [encode_symbol(symbol) for symbol in method.symbols]
            methods[-1] |= {"symbols": symbols, "formulas": sizes.formulas}
    plans = without_repeats(plans)
    metadata = {
        "format_version": FORMAT_VERSION,
        **{key: methods[0].pop(key) for key in _SIGNATURE},
        "methods": methods,
        "plans": plans,
        **to_json(manifest, without=("methods",)),
    }
    return {**plans[0].pop("graph"), "metadata": metadata}


def decode_manifest(document: _Json, path: Path) -> Manifest:
    """Reads format 1 or 2. Raises InputError, which names `path` and the field, if malformed.

    Each plan is decoded, and can be refused, only when it is first used.
    """
    try:
        return _Decoder(document, path).manifest
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"in {GRAPH}, {error}") from error


def damaged(path: Path, reason: str) -> InputError:
    return InputError(
        f"package {path} is truncated or damaged: {reason}. Copy or compile it again."
    )


class _Decoder:
    def __init__(self, document: _Json, path: Path) -> None:
        self._document, self._path = document, path
        metadata = read(document, "metadata", dict[str, Any])
        if read(metadata, "format_version", int) == 1:
            metadata = _lift_format_1(metadata)
        self._plans = read(metadata, "plans", _ENTRIES)
        if len(self._plans) > _MAX_PLANS:
            raise ValueError(f"there are over {_MAX_PLANS} plans")
        variants = defaultdict(list)
        for position, entry in enumerate(self._plans):
            source = functools.partial(self._plan, position)
            variants[read(entry, "method", str)].append(_variant(entry, source))
        methods: list[Method] = []
        self._sizes: dict[str, SizeReader] = {}
        for entry in read(metadata, "methods", _ENTRIES):
            signature = {} if methods else {key: metadata.get(key) for key in _SIGNATURE}
            name = read(entry, "name", str)
            symbols = tuple(map(_symbol, read(entry, "symbols", _ENTRIES | None) or ()))
            formulas = read(entry, "formulas", tuple[Any, ...] | None) or ()
            self._sizes[name] = sizes = SizeReader(symbols, formulas)
            given = {"variants": tuple(variants.get(name, ())), "symbols": symbols}
            methods.append(from_json(Method, entry | signature, sizes, **given))
        if unlisted := variants.keys() - {method.name for method in methods}:
            raise ValueError(f"a plan is for {min(unlisted)!r}, which 'methods' does not list")
        self.manifest = from_json(Manifest, metadata, methods=tuple(methods))
        # Several commands read the placement report, by its nodes' operators.
        for node in read(self.manifest.placement, "nodes", _ENTRIES | None) or ():
            read(node, "operator", str)

    def _plan(self, position: int) -> Plan:
        entry, manifest = self._plans[position], self.manifest
        method = next(each for each in manifest.methods if each.name == entry["method"])
        variant = next(each for each in method.variants if each.name == entry["variant"])
        subject = f"the variant {variant.name!r} of {method.name!r}"
        if variant.unknown_features:
            raise InputError(
                f"in package {self._path}, {subject} needs {variant.unknown_features}, which this "
                "tvmdeploy cannot read. Upgrade tvmdeploy."
            )
        try:
            if position == 0 and "graph" in entry:
                raise ValueError("the first plan's graph must be the top level")
            graph = read(entry, "graph", dict[str, Any]) if position else self._document
            entry = with_repeats(entry, self._plans)
            plan = decode_plan(
                entry, graph, _argument_kinds(manifest, method), self._sizes[method.name]
            )
            _check_plan(plan, manifest, method, variant)
        except (ValueError, RecursionError) as error:
            raise damaged(self._path, f"in {GRAPH}, in {subject}, {error}") from error
        return plan


def _symbol(entry: _Json) -> Symbol:
    low, limit = read(entry, "min", int), read(entry, "max", int | None)
    return Symbol(read(entry, "name", str), low, limit, read(entry, "typical", int))


def _variant(entry: _Json, source: Callable[[], Plan]) -> Variant:
    given = {"plan_source": source, "requires": _requirements(entry)}
    listed = from_json(Variant, entry, **given, opencl=None, delegates=())
    # A variant for a later release may encode its program and delegates in another way.
    return listed if listed.unknown_features else from_json(Variant, entry, **given)


def _requirements(entry: _Json) -> Requirements:
    """A kind of requirement that cannot be checked here counts as an unknown runner feature."""
    lists = read(entry, "requires", dict[str, Any] | None) or {}
    known = from_json(Requirements, lists)
    others = [key for key in lists if key not in vars(known)]
    return dataclasses.replace(known, runner_features=(*known.runner_features, *others))


def _lift_format_1(metadata: _Json) -> _Json:
    """Format 1 has one method, and its plans are chosen by their device alone."""
    program = read(metadata, "opencl", OpenClProgram | None)
    needs = {"opencl_extensions": list(program.extensions if program else ())}
    plans: dict[str, _Json] = {}
    for entry in read(metadata, "plans", _ENTRIES):
        device = read(entry, "device", str)
        added = {"method": MAIN, "variant": device, "requires": needs if device == "opencl" else {}}
        plans.setdefault(device, entry | added)
    # Users may add keys to `metadata`, and those are not format 2's.
    absent: _Json = {"state": [], "generation": None}
    return metadata | absent | {"methods": [{"name": MAIN}], "plans": list(plans.values())}


def _argument_kinds(manifest: Manifest, method: Method) -> dict[str, type[Argument]]:
    kinds: dict[str, type[Argument]] = {spec.name: State for spec in manifest.state}
    return kinds | {spec.name: Input for spec in method.inputs}


def _check_plan(plan: Plan, manifest: Manifest, method: Method, variant: Variant) -> None:
    """The plan may refer only to what is declared, and must require the features that it uses."""
    nodes, tensors, kinds = plan.nodes, plan.tensors, _argument_kinds(manifest, method)
    for node in nodes:
        if isinstance(node, Argument) and not isinstance(node, kinds.get(node.name, Weight)):
            raise ValueError(f"{node.name!r} is not declared as {type(node).__name__.lower()}")
    heads = [*range(len(method.outputs)), *(s.length.head for s in method.outputs if s.length)]
    if not all(0 <= head < len(plan.heads) for head in heads):
        raise ValueError("an output has no head")

    symbols = {node.symbol for node in nodes if isinstance(node, SizeStep | RandomStep)}
    if unknown := symbols - {symbol.name for symbol in method.symbols}:
        raise ValueError(f"the symbol {min(unknown)!r} is not declared")
    delegates = {node.delegate for node in nodes if isinstance(node, DelegateStep)}
    if unknown := delegates - {delegate.name for delegate in variant.delegates}:
        raise ValueError(f"the delegate {min(unknown)!r} is not declared")

    uses = {
        "symbols": bool(method.symbols) or any(isinstance(n, ControlStep) for n in nodes),
        "state": any(isinstance(node, State) for node in nodes),
        "derived_weights": any(isinstance(node, DerivedWeight) for node in nodes),
        "delegates": bool(delegates),
        "images": any(tensor.scope != BUFFER_SCOPE for tensor in tensors),
    }
    for feature, is_used in uses.items():
        if is_used and feature not in variant.requires.runner_features:
            raise ValueError(f"it uses the runner feature {feature!r} without requiring it")
