"""`run --rpc-tracker`: one package on one leased device."""

import logging
from collections.abc import Mapping

import numpy as np

from tvmdeploy.devices import link
from tvmdeploy.errors import DeviceError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.report import Result
from tvmdeploy.execution.rtvm import ERRORS_BY_STATUS, RunnerOptions
from tvmdeploy.options import DEFAULT_REPEAT
from tvmdeploy.package import Package
from tvmdeploy.rpc.connection import TrialError
from tvmdeploy.rpc.farm import Farm
from tvmdeploy.rpc.sampling import Sampling
from tvmdeploy.rpc.worker import Worker, WorkerResult

_SLOWEST_LINK_BYTES_PER_S = 1e5

_log = logging.getLogger(__name__)


def run_on_farm(
    package: Package,
    inputs: Mapping[str, np.ndarray],
    options: RunnerOptions,
    access: DeviceAccess,
    farm: Farm,
) -> dict[str, Result]:
    """The result of each plan that the options choose."""
    key, wait_s = farm.key, access.lock_timeout_s
    plans = options.choose_plans(package.plans)
    sent_bytes = package.size + sum(array.nbytes for array in inputs.values())
    sending_s = link.SILENCE_S + sent_bytes / _SLOWEST_LINK_BYTES_PER_S
    results = {}
    try:
        with farm.lease(
            wait_s=wait_s, session_s=sending_s + len(plans) * options.timeout_s
        ) as worker:
            for plan in plans:
                if worker.is_stock:
                    result = _run_on_stock_server(worker, package, inputs, plan, options)
                else:
                    shared = options.flags(worker.device_info(), access.driver)
                    flags = [f"--device={plan}", *shared]
                    result = worker.run_with_flags(package, inputs, flags, options.timeout_s)
                if reason := result.report.fallback_reason:
                    _log.warning("%s: Running on the CPU instead of OpenCL. %s", key, reason)
                for note in result.report.notes if options.is_timed else ():
                    _log.warning("%s: %s", key, note)
                results[plan] = Result(result.outputs, result.report, f"rpc:{key}")
    except TrialError as error:
        if error.timed_out:
            raise DeviceError(
                f"the run on {key!r} did not finish within {options.timeout_s:g} s. "
                "Raise --timeout, or lower --repeat and --number."
            ) from error
        raise ERRORS_BY_STATUS.get(error.status, DeviceError)(str(error)) from error
    return results


def _run_on_stock_server(
    worker: Worker,
    package: Package,
    inputs: Mapping[str, np.ndarray],
    plan: str,
    options: RunnerOptions,
) -> WorkerResult:
    lacking = options.cpus, options.end_to_end, options.zero_copy, options.memory_limit
    if options.variant or any(lacking):
        raise UsageError(
            f"{worker.name} is a stock TVM server, which has no --variant, --cpus, --end-to-end, "
            "--zero-copy or --memory-limit. Leave them out, or serve the device with "
            "`tvmdeploy serve`."
        )
    repeat = options.repeat or (DEFAULT_REPEAT if options.is_timed else 1)
    sampling = Sampling(
        repeat, options.timeout_s, options.number or 1, kernel_times=options.profile
    )
    return worker.run(package, inputs, sampling, device=plan, threads=options.threads)
