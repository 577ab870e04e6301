"""The geometry of a sliding window, shared by convolution and pooling."""

from dataclasses import dataclass
from typing import Any

from tvmdeploy.sizes import Size, ceil_div


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis. The padding after the input follows from `outputs`."""

    inputs: Size
    outputs: Size
    taps: int
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0

    @property
    def span(self) -> int:
        """The length of padded input that one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> Size:
        """The length of padded input that the windows cover."""
        return (self.outputs - 1) * self.stride + self.span

    @property
    def pad_after(self) -> Size:
        """Negative if the last inputs are never read."""
        return self.reach - self.pad_before - self.inputs

    def position(self, output: Any, tap: Any) -> Any:
        """The input that a tap reads; outside the input, it reads padding."""
        return output * self.stride + tap * self.dilation - self.pad_before

    @property
    def folded(self) -> "WindowAxis":
        """The same window over groups of `stride` inputs, after `lead` more taps of weight 0."""
        inputs = ceil_div(self.inputs, self.stride)
        taps = ceil_div(self.taps + self.lead, self.stride)
        pad_before = (self.pad_before + self.lead) // self.stride
        return WindowAxis(inputs, self.outputs, taps, pad_before=pad_before)

    @property
    def lead(self) -> int:
        return -self.pad_before % self.stride


Window = tuple[WindowAxis, ...]
