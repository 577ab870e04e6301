"""Writes tiny Hugging Face checkpoints with random weights, and transformers' greedy tokens."""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

PROMPT, COUNT = [5, 17, 99, 3, 42, 8, 61, 7, 23, 11, 90], 20
_COMMON = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _COMMON | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_DECODER |= {"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.2}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
_SLIDING = _GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_PAIR = _COMMON | {"d_model": 64, "max_position_embeddings": 64, "init_std": 0.2}
for _part in ("encoder", "decoder"):
    _PAIR |= {f"{_part}_layers": 2, f"{_part}_attention_heads": 4, f"{_part}_ffn_dim": 96}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
CONFIGS = {
    "qwen2": _SLIDING | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma2": _SLIDING | {"head_dim": 32, "attn_logit_softcapping": 2.0},
    "gemma3_text": _SLIDING | {"head_dim": 32},
    "phi": _DECODER,
    "phi3": _GROUPED | {"original_max_position_embeddings": 48, "rope_parameters": _LONG},
    "opt": _DECODER | {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_neox": _DECODER,
    "falcon": _DECODER | {"alibi": True},
    "bart": _PAIR | {"forced_eos_token_id": None},
    "t5": _COMMON | {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4},
    "mixtral": _GROUPED | {"num_local_experts": 2},
    "mamba": _DECODER,
}


def greedy_result(model, given):
    """Each token is from the whole sequence, without a cache. `given` is a prompt or a source."""
    result, encoded, name = {"prompt": given}, {}, "input_ids"
    if model.config.is_encoder_decoder:
        result = {"source": given, "prompt": [model.generation_config.decoder_start_token_id]}
        encoded = {"encoder_outputs": model.get_encoder()(torch.tensor([given]))}
        name = "decoder_input_ids"
    tokens = list(result["prompt"])
    for _ in range(COUNT):
        logits = model(**encoded, **{name: torch.tensor([tokens])}).logits[0, -1]
        tokens.append(int(logits.argmax()))
    return result | {"tokens": tokens[-COUNT:], "last_logits": logits.tolist()}


def write(folder, name, settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **settings)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder / name)
    (folder / f"{name}.json").write_text(json.dumps(greedy_result(model, PROMPT)))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for _name, _settings in CONFIGS.items():
        write(Path(sys.argv[1]), _name, _settings)
