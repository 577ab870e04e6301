"""Rewires an exported encoder: the source in, and what its decoder reads of that out."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative.decoder import bind_tokens, block_dims, length_of, ones
from tvmdeploy.frontend.generative.editing import SHAPE_READERS, Dims, Editor
from tvmdeploy.frontend.generative.log_mel import LogMel
from tvmdeploy.frontend.generative.settings import Settings
from tvmdeploy.frontend.generative.signature import FLOATS, Signature, find_tokens, signature_of
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_session import OnnxSession
from tvmdeploy.package.generation import SOURCE, SOURCE_LENGTH

_STATES_RANK = 3  # [batch, position, feature]; keys and values have an axis of heads too
_PROBED_LENGTHS = (2, 3)


@dataclass(frozen=True)
class Encoder:
    model: Editor
    source: str  # of `package.generation.SOURCES`
    results: dict[str, tuple[int, Dims]]  # the axis of the source and the shape of each


def canonical_encoder(
    model: Editor, first: Editor | None, decoder: Editor, signature: Signature, settings: Settings
) -> Encoder:
    """`first` is the decoder without a cache, and `decoder` the one that `signature` is of."""
    if not signature.others:
        raise InputError(f"{decoder.file} reads nothing of {model.file}. Export them together.")
    model.reserve(SOURCE)
    own = list(model.outputs)
    source = _bind_source(model, settings)
    length = _encoded_length(model, own[0]) if source == "audio" else SOURCE_LENGTH
    states = [name for name in own if len(model.dims(name)) == _STATES_RANK]
    blocks = [name for name in own if name not in states]
    if first is not None and states:
        blocks += _take_keys_and_values(model, states[0], first, length)
    given = _paired(decoder, signature.others, states, blocks, model.file)
    model.outputs = {name: helper.make_empty_tensor_value_info(name) for name in given.values()}
    model.reserve(*given)
    results, moved = {}, dict(zip(dict.fromkeys(given.values()), model.outputs, strict=True))
    model.outputs = {}
    for name, result in given.items():
        axis, element = _source_axis(decoder.dims(name)), decoder.element(name)
        results[name] = axis, block_dims(decoder, name, axis, length, settings)
        model.add("Cast", moved[result], name=name, to=element)
        model.outputs[name] = helper.make_tensor_value_info(name, element, results[name][1])
    return Encoder(model, source, results)


def _bind_source(model: Editor, settings: Settings) -> str:
    floats = [name for name in model.inputs if model.element(name) in FLOATS]
    if floats:
        log_mel = LogMel.described(settings.preprocessor, model.file)
        if len(model.inputs) > 1 or not log_mel.fits(model.dims(floats[0])):
            raise InputError(
                f"{model.file} does not take just the {log_mel.bands} by {log_mel.frames} features "
                "that its preprocessor_config.json describes. Use the files of one model."
            )
        model.bind(floats[0], log_mel.add_to(model, SOURCE))
        model.declare(SOURCE, TensorProto.FLOAT, [log_mel.samples])
        return "audio"
    tokens = find_tokens(model)
    for name in [name for name in model.inputs if name != tokens]:
        if len(model.dims(name)) != 2 or "mask" not in name:
            raise InputError(
                f"the input {name!r} of {model.file} is neither tokens nor their mask, so nothing "
                "says what to give it. Export the model for text-to-text generation."
            )
        model.bind(name, ones(model, length_of(model, SOURCE, 0)))
    model.bind(tokens, model.add("Reshape", SOURCE, [1, -1]))
    model.declare(SOURCE, TensorProto.INT64, [SOURCE_LENGTH])
    return "tokens"


def _encoded_length(model: Editor, output: str) -> int:
    """How many positions an encoder makes of its fixed number of samples."""
    dims = model.dims(output)
    axis = _source_axis(dims)
    if isinstance(declared := dims[axis], int):
        return declared
    silence = np.zeros(int(model.dims(SOURCE)[0]), np.float32)
    session = OnnxSession(model.source(model.file), [output])
    return session.run({SOURCE: silence})[output].shape[axis]


def _source_axis(dims: Dims) -> int:
    """The last but one, unless the keys are transposed."""
    is_transposed = isinstance(dims[-1], str) and isinstance(dims[-2], int) and len(dims) > 3
    return len(dims) - (1 if is_transposed else 2)


def _take_keys_and_values(
    model: Editor, states: str, first: Editor, length: int | str
) -> list[str]:
    """Move the nodes that compute the cross-attention's keys and values into the encoder."""
    first.rename(lambda name: f"{first.file.stem}/{name}")
    signature = signature_of(first)
    read = [name for name in signature.others if len(first.dims(name)) == _STATES_RANK]
    if len(read) != 1:
        return []
    of_tokens = first.downstream([signature.tokens], through_shapes=False)
    blocks = [name for name in first.outputs if name not in of_tokens]
    first.outputs = {name: first.outputs[name] for name in blocks}
    varying = first.downstream([signature.tokens])
    tokens, width = first.constant([0]), first.dims(read[0])[-1]
    bind_tokens(first, signature, tokens, first.constant([0]), length_of(first, read[0], 1))
    if isinstance(width, str):
        width = model.dims(states)[-1]
    first.declare(read[0], first.element(read[0]), [1, length, width])
    first.prune()
    _fix_shapes(first, varying, read[0])
    if first.inputs.keys() != {read[0]}:
        return []
    first.bind(read[0], states)
    model.absorb(first)
    return blocks


def _fix_shapes(first: Editor, varying: set[str], states: str) -> None:
    """Traced code takes the batch size from the decoder's own states, and so needs all its layers.

    The shapes that are the same for sources of two lengths become constants.
    """
    readers = [n for n in first.nodes if n.op_type in SHAPE_READERS and n.input[0] in varying]
    _, length, width = first.dims(states)
    if not readers or isinstance(width, str):
        return
    names = [node.output[0] for node in readers]
    session, dtype = OnnxSession(first.source(first.file), names), dtype_name(first.element(states))
    lengths = [length] if isinstance(length, int) else _PROBED_LENGTHS
    runs = [session.run({states: np.zeros((1, n, width), dtype)}) for n in lengths]
    fixed = {name for name in names if np.array_equal(runs[0][name], runs[-1][name])}
    first.nodes = [node for node in first.nodes if fixed.isdisjoint(node.output)]
    for name in sorted(fixed):
        first.constant(np.asarray(runs[0][name]), name)
    first.prune()


def _paired(
    decoder: Editor, inputs: list[str], states: list[str], blocks: list[str], file: Path
) -> dict[str, str]:
    """The encoder's tensor for each of these inputs. They go by order, unless their names agree."""
    of_states = [name for name in inputs if len(decoder.dims(name)) == _STATES_RANK]
    of_blocks = [name for name in inputs if name not in of_states]
    is_shaped = all(len(decoder.dims(name)) > _STATES_RANK for name in of_blocks)
    if len(of_states) > len(states) or len(of_blocks) not in (0, len(blocks)) or not is_shaped:
        raise InputError(
            f"{decoder.file} takes {len(inputs)} tensors that are not caches which only grow, such "
            f"as {inputs[0]!r}, and {file} does not give them. Export both together, with a cache."
        )

    def place(name: str) -> tuple[list[str], bool]:
        own = name.rpartition("/")[2].replace("key_values", "")
        return re.findall(r"\d+", own), "value" in own

    if sorted(map(place, of_blocks)) == sorted(map(place, blocks)):
        of_blocks, blocks = sorted(of_blocks, key=place), sorted(blocks, key=place)
    return dict(zip(of_states, states, strict=False)) | dict(zip(of_blocks, blocks, strict=False))
