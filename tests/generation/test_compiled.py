"""From a folder to text, through the real compiler, against ONNX Runtime."""

import numpy as np
import pytest

import tvmdeploy
from tests import generative_models as models
from tvmdeploy.frontend.generative.opening import open_generative
from tvmdeploy.frontend.generative.reference import Reference

pytestmark = pytest.mark.slow

SOUND = np.random.default_rng(0).normal(0, 0.1, models.SAMPLES).astype(np.float32)


@pytest.mark.parametrize(
    ("write", "given"),
    [
        (models.optimum_decoder, {"prompt": "Is it there?"}),
        (models.t5, {"prompt": "Is it there?"}),
        (models.whisper, {"audio": SOUND}),
    ],
)
def test_greedy_tokens_are_the_references(tmp_path, phone, write, given):
    folder = write(tmp_path / "model")
    package = tvmdeploy.compile(folder, tmp_path / "model.tar", verify=False)
    result = tvmdeploy.generate(package, **given, temperature=0, max_tokens=12, on=phone.on)

    generation, prompt = package.manifest.generation, result.prompt_tokens
    reference = Reference(open_generative(folder))
    if generation.source == "audio":
        reference.encode(SOUND)
    elif generation.source:
        reference.encode(np.array(prompt))
        prompt = list(generation.start_tokens)
    logits = reference.append(prompt).copy()
    logits[list(generation.suppressed_first_tokens)] = -np.inf
    for token in result.tokens:
        logits[list(generation.suppressed_tokens)] = -np.inf
        assert token == logits.argmax()
        logits = reference.append([token]).copy()
    with tvmdeploy.Generator(package) as generator:
        assert result.text == generator.tokenizer.decode(result.tokens)
