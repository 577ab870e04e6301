"""Variants of a method compute the same nodes, whose long names mod.json then spells only once."""

import functools
from collections.abc import Sequence
from typing import Any

from tvmdeploy.package.json_fields import read

_Json = dict[str, Any]
_ENTRIES = tuple[dict[str, Any], ...]


def without_repeats(plans: Sequence[_Json]) -> list[_Json]:
    """Entries of `kernels` refer to those of earlier plans for the same method and device."""
    originals: dict[tuple[Any, ...], list[int]] = {}
    results = []
    for number, plan in enumerate(plans):
        kernels = []
        for position, kernel in enumerate(plan["kernels"]):
            key = (plan["method"], plan["device"], *kernel["sources"])
            like = originals.setdefault(key, [number, position])
            if like[0] != number and kernel["sources"] and "holds" in kernel:
                original = plans[like[0]]["kernels"][like[1]]
                kernel = kernel | {"sources": [], "like": like}
                if kernel["holds"] == original.get("holds"):
                    del kernel["holds"]
            kernels.append(kernel)
        results.append(plan | {"kernels": kernels})
    return results


def with_repeats(plan: _Json, plans: Sequence[_Json]) -> _Json:
    """Undoes that for one of the `plans`. Raises ValueError."""

    @functools.cache
    def kernels_of(number: int) -> tuple[_Json, ...]:
        return read(plans[number], "kernels", _ENTRIES) if 0 <= number < len(plans) else ()

    def whole(kernel: _Json) -> _Json:
        if "like" not in kernel:
            return kernel
        number, position = read(kernel, "like", tuple[int, ...])
        if not 0 <= position < len(kernels_of(number)):
            raise ValueError("'like' refers to no kernel")
        original = kernels_of(number)[position]
        return {"holds": original.get("holds")} | kernel | {"sources": original.get("sources")}

    return plan | {"kernels": [whole(each) for each in read(plan, "kernels", _ENTRIES)]}
