"""The CPU's templates, capabilities and costs, as the compiler sees them."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from tvmdeploy.backends.backend import Backend, Job, KernelCode
from tvmdeploy.backends.cpu.arm_integer import ArmIntegerGemm, arm_dot
from tvmdeploy.backends.cpu.attention import CpuAttention
from tvmdeploy.backends.cpu.attention_grouped import CpuGroupedAttention
from tvmdeploy.backends.cpu.block_gemm import CpuBlockGemm, CpuIntegerBlockGemm
from tvmdeploy.backends.cpu.block_rounding import CpuRoundBlocks
from tvmdeploy.backends.cpu.border import CpuBorder
from tvmdeploy.backends.cpu.bottleneck import CpuBottleneck
from tvmdeploy.backends.cpu.byte_sums import CpuBytePool, CpuByteSum
from tvmdeploy.backends.cpu.clipped import CpuClippedConv
from tvmdeploy.backends.cpu.codegen import compile_kernels
from tvmdeploy.backends.cpu.depthwise_dots import as_bytes_if_exact
from tvmdeploy.backends.cpu.dots import CpuDots
from tvmdeploy.backends.cpu.elementwise import CpuElementwise
from tvmdeploy.backends.cpu.gemm import CpuGemm, CpuPlanarConv
from tvmdeploy.backends.cpu.integer import exact_dot
from tvmdeploy.backends.cpu.integer_algorithms import X86IntegerGemm
from tvmdeploy.backends.cpu.integer_bottleneck import CpuIntegerBottleneck
from tvmdeploy.backends.cpu.integer_depthwise import CpuIntegerDepthwise
from tvmdeploy.backends.cpu.integer_lstm import CpuIntegerLstm
from tvmdeploy.backends.cpu.integer_reordered import gains_from_reordering
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.cpu.narrow_groups import CpuNarrowGroups
from tvmdeploy.backends.cpu.recurrent import CpuRecurrent, recurrent_tile
from tvmdeploy.backends.cpu.reduce import CpuMoments, CpuReduce, CpuScan
from tvmdeploy.backends.cpu.regions import CpuRoiAlign
from tvmdeploy.backends.cpu.rows import CpuLayerNorm, CpuSoftmax
from tvmdeploy.backends.cpu.scatter import CpuScatter
from tvmdeploy.backends.cpu.selection import CpuCompact, CpuSuppress
from tvmdeploy.backends.cpu.sliding import CpuDepthwise, CpuPool
from tvmdeploy.backends.cpu.strassen import CpuDenseGemm
from tvmdeploy.backends.cpu.top_k import CpuTopK
from tvmdeploy.backends.cpu.winograd import CpuWinograd
from tvmdeploy.backends.numbers import PositionsTemplate, SizesTemplate
from tvmdeploy.backends.template import ImportedKernel, Kernel, Template
from tvmdeploy.backends.tir.halves import MAX_HALF_TERMS
from tvmdeploy.graph.cell import Cell
from tvmdeploy.sizes import Size, typical
from tvmdeploy.toolchain.target import Target
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.attention import Attention
from tvmdeploy.workloads.block_products import BlockGemm, IntegerBlockGemm, RoundBlocks
from tvmdeploy.workloads.boxes import typical_spans
from tvmdeploy.workloads.elementwise import Border, Elementwise, Positions, Sizes
from tvmdeploy.workloads.grouped_attention import GroupedAttention
from tvmdeploy.workloads.products import (
    ClippedConv,
    DenseGemm,
    Dots,
    Gemm,
    IntegerGemm,
    NarrowGroups,
    PlanarConv,
    TileShape,
)
from tvmdeploy.workloads.reductions import ByteSum, LayerNorm, Moments, Reduce, Scan, Softmax, TopK
from tvmdeploy.workloads.regions import RoiAlign
from tvmdeploy.workloads.sequential import Compact, IntegerLstm, Recurrent, Scatter, Suppress
from tvmdeploy.workloads.windows import (
    Bottleneck,
    BytePool,
    Depthwise,
    IntegerBottleneck,
    IntegerDepthwise,
    Pool,
)
from tvmdeploy.workloads.winograd import Convolution, Winograd
from tvmdeploy.workloads.workload import Workload


@dataclass(frozen=True)
class CpuBackend(Backend):
    processor: Machine

    name = "cpu"
    title = "the CPU"
    has_cheap_calls = True
    works_in_place = True
    reduces_halves = True
    splits_filters = (Gemm, DenseGemm, Winograd)
    templates: ClassVar = {
        Attention: CpuAttention,
        BlockGemm: CpuBlockGemm,
        Border: CpuBorder,
        Bottleneck: CpuBottleneck,
        BytePool: CpuBytePool,
        ByteSum: CpuByteSum,
        ClippedConv: CpuClippedConv,
        Compact: CpuCompact,
        DenseGemm: CpuDenseGemm,
        Depthwise: CpuDepthwise,
        Dots: CpuDots,
        Elementwise: CpuElementwise,
        Gemm: CpuGemm,
        GroupedAttention: CpuGroupedAttention,
        IntegerBlockGemm: CpuIntegerBlockGemm,
        IntegerBottleneck: CpuIntegerBottleneck,
        IntegerDepthwise: CpuIntegerDepthwise,
        IntegerGemm: X86IntegerGemm,
        IntegerLstm: CpuIntegerLstm,
        LayerNorm: CpuLayerNorm,
        Moments: CpuMoments,
        NarrowGroups: CpuNarrowGroups,
        PlanarConv: CpuPlanarConv,
        Pool: CpuPool,
        Positions: PositionsTemplate,
        Recurrent: CpuRecurrent,
        Reduce: CpuReduce,
        RoiAlign: CpuRoiAlign,
        RoundBlocks: CpuRoundBlocks,
        Scan: CpuScan,
        Scatter: CpuScatter,
        Sizes: SizesTemplate,
        Softmax: CpuSoftmax,
        Suppress: CpuSuppress,
        TopK: CpuTopK,
        Winograd: CpuWinograd,
    }

    def template(self, workload: Workload) -> Template[Any, Any]:
        if type(workload) is IntegerGemm and self.processor.is_arm:
            return ArmIntegerGemm.implementing(workload)
        return super().template(workload)

    @property
    def max_half_terms(self) -> float:
        return MAX_HALF_TERMS if self.processor.has_half_arithmetic else 0

    def widest_vector(self, dtype: str) -> int:
        return self.processor.lanes(dtype)

    def winograd(self, convolution: Convolution, dtype: str) -> Winograd | None:
        work = convolution.as_winograd(folded=convolution.needs_folding)
        # A panel of filters has to lie within one group.
        lanes = self.processor.lanes("float32")
        if work.groups > 1 and (work.z or work.filters // work.groups % lanes):
            return None
        # In float16, the rounding of a bright pixel's terms would drown its dark neighbours.
        return work if dtype == "float32" and CpuWinograd.implementing(work).is_possible else None

    def integer_dot(self, weight: np.ndarray, depth: Access) -> str:
        return exact_dot(self.processor, weight, depth)

    def integer_taps(self, weight: np.ndarray) -> np.ndarray:
        return as_bytes_if_exact(self.processor, weight)

    def integer_product(self, product: IntegerGemm, weight: np.ndarray) -> IntegerGemm:
        if self.processor.is_arm:
            return replace(product, dot=arm_dot(self.processor, product.left, weight))
        product = super().integer_product(product, weight)
        return replace(product, reordered=gains_from_reordering(product, weight, self.processor))

    @property
    def gains_from_integer_winograd(self) -> bool:
        return self.processor.integer_dot in ("words", "byte_pairs")

    def recurrent_tile(self, dtype: str, cell: Cell, batch: Size, hidden: int) -> TileShape:
        return recurrent_tile(self.processor, dtype, cell, batch, hidden)

    def direct_cycles(self, convolution: Convolution) -> float:
        # `ClippedConv` skips padding, which is much of a dilated window or of a thin volume.
        clipped = [axis for axis in (convolution.y, convolution.x) if axis.dilation > 1]
        cycles = super().direct_cycles(convolution)
        for axis in filter(None, [*clipped, convolution.z]):
            inside = sum(len(outputs) * len(taps) for outputs, taps in typical_spans(axis))
            cycles *= inside / (typical(axis.outputs) * axis.taps)
        return cycles

    def keeps_cached(self, size_bytes: int) -> bool:
        # It decides which kernels there are, and so which tuning records apply.
        return size_bytes <= self.processor.for_any_core.l2_bytes

    def imported_kernel(self, function: Any, weights: tuple[int, ...]) -> ImportedKernel:
        return ImportedKernel(function, weights)

    def for_kernel(self, kernel: Kernel | ImportedKernel) -> Self:
        return replace(self, processor=self.processor.limited_to(kernel.extensions))

    @property
    def cpu_features(self) -> frozenset[str]:
        return frozenset() if self.processor.is_emulated else self.processor.features

    @staticmethod
    def generate(jobs: Sequence[Job], target: Target) -> list[KernelCode]:
        with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
            return compile_kernels(jobs, target, Path(folder))

    def emulated(self) -> Self:
        return replace(self, processor=replace(self.processor, is_emulated=True))
