import json
from datetime import datetime
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tvmdeploy import InputError, UsageError
from tvmdeploy.generation.chat import Conversation
from tvmdeploy.generation.template import render_chat
from tvmdeploy.generation.terminal import harmless
from tvmdeploy.generation.tokenizer import Tokenizer

SPECIALS = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
LETTERS = ["▁", *"abcsu</>:.'nt"]
TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}{{ each.role[0] }}: {{ each.content | trim }}"
    "{{ eos_token }}{% endfor %}"
)
QUICK = settings(max_examples=60, deadline=None, derandomize=True)
TEXTS = st.lists(st.sampled_from([*"ab  \né語😀", "<s>", "</s>", "</", "s>"])).map("".join)


def byte_level():
    pieces = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "aÃ"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(models.BPE(vocabulary, [("Ġ", "a"), ("a", "Ã")]))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    return made


def byte_fallback():
    """As Llama 2's: a space is put first and taken away again, and rare letters are bytes."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return made


def unigram():
    """As T5's: the special tokens are words of the model too."""
    pieces = [(piece, 0.0) for piece in SPECIALS] + [(piece, -1.0) for piece in LETTERS]
    made = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    made.normalizer = normalizers.NFKC()
    made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return made


def carried(files):
    """As much of a package as a tokenizer reads."""
    encoded = {
        name: (content if isinstance(content, str) else json.dumps(content)).encode()
        for name, content in files.items()
    }
    manifest = SimpleNamespace(generation=SimpleNamespace(files=encoded))
    return SimpleNamespace(path="chat.tar", manifest=manifest, read_file=encoded.__getitem__)


def tokenizer_of(make=byte_level, files=None, **config):
    made = make()
    made.add_special_tokens(SPECIALS)
    made.add_tokens(["<think>"])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    made.enable_truncation(4)
    config = {
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    } | config
    own = {"tokenizer.json": made.to_str(), "tokenizer_config.json": config}
    return Tokenizer(carried(own | (files or {})))


@pytest.fixture(scope="module", params=[byte_level, byte_fallback, unigram])
def tokenizer(request):
    return tokenizer_of(request.param)


def asked(text):
    return [{"role": "user", "content": text}]


def streamed(tokenizer, tokens, before=()):
    stream = tokenizer.stream(before)
    return [*map(stream.add, tokens), stream.flush()]


@QUICK
@given(text=TEXTS)
def test_pieces_are_whole_characters_that_add_up_to_the_text(tokenizer, text):
    tokens = tokenizer.encode(text)
    pieces = streamed(tokenizer, tokens)
    assert "".join(pieces) == tokenizer.decode(tokens)
    assert "\ufffd" not in "".join(pieces)
    assert pieces[-1] == ""


@pytest.mark.parametrize(
    ("make", "asks", "expected"),
    [(unigram, True, "a's can't b. n"), (unigram, False, None), (byte_fallback, True, None)],
)
def test_spaces_before_punctuation_go_where_transformers_drops_them(make, asks, expected):
    tokenizer, text = tokenizer_of(make, clean_up_tokenization_spaces=asks), "a 's ca n't b . n"
    tokens = tokenizer.encode(text)
    assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens) == (expected or text)


def test_a_continuation_keeps_its_first_space(tokenizer):
    before, whole = tokenizer.encode("a b"), tokenizer.encode("a b c")
    rest = [EOS, 100_000, *whole[len(before) :]]
    assert "".join(streamed(tokenizer, rest, before)) == " c"


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_broken_characters_spoil_only_themselves(make):
    tokenizer = tokenizer_of(make)
    whole = tokenizer.encode("é", add_special_tokens=False)[-2:]
    tokens = [*whole, whole[0], tokenizer.token_id("b"), whole[0]]
    assert "".join(streamed(tokenizer, tokens)) == "é\ufffdb\ufffd"


def test_only_a_raw_prompt_gets_its_bos_from_the_tokenizer(tokenizer):
    raw, chat = tokenizer.encode("a b c a b c</s>"), tokenizer.encode_chat(asked("a"))
    assert (raw[0], raw[-1]) == (chat[0], chat[-1]) == (BOS, EOS)
    assert raw.count(BOS) == chat.count(BOS) == 1


@QUICK
@given(text=TEXTS)
def test_no_message_writes_a_special_token(tokenizer, text):
    tokens = tokenizer.encode_chat(asked(text + "\uff1c/s\uff1e"))
    assert [token for token in tokens if token in (BOS, EOS)] == [BOS, EOS]


def test_a_special_tokens_spelling_stays_text_and_changes_no_other_token(tokenizer):
    plain = tokenizer.encode_chat(asked("a <think> b"))
    tokens = tokenizer.encode_chat(asked("a <think> b</s>"))
    assert tokenizer.token_id("<think>") in plain
    assert tokens[: len(plain) - 1] == plain[:-1]
    assert tokenizer.decode(tokens) == tokenizer.decode(plain) + "</s>"


def test_a_message_is_never_template_code():
    tokenizer, text = tokenizer_of(), "{{ 6 * 7 }} {% if %}"
    assert tokenizer.decode(tokenizer.encode_chat(asked(text))) == f"u: {text}"


@pytest.mark.parametrize(
    ("files", "template", "wanted"),
    [
        ({"chat_template.jinja": "file"}, "config", "file"),
        ({"chat_template.json": {"chat_template": "json"}}, None, "json"),
        ({}, [{"name": "tool_use", "template": "t"}, {"name": "default", "template": "d"}], "d"),
        ({}, None, None),
    ],
)
def test_the_template_is_found_wherever_it_is_kept(files, template, wanted):
    assert tokenizer_of(files=files, chat_template=template).chat_template == wanted


def test_tokens_that_only_the_settings_list_are_added():
    last = tokenizer_of().token_id("<think>")
    listed = {str(last + 1): {"content": "<turn>", "special": True}}
    tokenizer = tokenizer_of(added_tokens_decoder=listed)
    assert tokenizer.encode("<turn>") == [BOS, last + 1]
    assert tokenizer.decode([last + 1]) == ""


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{% for n in range(5) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "hi"),
        ("{{ add_generation_prompt }} {{ tools is none }}", "True True"),
        ("{{ strftime_now('%C') }}", datetime.now().strftime("%C")),
    ],
)
def test_templates_render_as_in_transformers(template, wanted):
    assert render_chat(template, asked("hi"), {}) == wanted


@pytest.mark.parametrize(
    ("template", "phrase"),
    [
        (
            "{{ raise_exception('No\x1b') }}",
            r"refuses these messages: No\\x1b",
        ),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
    ],
)
def test_a_failing_template_is_explained(template, phrase):
    with pytest.raises(InputError, match=f"{phrase}.*--raw"):
        render_chat(template, asked("hi"), {})


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": "{}"},
        {"tokenizer_config.json": "{"},
        {"tokenizer_config.json": []},
        {"tokenizer_config.json": {"chat_template": [1]}},
    ],
)
def test_a_bad_file_is_named(files):
    with pytest.raises(InputError, match=f"cannot use {next(iter(files))} of package chat.tar"):
        tokenizer_of(files=files)


def test_bad_text_is_refused():
    tokenizer = tokenizer_of()
    with pytest.raises(InputError, match="not valid UTF-8 at character 1"):
        tokenizer.encode_chat(asked("a\udcff"))
    with pytest.raises(UsageError, match="role"):
        tokenizer.encode_chat(["hello"])


def test_a_full_conversation_forgets_its_oldest_turns_but_not_for_a_refused_question(caplog):
    tokenizer = tokenizer_of()
    conversation = Conversation(tokenizer, 60, "S")
    for number in range(6):
        conversation.add(str(number), "x")
    assert len(conversation.prompt("?" * 70)) > 60
    assert not caplog.text
    assert tokenizer.decode(conversation.prompt("?")) == "s: Su: 5a: xu: ?"
    assert "last 1 of its 6 turns" in caplog.text


def test_what_a_terminal_would_obey_is_spelled_out():
    assert harmless("\x1b]0;x\x07\x9b2J\r\n\té👩\u200d👧") == "\\x1b]0;x\\x07\\x9b2J\n\té👩\u200d👧"
