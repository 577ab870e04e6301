"""A model file as ONNX, with the user's frozen inputs and chosen outputs applied.

The compiler and the reference runtimes all start from this, so that they see the same model.
"""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import StrPath
from tvmdeploy.frontend.formats import onnx_file_of
from tvmdeploy.frontend.onnx_file import dtype_name, read_model
from tvmdeploy.frontend.onnx_inputs import (
    GivenShape,
    declared_shape,
    fits,
    model_inputs,
    show_shape,
)
from tvmdeploy.frontend.onnx_order import given_names, keep_needed_nodes, names_read
from tvmdeploy.frontend.quantizing.kinds import bits_of, refuse_quantized
from tvmdeploy.frontend.quantizing.samples import Samples
from tvmdeploy.frontend.quantizing.scales import Scales
from tvmdeploy.frontend.quantizing.stored_arrays import CalibrationData
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import check_size
from tvmdeploy.package import TensorSpec
from tvmdeploy.package.inputs import named_arrays, prepare_inputs


@dataclass(frozen=True)
class ModelSource:
    proto: onnx.ModelProto  # its external data stays on disk, beside `file`
    file: Path
    origin: Path  # what the user named; `file` too, unless that is a conversion
    input_shapes: Mapping[str, GivenShape] = field(default_factory=dict)
    frozen: Mapping[str, np.ndarray] = field(default_factory=dict)
    unquantized: "ModelSource | None" = None  # what `quantize` made this one from
    samples: Samples | None = None  # what it was calibrated on
    scales: Scales | None = None  # what they gave
    dims: Mapping[str, int | range] = field(default_factory=dict)  # by the dimension's name
    fitted_sha256: str | None = None  # of block weights that were fitted to sampled text

    def inputs(self) -> dict[str, Value]:
        """As declared and given. Importing the model may narrow their dimensions further."""
        return model_inputs(self.proto.graph, self.input_shapes, self.dims)

    def quantization(self) -> dict[str, object]:
        """What a package records of `quantize`, so that `verify` can repeat it."""
        if self.fitted_sha256:
            return {"weights_sha256": self.fitted_sha256}
        return self.scales.document() if self.scales else {}


def open_model(
    model: StrPath,
    *,
    input_shapes: Mapping[str, GivenShape] | None = None,
    dims: Mapping[str, int | range] | None = None,
    input_values: Mapping[str, ArrayLike] | StrPath | None = None,
    outputs: Sequence[str] | None = None,
    model_format: str | None = None,
    accept_conversion: bool = False,
    quantize: str | None = None,
    calibration: CalibrationData | Scales | None = None,
) -> ModelSource:
    _check_quantize(quantize, calibration)
    origin, shapes = Path(model), dict(input_shapes or {})
    file = onnx_file_of(origin, model_format, shapes, accept_conversion, dims or ())
    proto = read_model(file)
    _open_zero_dimensions(proto.graph, shapes)
    before = _dimension_names(proto.graph)
    frozen = _freeze(proto.graph, named_arrays(input_values), shapes)
    if frozen:  # before version 4, every weight had to be an input too
        proto.ir_version = max(proto.ir_version, 4)
    dropped = set() if outputs is None else _cut(proto.graph, outputs, origin)
    shapes = {name: shape for name, shape in shapes.items() if name not in {*frozen, *dropped}}
    gone = before - _dimension_names(proto.graph)
    source = ModelSource(
        proto,
        file,
        origin,
        shapes,
        frozen,
        dims={name: n for name, n in (dims or {}).items() if name not in gone},
    )
    if not quantize:
        return source
    refuse_quantized(proto, origin)
    if calibration is not None:
        return _calibrated(source, calibration, {*frozen, *dropped})
    from tvmdeploy.frontend.quantizing.block_model import quantize_blocks  # slow to load

    return replace(source, proto=quantize_blocks(source, bits_of(quantize)), unquantized=source)


def _dimension_names(graph: onnx.GraphProto) -> set[str]:
    return {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}


def _check_quantize(quantize: str | None, calibration: object) -> None:
    bits = bits_of(quantize) if quantize is not None else None
    if bits == 4 and calibration is not None:
        raise UsageError("--quantize int4 needs no samples. Leave out --calibration.")
    if bits == 8 and calibration is None:
        raise UsageError(
            "--quantize needs typical inputs, to find each tensor's range. "
            "Add --calibration DATA.npz."
        )
    if calibration is not None and not quantize:
        raise UsageError("--calibration is for quantizing. Add --quantize int8, or leave it out.")


def _calibrated(
    source: ModelSource, calibration: CalibrationData | Scales, gone: set[str]
) -> ModelSource:
    # These import TVM and the quantizer, which are slow to load.
    from tvmdeploy.frontend.quantizing.draft import Draft
    from tvmdeploy.frontend.quantizing.driver import quantize_model

    inputs = source.inputs()
    specs = [TensorSpec.of(name, value.dtype, value.shape) for name, value in inputs.items()]
    data = calibration if isinstance(calibration, Scales) else Samples(calibration, specs, gone)
    proto, scales = quantize_model(Draft(source.proto, source.file, source.origin, inputs), data)
    samples = data if isinstance(data, Samples) else None
    return replace(source, proto=proto, unquantized=source, samples=samples, scales=scales)


def _open_zero_dimensions(graph: onnx.GraphProto, shapes: Mapping[str, GivenShape]) -> None:
    """Some exporters write 0 for a dynamic dimension. It means empty unless a shape is given."""
    for info in graph.input:
        if info.name in shapes:
            for dim in info.type.tensor_type.shape.dim:
                if dim.HasField("dim_value") and dim.dim_value == 0:
                    dim.ClearField("dim_value")


def _freeze(
    graph: onnx.GraphProto, values: Mapping[str, ArrayLike], shapes: Mapping[str, GivenShape]
) -> dict[str, np.ndarray]:
    """Turn inputs into weights. One that has a default value gets the new value instead."""
    frozen = {}
    for name, value in values.items():
        info = next((each for each in graph.input if each.name == name), None)
        if info is None:
            hint = _nearest(name, (each.name for each in graph.input))
            raise InputError(f"the model has no input named {name!r} to freeze. {hint}")
        frozen[name] = _typed(info, value, shapes.get(name))
        graph.input.remove(info)
        for tensor in [each for each in graph.initializer if each.name == name]:
            graph.initializer.remove(tensor)
        graph.initializer.append(numpy_helper.from_array(frozen[name], name))
    return frozen


def _typed(info: onnx.ValueInfoProto, value: ArrayLike, given: GivenShape | None) -> np.ndarray:
    """`value` in the input's type. A lone number fills the input's shape."""
    dims = declared_shape(info)
    if given is not None:
        dims = ["?" if n is None or isinstance(n, range) else int(n) for n in given]
    try:
        # The shape comes first, since an array in a file has not been read yet.
        shape, dtype = np.shape(value), dtype_name(info.type.tensor_type.elem_type)
        if dims is not None and not shape and all(isinstance(d, int) for d in dims):
            shape = tuple(map(int, dims))
        check_size(shape)
    except ValueError as error:
        raise InputError(
            f"cannot freeze the input {info.name!r}: {error}. Give a number or a regular array."
        ) from error
    if not fits(shape, dims):
        raise InputError(
            f"the value for the input {info.name!r} has shape {list(shape)}, and the model "
            f"takes {show_shape(dims)}. Give a value of that shape."
        )
    array = np.broadcast_to(value, shape)
    spec = TensorSpec(info.name, dtype, array.shape)
    return prepare_inputs([spec], {info.name: array}, "zeros")[info.name]


def _cut(graph: onnx.GraphProto, outputs: Sequence[str], origin: Path) -> set[str]:
    """Keep only what `outputs` need. Returns the inputs that nothing needs any more."""
    names = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
    if not names:
        raise UsageError("the list of outputs is empty. Name a tensor, or leave the option out.")
    own = {info.name: info for info in graph.output}
    if names == list(own):
        return set()
    given = given_names(graph)
    tensors = given | {name for node in graph.node for name in node.output if name}
    for name in names:
        if name not in tensors:
            node = next((each for each in graph.node if each.name == name and each.output), None)
            hint = node and f"That is a node; its output is {node.output[0]!r}."
            if "," in name and tensors.issuperset(name.split(",")):
                hint = "Separate the names with spaces."
            raise InputError(
                f"{origin} has no tensor named {name!r}. {hint or _nearest(name, tensors)}"
            )
    infos = [own.get(name) or onnx.ValueInfoProto(name=name) for name in names]
    del graph.output[:]
    graph.output.extend(infos)
    keep_needed_nodes(graph, origin)
    unused = given - {*names, *(name for node in graph.node for name in names_read(node))}
    for entries in (graph.input, graph.initializer):
        for position in reversed(range(len(entries))):
            if entries[position].name in unused:
                del entries[position]
    return unused


def _nearest(name: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, sorted(names), n=3)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return "`tvmdeploy inspect --names` lists the model's names."
