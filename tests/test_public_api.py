import os
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tvmdeploy


def test_every_public_name_exists_and_no_submodule_shadows_it():
    submodules = {module.name for module in pkgutil.iter_modules(tvmdeploy.__path__)}
    assert not submodules & set(tvmdeploy.__all__)
    assert all(hasattr(tvmdeploy, name) for name in tvmdeploy.__all__)
    assert not hasattr(tvmdeploy, "absent")


def test_the_version_is_the_distribution_s():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert tvmdeploy.__version__ == project["project"]["version"]


@pytest.mark.parametrize(("given", "wanted"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_onnx_runtimes_telemetry_is_off_unless_asked_for(given, wanted):
    program = "import os, tvmdeploy; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", program], env=others | given).split() == [
        wanted.encode()
    ]
