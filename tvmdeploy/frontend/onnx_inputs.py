"""Fixes the static shape of each model input."""

import operator
from collections.abc import Mapping, Sequence

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_order import weight_names
from tvmdeploy.graph.builder import check_tensor
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import Shape

_Declared = list[int | str] | None  # a name stands for an open dimension; None for an open rank
_UNNAMED = ("?", "-1", "None", "*")


def model_inputs(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> dict[str, Value]:
    weights = weight_names(graph)
    infos = {info.name: info for info in graph.input if info.name not in weights}
    declared = {name: declared_shape(info) for name, info in infos.items()}
    for name in shapes:
        if name not in infos:
            known = ", ".join(f"{each!r} {show_shape(dims)}" for each, dims in declared.items())
            raise InputError(
                f"the model has no input named {name!r}. Use one of its inputs: {known or 'none'}."
            )
    given = {name: _checked(name, shape, declared[name]) for name, shape in shapes.items()}
    declared = _with_shared_sizes(declared, given)
    unfixed = {
        name: dims
        for name, dims in declared.items()
        if name not in given and (dims is None or any(isinstance(dim, str) for dim in dims))
    }
    if unfixed:
        listed = ", ".join(f"{name!r} {show_shape(dims)}" for name, dims in unfixed.items())
        example = " ".join(
            f"{name}:[{','.join('1' if isinstance(d, str) else str(d) for d in dims or ['?'])}]"
            for name, dims in unfixed.items()
        )
        raise InputError(
            f"the model has inputs with dynamic dimensions: {listed}. "
            f'Fix each size, as in --input-shapes "{example}".'
        )
    inputs = {}
    for name, info in infos.items():
        shape = given[name] if name in given else tuple(map(int, declared[name] or ()))
        try:
            dtype = dtype_name(info.type.tensor_type.elem_type)
            check_tensor(shape, dtype)
        except ValueError as error:
            raise InputError(
                f"cannot use the input {name!r}: {error}. "
                "Export the model with plain numeric inputs of a smaller size."
            ) from error
        inputs[name] = Value(shape, dtype, name)
    return inputs


def _with_shared_sizes(
    declared: Mapping[str, _Declared], given: Mapping[str, Shape]
) -> dict[str, _Declared]:
    """A named dimension has the size that the given shapes agree on, in the other inputs too."""
    sizes: dict[int | str, set[int]] = {}
    for name, shape in given.items():
        for dim, size in zip(declared[name] or (), shape, strict=False):
            if isinstance(dim, str) and dim not in _UNNAMED:
                sizes.setdefault(dim, set()).add(size)
    agreed = {dim: found.pop() for dim, found in sizes.items() if len(found) == 1}
    return {name: dims and [agreed.get(d, d) for d in dims] for name, dims in declared.items()}


def declared_shape(info: onnx.ValueInfoProto) -> _Declared:
    if not info.type.HasField("tensor_type"):
        raise InputError(
            f"the input {info.name!r} is not a tensor. Export the model with tensor inputs only."
        )
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in info.type.tensor_type.shape.dim
    ]


def _checked(name: str, given: Sequence[int], declared: _Declared) -> Shape:
    try:
        shape = tuple(operator.index(dim) for dim in given)
    except TypeError:
        shape = (-1,)
    if min(shape, default=0) < 0:
        raise InputError(
            f"the shape {given!r} for the input {name!r} is not fixed. "
            "Give a whole number that is not negative for every dimension."
        )
    if not fits(shape, declared):
        raise InputError(
            f"the shape {show_shape(list(shape))} does not fit the input {name!r}, which the model "
            f"declares as {show_shape(declared)}. Change only its dynamic dimensions, or export "
            "the model again with the new shape."
        )
    return shape


def fits(shape: Shape, dims: _Declared) -> bool:
    if dims is None or len(dims) != len(shape):
        return dims is None
    return all(isinstance(dim, str) or dim == n for dim, n in zip(dims, shape, strict=True))


def show_shape(dims: _Declared) -> str:
    return "of unknown rank" if dims is None else f"[{', '.join(map(str, dims))}]"
