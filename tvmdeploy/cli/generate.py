"""Generate text, chat or transcribe speech, here or on a device."""

import argparse
import sys

from tvmdeploy.cli.arguments import (
    add_device_arguments,
    add_key_argument,
    add_loading_arguments,
    add_lock_argument,
    add_timeout_argument,
    add_variant_argument,
    positive_int,
    record,
)
from tvmdeploy.errors import InputError, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", metavar="PKG", help="a package of a language or speech model")
    add_key_argument(parser)
    add_device_arguments(parser)
    add_variant_argument(parser)
    add_timeout_argument(parser, "the longest wait for the prompt to be read, or for a token")
    add_loading_arguments(parser)
    add_lock_argument(parser)

    asking = parser.add_argument_group("the prompt")
    asking.add_argument(
        "--prompt", metavar="TEXT", help="default: a chat on a terminal, or else standard input"
    )
    asking.add_argument("--system", metavar="TEXT", help="the chat's system message")
    asking.add_argument("--raw", action="store_true", help="skip the chat template")
    asking.add_argument("--audio", metavar="FILE", help="a recording to transcribe")
    asking.add_argument("--language", metavar="CODE", help="its language (default: detected)")

    choosing = parser.add_argument_group("choosing tokens (default: as the model's authors advise)")
    choosing.add_argument(
        "--max-tokens", type=positive_int, metavar="N", help="default: until the context is full"
    )
    choosing.add_argument("--ignore-eos", action="store_true", help="go on past stop tokens")
    choosing.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    choosing.add_argument(
        "--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all"
    )
    choosing.add_argument(
        "--top-p", type=float, metavar="P", help="keep the likeliest that add up to P; 1 keeps all"
    )
    choosing.add_argument("--seed", type=int, metavar="N", help="default: one from the system")

    results = parser.add_argument_group("results")
    results.add_argument("--json", metavar="FILE", help="save the tokens, the text and the speeds")
    results.add_argument("--profile", action="store_true", help="print the time of each kernel")


def execute(arguments: argparse.Namespace) -> None:
    from tvmdeploy.api.generate import GenerateOptions, Model
    from tvmdeploy.cli.chat import chat
    from tvmdeploy.cli.generate_display import TextPrinter, show_result
    from tvmdeploy.cli.progress import shown_progress
    from tvmdeploy.execution.rtvm import DriverChoice, RunnerOptions
    from tvmdeploy.overwriting import check_outputs

    check_outputs([arguments.json], vars(arguments))
    runner = RunnerOptions(
        threads=arguments.threads,
        cpus=arguments.cpus,
        timeout_s=arguments.timeout_s,
        profile=arguments.profile,
        verify_weights=not arguments.no_verify_weights,
        memory_limit=arguments.memory_limit,
        variant=arguments.variant,
    )
    with shown_progress() as progress:
        others = {"runner": runner, "driver": DriverChoice(), "progress": progress}
        model = Model(record(GenerateOptions, arguments, **others))
        prompt = arguments.prompt
        if prompt is None and arguments.audio is None and model.generation.source != "audio":
            if sys.stdin and sys.stdin.isatty():
                chat(model, arguments.json)
                return
            prompt = _standard_input(arguments.json)
        # The command shows text, so a package without a tokenizer is refused here.
        _ = model.tokenizer
        task = model.task(prompt, arguments.audio)
        with model.connect() as perform, TextPrinter() as printer:
            result = perform(task, printer.write)
    show_result(result, model.generation.context, arguments.json)


def _standard_input(output: str | None) -> str:
    from tvmdeploy.overwriting import refuse_overwriting

    refuse_overwriting([output], {"prompt_file": "/dev/stdin"})
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError as error:
        raise InputError(
            f"the prompt on standard input is not UTF-8 at byte {error.start}. "
            "Convert it, as with iconv."
        ) from error
    if not text.strip():
        raise UsageError("there is no prompt. Give --prompt, or text on standard input.")
    # The newline that ends a file or an echo is no part of what was asked.
    return text.removesuffix("\n").removesuffix("\r")
