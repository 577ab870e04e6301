"""Print the script that makes a shell complete tvmdeploy's commands and flags."""

import argparse
import re

# Metavars that stand for a path, such as FILE, PKG|MODEL and IN.npz.
_PATH = re.compile(r"FILE|PATH|PKG|MODEL|DATA|PROGRAM|\.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.epilog = "To try it in bash: source <(tvmdeploy completion bash)"


def execute(arguments: argparse.Namespace) -> None:
    import shtab

    from tvmdeploy.toolchain.target_options import PRESETS

    suggestions = {
        "on": ["local", "adb"],
        "target": list(PRESETS),
        "cpus": ["big", "little"],
    }
    for action in _actions(arguments.root_parser):
        metavar = str(action.metavar)
        if action.dest in suggestions:
            action.choices = suggestions[action.dest]
        elif metavar in ("DIR", "FOLDER"):
            vars(action)["complete"] = shtab.DIRECTORY
        elif _PATH.search(metavar):
            vars(action)["complete"] = shtab.FILE
    print(shtab.complete(arguments.root_parser, arguments.shell))


def _actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    actions = list(parser._actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb_parser in action.choices.values():
                actions += _actions(verb_parser)
    return actions
