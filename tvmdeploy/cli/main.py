"""Choosing the verb, and turning the way it ends into an exit code."""

import argparse
import contextlib
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from tvmdeploy.cli import (
    accept,
    bench,
    clean,
    completion,
    demo,
    devices,
    doctor,
    generate,
    inspect,
    report,
    run,
    sdk,
    serve,
    tune,
    verify,
)
from tvmdeploy.cli import compile as compile_verb
from tvmdeploy.cli.config import add_config_argument, configured_options, find_config
from tvmdeploy.cli.tvmc_flags import TvmcParser
from tvmdeploy.errors import Error
from tvmdeploy.stopping import stopped_by
from tvmdeploy.version import __version__

_VERBS = {
    "compile": compile_verb,
    "run": run,
    "generate": generate,
    "verify": verify,
    "inspect": inspect,
    "tune": tune,
    "bench": bench,
    "accept": accept,
    "report": report,
    "serve": serve,
    "sdk": sdk,
    "demo": demo,
    "devices": devices,
    "doctor": doctor,
    "clean": clean,
    "completion": completion,
}
_CONFIGURABLE = ("compile", "tune")

# Not 1, which tells scripts that a check failed.
_INTERNAL_ERROR = 70
_LOG_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not fail a finished job.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _execute(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except (OSError, MemoryError) as error:
        _discard_output()
        print(f"Error: {str(error) or 'out of memory'}", file=sys.stderr)
        return Error.exit_code


def _discard_output() -> None:
    """Otherwise Python tries at exit to flush what could not be written, and complains."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _build_parser() -> tuple[TvmcParser, dict[str, TvmcParser]]:
    """The whole parser, and those of the verbs that take a config."""
    parser = TvmcParser(
        prog="tvmdeploy",
        description="Compile a trained model with TVM, then run and measure it on a device.",
        epilog="Exit codes: 0 done, 1 a check failed, 2 usage, 3 device trouble, 4 bad input, "
        "5 a missing dependency.",
    )
    parser.add_argument("--version", action="version", version=f"tvmdeploy {__version__}")
    _add_verbose(parser, "verbose")
    add_config_argument(parser, "config")
    parser.set_defaults(root_parser=parser)
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, verb in _VERBS.items():
        verb_parser = verbs.add_parser(name, help=verb.__doc__, description=verb.__doc__)
        verb.add_arguments(verb_parser)
        # A second name, because a verb's defaults overwrite what the top level has parsed.
        _add_verbose(verb_parser, "verb_verbose")
        verb_parser.set_defaults(execute=verb.execute, verb=name)
        if name in _CONFIGURABLE:
            verb_parser.takes_old_flags = True
            add_config_argument(verb_parser, "verb_config")
    return parser, {name: verbs.choices[name] for name in _CONFIGURABLE}


def _parse(argv: Sequence[str] | None, logger: logging.Logger) -> argparse.Namespace:
    parser, configurable = _build_parser()
    arguments = parser.parse_args(argv)
    verbosity = min(arguments.verbose + arguments.verb_verbose, len(_LOG_LEVELS) - 1)
    logger.setLevel(_LOG_LEVELS[verbosity])
    if arguments.verb not in configurable:
        if arguments.config is not None:
            logger.warning("ignoring --config: it is for compile and tune")
        return arguments
    name = arguments.config if arguments.verb_config is None else arguments.verb_config
    config = find_config(name)
    options = configured_options(config, arguments.verb, configurable)
    # With no defaults, whatever has a value was on the command line.
    configurable[arguments.verb].set_defaults(**dict.fromkeys(options))
    arguments = parser.parse_args(argv)
    options = {key: value for key, value in options.items() if getattr(arguments, key) is None}
    vars(arguments).update(options, from_config=set(options), config=config)
    return arguments


def _add_verbose(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(
        "-v", "--verbose", dest=name, action="count", default=0, help="log steps; -vv logs more"
    )


def _execute(argv: Sequence[str] | None) -> int:
    logger, handler = logging.getLogger("tvmdeploy"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    logger.setLevel(_LOG_LEVELS[0])
    logger.addHandler(handler)
    try:
        with stopped_by(signal.SIGINT, signal.SIGTERM):
            arguments = _parse(argv, logger)
            return arguments.execute(arguments) or 0
    except Error as error:
        logger.debug("raised from:", exc_info=True)
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except (OSError, MemoryError):
        raise
    except Exception:
        traceback.print_exc()
        print("This is a bug in tvmdeploy. Please report it with the text above.", file=sys.stderr)
        return _INTERNAL_ERROR
    finally:
        logger.removeHandler(handler)
