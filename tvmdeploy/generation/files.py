"""The files that a package carries for the host: its tokenizer and the settings beside it."""

import json
from typing import Any

from tvmdeploy.errors import InputError
from tvmdeploy.execution.decoding import generation_of
from tvmdeploy.package import Package


def read_text(package: Package, name: str) -> str | None:
    if name not in generation_of(package).files:
        return None
    try:
        return package.read_file(name).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise unusable(package, name, error) from error


def read_settings(package: Package, name: str) -> dict[str, Any]:
    """A JSON object, which is empty if the package lacks the file."""
    try:
        settings = json.loads(read_text(package, name) or "{}")
    except (ValueError, RecursionError) as error:
        raise unusable(package, name, error) from error
    if not isinstance(settings, dict):
        raise unusable(package, name, "it is not an object")
    return settings


def unusable(package: Package, name: str, problem: object) -> InputError:
    return InputError(
        f"cannot use {name} of package {package.path}: {problem}. "
        "Correct it in the model's folder, and compile again."
    )
