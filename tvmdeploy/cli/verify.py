"""Compare a package's results with a reference runtime's."""

import argparse

from tvmdeploy.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")


def execute(arguments: argparse.Namespace) -> None:
    raise UsageError("verify is not available yet.")
