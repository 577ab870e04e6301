"""The shape of each model input: numbers, and a symbol for each dimension that stays open."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.dimension_roles import Roles
from tvmdeploy.frontend.onnx_file import dtype_name
from tvmdeploy.frontend.onnx_order import weight_names
from tvmdeploy.graph.ir import Value
from tvmdeploy.graph.recorder import MAX_ELEMENTS, check_tensor
from tvmdeploy.sizes import Shape, Size, Symbol

# What the user says of an axis. None leaves it open, and a range up to sys.maxsize has no limit.
GivenShape = Sequence[int | range | None]

_Declared = list[int | str] | None  # a name stands for an open dimension; None for an open rank
_UNNAMED = ("?", "-1", "None", "*", "dynamic", "unk", "unknown")


def model_inputs(
    graph: onnx.GraphProto,
    shapes: Mapping[str, GivenShape],
    dims: Mapping[str, int | range] | None = None,
) -> dict[str, Value]:
    """`shapes` go by the names of inputs, and `dims` by those of dimensions."""
    named = named_shapes(graph, shapes)
    dims = dims or {}
    known = list(dict.fromkeys(d for shape in named.values() for d in shape if isinstance(d, str)))
    for name in dims:
        if name not in known:
            remedy = f"Use one of {', '.join(map(repr, known))}." if known else "It has none."
            raise InputError(f"the model has no open dimension named {name!r}. {remedy}")
    limits: dict[int | str, list[range]] = defaultdict(list)
    for name, given in dims.items():
        limits[name].append(_as_range(given, f"the dimension {name!r}"))
    numbers: dict[int | str, set[int]] = defaultdict(set)
    for name, shape in shapes.items():
        for dim, each in zip(named[name], shape, strict=True):
            if isinstance(each, range):
                limits[dim].append(each)
            elif each is not None:
                numbers[dim].add(int(each))
    roles, sizes = Roles(graph, named), dict[int | str, Size]()
    for name in known:
        # Inputs that are given different numbers keep them, as ONNX Runtime lets them.
        if len(numbers[name]) == 1:
            limits[name] += [range(n, n + 1) for n in numbers[name]]
        sizes[name] = _size(name, limits[name], roles)
    inputs = {}
    for info in (info for info in graph.input if info.name in named):
        own = named[info.name]
        lengths = [sizes[dim] if isinstance(dim, str) else dim for dim in own]
        for axis, each in enumerate(shapes.get(info.name, ())):
            if each is not None and not isinstance(each, range):
                lengths[axis] = int(each)
        inputs[info.name] = _input(info, tuple(lengths))
    return inputs


def named_shapes(
    graph: onnx.GraphProto, shapes: Mapping[str, GivenShape]
) -> dict[str, list[int | str]]:
    """Each input's shape, with a name for each open dimension. Unnamed ones get one, as `x.2`."""
    weights = weight_names(graph)
    declared = {i.name: declared_shape(i) for i in graph.input if i.name not in weights}
    for name, shape in shapes.items():
        if name not in declared:
            known = ", ".join(f"{each!r} {show_shape(dims)}" for each, dims in declared.items())
            raise InputError(
                f"the model has no input named {name!r}. Use one of its inputs: {known or 'none'}."
            )
        _check_given(name, shape, declared[name])
    if unranked := [name for name, dims in declared.items() if dims is None and name not in shapes]:
        example = " ".join(f"{name}:[1,?]" for name in unranked)
        raise InputError(
            f"the model has inputs of unknown rank: {', '.join(map(repr, unranked))}. "
            f'Give the shape of each, with ? for an open size, as in --input-shapes "{example}".'
        )
    taken = {dim for dims in declared.values() for dim in dims or ()}

    def unique(wanted: str) -> str:
        wanted = wanted.lstrip("#") or "_"  # the names of computed sizes start with #
        while wanted in taken:
            wanted += "_"
        taken.add(wanted)
        return wanted

    renamed = {d: unique(d) for d in sorted(map(str, taken)) if d.startswith("#")}
    return {
        name: [
            unique(f"{name}.{axis}") if dim in _UNNAMED else renamed.get(str(dim), dim)
            for axis, dim in enumerate(["?"] * len(shapes[name]) if dims is None else dims)
        ]
        for name, dims in declared.items()
    }


def _size(name: str, limits: list[range], roles: Roles) -> Size:
    low = max((each.start for each in limits), default=int(not roles.is_cache(name)))
    high = min((each.stop for each in limits), default=sys.maxsize) - 1
    if high < low:
        raise InputError(
            f"the sizes given for the dimension {name!r} contradict each other: "
            f"{' and '.join(map(_show_size, limits))}. Give it one size or one range."
        )
    if low == high:
        return low
    limit = high if high < MAX_ELEMENTS else None
    return Symbol(name, low, limit, roles.role(name).value).size


def _input(info: onnx.ValueInfoProto, shape: Shape) -> Value:
    try:
        dtype = dtype_name(info.type.tensor_type.elem_type)
        check_tensor(shape, dtype)
    except ValueError as error:
        raise InputError(
            f"cannot use the input {info.name!r}: {error}. "
            "Export the model with plain numeric inputs of a smaller size."
        ) from error
    return Value(shape, dtype, info.name)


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


def _as_range(given: int | range, what: str) -> range:
    try:
        sizes = given if isinstance(given, range) else range(given, given + 1)
    except TypeError:
        sizes = range(0)
    if not 0 <= sizes.start < sizes.stop or sizes.step != 1:
        raise InputError(
            f"{given!r} is no size for {what}. "
            "Give a whole number that is not negative, or a range of them in steps of 1."
        )
    return sizes


def _check_given(name: str, given: GivenShape, declared: _Declared) -> None:
    for axis, each in enumerate(given):
        if each is not None:
            _as_range(each, f"axis {axis} of the input {name!r}")
    if not fits(given, declared):
        raise InputError(
            f"the shape {show_shape(given)} does not fit the input {name!r}, which the model "
            f"declares as {show_shape(declared)}. Change only its dynamic dimensions, or export "
            "the model again with the new shape."
        )


def fits(shape: GivenShape, dims: _Declared) -> bool:
    if dims is None or len(dims) != len(shape):
        return dims is None
    return all(
        isinstance(dim, str) or n in (None, dim, range(dim, dim + 1))
        for dim, n in zip(dims, shape, strict=True)
    )


def show_shape(dims: Sequence[int | str | range | None] | None) -> str:
    return "of unknown rank" if dims is None else f"[{', '.join(map(_show_size, dims))}]"


def _show_size(size: int | str | range | None) -> str:
    if not isinstance(size, range):
        return "?" if size is None else str(size)
    if size.stop == size.start + 1:
        return str(size.start)
    return f"{size.start}..{size.stop - 1 if size.stop < sys.maxsize else ''}"
