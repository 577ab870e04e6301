"""Changes a graph in one walk, and keeps track of who reads each value meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence

from tvmdeploy.compiler.analysis.constants import follows_from_sizes, made_of_sizes
from tvmdeploy.graph import ops
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Graph, Node, Value, merge_sources
from tvmdeploy.sizes import Shape

# Returns a value equal to the node's result, or None to keep the node.
Rule = Callable[["Editor", Node], Value | None]

# Each merge copies a node's source names, so stop merging at this many to stay linear in time.
_MAX_SOURCES = 64


def adopt(graph: Graph, builder: GraphBuilder) -> None:
    """Give the graph the builder's nodes in place of its own, and the checks that they added."""
    known = {(check.left, check.relation, check.right) for check in graph.checks}
    graph.checks += [check for key, check in builder.checks.items() if key not in known]
    graph.nodes = builder.nodes
    graph.remove_dead_nodes()


class Editor(GraphBuilder):
    """Applies rules to a graph. New nodes go before the visited one, and inherit its sources."""

    def __init__(self, graph: Graph, kept: Container[Node] = ()) -> None:
        """The nodes in `kept` are offered to no rule."""
        super().__init__()
        self._graph, self._kept = graph, kept
        self._is_changed = False
        # A scaled weight would no longer fit 16 bits exactly, or equal its tied table.
        self.may_scale_weights = not graph.is_stepwise
        self.sized = made_of_sizes(graph)
        self._replaced: dict[Value, Value] = {}
        self._positions: dict[Node | None, int] = {node: at for at, node in enumerate(graph.nodes)}
        self._uses: dict[Value, Counter[Node | None]] = defaultdict(Counter)
        for value, readers in graph.readers().items():
            self._uses[value].update(readers)

    def walk(self, *rules: Rule) -> None:
        """Offer each node to the rules, until one replaces it."""
        self.nodes, self._replaced = [], {}
        self._positions = {node: at for at, node in enumerate(self._graph.nodes)}
        for node in self._graph.nodes:
            if not any(self._uses[value] for value in node.outputs):
                continue
            node.inputs = [self._replaced.get(value, value) for value in node.inputs]
            self.sources = node.sources
            offers = (rule(self, node) for rule in rules if self._may_change(node))
            result = next(filter(None, offers), None)
            self.nodes.append(node)
            if result is not None:
                self._replace(node, result)
        if self._is_changed:
            adopt(self._graph, self)
        self._is_changed, self.checks = False, {}

    def _may_change(self, node: Node) -> bool:
        return node not in self._kept and not node.op.sets

    def add_node(
        self, op: ops.Op, inputs: Sequence[Value], results: Sequence[tuple[Shape, str]]
    ) -> list[Value]:
        position = len(self.nodes)
        outputs = super().add_node(op, inputs, results)
        node = self.nodes[position]
        for value in inputs:
            self._uses[value][node] += 1
        if follows_from_sizes(node, self.sized):
            self.sized.update(node.outputs)
        return outputs

    def is_known(self, value: Value) -> bool:
        """Whether the value is a constant, or would be one if the sizes were fixed."""
        return value.data is not None or value in self.sized

    def readers(self, value: Value) -> list[Node | None]:
        """The distinct readers of a value. None stands for a use as a model output."""
        return list(self._uses[value])

    def reader_count(self, value: Value) -> int:
        return len(self._uses[value])

    def sole_reader(self, value: Value) -> Node | None:
        return next(iter(self._uses[value])) if self.reader_count(value) == 1 else None

    def sole_producer(self, value: Value) -> Node | None:
        """The producer of a value that has one reader, and so may be changed to suit it."""
        producer = value.producer if self.reader_count(value) == 1 else None
        return producer if producer and len(producer.sources) < _MAX_SOURCES else None

    def position(self, node: Node | None) -> int:
        """The node's index when the walk began. New nodes count as last."""
        return self._positions.get(node, len(self._positions))

    def absorb(self, *nodes: Node) -> None:
        """Add the sources of `nodes` to the nodes added from now on, which replace them."""
        ordered = sorted(nodes, key=self.position)
        self.sources = merge_sources(*(node.sources for node in ordered), self.sources)

    def set_inputs(self, node: Node, inputs: Sequence[Value]) -> None:
        self._is_changed = True
        pending = [(node, node.inputs)]
        node.inputs = list(inputs)
        for value in inputs:
            self._uses[value][node] += 1
        while pending:
            reader, values = pending.pop()
            for value in values:
                uses, producer = self._uses[value], value.producer
                uses[reader] -= 1
                if uses[reader]:
                    continue
                del uses[reader]
                if producer and not any(self._uses[each] for each in producer.outputs):
                    pending.append((producer, producer.inputs))

    def _replace(self, node: Node, new: Value) -> None:
        old = node.output
        assert (new.shape, new.dtype) == (old.shape, old.dtype), node
        # The old value may be a model output, so keep it, as a view of the new value.
        self.set_inputs(node, [new])
        node.op = ops.Reshape()
        if new.data is not None:
            return
        new.name = new.name or old.name
        # Update each reader when the walk visits it, since one may have thousands of inputs.
        self._replaced[old] = new
        for reader in filter(None, self.readers(old)):
            self._uses[new][reader] += self._uses[old].pop(reader)
        if not self._uses[old]:
            self.set_inputs(node, [])
