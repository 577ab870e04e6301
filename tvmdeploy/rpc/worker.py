"""A leased server, and running packages on it."""

import io
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmdeploy.devices import Completed, DeviceInfo
from tvmdeploy.devices.probe import probe, read_temperature
from tvmdeploy.errors import InputError
from tvmdeploy.execution.report import KernelTime, Report, parse_report, reading_runner_json
from tvmdeploy.options import COMPARED_SEED
from tvmdeploy.package import Package
from tvmdeploy.package.inputs import prepare_inputs
from tvmdeploy.package.manifest import MEMBER_NAMES, PROGRAMS
from tvmdeploy.package.npz import load_arrays
from tvmdeploy.rpc import uploads
from tvmdeploy.rpc.connection import Connection, TrialError
from tvmdeploy.rpc.sampling import Sampling
from tvmdeploy.rpc.stock_server import StockServer

_RUN, _DOWNLOAD = "tvmdeploy.run", "tvm.rpc.server.download"
_OUTPUTS = "outputs.npz"
# A chip's temperature moves more slowly than this, and a phone takes a while to read it.
_TEMPERATURE_AGE_S = 1.0


@dataclass(frozen=True)
class WorkerResult:
    """`outputs` is empty unless they were wanted, and `kernels` unless their times were."""

    outputs: dict[str, np.ndarray]
    report: Report

    @property
    def samples_ms(self) -> list[float]:
        return list(self.report.samples_ms)

    @property
    def kernels(self) -> tuple[KernelTime, ...]:
        return self.report.kernels


class Worker:
    """For one thread, and for as many runs as the lease lasts."""

    def __init__(self, connection: Connection, known: dict[str, Any]) -> None:
        """`known` is where all leases of one server keep what they have learned about it."""
        connection.start([_RUN, _DOWNLOAD, uploads.UPLOAD, uploads.REMOVE])
        self.name = connection.name
        self.is_stock = not connection.function(_RUN)
        self._connection, self._known = connection, known
        self._uploads = uploads.Uploads(connection)
        self._stock = StockServer(connection)
        self._shell = _Shell(connection)

    def describe(self) -> dict[str, Any]:
        """The device's `model`, `system`, `arch`, `libc`, `libc_version`, `cpu_features` and
        `core_name`, the number of its `cores`, the default `threads`, and `opencl`: the selected
        device's entry in `rtvm --probe-opencl`, or None. What a stock server does not tell is
        "unknown" or None.
        """
        if "description" not in self._known:
            self._known["description"] = self._stock.describe() if self.is_stock else self._probe()
        return dict(self._known["description"])

    def temperature_c(self) -> float | None:
        """That of the hottest CPU sensor, if the device has one that we may read."""
        if self.is_stock:
            return None
        if time.monotonic() >= self._known.get("temperature_expiry", -math.inf):
            self._known["temperature"] = read_temperature(self._shell)
            self._known["temperature_expiry"] = time.monotonic() + _TEMPERATURE_AGE_S
        return self._known["temperature"]

    def run(
        self,
        package: Package,
        inputs: Mapping[str, np.ndarray] | None,
        sampling: Sampling,
        *,
        device: str,
        threads: int | None,
        want_outputs: bool = True,
    ) -> WorkerResult:
        """Run once to warm up, then take the samples. Without `inputs`, seeded ones are used.

        Raises TrialError if the package is at fault, and DeviceError if the device is lost.
        """
        if inputs is not None:
            inputs = prepare_inputs(package.inputs, inputs)
        if self.is_stock:
            if device != "cpu":
                raise InputError(
                    f"{self.name} is a stock TVM server, which can run only CPU plans. "
                    "Serve the device with `tvmdeploy serve` to use OpenCL."
                )
            outputs, report = self._stock.run(package, inputs, threads, sampling)
            return WorkerResult(outputs if want_outputs else {}, report)
        flags = [
            f"--device={device}",
            "--profile",
            "--no-copies",
            "--dry-run=1",
            f"--run-count={sampling.repeat}",
            f"--number={sampling.number}",
            f"--min-repeat-us={round(sampling.min_repeat_ms * 1000)}",
            "--kernel-times" if sampling.kernel_times else "--no-kernel-times",
            # Builds that are compared have to draw the same random numbers.
            *[f"--seed={COMPARED_SEED}"] * bool(package.manifest.methods[0].symbols),
            *["--evict-weights"] * sampling.evict_weights,
            *[f"--threads={threads}"] * (threads is not None),
        ]
        return self.run_with_flags(
            package, inputs, flags, sampling.timeout_s, want_outputs=want_outputs
        )

    def run_with_flags(
        self,
        package: Package,
        inputs: Mapping[str, np.ndarray] | None,
        flags: Sequence[str],
        timeout_s: float,
        *,
        want_outputs: bool = True,
    ) -> WorkerResult:
        """As rtvm would with these flags, in one round trip. Not for a stock server."""
        try:
            packets = self._run_packets(package, inputs, flags, timeout_s, want_outputs)
            results = self._connection.exchange(packets, timeout_s)
        except TrialError as error:
            if "Cannot write" in str(error):
                self._uploads.distrust()
            raise
        outputs = load_arrays(io.BytesIO(results.pop())) if want_outputs else {}
        return WorkerResult(outputs, parse_report(results.pop()))

    def _run_packets(
        self,
        package: Package,
        inputs: Mapping[str, np.ndarray] | None,
        flags: Sequence[str],
        timeout_s: float,
        want_outputs: bool,
    ) -> list[bytes]:
        members = [
            self._uploads.add_member(package, name) if name in package.members else ""
            for name in (*MEMBER_NAMES, PROGRAMS)
        ]
        flags = [f"--model={package.path.name or 'package'}", *flags]
        if inputs is not None:
            flags.append(f"--input={self._uploads.add_arrays(inputs)}")
        fetch = []
        if want_outputs:
            flags.append(f"--output={_OUTPUTS}")
            fetch.append(self._connection.call_packet(_DOWNLOAD, _OUTPUTS))
        run = self._connection.call_packet(_RUN, math.ceil(timeout_s * 1000), *members, *flags)
        return [*self._uploads.take_packets(), run, *fetch]

    def device_info(self) -> DeviceInfo:
        """All that a probe finds. Not for a stock server."""
        return probe(self._shell)

    def _probe(self) -> dict[str, Any]:
        info = self.device_info()
        return {
            "model": info.model,
            "system": info.system,
            "arch": info.arch,
            "libc": info.libc,
            "libc_version": info.libc_version,
            "cpu_features": sorted(info.cpu_features),
            "core_name": info.core_name,
            "cores": len(info.cores),
            "threads": self._connection.call("tvmdeploy.count_threads"),
            "opencl": self._probe_opencl(),
        }

    def _probe_opencl(self) -> dict[str, Any] | None:
        try:
            text = self._connection.call("tvmdeploy.probe_opencl")
        except TrialError:
            return None
        with reading_runner_json(text) as answer:
            return answer["devices"][answer["selected"]]


class _Shell:
    def __init__(self, connection: Connection) -> None:
        self.name = connection.name
        self._connection = connection

    def run(self, script: str) -> Completed:
        output = self._connection.call("tvmdeploy.run_script", script)
        return Completed(0, output.decode(errors="replace"), "")
