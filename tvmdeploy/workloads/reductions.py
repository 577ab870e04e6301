"""Reductions, scans, softmax, normalisation and top-k."""

from dataclasses import dataclass

from tvmdeploy.sizes import Shape, Size, ceil_div
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.workload import Workload

# Long sums are added up in groups, so that rounding errors grow slowly.
GROUP_TERMS = 256
_MIN_PIECE_ROWS = 16


@dataclass(frozen=True)
class Reduce(Workload):
    """A sum, mean, product, maximum or minimum over any axes."""

    name = "reduce"
    dtype: str
    function: str
    kept: Access
    reduced: Access

    @property
    def columns(self) -> Size:
        """The length of the contiguous run of results, which is 1 if that axis is reduced."""
        return self.kept.dims[-1][0] if self.kept.inner_stride == 1 else 1

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.kept.size // self.columns, self.columns)

    @property
    def flops(self) -> Size:
        return self.kept.size * self.reduced.size


@dataclass(frozen=True)
class ByteSum(Reduce):
    """Sums bytes less their zero point. `dtype` is that of the sums."""

    name = "byte_sum"
    zero: int


@dataclass(frozen=True)
class Scan(Workload):
    """A running sum or product of [outer, along, columns], whose columns are contiguous."""

    name = "scan"
    dtype: str
    function: str
    outer: Access
    along: Access
    columns: Size

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.outer.size, self.along.size, self.columns)


@dataclass(frozen=True)
class RowWise(Workload):
    """A function of each contiguous row of `length` float32 elements."""

    rows: Access
    length: Size

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.rows.size, self.length)


@dataclass(frozen=True)
class Softmax(RowWise):
    name = "softmax"
    log: bool


@dataclass(frozen=True)
class LayerNorm(RowWise):
    """The scale and the bias are left to the epilogue."""

    name = "layer_norm"
    epsilon: float
    centred: bool = True  # False for RMS norm


@dataclass(frozen=True)
class Moments(Workload):
    """result[0 for the mean or 1 for the variance, batch, piece, column].

    The rows are cut into equal pieces, which threads share and which stay in cache for the second
    pass. Later steps combine the pieces' moments. Where the number of rows is open, the last piece
    may be shorter, and result[2] is each piece's height over the average height.
    """

    name = "moments"
    batch: Access
    rows: Access
    columns: Size
    pieces: Size

    @staticmethod
    def of(batch: Access, rows: Access, columns: Size) -> "Moments":
        if not isinstance(rows.size, int):
            return Moments(batch, rows, columns, ceil_div(rows.size, GROUP_TERMS))
        divisors = [n for n in range(_MIN_PIECE_ROWS, GROUP_TERMS + 1) if rows.size % n == 0]
        return Moments(batch, rows, columns, rows.size // max(divisors, default=rows.size))

    @property
    def is_weighted(self) -> bool:
        return not isinstance(self.rows.size, int)

    def domain(self, epilogue: Epilogue) -> Shape:
        return (2 + self.is_weighted, self.batch.size * self.pieces, self.columns)


@dataclass(frozen=True)
class TopK(Workload):
    """The positions of each row's k largest or smallest elements, best first.

    Ties go to the lower position.
    """

    name = "top_k"
    rows: Access
    row: Access
    k: Size
    largest: bool

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.rows.size, self.k)
