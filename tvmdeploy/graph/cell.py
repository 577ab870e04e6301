"""What a recurrent layer computes at each step."""

from dataclasses import dataclass

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class Activation:
    name: str  # ONNX's, in lower case
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Direction:
    reverse: bool
    activations: tuple[Activation, ...]


@dataclass(frozen=True)
class Cell:
    """The gates are in ONNX's order: z, r, h for a "gru", and i, o, f, c for an "lstm"."""

    kind: str
    directions: tuple[Direction, ...]
    clip: float | None = None
    couples_gates: bool = False  # an LSTM forgets as much as it lets in
    resets_product: bool = False  # a GRU resets the state's product, rather than the state

    @property
    def gates(self) -> int:
        return _GATES[self.kind]

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def phases(self) -> list[range]:
        """The gates whose products can be computed together."""
        if self.kind == "gru" and not self.resets_product:
            return [range(2), range(2, 3)]
        return [range(self.gates)]
