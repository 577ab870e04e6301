"""The precision that the user asks for. The command line imports this, so it stays light."""

from dataclasses import dataclass

from tvmdeploy.errors import UsageError

WEIGHT_DTYPES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Precision:
    """The fields are those of `metadata.precision` in mod.json."""

    mixed_precision: bool = False
    weight_dtype: str | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mixed_precision, bool):
            raise UsageError(f"mixed_precision is {self.mixed_precision!r}. Give True or False.")
        if self.weight_dtype not in (None, *WEIGHT_DTYPES):
            raise UsageError(
                f"weights cannot be stored as {self.weight_dtype!r}. Give float16 or bfloat16."
            )
        if self.quantize and (self.mixed_precision or self.weight_dtype):
            other = "--mixed-precision" if self.mixed_precision else "--weight-dtype"
            raise UsageError(f"--quantize and {other} both set the weights' type. Keep one.")
        if self.mixed_precision and self.weight_dtype == "bfloat16":
            raise UsageError(
                "--mixed-precision needs float16 weights, not --weight-dtype bfloat16. Keep one."
            )
