import pytest

from tvmdeploy.package.sealing import read_key, seal_file


@pytest.fixture(scope="session")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "model.key"
    path.write_text(bytes(range(200, 232)).hex() + "\n")
    return path


@pytest.fixture(scope="session")
def sealed(classifier, key_file):
    path = key_file.with_name("classifier.sealed")
    seal_file(classifier.path, path, read_key(key_file))
    return path
