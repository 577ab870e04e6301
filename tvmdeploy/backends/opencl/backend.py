"""OpenCL's templates, capabilities and costs, as the compiler sees them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvmdeploy.backends.backend import Backend, Job, KernelCode
from tvmdeploy.backends.failures import blaming, in_child
from tvmdeploy.backends.numbers import PositionsTemplate, SizesTemplate
from tvmdeploy.backends.opencl.attention import OpenClAttention
from tvmdeploy.backends.opencl.device import VECTOR_WIDTHS, Gpu
from tvmdeploy.backends.opencl.elementwise import OpenClBorder, OpenClElementwise
from tvmdeploy.backends.opencl.gemm import OpenClGemm
from tvmdeploy.backends.opencl.generic import schedule_for_opencl, why_not_on_opencl
from tvmdeploy.backends.opencl.moments import OpenClMoments
from tvmdeploy.backends.opencl.program import write_kernel
from tvmdeploy.backends.opencl.reductions import (
    OpenClLayerNorm,
    OpenClReduce,
    OpenClScan,
    OpenClSoftmax,
)
from tvmdeploy.backends.opencl.sliding import OpenClDepthwise, OpenClPool
from tvmdeploy.backends.opencl.winograd import OpenClWinograd
from tvmdeploy.backends.template import ImportedKernel
from tvmdeploy.graph import ops
from tvmdeploy.graph.ir import Node
from tvmdeploy.sizes import is_open
from tvmdeploy.toolchain.target import Target
from tvmdeploy.workloads.attention import Attention
from tvmdeploy.workloads.elementwise import Border, Elementwise, Positions, Sizes
from tvmdeploy.workloads.products import Gemm
from tvmdeploy.workloads.reductions import LayerNorm, Moments, Reduce, Scan, Softmax
from tvmdeploy.workloads.windows import Depthwise, Pool
from tvmdeploy.workloads.winograd import Convolution, Winograd

# GPUs differ widely in what memory traffic costs them, so Winograd's gain has to be clear.
_MAX_WINOGRAD_SHARE = 0.8


def _why_checked(node: Node, take: ops.Take) -> str | None:
    data, *indices = node.inputs
    for axis, index in zip(take.axes, indices, strict=True):
        if index.data is None and index.dtype != "uint32":
            return "its indices come from the data, and only the CPU can refuse a bad one"
        if index.data is not None and is_open(data.shape[axis]) and (index.data < 0).any():
            return "it counts from the end of an open axis, and only the CPU can refuse a bad index"
    return None


@dataclass(frozen=True)
class OpenClBackend(Backend):
    processor: Gpu

    name = "opencl"
    title = "OpenCL"
    splits_filters = (Gemm,)
    templates: ClassVar = {
        Attention: OpenClAttention,
        Border: OpenClBorder,
        Depthwise: OpenClDepthwise,
        Elementwise: OpenClElementwise,
        Gemm: OpenClGemm,
        LayerNorm: OpenClLayerNorm,
        Moments: OpenClMoments,
        Pool: OpenClPool,
        Positions: PositionsTemplate,
        Reduce: OpenClReduce,
        Scan: OpenClScan,
        Sizes: SizesTemplate,
        Softmax: OpenClSoftmax,
        Winograd: OpenClWinograd,
    }

    def why_not(self, node: Node) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if value.dtype == "float64":
                return f"OpenCL devices need not support {value.dtype}"
            is_wide = value.dtype.endswith("int64") or isinstance(node.op, ops.Sizes)
            if is_wide and not self.processor.has_int64:
                return "the OpenCL device has no 64-bit integers"
        if isinstance(node.op, ops.Take) and (reason := _why_checked(node, node.op)):
            return reason
        if isinstance(node.op, ops.TopK):
            return "there is no OpenCL kernel for sorting"
        if isinstance(node.op, ops.IntegerProduct):
            return "the kernels for 8-bit products are the CPU's"
        if isinstance(node.op, ops.ByteSum | ops.BytePool):
            return "the kernels for 8-bit sums are the CPU's"
        if node.op == ops.Map("fused_multiply_add"):
            return "it requantizes integers with a multiply-add that OpenCL may round twice"
        if isinstance(node.op, ops.Attend | ops.RoiAlign | ops.Scatter):
            return "it has no OpenCL kernel"
        if isinstance(node.op, ops.Sequential):
            return "each of its steps waits for the one before"
        if isinstance(node.op, ops.Imported):
            with blaming(node.sources):
                return in_child(why_not_on_opencl, node.op.function, self.processor)
        return None

    @property
    def max_half_terms(self) -> float:
        return math.inf  # its kernels move long sums to float32 themselves

    def widest_vector(self, dtype: str) -> int:
        return VECTOR_WIDTHS[-1]

    def winograd(self, convolution: Convolution, dtype: str) -> Winograd | None:
        # The transforms would magnify the rounding of half arithmetic.
        only_stores_halves = dtype == "float16" and not self.processor.multiplies_halves
        if (
            not (dtype == "float32" or only_stores_halves)
            or convolution.groups > 1
            or convolution.z
        ):
            return None
        work = convolution.as_winograd()
        return work if OpenClWinograd.implementing(work).is_possible else None

    def direct_cycles(self, convolution: Convolution) -> float:
        return _MAX_WINOGRAD_SHARE * super().direct_cycles(convolution)

    def imported_kernel(self, function: Any, weights: tuple[int, ...]) -> ImportedKernel:
        return ImportedKernel(in_child(schedule_for_opencl, function))

    @staticmethod
    def generate(jobs: Sequence[Job], target: Target) -> list[KernelCode]:
        return [write_kernel(job) for job in jobs]
