"""Finds out which kind of OpenCL device to compile for, and what its limits are."""

import logging
from dataclasses import replace

from tvmdeploy.compiler.build import package_target
from tvmdeploy.errors import DeviceError
from tvmdeploy.execution.opencl import OpenClDevice, probe_opencl
from tvmdeploy.execution.rtvm import DriverChoice
from tvmdeploy.files import StrPath
from tvmdeploy.kernels.machine import Machine
from tvmdeploy.kernels.opencl.device import FAMILIES, Gpu
from tvmdeploy.toolchain.target import Target, host_target

_log = logging.getLogger(__name__)

# Layer norm keeps two vectors in local memory for each work-item.
_LOCAL_VECTORS_PER_ITEM = 2


def find_device(
    target: Target,
    on: str | None,
    ssh_config: StrPath | None,
    driver: DriverChoice,
    *,
    optional: bool,
) -> OpenClDevice | None:
    """Ask the named device. With none named, ask this machine if the target leaves that open."""
    assert target.opencl is not None
    if on is None and (target.opencl.device or target.triple != host_target().triple):
        return None
    try:
        return probe_opencl(
            on or "local", package_target(target), ssh_config=ssh_config, driver=driver
        )
    except DeviceError as error:
        if on is not None and not optional:
            raise
        level = logging.INFO if on is None else logging.WARNING
        _log.log(level, "compiling for a generic GPU, without asking its driver: %s", error)
        return None


def describe_gpu(target: Target, device: OpenClDevice | None) -> Gpu:
    options = target.opencl
    assert options is not None
    name = options.device or (device and ("cpu" if device.type == "cpu" else device.name)) or ""
    family = next((family for family in FAMILIES if family in name.lower()), "generic")
    if options.device and family != options.device.lower():
        _log.warning("the OpenCL device %r gets the defaults for %s GPUs", options.device, family)
    cpu = Machine.of(target.arch, frozenset(package_target(target).cpu_features))
    gpu = Gpu.for_family(family, cpu.lanes("float32"))
    limits = [options.max_threads_per_block, options.max_num_threads]
    local_bytes = options.max_shared_memory_per_block
    if device is not None:
        limits += [device.max_work_group_size, *device.max_work_item_sizes[:2]]
        local_bytes = min(local_bytes, device.local_memory_bytes)
        gpu = replace(gpu, has_int64=device.has_int64)
    limits.append(local_bytes // (_LOCAL_VECTORS_PER_ITEM * gpu.vector_bytes))
    return gpu.limited_to(max(min(limits), 1))
