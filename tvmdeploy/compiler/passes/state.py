"""Turns a decoder's caches, and what its encoder hands it, into state that is written in place."""

from collections.abc import Mapping
from dataclasses import replace

from tvmdeploy.compiler.passes.rewrite.editor import Editor, adopt
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import FLOAT_DTYPES, Graph, Node, Value, is_op, op_of
from tvmdeploy.package.generation import DECODE, ENCODE, POSITION, SOURCE_LENGTH, TOKENS
from tvmdeploy.sizes import Check, Size, Span, Symbol, is_open, symbols_in, upper


def stateful_methods(
    decoder: Graph,
    encoder: Graph | None,
    caches: Mapping[str, str],
    context: int,
    dtypes: Mapping[str, str],
) -> dict[str, Graph]:
    """The methods `decode` and `encode`. The given graphs are used up.

    `caches` has the output that extends each cache input. `dtypes` has, by the decoder's input, the
    type of each block of state that is narrower than its tensor.
    """
    given = {name: value for name, value in decoder.inputs.items() if name != TOKENS}
    blocks = {}
    for name, x in given.items():
        shape = (context if is_open(n) and name in caches else int(upper(n)) for n in x.shape)
        blocks[name] = Value(tuple(shape), dtypes.get(name, x.dtype), name)
    methods = {DECODE: _reading_state(decoder, blocks, caches, has_encoder=encoder is not None)}
    _append_in_place(methods[DECODE], given, caches, context)
    if encoder is not None:
        encoded = {name: x for name, x in given.items() if name not in caches}
        methods[ENCODE] = _writing_state(encoder, encoded, blocks)
    return methods


def _length_axis(x: Value) -> int:
    """Its open axis, if it has one."""
    return next((axis for axis, n in enumerate(x.shape) if is_open(n)), 0)


def _in_use(builder: GraphBuilder, block: Value, like: Value) -> Value:
    """The start of a block, in the shape and type of `like`."""
    for axis, length in enumerate(like.shape):
        block = builder.slice(block, axis, Span(0, length))
    return builder.cast(block, like.dtype)


def _store(builder: GraphBuilder, block: Value, rows: Value, axis: int, start: Size) -> Value:
    inputs = [block, builder.cast(rows, block.dtype)]
    return builder.add(ops.Store(axis, start), inputs, block.shape)


def _reading_state(
    graph: Graph, blocks: Mapping[str, Value], caches: Mapping[str, str], *, has_encoder: bool
) -> Graph:
    """The former inputs become views of the state, whose lengths come from scalar inputs."""
    names = (POSITION, SOURCE_LENGTH) if has_encoder else (POSITION,)
    lengths = {name: Value((), "int64", name) for name in names}
    builder, symbols = GraphBuilder(), set[Symbol]()
    for name, block in blocks.items():
        x = graph.inputs[name]
        for symbol in symbols_in(x.shape) - symbols:
            symbols.add(symbol)
            length = lengths[POSITION if name in caches else SOURCE_LENGTH]
            builder.sources = (length.name,)
            builder.add(ops.ReadSize(symbol), [length], ())
        builder.sources = (name,)
        x.producer = Node(ops.Reshape(), [_in_use(builder, block, x)], [x], (name,))
        builder.nodes.append(x.producer)
    inputs = {TOKENS: graph.inputs[TOKENS], **lengths, **blocks}
    nodes = builder.nodes + graph.nodes
    return replace(graph, inputs=inputs, nodes=nodes, state=tuple(blocks), is_stepwise=True)


def _append_in_place(
    graph: Graph, given: Mapping[str, Value], caches: Mapping[str, str], context: int
) -> None:
    extended = {name: graph.outputs[output] for name, output in caches.items()}
    joins = {node: name for name, x in extended.items() if (node := joining(given[name], x))}
    stored: dict[str, Value] = {}

    def append(builder: GraphBuilder, name: str, rows: Value) -> Value:
        axis = _length_axis(given[name])
        start = given[name].shape[axis]
        message = f"the tokens do not fit in the context of {context}"
        check = Check(start + rows.shape[axis], "<=", context, message, (POSITION,))
        builder.checks[check.left, check.relation, check.right] = check
        stored[name] = _store(builder, graph.inputs[name], rows, axis, start)
        return stored[name]

    def replace_join(editor: Editor, node: Node) -> Value | None:
        if node not in joins:
            return None
        return _in_use(editor, append(editor, joins[node], node.inputs[1]), node.output)

    Editor(graph).walk(replace_join)
    builder = GraphBuilder()
    builder.nodes = graph.nodes
    # Where the model joins in some other way, its copy is made, and the new rows are taken from it.
    for name in (name for name in caches if name not in stored):
        axis, builder.sources = _length_axis(given[name]), (caches[name],)
        start = given[name].shape[axis]
        picks = Span(start, extended[name].shape[axis] - start)
        append(builder, name, builder.slice(extended[name], axis, picks))
    graph.outputs = {n: x for n, x in graph.outputs.items() if n not in caches.values()} | stored
    adopt(graph, builder)


def joining(past: Value, present: Value) -> Node | None:
    """The concatenation of `past` and new rows that gives `present`, if there is one."""
    node = _unchanged(present).producer
    op = op_of(node, ops.Concat)
    if node is None or op is None or len(node.inputs) != 2 or op.axis != _length_axis(past):
        return None
    return node if _unchanged(node.inputs[0], past) is past else None


def _unchanged(x: Value, until: Value | None = None) -> Value:
    """The earliest value that differs from `x` only in its spelling, or in its float type."""
    while x is not until and is_op(node := x.producer, ops.Reshape | ops.Cast):
        source = node.inputs[0]
        is_same = source.shape == x.shape or isinstance(node.op, ops.Respell)
        if not is_same or not {source.dtype, x.dtype} <= set(FLOAT_DTYPES):
            break
        x = source
    return x


def _writing_state(graph: Graph, read: Mapping[str, Value], blocks: Mapping[str, Value]) -> Graph:
    """The encoder stores the outputs that the decoder `read`s, and gives only their length."""
    builder, stored = GraphBuilder(), {}
    builder.nodes = graph.nodes
    own = {name: replace(blocks[name]) for name in read}
    length = next(iter(graph.inputs.values())).shape[0]
    for name, block in own.items():
        rows, axis = graph.outputs[name], _length_axis(read[name])
        builder.sources = rows.producer.sources if rows.producer else (name,)
        for n, room in zip(rows.shape, block.shape, strict=True):
            builder.require(n, "<=", room, f"its result is too long for the decoder's {name!r}")
        stored[name] = _store(builder, block, rows, axis, 0)
        length = rows.shape[axis] if is_open(read[name].shape) else length
    builder.sources = (SOURCE_LENGTH,)
    outputs = {SOURCE_LENGTH: builder.sizes(length), **stored}
    result = replace(graph, inputs=graph.inputs | own, outputs=outputs, state=tuple(own))
    adopt(result, builder)
    return result
