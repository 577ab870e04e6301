"""The manual's pages, and the commands, links and headings in them."""

import functools
import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
PROGRAMS = ("tvmdeploy", "rtvm")


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page, kind):
    return [part for token in _tokens(page) for part in token.children or () if part.type == kind]


def blocks(page):
    """The language and text of each fenced block."""
    return [(token.info, token.content) for token in _tokens(page) if token.type == "fence"]


def spans(page):
    return [part.content for part in _inline(page, "code_inline")]


def links(page):
    images = [part.attrs["src"] for part in _inline(page, "image")]
    return images + [part.attrs["href"] for part in _inline(page, "link_open")]


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens, found = _tokens(page), []
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(part.content for part in tokens[index + 1].children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {
        f"{name}-{repeat}" if repeat else name
        for name in found
        for repeat in range(found.count(name))
    }


def commands_in(language, text):
    """The words of each tvmdeploy and rtvm command in a block."""
    lines = text.replace("\\\n", " ").splitlines()
    if language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    elif language not in ("sh", "bash"):
        return []
    pieces = []
    for line in lines:
        if not any(program in line for program in PROGRAMS):
            continue
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        pieces.append([])
        for word in words:
            if word and set(word) <= set("();<>|&"):
                pieces.append([])
            elif pieces[-1] or not re.match(r"\w+=", word):
                pieces[-1].append(word)
    return [
        [program, *words[1:]]
        for words in pieces
        for program in PROGRAMS
        if words and re.fullmatch(rf"(\S*bin/|\./)?{program}", words[0])
    ]


def commands(page):
    return [words for block in blocks(page) for words in commands_in(*block)]
