"""Running a package's CPU plan on TVM's own RPC server, which knows only kernels and tensors."""

import json
import math
import statistics
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmdeploy.errors import DeviceError
from tvmdeploy.execution.report import SCHEMA, Report, parse_report
from tvmdeploy.package import Package
from tvmdeploy.package.inputs import input_shapes_of, prepare_inputs
from tvmdeploy.package.manifest import LIBRARY, PARAMS
from tvmdeploy.package.params import read_params
from tvmdeploy.package.plan import Argument, CopyStep, DerivedWeight, KernelStep, Ref, Step
from tvmdeploy.package.sizes import DTYPES
from tvmdeploy.rpc import wire
from tvmdeploy.rpc.connection import Connection, TrialError
from tvmdeploy.rpc.sampling import Sampling
from tvmdeploy.rpc.stock_plan import DerivingRoom, StockPlan
from tvmdeploy.rpc.wire import Code, RemoteModule, RemoteTensor

_PART_BYTES = 8 << 20
_CPU_TYPE, _BIG_CORES = 1, 1
_ZERO_TIME_LIMIT = 100
# TVM's way to cool the caches is to overwrite them with this much.
_FLUSH_BYTES = 32 << 20


class StockServer:
    """A sample is the sum of the kernels' own times, because the server times one at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._modules: dict[str, RemoteModule] = {}
        self._arena = self._arena_bytes = 0

    def describe(self) -> dict[str, Any]:
        """A server with LLVM knows its machine. One with only the runtime does not."""
        triple = self._ask_if_able("tvm.codegen.llvm.GetDefaultTargetTriple") or b"unknown"
        cpu = self._ask_if_able("tvm.codegen.llvm.GetHostCPUName") or b"unknown"
        arch = triple.decode().partition("-")[0]
        threads = self._ask_if_able("runtime.NumThreads")
        return {
            "model": cpu.decode(),
            "system": "android" if b"android" in triple else "linux",
            "arch": "armv7" if arch.startswith("armv7") else arch,
            "libc": "glibc" if b"-gnu" in triple else "unknown",
            "libc_version": None,
            "cpu_features": None,
            "core_name": None,
            "cores": threads,
            "threads": threads,
            "opencl": None,
        }

    def run(
        self,
        package: Package,
        inputs: Mapping[str, np.ndarray] | None,
        threads: int | None,
        sampling: Sampling,
    ) -> tuple[dict[str, np.ndarray], Report]:
        started = time.monotonic()
        inputs = inputs or prepare_inputs(package.inputs, {}, "random")
        layout = StockPlan(package, input_shapes_of(inputs))
        if threads is not None:
            self._connection.call("runtime.config_threadpool", _BIG_CORES, threads)
        module = self._load(package)
        self._fill(package, layout, module, inputs, started + sampling.timeout_s)
        load_ms = (time.monotonic() - started) * 1000
        deadline = time.monotonic() + sampling.timeout_s
        try:
            times = self._time_kernels(layout, module, sampling, deadline)
            # Timing repeats each kernel, and some overwrite an operand, so the results need a pass
            # of their own.
            for step in self._steps(layout):
                self._run_step(layout, module, step, deadline)
        except DeviceError as error:
            # This server neither ends a kernel that hangs nor reports one that crashes.
            raise TrialError(str(error), timed_out=time.monotonic() > deadline) from error
        outputs = self._outputs(package, layout)
        threads = threads or self._ask_if_able("runtime.NumThreads") or 0
        return outputs, _report(layout, times, sampling, threads, load_ms)

    def _ask_if_able(self, name: str) -> Any:
        return self._connection.call(name) if self._connection.function(name) else None

    def _load(self, package: Package) -> RemoteModule:
        name = f"{package.sha256(LIBRARY)}.so"
        if name not in self._modules:
            self._connection.call("tvm.rpc.server.upload", name, _read(package, LIBRARY))
            handle = self._connection.call("tvm.rpc.server.load_module", name)
            self._modules[name] = RemoteModule(handle)
        return self._modules[name]

    def _reserve(self, size: int) -> None:
        if size <= self._arena_bytes:
            return
        if self._arena:
            self._connection.exchange([wire.free_packet(self._arena)])
            self._arena = self._arena_bytes = 0
        block = RemoteTensor(0, "uint8", (size,))
        allocate = wire.request_packet(Code.ALLOCATE_TENSOR, block, None)
        self._arena, self._arena_bytes = self._connection.exchange([allocate])[0], size

    def _fill(
        self,
        package: Package,
        layout: StockPlan,
        module: RemoteModule,
        inputs: Mapping[str, np.ndarray],
        deadline: float,
    ) -> None:
        """Behind the plan's blocks, the arena has room for what one weight is derived from."""
        package.verify(PARAMS)
        with package.members[PARAMS].open() as file:
            weights = dict(read_params(file, package.members[PARAMS].size))
        nodes = [each for each in layout.plan.nodes if isinstance(each, Argument)]
        rooms = {n.name: DerivingRoom(n, weights) for n in nodes if isinstance(n, DerivedWeight)}
        self._reserve(layout.size + max((room.size for room in rooms.values()), default=0))
        for node in nodes:
            name, tensor = node.name, layout.remote(self._arena, node.outputs[0])
            if name not in rooms:
                given = _to_bytes(inputs[name], tensor.dtype) if name in inputs else weights[name]
                self._write(tensor.address, given)
                continue
            room, start = rooms[name], self._arena + layout.size
            for offset, data in room.contents:
                self._write(start + offset, data)
            weight = RemoteTensor(
                tensor.address, "uint8", (_byte_count(tensor.dtype, tensor.shape),)
            )
            for function, tensors in room.calls(start, weight):
                self._call(module, function, tensors, deadline)

    def _write(self, address: int, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _PART_BYTES):
            part = bytes(data[start : start + _PART_BYTES])
            destination = RemoteTensor(address + start, "uint8", (len(part),))
            self._connection.exchange([wire.write_packet(destination, part)])

    def _steps(self, layout: StockPlan) -> Iterator[Step]:
        """Each one's sizes are in place when it is yielded."""
        for step in layout.steps(lambda ref: self._read_tensors(layout, [ref])[0].item()):
            if step.info and step.info.sizes:
                sizes = np.array(list(map(layout.number, step.info.sizes)), np.int32)
                place = RemoteTensor(self._arena, "int32", sizes.shape)
                self._connection.exchange([wire.write_packet(place, sizes.tobytes())])
            yield step

    def _time_kernels(
        self, layout: StockPlan, module: RemoteModule, sampling: Sampling, deadline: float
    ) -> list[tuple[Step, list[float]]]:
        """Each kernel's samples in ms."""
        times: list[tuple[Step, list[float]]] = []
        share_ms = math.ceil(sampling.min_repeat_ms / max(len(layout.plan.steps), 1))
        settings = [sampling.number, sampling.repeat, share_ms, _ZERO_TIME_LIMIT, 0, 1]
        settings.append(_FLUSH_BYTES if sampling.evict_weights else 0)
        for step in self._steps(layout):
            if not isinstance(step, KernelStep):
                self._run_step(layout, module, step, deadline)
                continue
            timer = self._connection.call(
                "runtime.RPCTimeEvaluator", module, step.function, _CPU_TYPE, 0, *settings, ""
            )
            call = wire.call_packet(timer, *layout.arguments(self._arena, step))
            seconds = self._work(call, deadline)
            times.append((step, [sample * 1000 for (sample,) in struct.iter_unpack("<d", seconds)]))
        return times

    def _run_step(
        self, layout: StockPlan, module: RemoteModule, step: Step, deadline: float
    ) -> None:
        tensors = layout.arguments(self._arena, step)
        if isinstance(step, KernelStep):
            self._call(module, step.function, tensors, deadline)
            return
        assert isinstance(step, CopyStep)  # StockPlan refuses the other kinds of step.
        request = wire.request_packet(Code.COPY_AMONG_REMOTE, *tensors, wire.NullPointer())
        self._work(request, deadline)

    def _call(
        self, module: RemoteModule, function: str, tensors: Sequence[RemoteTensor], deadline: float
    ) -> None:
        kernel = self._connection.call("tvm.rpc.server.ModuleGetFunction", module, function, False)
        if not kernel:
            raise TrialError(f"mod.so lacks the kernel {function!r}. Compile it again.", status=4)
        self._work(wire.call_packet(kernel, *tensors), deadline)

    def _work(self, request: bytes, deadline: float) -> Any:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TrialError(f"on {self._connection.name}: the run took too long.", timed_out=True)
        return self._connection.exchange([request], left_s)[0]

    def _read_tensors(self, layout: StockPlan, references: Sequence[Ref]) -> list[np.ndarray]:
        tensors = [layout.remote(self._arena, layout.plan.tensor(each)) for each in references]
        reads = [wire.read_packet(each, _byte_count(each.dtype, each.shape)) for each in tensors]
        return list(map(_from_bytes, self._connection.exchange(reads), tensors))

    def _outputs(self, package: Package, layout: StockPlan) -> dict[str, np.ndarray]:
        heads, outputs = self._read_tensors(layout, layout.plan.heads), {}
        for array, output in zip(heads, package.outputs, strict=False):
            if length := output.length:
                array = array.take(np.arange(heads[length.head].item()), length.axis)
            outputs[output.name] = array
        return outputs


def _read(package: Package, member: str) -> bytes:
    package.verify(member)
    with package.members[member].open() as file:
        return file.read()


def _byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPES[dtype]


def _to_bytes(array: np.ndarray, dtype: str) -> memoryview:
    if dtype == "bfloat16":
        # It comes as float32, of which it is the upper half, rounded to even.
        bits = array.view(np.uint32)
        array = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return memoryview(array.tobytes())


def _from_bytes(data: bytes, tensor: RemoteTensor) -> np.ndarray:
    if tensor.dtype == "bfloat16":
        widened = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
        return widened.view(np.float32).reshape(tensor.shape)
    return np.frombuffer(data, tensor.dtype).reshape(tensor.shape).copy()


def _report(
    layout: StockPlan,
    times: list[tuple[Step, list[float]]],
    sampling: Sampling,
    threads: int,
    load_ms: float,
) -> Report:
    samples = [sum(each[sample] for _, each in times) for sample in range(sampling.repeat)]
    document = {
        "schema": SCHEMA,
        "device": "cpu",
        "threads": threads,
        "load_ms": {"total": load_ms},
        "first_run_ms": samples[0],
        "samples_ms": samples,
        "median_ms": statistics.median(samples),
        "unload_ms": 0,
        "peak_rss_bytes": 0,
        "program_cache": "off",
        "symbols": layout.values,
        "notes": ["A stock TVM server times each kernel alone, so a sample is their sum."],
    }
    if sampling.kernel_times:
        document["kernels"] = [
            {
                "name": step.name,
                "device": "cpu",
                "median_ms": statistics.median(each),
                "template": step.info.template,
                "sources": step.info.sources,
                "flops": layout.number(step.info.flops),
            }
            for step, each in times
            if step.info
        ]
    return parse_report(json.dumps(document).encode())
