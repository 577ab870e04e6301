"""Expanding a matrix into cases, and naming them.

The history identifies a case by its name, so a name never depends on a position or on an axis's
other values. It spells out the matrix values that differ from what the case would have without
that axis.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tvmdeploy.compiler.pass_names import MAX_OPT_LEVEL
from tvmdeploy.errors import Error
from tvmdeploy.package import Package
from tvmdeploy.regression.suite.cases import PHASES, Case
from tvmdeploy.regression.suite.keys import (
    BUDGETS,
    CASE_KEYS,
    COMPILE_KEYS,
    GENERATIVE_KEYS,
    OPENCL_COMPILE_KEYS,
    ORDINARY_KEYS,
    RATE_BUDGETS,
    REFUSED,
    RUN_KEYS,
    is_table,
    read_options,
    unknown_key,
)
from tvmdeploy.regression.suite.source import Place, Source
from tvmdeploy.regression.suite.values import any_tag
from tvmdeploy.toolchain.target_syntax import read_kinds

Options = dict[str, Any]
# For each axis, the options that each of its values sets. Models and packages share one axis.
Matrix = dict[str, list[Options]]

_SUBJECTS = ("model", "package")
_AXES = [key for key in (*CASE_KEYS, "budgets") if key != "name"]
# A series is identified by name and device, so the name leaves the device out.
_UNNAMED = ("on", "ssh_config")
_OPENCL_TARGET = "opencl, llvm"
_OPEN_SIZE = re.compile(r"\?|\d+\.\.\d*")


def read_matrix(source: Source, place: Place, table: Any) -> Matrix:
    matrix: Matrix = {}
    for key, items in table.items() if is_table(source, place, table) else ():
        if key not in _AXES:
            unknown_key(source, (*place, key), _AXES)
            continue
        if not isinstance(items, list) or not items:
            source.fault((*place, key), "an axis is a list of values. Write it as [a, b].")
            matrix[_axis(key)] = [{key: REFUSED}]
            continue
        for index, item in enumerate(items):
            # A table that holds the axis's own key brings other options along with the value.
            written = item if isinstance(item, dict) and key in item else {key: item}
            options = read_options(source, (*place, key, index), written)
            values = matrix.setdefault(_axis(key), [])
            if options in values and options[key] is not REFUSED:
                source.fault((*place, key, index), f"{item!r} is listed twice. Keep one.")
            else:
                values.append(options)
    return matrix


def expand(
    source: Source, place: Place, defaults: Options, shared: Matrix, own: Options, matrix: Matrix
) -> Iterator[Case]:
    """A case's own key takes it out of the suite's axis, and its own axis replaces that axis."""
    pinned = {_axis(key) for key in own}
    axes = {key: values for key, values in shared.items() if key not in pinned} | matrix
    base = _merged(defaults, own)
    if own.get("package") and "model" not in axes:
        for key in COMPILE_KEYS.keys() & {*(key for key in own if own[key]), *matrix}:
            at = (*place, key) if key in own else (*place, "matrix", key)
            source.fault(at, "a package is compiled already. Remove this key, or name a model.")
    keys = sorted(axes, key=lambda key: (key != "model", key))
    seen = []
    for values in itertools.product(*(axes[key] for key in keys)):
        options = _merged(base, *values)
        if REFUSED in (*options.values(), *options["budgets"].values()):
            continue
        if not any(options.get(key) for key in _SUBJECTS):
            source.fault(place, 'nothing to run. Add model = "net.onnx" or package = "net.tar".')
            continue
        # Not a key of the suite: it goes with the options so that they say which keys apply.
        generates = options["generates"] = _generates(options)
        _refuse_other_kind(source, place, generates, own, matrix)
        if options.get("expected_outputs") and not options.get("inputs"):
            source.fault(
                (*place, "expected_outputs"), "there are no inputs. Add the npz that gave them."
            )
        name = _name(base, options, keys)
        _fit_to_processor(source, place, options)
        for phase in PHASES if generates else [None]:
            case = _case(name, options, phase)
            # An axis that does not apply, such as a compile option to a package, gives repeats.
            if case not in seen:
                seen.append(case)
                yield case


def _generates(options: Options) -> bool:
    """False for what cannot be read, which is then that case's error and not the suite's."""
    from tvmdeploy.frontend.generative.kinds import is_generative

    try:
        if package := options.get("package"):
            return Package(package).manifest.generation is not None
        return is_generative(options["model"], options.get("model_format"))
    except Error:
        return False


def _refuse_other_kind(
    source: Source, place: Place, generates: bool, own: Options, matrix: Matrix
) -> None:
    """Only in a case that names its one model, since an axis of models may have both kinds."""
    if "model" in matrix or not any(own.get(key) for key in _SUBJECTS):
        return
    kind = "generates tokens" if generates else "does not generate tokens"
    for key in ORDINARY_KEYS if generates else GENERATIVE_KEYS:
        if own.get(key) or key in matrix:
            at = (*place, key) if key in own else (*place, "matrix", key)
            source.fault(at, f"this model {kind}, so the key does not apply. Remove it.")


def _axis(key: str) -> str:
    return "model" if key in _SUBJECTS else key


def _merged(*layers: Options) -> Options:
    merged: Options = {"budgets": {}}
    for layer in layers:
        if any(layer.get(key) for key in _SUBJECTS):
            merged |= dict.fromkeys(_SUBJECTS)
        merged |= layer | {"budgets": merged["budgets"] | layer.get("budgets", {})}
    return merged


def has_opencl(options: Options) -> bool:
    target = options.get("target")
    return isinstance(target, str | Path) and "opencl" in read_kinds(target, None, any_tag)


def _inapplicable(options: Options) -> Iterator[str]:
    yield from ORDINARY_KEYS if options["generates"] else GENERATIVE_KEYS
    if options.get("package"):
        yield from COMPILE_KEYS
    elif options.get("device") != "cl" and not has_opencl(options):
        yield from OPENCL_COMPILE_KEYS


def _fit_to_processor(source: Source, place: Place, options: Options) -> None:
    """Drop inherited compile options that do not apply, and add the target that OpenCL needs."""
    options |= dict.fromkeys(_inapplicable(options))
    if options.get("device") != "cl" or options.get("package") or has_opencl(options):
        return
    if target := options.get("target"):
        wanted = f"opencl, {target}"
        source.fault(place, f'device = "cl" needs a target with OpenCL, such as {wanted!r}.')
    options["target"] = _OPENCL_TARGET


def _name(base: Options, options: Options, axes: list[str]) -> str:
    subject = options.get("model") or options["package"]
    # In a checkpoint's name, as in Qwen2.5-0.5B, a dot starts no suffix.
    title = subject.name if options["generates"] and options.get("model") else subject.stem
    parts = [options.get("name") or title]
    implied: Options = {"opt_level": MAX_OPT_LEVEL}
    if not options.get("package"):
        implied["device"] = "cl" if has_opencl(base) else "cpu"
    usual = dict(implied, model=base.get("package"))
    usual |= {key: value for key, value in base.items() if value is not None}
    for key in axes:
        value = subject if key == "model" else options.get(key)
        if value is None:
            value = implied.get(key)
        if key in (*_UNNAMED, *_inapplicable(options)):
            continue
        if key == "model":
            if value != usual["model"] and parts[0] == base.get("name"):
                parts.append(title)
        elif _spell(value) != _spell(usual.get(key)) or (
            isinstance(value, Path) and value != usual.get(key)
        ):
            parts.append(f"{key}={_spell(value)}")
    return "/".join(parts)


def _spell(value: Any) -> str:
    if value is None or value in ((), {}):
        return "none"
    if isinstance(value, Path):
        return value.stem
    if isinstance(value, dict):
        return ",".join(f"{key}:{_spell(value[key])}" for key in sorted(value))
    if isinstance(value, tuple | list):
        is_shape = all(type(each) is int or _OPEN_SIZE.fullmatch(str(each)) for each in value)
        return ("x" if is_shape else "+").join(map(_spell, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _case(name: str, options: Options, phase: str | None) -> Case:
    given = {key: value for key, value in options.items() if value is not None}
    return Case(
        f"{name}/{phase}" if phase else name,
        phase=phase,
        min_tokens_per_s=options["budgets"].get(RATE_BUDGETS[phase]) if phase else None,
        **{key: given[key] for key in RUN_KEYS if key in given},
        compile_options={key: given[key] for key in COMPILE_KEYS if key in given},
        budgets={
            BUDGETS[key][0]: limit * BUDGETS[key][1]
            for key, limit in options["budgets"].items()
            if limit is not None and key in BUDGETS
        },
    )
