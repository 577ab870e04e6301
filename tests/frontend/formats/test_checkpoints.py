"""Hugging Face checkpoints against transformers' own greedy tokens."""

import json
import shutil

import numpy as np
import pytest

from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.frontend.generative.opening import open_generative
from tvmdeploy.frontend.generative.reference import Reference
from tvmdeploy.frontend.onnx_graph import import_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("conversions")]

_DECODERS = ("qwen2", "qwen3", "gemma2", "gemma3_text", "phi", "phi3", "opt", "gpt_neox", "falcon")
_TINY = (*_DECODERS, "bart", "t5")
_PUBLISHED = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
_PUBLISHED += ("google/flan-t5-small", "openai/whisper-tiny")


def assert_generates(model, expected_file):
    expected, reference = json.loads(expected_file.read_text()), Reference(model)
    if "source" in expected:
        reference.encode(expected["source"])
    reference.append(expected["prompt"][:-1] or expected["prompt"])
    reference.rewind(len(expected["prompt"]) - 1)
    tokens = expected["prompt"][-1:]
    for _ in expected["tokens"]:
        logits = reference.append(tokens[-1:])
        tokens.append(int(logits.argmax()))
    assert tokens[1:] == expected["tokens"]
    np.testing.assert_allclose(logits, expected["last_logits"], atol=1e-4 * np.abs(logits).max())
    assert model.generation.chunk > 1
    for source in filter(None, (model.decoder, model.encoder)):
        import_model(source)


@pytest.mark.parametrize("name", _TINY)
def test_a_checkpoints_folder(made, name):
    folder = made("checkpoints")
    assert_generates(open_generative(folder / name), folder / f"{name}.json")


@pytest.mark.parametrize("name", _PUBLISHED)
def test_a_name_on_the_hub(made, name):
    model = open_generative(name)
    assert_generates(model, made("published") / f"{name.partition('/')[2]}.json")
    assert "tokenizer.json" in model.files


def test_the_context_ends_where_the_rotary_frequencies_would_change(made):
    with pytest.raises(UsageError, match="limit of 48"):
        open_generative(made("checkpoints") / "phi3", context=49)


@pytest.mark.parametrize(("name", "phrase"), [("mamba", "Recurrent"), ("mixtral", "of experts")])
def test_other_kinds_of_layers_are_refused(made, name, phrase):
    with pytest.raises(InputError, match=phrase):
        open_generative(made("checkpoints") / name)


def test_a_checkpoints_own_code_is_not_run(made, tmp_path):
    folder = shutil.copytree(made("checkpoints") / "qwen3", tmp_path / "custom")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="code that comes with a checkpoint is never run"):
        open_generative(folder)
