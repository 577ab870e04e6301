"""x86's products of bytes, whose configuration names one of three exact algorithms."""

from functools import cached_property
from typing import Any

import numpy as np

from tvmdeploy.backends.cpu.builder import CpuBuilder, CpuTemplate
from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.cpu.integer import CpuIntegerGemm, IntegerConfig
from tvmdeploy.backends.cpu.integer_reordered import CpuReorderedGemm, can_reorder
from tvmdeploy.backends.cpu.integer_winograd import CpuIntegerWinograd
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.backends.template import Argument
from tvmdeploy.backends.tir.builder import Buffer
from tvmdeploy.backends.tir.store import Store


class X86IntegerGemm(CpuIntegerGemm):
    @cached_property
    def _plain(self) -> CpuIntegerGemm:
        return CpuIntegerGemm.implementing(self)

    @cached_property
    def _reordering(self) -> CpuReorderedGemm:
        return CpuReorderedGemm.implementing(self)

    @cached_property
    def _transforming(self) -> list[CpuIntegerWinograd]:
        return [CpuIntegerWinograd.implementing(self.winograd)] if self.winograd else []

    def _algorithm(self, config: GemmConfig) -> CpuTemplate:
        own = IntegerConfig.of(config)
        if own.patch:
            return self._transforming[0]
        return self._reordering if own.reordered else self._plain

    def configs(self, machine: Machine) -> list[Any]:
        reordering = [self._reordering] if can_reorder(self, machine) else []
        algorithms: list[CpuTemplate] = [self._plain, *reordering, *self._transforming]
        return [config for each in algorithms for config in each.configs(machine)]

    def estimated_configs(self, machine: Machine) -> list[Any]:
        """Estimates cannot tell whether reordering pays, since that depends on the weights."""
        direct = self._reordering if self.reordered else self._plain
        algorithms: list[CpuTemplate] = [direct, *self._transforming]
        return [config for each in algorithms for config in each.estimated_configs(machine)]

    def estimate(self, config: GemmConfig, machine: Machine) -> float:
        return self._algorithm(config).estimate(config, machine)

    def pack(self, config: GemmConfig, weight: np.ndarray) -> Any:
        return self._algorithm(config).pack(config, weight)

    def scratch(self, config: GemmConfig) -> list[Argument]:
        return self._algorithm(config).scratch(config)

    def emit(
        self, code: CpuBuilder, config: GemmConfig, buffers: list[Buffer], store: Store
    ) -> None:
        self._algorithm(config).emit(code, config, buffers, store)
