import pkgutil
import tomllib
from pathlib import Path

import tvmdeploy


def test_every_public_name_exists_and_no_submodule_shadows_it():
    submodules = {module.name for module in pkgutil.iter_modules(tvmdeploy.__path__)}
    assert not submodules & set(tvmdeploy.__all__)
    assert all(hasattr(tvmdeploy, name) for name in tvmdeploy.__all__)
    assert not hasattr(tvmdeploy, "absent")


def test_the_version_is_the_distribution_s():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    assert tvmdeploy.__version__ == project["project"]["version"]
