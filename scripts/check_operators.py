#!/usr/bin/env python3
"""Run ONNX's own operator tests through the compiler and the runner.

Each case is right, refused, wrong or a crash. The last two make the exit status 1.
"""

import argparse
import collections
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import tvmdeploy

# Here ONNX's expected values differ from ONNX Runtime's, which tvmdeploy follows.
_DISPUTED = ("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",)


def operator_cases() -> list[Any]:
    """The cases on plain numeric tensors, without the twins that spell a function out."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    return [
        case
        for case in cases
        if "expanded" not in case.name
        and case.data_sets
        and all(_is_plain(array) for arrays in case.data_sets[0] for array in arrays)
    ]


def _is_plain(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf"


def check_case(case: Any) -> tuple[str, str]:
    """The verdict and its reason. Inputs that decide a shape are made constant."""
    inputs, expected = case.data_sets[0]
    feeds = {i.name: np.asarray(a) for i, a in zip(case.model.graph.input, inputs, strict=True)}
    if case.name in _DISPUTED:
        expected = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds)
    try:
        try:
            outputs = _run(case.model, feeds, frozen=[])
        except tvmdeploy.InputError:
            outputs = _run(case.model, feeds, [n for n in list(feeds)[1:] if feeds[n].size <= 16])
    except tvmdeploy.InputError as error:
        lines = str(error).splitlines()
        return "refused", lines[min(1, len(lines) - 1)].strip()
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


def _run(original: onnx.ModelProto, feeds: dict[str, np.ndarray], frozen: list[str]) -> Any:
    model = onnx.ModelProto.FromString(original.SerializeToString())
    model.graph.initializer.extend(numpy_helper.from_array(feeds[name], name) for name in frozen)
    feeds = {name: array for name, array in feeds.items() if name not in frozen}
    shapes = {name: array.shape for name, array in feeds.items() if array.size}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        onnx.save(model, path)
        package = tvmdeploy.compile(path, path.with_suffix(".tar"), input_shapes=shapes)
        return tvmdeploy.run(package, feeds).outputs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose name matches")
    pattern = parser.parse_args().pattern
    verdicts: collections.Counter[str] = collections.Counter()
    for case in operator_cases():
        if re.search(pattern, case.name):
            verdict, reason = check_case(case)
            verdicts[verdict] += 1
            if verdict != "right":
                print(f"{verdict:8} {case.name}: {reason}", flush=True)
    print(", ".join(f"{verdicts[each]} {each}" for each in ("right", "refused", "wrong", "crash")))
    return 1 if verdicts["wrong"] or verdicts["crash"] else 0


if __name__ == "__main__":
    sys.exit(main())
