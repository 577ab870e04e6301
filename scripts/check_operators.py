#!/usr/bin/env python3
"""Run ONNX's own operator tests through the compiler and the runner.

Each case is right, refused, wrong or a crash. The last two make the exit status 1.
"""

import argparse
import collections
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import tvmdeploy
from tvmdeploy.frontend.blockers import BlockedError
from tvmdeploy.frontend.random_streams import may_be_random
from tvmdeploy.verification.noise import with_noise

_VERDICTS = ("right", "refused", "wrong", "crash")
# The inputs that decide a shape, an axis or the path taken, by their names in ONNX's schemas.
_DECIDING = {
    *("axes", "axis", "shape", "size", "sizes", "scales", "roi", "pads", "repeats", "split"),
    *("starts", "ends", "steps", "depth", "output_shape", "image_shape", "block_shape"),
    *("dft_length", "frame_step", "frame_length", "training_mode", "ratio", "cond"),
    *("max_output_boxes_per_class", "TopK.K", "Loop.M", "ConstantOfShape.input", "Unpack.count"),
    *("Range.start", "Range.limit", "Range.delta", "num_mel_bins", "sample_rate"),
    *("lower_edge_hertz", "upper_edge_hertz"),
}
# This case's stored result counts the overhang of `ceil_mode` as padding. In the specification only
# `pads` makes padding, and the node has none, so `count_include_pad` cannot change its result.
_MISTAKEN = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_TABLE = Path(__file__).parent.parent / "docs" / "operators.md"
_TABLE_START = "## ONNX's operator tests\n"


def operator_cases() -> list[Any]:
    """The standard domain's cases on plain numeric tensors, without their `expanded` twins."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases: list[Any] = collect_testcases()
    return [
        case
        for case in cases
        if "expanded" not in case.name
        and case.data_sets
        and not any(node.domain for node in case.model.graph.node)
        and all(_is_plain(array) for arrays in case.data_sets[0] for array in arrays)
    ]


def _is_plain(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf"


def operator_of(case: Any) -> str:
    return str(case.model.graph.node[-1].op_type)


def _deciding_inputs(model: onnx.ModelProto) -> set[str]:
    return {
        name
        for node in model.graph.node
        for name, formal in zip(
            node.input,
            onnx.defs.get_schema(node.op_type, model.opset_import[0].version).inputs,
            strict=False,
        )
        if {formal.name, f"{node.op_type}.{formal.name}"} & _DECIDING
    }


def check_case(case: Any) -> tuple[str, str]:
    """The verdict and its reason."""
    inputs, expected = case.data_sets[0]
    feeds = {i.name: np.asarray(a) for i, a in zip(case.model.graph.input, inputs, strict=True)}
    if case.name == _MISTAKEN:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        next(a for a in model.graph.node[0].attribute if a.name == "count_include_pad").i = 0
        expected = ReferenceEvaluator(model).run(None, feeds)
    if any(map(may_be_random, case.model.graph.node)):  # the stored noise is numpy's
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        del model.graph.node[:]
        model.graph.node.extend(with_noise(case.model.graph.node, model.opset_import[0].version, 0))
        with np.errstate(over="ignore"):
            expected = ReferenceEvaluator(model).run(None, feeds)
    try:
        outputs = _run(case.model, feeds)
    except BlockedError as error:
        return "refused", next(iter(error.blockers)).partition(": ")[2]
    except tvmdeploy.InputError as error:
        return "refused", re.sub(r"\S*case\.onnx", "the model", str(error).splitlines()[0])
    except Exception:
        return "crash", traceback.format_exc()
    for (name, got), wanted in zip(outputs.items(), map(np.asarray, expected), strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return "wrong", f"{name} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        rtol, atol = (2e-3, 2e-3) if got.dtype == np.float16 else (case.rtol, max(case.atol, 1e-6))
        is_float = got.dtype.kind == "f"
        if not (np.allclose(got, wanted, rtol, atol, True) if is_float else (got == wanted).all()):
            return "wrong", f"{name} is {got.ravel()[:8]}, not {wanted.ravel()[:8]}"
    return "right", ""


def _run(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> Any:
    deciding = _deciding_inputs(model)
    frozen = {name: array for name, array in feeds.items() if name in deciding}
    feeds = {name: array for name, array in feeds.items() if name not in frozen}
    shapes = {name: array.shape for name, array in feeds.items() if array.size}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        onnx.save(model, path)
        package = tvmdeploy.compile(
            path, path.with_suffix(".tar"), input_shapes=shapes, input_values=frozen, cache=False
        )
        return tvmdeploy.run(package, feeds, seed=0).outputs


def _totals(results: Sequence[tuple[str, str, str]]) -> str:
    counts = collections.Counter(verdict for _, verdict, _ in results)
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _VERDICTS)


def table(results: Sequence[tuple[str, str, str]]) -> str:
    """Markdown, from each case's operator, verdict and reason."""
    rows, complete = [], []
    for op in sorted({op for op, _, _ in results}):
        own = [(verdict, reason) for each, verdict, reason in results if each == op]
        counts = collections.Counter(verdict for verdict, _ in own)
        if counts["right"] == len(own):
            complete.append(f"{op} ({len(own)})")
            continue
        reasons = (why if v == "refused" else f"**{v}**" for v, why in own if v != "right")
        text = "; ".join(dict.fromkeys(reasons)).replace("|", r"\|")
        rows.append(f"| {op} | {counts['right']} | {counts['refused']} | {text} |")
    return "\n".join(
        [
            _TABLE_START,
            f"Of {len(results):,} cases in onnx {onnx.__version__}: {_totals(results)}.\n",
            "| Operator | Right | Refused | Reason |\n|---|--:|--:|---|",
            *rows,
            "\nEvery case of these operators is right (with the number of cases):\n",
            textwrap.fill(", ".join(each.replace(" ", "\0") for each in complete), 100).replace(
                "\0", " "
            )
            + ".\n",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("pattern", nargs="?", help="run the cases whose name matches")
    choice.add_argument("--docs", action="store_true", help="write the table in docs/operators.md")
    arguments = parser.parse_args()
    results = []
    for case in operator_cases():
        if re.search(arguments.pattern or "", case.name):
            verdict, reason = check_case(case)
            results.append((operator_of(case), verdict, reason))
            if verdict != "right":
                print(f"{verdict:8} {case.name}: {reason}", flush=True)
    print(_totals(results))
    if arguments.docs:
        _TABLE.write_text(_TABLE.read_text().partition(_TABLE_START)[0] + table(results))
    return 1 if any(verdict in ("wrong", "crash") for _, verdict, _ in results) else 0


if __name__ == "__main__":
    sys.exit(main())
