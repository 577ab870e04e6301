"""The package format of docs/formats.md. Nothing here imports TVM."""

from tvmdeploy.package.manifest import PackageTarget, TensorSpec
from tvmdeploy.package.reader import Package
from tvmdeploy.package.writer import write_package

__all__ = ["Package", "PackageTarget", "TensorSpec", "write_package"]
