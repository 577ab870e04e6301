"""Published models compile with no flags, and give ONNX Runtime's results at several sizes."""

import pytest

import tvmdeploy
from benchmarks.cases import make_case, relative_error, spectrum_error
from benchmarks.models import prepare
from benchmarks.models.open_sized import OPEN_MODELS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OPEN_MODELS)
def test_one_package_takes_every_size(name, tmp_path):
    model, path = OPEN_MODELS[name], prepare(name)
    distance = spectrum_error if model.is_compared_by_spectrum else relative_error
    package = tvmdeploy.compile(path, tmp_path / "model.tar")
    small, odd, large = model.sizes
    with tvmdeploy.Session(package.path) as session:
        for size in (odd, large, small):
            case = make_case(name, path, model.inputs(size), tmp_path)
            outputs = session.run(list(case.expected), case.inputs)
            assert all(wanted.size for wanted in case.expected.values()), "nothing was detected"
            assert distance(outputs, list(case.expected.values())) <= model.tolerance, size
    if name == "minilm":
        assert package.path.stat().st_size <= 1.05 * path.stat().st_size
