"""What `verify` found, and the files that it can be saved as."""

import csv
import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmdeploy.files import StrPath, atomic_write
from tvmdeploy.overwriting import refuse_overwriting
from tvmdeploy.verification.cases import Case
from tvmdeploy.verification.comparison import Comparison
from tvmdeploy.verification.loss import as_document

MOST_WRITTEN_DIFFERENCES = 100_000
_FIGURES = ("max_abs_error", "max_rel_error", "cosine", "top_1", "top_k", "rtol", "atol")


@dataclass(frozen=True)
class Verification:
    """It is true if every case passed."""

    reference: str
    on: str
    device: str
    precision: str
    cases: tuple[Case, ...]
    kernels_checked: bool = True  # False if only the loss against float32 was judged
    variant: str = ""  # the one that ran
    _files: dict[str, Path] = field(default_factory=dict, repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def document(self) -> dict[str, Any]:
        """The JSON report."""
        names = ("passed", "reference", "on", "device", "variant", "precision", "kernels_checked")
        cases = [_case_document(case) for case in self.cases]
        return {"schema": 1, **{name: getattr(self, name) for name in names}, "cases": cases}

    def write_differences(self, path: StrPath) -> None:
        """A CSV file of the failed cases' differing elements, with both values."""
        refuse_overwriting([path], self._files)
        text = io.StringIO()
        rows = csv.writer(text, lineterminator="\n")
        rows.writerow(["case", "output", "index", "package", "reference"])
        for case in self.cases:
            for each in () if case.passed else case.outputs:
                if each.actual.shape != each.expected.shape:
                    shapes = list(each.actual.shape), list(each.expected.shape)
                    rows.writerow([case.name, each.name, "shape", *shapes])
                for index in each.indices()[:MOST_WRITTEN_DIFFERENCES].tolist():
                    values = each.actual[tuple(index)], each.expected[tuple(index)]
                    rows.writerow([case.name, each.name, index, *map(str, values)])
        with atomic_write(path) as file:
            file.write(text.getvalue().encode(errors="backslashreplace"))


def _case_document(case: Case) -> dict[str, Any]:
    found = case.divergence
    return {
        "name": case.name,
        "dims": case.dims,
        "passed": case.passed,
        "outputs": [_comparison_document(each) for each in case.outputs],
        "divergence": found
        and {
            "kernel": found.kernel.name,
            "nodes": list(found.kernel.nodes),
            "unchecked": list(found.unchecked),
            "tensor": _comparison_document(found.tensor),
        },
        "note": case.shortfall or case.note,
        "loss": list(map(as_document, case.loss)),
        "node_loss": list(map(as_document, case.node_loss)),
    }


def _comparison_document(comparison: Comparison) -> dict[str, Any]:
    figures = {name: getattr(comparison, name) for name in _FIGURES}
    return {
        "name": comparison.name,
        "matches": comparison.matches,
        "shape": list(comparison.actual.shape),
        "reference_shape": list(comparison.expected.shape),
        "differing": comparison.differing,
        # JSON has no infinity.
        **{n: v if v is not None and math.isfinite(v) else None for n, v in figures.items()},
    }
