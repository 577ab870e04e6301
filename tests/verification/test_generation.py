"""`verify`, the self-check and `tune` on models that generate tokens."""

import numpy as np
import pytest

import tvmdeploy
from tests import generative_models as models
from tvmdeploy.errors import CheckError, InputError, UsageError
from tvmdeploy.graph import ops

CONTEXT = 48


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = models.genai_decoder(tmp_path_factory.mktemp("decoder") / "model", window=9)
    return folder, tvmdeploy.compile(folder, folder.with_suffix(".tar"), context=CONTEXT)


def test_logits_are_compared_over_prefill_decoding_and_a_rewind(decoder):
    result = tvmdeploy.verify(*decoder)
    assert result.passed and result.precision == "int8"
    assert [case.name for case in result.cases] == ["a prompt of 1 token", "a prompt of 42 tokens"]
    assert {case.outputs[0].actual.shape for case in result.cases} == {(8, models.VOCABULARY)}


def test_another_models_package_fails(decoder, tmp_path):
    result = tvmdeploy.verify(models.genai_decoder(tmp_path / "m", window=9, seed=1), decoder[1])
    assert not any(case.passed for case in result.cases)
    assert "after 1 new token(s), with 0 in the cache" in result.cases[0].explanation()


def test_another_window_fails(decoder, tmp_path):
    result = tvmdeploy.verify(models.genai_decoder(tmp_path / "m", window=4), decoder[1])
    assert not result.cases[-1].passed


def test_a_given_prompt(decoder):
    (case,) = tvmdeploy.verify(*decoder, {"tokens": [3, 1, 4]}).cases
    assert case.passed and case.inputs["tokens"].tolist() == [3, 1, 4]
    with pytest.raises(InputError, match=r"\['ids'\]\. Give the array 'tokens'"):
        tvmdeploy.verify(*decoder, {"ids": [3]})
    with pytest.raises(InputError, match=f"49 tokens. Give 1 to {CONTEXT}"):
        tvmdeploy.verify(*decoder, {"tokens": np.ones(CONTEXT + 1, int)})


def test_what_does_not_suit_it_is_refused(decoder):
    folder, package = decoder
    with pytest.raises(UsageError, match="--per-node does not apply"):
        tvmdeploy.verify(folder, package, per_node=True)
    with pytest.raises(InputError, match="no folder or name of a language"):
        tvmdeploy.verify(folder / "model.onnx", package)


def test_the_self_check_catches_a_cache_written_in_the_wrong_place(tmp_path, monkeypatch):
    initialize = ops.Store.__init__
    monkeypatch.setattr(ops.Store, "__init__", lambda op, axis, start: initialize(op, axis, 0))
    folder = models.optimum_decoder(tmp_path / "model")
    with pytest.raises(CheckError, match="with 1 in the cache"):
        tvmdeploy.compile(folder, tmp_path / "out.tar", context=CONTEXT, cache=False)
    assert not (tmp_path / "out.tar").exists()


def test_a_sealed_encoder_and_decoder(tmp_path):
    folder, key = models.t5(tmp_path / "model"), tmp_path / "key"
    key.write_text("5a" * 32)
    package = tvmdeploy.compile(folder, tmp_path / "out.tar", context=CONTEXT, key_file=key)
    assert [method.name for method in package.methods] == ["decode", "encode"]
    assert b"pre_tokenizer" in package.read_file("tokenizer.json")
    assert b"pre_tokenizer" not in package.path.read_bytes()
    result = tvmdeploy.verify(folder, package.path, key_file=key)
    assert result.passed and result.precision == "float32"
    assert [case.inputs["source"].size for case in result.cases] == [77, 1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["decode", "encode"])
def test_tuning_a_method(tmp_path, method):
    folder, records = models.t5(tmp_path / "model"), tmp_path / "records.jsonl"
    assert tvmdeploy.tune(folder, records, method=method, trials=6, context=CONTEXT).trials == 6
    package = tvmdeploy.compile(folder, tmp_path / "o.tar", tuning_records=records, context=CONTEXT)
    assert package.manifest.tuning["found"] > 0
