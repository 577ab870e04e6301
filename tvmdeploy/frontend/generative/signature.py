"""Tells what each input and output of a decoder is, from its shape and from how it is used."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative.editing import Editor

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_UNCHANGED = ("Identity", "Cast")
_LOOKUPS = ("Gather", "GatherBlockQuantized")
# What numbers pass through on their way to a table or to an angle.
_ON_THE_WAY = (
    *_UNCHANGED,
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Transpose",
    "Flatten",
    "Slice",
    "Add",
    "Mul",
    "Concat",
    "Where",
)
_READ_POSITIONS = ("MatMul", "Einsum", "Sin", "Cos", "RotaryEmbedding", "GroupQueryAttention")
# For the operators that append to caches, the input that each output extends.
_APPENDING = {
    ("com.microsoft", "GroupQueryAttention"): {1: 3, 2: 4},
    ("com.microsoft", "MultiHeadAttention"): {1: 6, 2: 7},
    ("com.microsoft", "Attention"): {1: 4},
    ("", "Attention"): {1: 4, 2: 5},
}


class Role(enum.Enum):
    MASK = enum.auto()  # over the past and the new tokens
    SOURCE_MASK = enum.auto()
    POSITIONS = enum.auto()
    KEPT_LOGITS = enum.auto()  # how many positions get logits


@dataclass(frozen=True)
class Cache:
    output: str
    axis: int  # along which it grows
    joined_by: str  # the operator


@dataclass(frozen=True)
class Signature:
    tokens: str
    logits: str
    caches: dict[str, Cache]  # by their inputs
    roles: dict[str, Role]  # of the other inputs that hold whole numbers
    others: list[str]  # float inputs that no output extends


def signature_of(model: Editor) -> Signature:
    caches = dict(caches_of(model))
    floats = [name for name in model.inputs if model.element(name) in FLOATS]
    logits = _logits(model, {cache.output for cache in caches.values()})
    tokens = find_tokens(model, model.dims(logits)[-1])
    others = [name for name in floats if name not in caches]
    whole = [name for name in model.inputs if name not in floats and name != tokens]
    roles = {name: _role(model, name, tokens, others) for name in whole}
    return Signature(tokens, logits, caches, roles, others)


def find_tokens(model: Editor, vocabulary: int | str | None = None) -> str:
    """The input whose numbers pick rows from a table, at best from one as long as `vocabulary`."""
    readers, producers = model.readers(), model.producers()

    def rows(table: str) -> int:
        while table in producers and producers[table].input:
            table = producers[table].input[0]
        return next(iter(model.weights[table].dims), 0) if table in model.weights else 0

    scores = {}
    for name in model.inputs:
        if model.element(name) not in FLOATS and len(model.dims(name)) in (1, 2):
            uses = _uses(readers, name)
            found = [rows(n.input[0]) for n, at in uses if n.op_type in _LOOKUPS and at == 1]
            if any(found) or "input_ids" in name:
                scores[name] = (vocabulary in found, "input_ids" in name, max(found, default=0))
    if not scores:
        raise InputError(
            f"{model.file} takes no tokens: none of its inputs picks rows from a table. Export it "
            "with its embeddings. To compile it as an ordinary model, give its file."
        )
    return max(scores, key=scores.__getitem__)


def _uses(
    readers: Mapping[str, list[onnx.NodeProto]], name: str
) -> list[tuple[onnx.NodeProto, int]]:
    """The nodes that read an input's numbers, and as which of their operands."""
    found, seen, waiting = [], {name}, [name]
    while waiting:
        tensor = waiting.pop()
        for node in readers[tensor]:
            for at in (at for at, each in enumerate(node.input) if each == tensor):
                found.append((node, at))
                is_condition = node.op_type == "Where" and at == 0
                if node.op_type in _ON_THE_WAY and not is_condition and node.output[0] not in seen:
                    seen.add(node.output[0])
                    waiting.append(node.output[0])
    return found


def caches_of(model: Editor) -> Iterator[tuple[str, Cache]]:
    """The inputs that an output extends."""
    producers = model.producers()

    def origin(name: str) -> str:
        while name in producers and producers[name].op_type in _UNCHANGED:
            name = producers[name].input[0]
        return name

    for output in model.outputs:
        if (node := producers.get(origin(output))) is None:
            continue
        extended = _APPENDING.get((node.domain, node.op_type), {})
        at, axis = extended.get(list(node.output).index(origin(output))), -2
        if node.op_type == "Concat":
            at, axis = 0, helper.get_node_attr_value(node, "axis")
        if (
            at is None
            or at >= len(node.input)
            or (past := origin(node.input[at])) not in model.inputs
        ):
            continue
        dims = model.dims(past)
        # A state of a fixed length does not grow, whatever it is joined to.
        grows = -len(dims) <= axis < len(dims) and isinstance(dims[axis], str)
        if grows and model.element(past) in FLOATS:
            yield past, Cache(output, axis % len(dims), node.op_type)


def _logits(model: Editor, caches: set[str]) -> str:
    names = [name for name in model.outputs if name not in caches]
    names = [n for n in names if model.element(n) in FLOATS and len(model.dims(n)) in (1, 2, 3)]
    if not names:
        raise InputError(
            f"{model.file} gives no logits. Export it with its head, for text generation."
        )

    def score(name: str) -> tuple[bool, int]:
        width = model.dims(name)[-1]
        return "logits" in name, width if isinstance(width, int) else 0

    return max(names, key=score)


def _role(model: Editor, name: str, tokens: str, others: list[str]) -> Role:
    dims, length = model.dims(name), model.dims(tokens)[-1]
    if not dims and "logits" in name:
        return Role.KEPT_LOGITS
    uses = _uses(model.readers(), name)
    is_looked_up = any(node.op_type in _LOOKUPS and at == 1 for node, at in uses)
    is_placed = is_looked_up or any(node.op_type in _READ_POSITIONS for node, _ in uses)
    is_named_mask = "mask" in name
    if dims and ("position" in name or (is_placed and dims[-1] == length and not is_named_mask)):
        if "type" not in name:
            return Role.POSITIONS
    elif len(dims) == 2 and isinstance(dims[1], str) and (is_named_mask or dims[1] != length):
        is_as_long = dims[1] != "?" and any(dims[1] in model.dims(n)[1:-1] for n in others)
        is_of_source = others and (is_as_long or "encoder" in name)
        return Role.SOURCE_MASK if is_of_source else Role.MASK
    raise InputError(
        f"the input {name!r} of {model.file} is no cache, mask or list of positions, so nothing "
        "says what to give it. Export the model for text generation on a CPU."
    )
