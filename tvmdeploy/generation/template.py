"""Chat templates. They come with the model, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tvmdeploy.errors import InputError
from tvmdeploy.generation.terminal import harmless

_WITHOUT = "Give --raw to do without it."


class _RefusalError(TemplateError):
    """The template's own objection to a conversation."""


class _GenerationTag(Extension):
    """`{% generation %}` marks answers for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """The text that transformers gives for these messages, up to the start of the answer."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    given = {"tools": None, "documents": None, "add_generation_prompt": True, **variables}
    try:
        return environment.from_string(template).render(given, messages=messages)
    except _RefusalError as error:
        raise InputError(
            f"the model's chat template refuses these messages: {_shown(error)}. {_WITHOUT}"
        ) from error
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(
            f"the model's chat template failed ({type(error).__name__}: {_shown(error)}). "
            f"{_WITHOUT}"
        ) from error


def _shown(error: Exception) -> str:
    return harmless(str(error)).rstrip(".")


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(str(message))


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter is for web pages: it sorts keys and escapes angle brackets."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
