"""Attention as one workload: two products and the softmax between them, with no score tensor."""

from dataclasses import dataclass

from tvmdeploy.sizes import Shape, Size, fixed
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import Matrices
from tvmdeploy.workloads.workload import Workload


@dataclass(frozen=True)
class Stack:
    """The right matrices of a product, and the one that each head uses."""

    matrices: Matrices
    which: Access


@dataclass(frozen=True)
class Attention(Workload):
    """result[head] = gating(softmax(scoring(queries[head] @ keys[head]))) @ values[head].

    The inputs are the queries, the keys, the values, and the operands of `scoring` and `gating`.
    """

    name = "attention"
    queries: Matrices
    keys: Stack  # [depth, length]
    values: Stack  # [length, width]
    scoring: Epilogue  # over [head, query, key]; its output is not stored
    gating: Epilogue  # over [head and query, key]; it only scales or zeroes whole rows

    @property
    def heads(self) -> Size:
        return self.queries.batch.size

    @property
    def rows(self) -> Size:
        return self.queries.rows.size

    @property
    def depth(self) -> int:
        return fixed(self.queries.columns.size)

    @property
    def length(self) -> Size:
        return self.keys.matrices.columns.size

    @property
    def width(self) -> int:
        return fixed(self.values.matrices.columns.size)

    @property
    def flops(self) -> Size:
        return 2 * self.heads * self.rows * self.length * (self.depth + self.width)

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.heads, self.rows, self.width)

    @property
    def details(self) -> str:
        return f"depth {self.depth} keys {self.length}"
