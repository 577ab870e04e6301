"""Depthwise convolution of an 8-bit tensor, summed exactly in int32."""

from typing import Any

from tvmdeploy.backends.cpu.integer_dots import add_widened, add_word_pairs, as_type
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.sliding import CpuDepthwise
from tvmdeploy.backends.tir.expressions import Expr, cast, constant_like, lanes_of
from tvmdeploy.workloads.windows import IntegerDepthwise


class CpuIntegerDepthwise(IntegerDepthwise, CpuDepthwise):
    # `code` is always a `CpuBuilder` here, which the shared hooks' signatures cannot say.

    def tap_input(self, code: Any, value: Expr) -> Expr:
        wide = cast(value, "int16" if code.machine.is_arm else "int32")
        return wide - constant_like(wide, self.zero) if self.zero else wide

    def tap_weight(self, code: Any, weight: Expr) -> Expr:
        if not _pairs_words(code.machine, lanes_of(weight)):
            return weight
        # With its upper half at zero, a lane's second product vanishes.
        return cast(as_type(weight, "uint16"), "int32")

    def _add_tap(self, code: Any, total: Expr, value: Expr, weight: Expr) -> Expr:
        if _pairs_words(code.machine, lanes_of(total)):
            return add_word_pairs(code.machine, total, value, weight)
        if code.machine.is_arm and lanes_of(total) == 4:
            return add_widened(code.machine, total, value, weight)
        return total + cast(value, "int32") * cast(weight, "int32")


def _pairs_words(machine: Machine, lanes: int) -> bool:
    return not machine.is_arm and lanes in (4, 8, 16) and lanes <= machine.integer_lanes
