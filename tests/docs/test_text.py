"""Every link in the manual leads somewhere, and every command in it parses."""

import re
import shlex
import subprocess
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs import manual
from tvmdeploy.cli.main import _build_parser
from tvmdeploy.toolchain.target import parse_target

each_page = pytest.mark.parametrize("page", manual.PAGES)


@pytest.fixture(scope="module")
def parser():
    return _build_parser()[0]


def flags_of(parser, verb):
    verbs = parser._subparsers._group_actions[0].choices
    if verb.startswith("-"):
        return parser._option_string_actions
    assert verb in verbs
    return verbs[verb]._option_string_actions | parser._option_string_actions


def assert_flags_exist(parser, words):
    """By their full names, since an abbreviation stops working when a flag is added."""
    for word in words[1:]:
        if re.match(r"--?[a-z]", word) and not re.fullmatch(r"-v+", word):
            assert word.partition("=")[0] in flags_of(parser, words[1]), shlex.join(words)


def test_commands_are_found_in_any_shell_syntax():
    text = """
        cd x && A=1 .venv/bin/tvmdeploy run "a b" \\
            --profile >log &  # tvmdeploy clean
        source <(tvmdeploy completion bash); ls ~/.cache/tvmdeploy
        ./rtvm --probe | less
    """
    assert manual.commands_in("sh", text) == [
        ["tvmdeploy", "run", "a b", "--profile"],
        ["tvmdeploy", "completion", "bash"],
        ["rtvm", "--probe"],
    ]
    assert manual.commands_in("console", "$ rtvm --version\nrtvm 1") == [["rtvm", "--version"]]


@each_page
def test_links_resolve(page):
    for link in manual.links(page):
        address = urlsplit(link)
        if address.scheme:
            continue
        path = manual.ROOT / page
        if address.path:
            path = (path.parent / unquote(address.path)).resolve()
        assert path.exists(), link
        if address.fragment:
            assert address.fragment in manual.anchors(str(path)), link


def test_the_readme_links_every_page():
    assert set(manual.PAGES) - set(manual.links("README.md")) == {"README.md"}


def test_every_verb_has_an_example(parser):
    shown = {word for page in manual.PAGES for words in manual.commands(page) for word in words[:2]}
    assert set(parser._subparsers._group_actions[0].choices) <= shown


@each_page
def test_commands_parse(page, parser, tmp_path):
    for words in manual.commands(page):
        if words[0] == "rtvm":
            # The folder is empty, so a well-formed command gets as far as missing its package.
            done = subprocess.run(
                words, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
            assert done.returncode in (0, 4), done.stderr
        else:
            assert_flags_exist(parser, words)
            if target := getattr(parser.parse_args(words[1:]), "target", None):
                parse_target(target)


@each_page
def test_commands_within_sentences_name_real_verbs_and_flags(page, parser):
    """These are fragments, so they may lack arguments and have placeholders for values."""
    for span in manual.spans(page):
        if span.startswith("tvmdeploy "):
            words = shlex.split(span)
            assert flags_of(parser, words[1])
            assert_flags_exist(parser, words)
        elif span.startswith("rtvm "):
            usage = subprocess.run(["rtvm", "--help"], capture_output=True, text=True).stdout
            assert set(re.findall(r"--[\w-]+", span)) <= set(re.findall(r"--[\w-]+", usage)), span
