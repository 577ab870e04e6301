"""Why a model cannot be compiled, and the options that would get round it."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_order import names_read
from tvmdeploy.graph.ir import DTYPES, Node, Value
from tvmdeploy.sizes import OpenSize, OpenSizeError, symbols_in, upper

# An input any larger is the data itself, which nobody wants frozen.
_LARGEST_SETTING = 64
_LONGEST_CUT = 24


class BlockedError(InputError):
    """`blockers` holds each reason with the names of the nodes that it stops."""

    def __init__(
        self, path: Path, blockers: Mapping[str, list[str]], cut: Sequence[str] = ()
    ) -> None:
        lines = [f"cannot compile {path}:"]
        for reason, names in blockers.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"  {reason} (at {names[0]!r}{more})")
        lines.append("Check the input shapes, or export the model again without these nodes.")
        if cut:
            flags = shlex.join(output_flags(cut[-_LONGEST_CUT:]))
            part = f" (the deepest {_LONGEST_CUT} of {len(cut)} tensors)" * (
                len(cut) > _LONGEST_CUT
            )
            lines[-1] += f" Or compile what comes before them{part}, with {flags}"
        super().__init__("\n".join(lines))
        self.blockers = blockers


def output_flags(names: Sequence[str]) -> list[str]:
    if any(name.startswith("-") for name in names):  # which would be read as an option
        return [f"--outputs={name}" for name in names]
    return ["--outputs", *names]


class NotConstantError(ValueError):
    """`values` are needed at compile time. `role` says as what, as in "its condition"."""

    def __init__(self, role: str, *values: Value, remark: str = "") -> None:
        super().__init__(f"{role} depends on the input data{remark}")
        self.role, self.values, self.remark = role, values, remark


class Origins:
    """Which model inputs each value is computed from. `nodes` may change between questions."""

    def __init__(self, inputs: Mapping[str, Value], nodes: Sequence[Node]) -> None:
        self._inputs, self._nodes = inputs, nodes
        self._origins = {value: frozenset([name]) for name, value in inputs.items()}

    def explain(self, error: Exception) -> str:
        if isinstance(error, OpenSizeError):
            return f"{error}{self._remedy(error.size)}"
        if not isinstance(error, NotConstantError):
            return str(error)
        names = sorted({name for value in error.values for name in self._of(value)})
        if not names:
            return str(error)
        listed = ("inputs " if len(names) > 1 else "input ") + ", ".join(map(repr, names))
        reason = f"{error.role} depends on the data in the {listed}{error.remark}"
        if any(upper(self._inputs[name].size) > _LARGEST_SETTING for name in names):
            return reason
        values = shlex.quote(" ".join(f"{name}:VALUE" for name in names))
        return f"{reason}. Freeze that with --input-values {values}"

    def _remedy(self, size: OpenSize) -> str:
        symbols = sorted(symbols_in(size), key=str)
        given = symbols_in([value.shape for value in self._inputs.values()])
        if not given.issuperset(symbols):
            return ", which only a run knows"
        flags = [word for symbol in symbols for word in ("--dim", f"{symbol.name}=N")]
        return f". Fix that with {shlex.join(flags)}"

    def _of(self, value: Value) -> frozenset[str]:
        nothing: frozenset[str] = frozenset()
        for node in self._nodes:
            if node.output not in self._origins:
                found = nothing.union(*(self._origins.get(each, nothing) for each in node.inputs))
                self._origins.update(dict.fromkeys(node.outputs, found))
        return self._origins.get(value, nothing)


def working_cut(graph: onnx.GraphProto, values: Mapping[str, Value | None]) -> list[str]:
    """The last tensors that can be computed: all that the rest of the model would need.

    Those with the longest chain of nodes behind them come last.
    """
    producers = {name: node for node in graph.node for name in node.output}
    pending, seen, cut = [info.name for info in graph.output], set(), set()
    while pending:
        name = pending.pop()
        if name in seen or name not in producers:
            continue
        seen.add(name)
        value = values.get(name)
        if value is None or value.dtype not in DTYPES:
            pending.extend(names_read(producers[name]))
        elif value.data is None:
            cut.add(name)
    depths: dict[str, int] = {}
    for node in graph.node:
        depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
        depths.update(dict.fromkeys(node.output, depth))
    return sorted((name for name in producers if name in cut), key=depths.__getitem__)
