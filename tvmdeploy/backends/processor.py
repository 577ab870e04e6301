"""What the shared TIR helpers need to know about any processor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Self

CACHE_LINE_BYTES = 64
# A default configuration is the fastest on average over these numbers of threads.
USUAL_THREADS = (1, 2, 4)


@dataclass(frozen=True)
class Processor(ABC):
    vector_bytes: int
    registers: int  # the vector registers that one thread may fill
    # Whether epilogues compute in float16, rather than widen it first.
    has_half_arithmetic: bool = field(default=False, kw_only=True)
    # Whether it converts float16 to float32 without a call for each element.
    converts_half: bool = field(default=True, kw_only=True)
    # Scales what estimates charge for making weights larger.
    weight_price: float = field(default=1.0, kw_only=True)

    @abstractmethod
    def lanes(self, dtype: str) -> int:
        """The elements in one vector."""

    @property
    @abstractmethod
    def multiplies_by_lane(self) -> bool:
        """Whether one lane of a register is a cheaper factor than a value in memory."""

    @property
    def prefetches_outputs(self) -> bool:
        """Whether a store reads its line first, and holds up all later ones until that arrives."""
        return False

    @property
    def interleaved_chains(self) -> int:
        """The vectors to work on in step, in code whose operations each wait for the last."""
        return 1

    @property
    def starts_from_bias(self) -> bool:
        """Whether float sums begin at their bias, rather than have it added in the end."""
        return False

    @property
    def for_any_core(self) -> Self:
        """Without what is known of one model of core. Tuning records hold for both."""
        return self

    @property
    def byte_lanes(self) -> int:
        """The bytes that one integer instruction takes."""
        return self.vector_bytes

    @property
    def has_fma(self) -> bool:
        """Whether a multiply-add of float32 vectors is sure to round only once."""
        return False

    @property
    def truncates_cheaply(self) -> bool:
        """Whether dropping the upper halves of lanes costs less than saturating them."""
        return False

    def max_keeps_nan(self, dtype: str) -> bool:
        """Whether one instruction gives a maximum or minimum that is NaN if either operand is."""
        return False
