"""Rewires an exported decoder to the canonical form: tokens and caches in, the last logits out."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative.editing import Dims, Editor
from tvmdeploy.frontend.generative.head import last_logits
from tvmdeploy.frontend.generative.settings import Settings
from tvmdeploy.frontend.generative.signature import FLOATS, Role, Signature, caches_of
from tvmdeploy.frontend.onnx_file import read_tensor
from tvmdeploy.package.generation import LOGITS, NEW_TOKENS, PAST_TOKENS, TOKENS

_ONE = helper.make_tensor("value", TensorProto.INT64, [1], [1])
_ROTATING = ("GroupQueryAttention", "RotaryEmbedding")


def split_branches(model: Editor) -> tuple[Editor, Editor | None]:
    """The decoder with a cache, and the one without if an input chooses between them."""
    if (at := _choice(model)) is None:
        return model, None
    sides = [model, model.copy()]
    for side, branch in zip(sides, ("then_branch", "else_branch"), strict=True):
        side.take_branch(side.nodes[at], branch)
        side.prune()
    later, first = sorted(sides, key=lambda side: -len(side.inputs))
    return later, first


def _choice(model: Editor) -> int | None:
    found = (at for at, node in enumerate(model.nodes) if node.op_type == "If")
    return next((at for at in found if model.inputs.keys() & model.nodes[at].input), None)


def require_caches(model: Editor, has_encoder: bool) -> None:
    caches = dict(caches_of(model))
    others = [name for name in model.inputs if model.element(name) in FLOATS and name not in caches]
    if others and not has_encoder:
        raise InputError(
            f"the input {others[0]!r} of {model.file} is not a cache that only grows. "
            "Recurrent states, caches that drop their oldest tokens and the results of other "
            "models are not supported. If it follows an encoder, put that encoder_model.onnx "
            "beside it. Otherwise use a model whose layers all attend to keys and values."
        )
    if not caches:
        raise InputError(
            f"{model.file} has no cache of keys and values. Export it with one, as with optimum's "
            "--task text-generation-with-past. To compile it as an ordinary model, give its file."
        )


def rotary_limit(model: Editor) -> int | None:
    """The length past which the graph takes other tables of angles than its cached keys had."""
    producers = model.producers()
    read = (name for node in model.nodes if node.op_type in _ROTATING for name in node.input)
    for choice in (producers[name] for name in read if name in producers):
        test = producers.get(choice.input[0]) if choice.op_type == "If" else None
        if test is None or test.op_type != "Greater":
            continue
        bound = model.weights.get(test.input[1])
        if (node := producers.get(test.input[1])) and node.op_type == "Constant":
            bound = next((each.t for each in node.attribute if each.name == "value"), None)
        if bound is not None:
            return int(read_tensor(bound, model.file).max())
    return None


def vocabulary_of(model: Editor, signature: Signature, settings: Settings) -> int:
    declared = model.dims(signature.logits)[-1]
    if size := declared if isinstance(declared, int) else settings.size("vocab_size"):
        return size
    raise InputError(
        f"{model.file} does not say how many logits it gives. Set vocab_size in its config.json."
    )


def block_dims(model: Editor, name: str, axis: int, length: int | str, settings: Settings) -> Dims:
    """The shape of keys or values for one sequence, with `length` along `axis`."""
    dims = model.dims(name)
    dims[axis] = length
    unknown = [at for at, dim in enumerate(dims) if at != axis and isinstance(dim, str)]
    for at in unknown:
        is_last = at == len(dims) - 1
        if is_last and len(dims) > 3 and (size := settings.head_size()):
            dims[at] = size
        elif at == unknown[0] and not is_last:
            dims[at] = 1
        else:
            raise InputError(
                f"axis {at} of the input {name!r} of {model.file} is open, and is neither the "
                "batch nor the tokens. Export the model with a fixed number and size of heads."
            )
    return dims


def ones(model: Editor, length: str) -> str:
    """The mask of a sequence without padding. `length` holds one number."""
    return model.add("ConstantOfShape", model.add("Concat", [1], length, axis=0), value=_ONE)


def length_of(model: Editor, name: str, axis: int) -> str:
    return model.add("Gather", model.add("Shape", name), [axis])


def bind_tokens(model: Editor, signature: Signature, tokens: str, past: str, source: str) -> None:
    """Compute the inputs that hold whole numbers, from the tokens and from the two lengths."""
    total = model.add("Add", past, length_of(model, tokens, 0))
    for name, role in signature.roles.items():
        if role is Role.POSITIONS:
            first, end = (
                model.add("Reshape", each, np.zeros(0, np.int64)) for each in (past, total)
            )
            _bind_row(model, name, model.add("Range", first, end, 1))
        elif role is Role.KEPT_LOGITS:
            model.bind(name, model.constant(1))
        else:
            model.bind(name, ones(model, total if role is Role.MASK else source))
    _bind_row(model, signature.tokens, tokens)


def _bind_row(model: Editor, name: str, row: str) -> None:
    """Multimodal rotary embeddings take a copy of the positions for each of their axes."""
    leading = [dim if isinstance(dim, int) else 1 for dim in model.dims(name)[:-1]]
    row = model.add("Reshape", row, [*[1] * len(leading), -1])
    model.bind(name, model.add("Expand", row, [*leading, 1]) if set(leading) - {1} else row)


def make_canonical(
    model: Editor,
    signature: Signature,
    settings: Settings,
    vocabulary: int,
    encoded: Mapping[str, tuple[int, Dims]],
) -> None:
    """`encoded` has the axis of the source and the shape of each input that the encoder gives."""
    logits = last_logits(model, signature.logits)
    _keep_whole_caches(model)
    for name, cache in signature.caches.items():
        dims = block_dims(model, name, cache.axis, PAST_TOKENS, settings)
        model.declare(name, model.element(name), dims)
    for name, (_, dims) in encoded.items():
        model.declare(name, model.element(name), dims)
    name, cache = next(iter(signature.caches.items()))
    source = next((length_of(model, each, axis) for each, (axis, _) in encoded.items()), "")
    bind_tokens(model, signature, TOKENS, length_of(model, name, cache.axis), source)
    model.add("Reshape", model.add("Cast", logits, to=TensorProto.FLOAT), [vocabulary], name=LOGITS)
    tokens = helper.make_tensor_value_info(TOKENS, TensorProto.INT64, [NEW_TOKENS])
    model.inputs = {TOKENS: tokens, **model.inputs}
    extended = {each.output: _unshaped(model, each.output) for each in signature.caches.values()}
    last = helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, [vocabulary])
    model.outputs = {LOGITS: last, **extended}


def _keep_whole_caches(model: Editor) -> None:
    """Attention within a window gives the same from a cache that drops nothing, and can rewind."""
    for node in (node for node in model.nodes if node.op_type == "GroupQueryAttention"):
        for each in [each for each in node.attribute if each.name == "sliding_window_cache"]:
            node.attribute.remove(each)


def _unshaped(model: Editor, output: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(output, model.element(output), None)
