"""Products with packed `BlockWeights`, and the rounding of their activations to 8 bits."""

from dataclasses import dataclass

from tvmdeploy.sizes import Shape, Size
from tvmdeploy.workloads.epilogue import Epilogue
from tvmdeploy.workloads.products import DOT_BYTES
from tvmdeploy.workloads.workload import Workload

# The products of so many nibbles and bytes, split between two lanes, still add up within int16.
_LONGEST_RUN = 32
# A block's largest magnitude, or this at least, is rounded to the largest byte.
SMALLEST_PEAK, LARGEST_BYTE = 2.0**-100, 127


@dataclass(frozen=True)
class Blocks:
    """How the depth is cut. Each block is one or more runs, which are summed in integers.

    A run of rounded activations is a record of int32 words: its bytes, then the three below.
    """

    bits: int  # of the weights
    length: int
    count: int

    @property
    def depth(self) -> int:
        return self.count * self.length

    @property
    def run(self) -> int:
        return min(self.length, _LONGEST_RUN)

    @property
    def runs(self) -> int:
        return self.depth // self.run

    @property
    def scale_word(self) -> int:
        """The block's float32 scale."""
        return self.run // DOT_BYTES

    @property
    def correction_word(self) -> int:
        """The sum of the run's bytes, times minus the weights' middle level."""
        return self.scale_word + 1

    @property
    def sum_word(self) -> int:
        """The float32 sum of the run's rounded activations, for the weights' zero points."""
        return self.scale_word + 2

    @property
    def record(self) -> int:
        return self.sum_word + 1


@dataclass(frozen=True)
class RoundBlocks(Workload):
    """Row-major float32 [rows, depth] to records.

    For 4-bit weights, each eight bytes are in the order of a word's low and then high nibbles.
    """

    rows: Size
    blocks: Blocks
    name: str = "round_blocks"

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.rows * self.blocks.runs, self.blocks.record)


@dataclass(frozen=True)
class BlockGemm(Workload):
    """Row-major float32 [rows, depth] times (levels, scales), or (levels, scales, zeros)."""

    rows: Size
    columns: int
    blocks: Blocks
    has_zeros: bool
    name: str = "block_gemm"

    def domain(self, epilogue: Epilogue) -> Shape:
        return (self.rows, self.columns)

    @property
    def flops(self) -> Size:
        return 2 * self.rows * self.columns * self.blocks.depth

    @property
    def details(self) -> str:
        blocks = self.blocks
        return f"depth {blocks.depth}, {blocks.bits} bits in blocks of {blocks.length}"


@dataclass(frozen=True)
class IntegerBlockGemm(BlockGemm):
    """The same, of the records that `RoundBlocks` makes."""

    name: str = "int_block_gemm"
