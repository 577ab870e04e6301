"""The precisions in a placement report, in one line."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

_LOW = ("int8", "float16", "bfloat16")
_CONVERSIONS = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
_SHOWN_OPERATORS = 4


def precision_label(node: Mapping[str, Any]) -> str:
    weights = f" with {node['weights']} weights" if node.get("weights") else ""
    return f"{node.get('precision') or '-'}{weights}"


def precision_summary(nodes: Iterable[Mapping[str, Any]]) -> str:
    """Empty if no node is in low precision."""
    low: dict[str, Counter[str]] = defaultdict(Counter)
    floats: Counter[str] = Counter()
    for node in nodes:
        if node.get("precision") in _LOW or node.get("weights") in _LOW:
            low[precision_label(node)][node["operator"]] += 1
        elif node.get("precision") == "float32" and node["operator"] not in _CONVERSIONS:
            floats[node["operator"]] += 1
    groups = {**low, "float32": floats} if low else {}
    return "; ".join(f"{label}: {_listed(counts)}" for label, counts in groups.items() if counts)


def _listed(operators: Counter[str]) -> str:
    shown = operators.most_common(_SHOWN_OPERATORS)
    others = operators.total() - sum(count for _, count in shown)
    return ", ".join(
        [f"{count} {name}" for name, count in shown] + [f"{others} more"] * bool(others)
    )
