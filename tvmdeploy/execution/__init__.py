"""Running a package on a device through the native runner."""

from tvmdeploy.execution.report import KernelTime, Report, Result
from tvmdeploy.execution.run import run_package

__all__ = ["KernelTime", "Report", "Result", "run_package"]
