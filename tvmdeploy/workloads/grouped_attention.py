"""Attention over a cache: groups of query heads share keys, and each row sees a range of them."""

from dataclasses import dataclass

from tvmdeploy.sizes import Shape, Size, fixed
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import Matrices
from tvmdeploy.workloads.workload import Workload


@dataclass(frozen=True)
class GroupedAttention(Workload):
    """What `ops.Attend` describes, with the same inputs. Features are contiguous."""

    name = "grouped_attention"
    queries: Matrices  # [head, row, depth]
    keys: Matrices  # [shared head, length, depth], in float32 or float16
    values: Matrices  # [shared head, length, width], likewise
    scale: float
    cap: float
    zeroes_nan: bool
    bias: Matrices | None = None  # [head, row, length]
    range_stride: Size = 0  # from one row's range to the next row's

    @property
    def heads(self) -> int:
        return fixed(self.queries.batch.size)

    @property
    def shared_heads(self) -> int:
        return fixed(self.keys.batch.size)

    @property
    def group(self) -> int:
        return self.heads // self.shared_heads

    @property
    def rows(self) -> Size:
        return self.queries.rows.size

    @property
    def length(self) -> Size:
        return self.keys.rows.size

    @property
    def depth(self) -> int:
        return fixed(self.keys.columns.size)

    @property
    def width(self) -> int:
        return fixed(self.values.columns.size)

    @property
    def flops(self) -> Size:
        return 2 * self.heads * self.rows * self.length * (self.depth + self.width)

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.heads, self.rows, self.width)

    @property
    def details(self) -> str:
        return f"depth {self.depth} keys {self.length} group {self.group}"
