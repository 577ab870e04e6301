"""Writes the greedy tokens that transformers gives for some checkpoints on the Hub."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from tests.frontend.formats.makers.checkpoints import greedy_result

_KINDS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.AutoModelForCausalLM,
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    "google/flan-t5-small": hf.AutoModelForSeq2SeqLM,
    "openai/whisper-tiny": hf.AutoModelForSpeechSeq2Seq,
}


def _result(name, kind):
    model = kind.from_pretrained(name, dtype=torch.float32)
    if model.main_input_name == "input_ids":
        text = "Translate to German: The sky is blue, because"
        return greedy_result(model, hf.AutoTokenizer.from_pretrained(name)(text).input_ids)
    seconds = np.arange(480000) / 16000
    sound = (0.3 * np.sin(900 * seconds**2) * (seconds < 4)).astype("float32")
    features = hf.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000)
    return greedy_result(model, features.input_features[0].tolist()) | {"source": sound.tolist()}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for _name, _kind in _KINDS.items():
        _file = Path(sys.argv[1], f"{_name.partition('/')[2]}.json")
        _file.write_text(json.dumps(_result(_name, _kind)))
