"""What counts as a language or speech model, and which files it is made of."""

import sys
from pathlib import Path

import pytest

from tests import generative_models as models
from tvmdeploy.errors import InputError, MissingDependencyError, UsageError
from tvmdeploy.frontend.generative.kinds import fingerprint_files, is_generative
from tvmdeploy.frontend.generative.layout import choose_layout
from tvmdeploy.frontend.generative.opening import open_generative
from tvmdeploy.overwriting import refuse_overwriting


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-0.5B", "openai/whisper-tiny.en", "a/Phi-3.5-mini"])
def test_names_on_the_hub(name):
    assert is_generative(name, None)
    assert not is_generative(name, "onnx")


@pytest.mark.parametrize(
    "path",
    ["net", "models/net", "modles/net.onnx", "modles/net.onx", "modles/a.h5", "/a/b", "a/b/c"],
)
def test_a_mistyped_path_is_no_name(path):
    assert not is_generative(path, None)


def test_folders_go_by_their_files():
    assert not is_generative("models", None)
    Path("models/config.json").write_text("{}")
    assert is_generative("models", None)
    Path("models/saved_model.pb").touch()
    assert not is_generative("models", None)


def test_a_folders_own_files_decide_the_result_and_are_never_overwritten():
    folder = models.genai_decoder(Path("models"))
    own = set(folder.iterdir())
    (folder / "README.md").touch()
    assert set(fingerprint_files(folder)) == own
    refuse_overwriting([folder / "README.md"], {"model": folder})
    for file in own:
        with pytest.raises(UsageError, match="part of the model"):
            refuse_overwriting([file], {"model": folder})


def test_a_checkpoint_is_read_from_safetensors_where_it_has_them():
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    names = [*shards, "model.safetensors.index.json", "pytorch_model.bin", "training_args.bin"]
    assert choose_layout(Path(), names, "").checkpoint == tuple(names[:3])


def test_a_graph_outside_the_folder_is_refused():
    Path("models/genai_config.json").write_text('{"model": {"decoder": {"filename": "../a.onnx"}}}')
    with pytest.raises(InputError, match="outside its folder"):
        open_generative("models")


@pytest.mark.parametrize("model", ["models", "owner/name"])
def test_a_missing_extra_gives_its_install_command(monkeypatch, model):
    for module in ("transformers", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    Path("models/config.json").write_text("{}")
    Path("models/model.safetensors").touch()
    with pytest.raises(MissingDependencyError, match=r'pip install "\.\[transformers\]"'):
        open_generative(model)
