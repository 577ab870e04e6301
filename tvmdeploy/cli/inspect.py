"""Describe a model or a package."""

import argparse

from tvmdeploy.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")


def execute(arguments: argparse.Namespace) -> None:
    raise UsageError("inspect is not available yet.")
