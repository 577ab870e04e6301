"""Gives a package's kernels their times, from the report of `tvmdeploy run --profile --json`."""

import json
import math
from pathlib import Path
from typing import Any

from tvmdeploy.errors import InputError
from tvmdeploy.execution.report import SCHEMA
from tvmdeploy.inspection.facts import PackageFacts


def profiled_sizes(path: Path) -> dict[str, int]:
    """The symbols' values in that run. `add_times` says what is wrong with a bad report."""
    try:
        return {str(name): int(n) for name, n in json.loads(path.read_bytes())["symbols"].items()}
    except (
        OSError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
    ):
        return {}


def add_times(package: PackageFacts, path: Path) -> None:
    remedy = f"Make it with `tvmdeploy run {package.path} --profile --json {path}`."
    try:
        document = json.loads(path.read_bytes())
        if document["schema"] != SCHEMA:
            raise ValueError("it has another schema")
        # After `--device all`, each plan has a report of its own.
        for report in document.get("plans", {"": document}).values():
            if "median_ms" in report and "kernels" not in report:
                raise InputError(f"{path} has no times of kernels. {remedy}")
            if not _apply(package, report):
                raise InputError(
                    f"{path} is the profile of another package: its kernels are not those of "
                    f"{package.path}. {remedy}"
                )
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}. {remedy}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not the report of a run. {remedy}") from error


def _apply(package: PackageFacts, report: dict[str, Any]) -> bool:
    for plan in package.plans:
        # Loops and branches make the FLOPs of a run differ from those of the plan.
        is_plain = plan.control_steps.keys().isdisjoint(("branch", "loop"))
        measured = [(k["name"], k["sources"], k["flops"] * is_plain) for k in report["kernels"]]
        own = [(kernel.name, kernel.sources, kernel.flops * is_plain) for kernel in plan.kernels]
        names = {"device": plan.device, "method": plan.method, "variant": plan.variant}
        if own == measured and all(report.get(key, name) == name for key, name in names.items()):
            for kernel, entry in zip(plan.kernels, report["kernels"], strict=True):
                kernel.median_ms = float(entry["median_ms"])
                if not 0 <= kernel.median_ms < math.inf:
                    raise ValueError("a time is out of range")
            return True
    return False
