"""The runner's toy language model, with a tokenizer of single letters."""

import json
import string

import numpy as np
from tokenizers import Tokenizer, decoders, models

from tests.runner.generating_packages import ENDLESS, TABLE, TOKENIZER, VOCABULARY, language_model
from tests.runner.packages import params_file
from tvmdeploy.package import Package
from tvmdeploy.package.generation import file_tensor_name

SPECIALS = ["<s>", "</s>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
SPECIALS += ["<|startofprev|>"]
BOS, EOS, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMESTAMPS, PREVIOUS = range(len(SPECIALS))
# A run whose last token is the exclamation mark ends only when it is cancelled.
PIECES = [*SPECIALS, *(" \n\x1b</>:é" + string.ascii_letters)]
PIECES += [*string.digits[: ENDLESS - len(PIECES)], "!"]
TEMPLATE = "{% for each in messages %}<s>{{ each.role[0] }}:{{ each.content }}</s>{% endfor %}<s>a:"


def ids(text):
    return [PIECES.index(letter) for letter in text]


def text_of(tokens):
    return "".join(PIECES[token] for token in tokens if token >= len(SPECIALS))


def turn(role, text):
    return [BOS, *ids(f"{role}:{text}"), EOS]


def chat_prompt(*turns):
    return [*(token for each in turns for token in turn(*each)), BOS, *ids("a:")]


def always(piece):
    """The table of a model that has only one thing to say."""
    table = np.zeros_like(TABLE)
    table[:, PIECES.index(piece)] = 50
    return table


def toy(path, *, template=TEMPLATE, has_tokenizer=True, settings=None, **options):
    """`settings` is generation_config.json, and `options` are those of `language_model`."""
    assert len(PIECES) == VOCABULARY
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(PIECES)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIALS)
    texts = {
        "tokenizer.json": has_tokenizer and tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"bos_token": "<s>", "chat_template": template}),
        "generation_config.json": settings and json.dumps(settings),
    }
    carried = {name: text.encode() for name, text in texts.items() if text}
    names = {name: file_tensor_name(content) for name, content in carried.items()}
    files = language_model(files=names, **options)
    weights = {names[name]: np.frombuffer(content, np.uint8) for name, content in carried.items()}
    own = {"vocabulary": np.frombuffer(TOKENIZER, np.uint8), "table": options.get("table", TABLE)}
    files.params = params_file(weights | own)
    files.update_checksums()
    return Package(files.write_tar(path))
