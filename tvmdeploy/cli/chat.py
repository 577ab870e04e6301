"""`generate` on a terminal: a question on each line, and its answer."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from tvmdeploy.api.generate import Model
from tvmdeploy.cli.generate_display import TextPrinter, show_result
from tvmdeploy.errors import InputError
from tvmdeploy.generation.tasks import Task

_PROMPT = "> "


def chat(model: Model, json_path: str | None) -> None:
    """Without a chat template there is no history, and each line is a prompt of its own."""
    conversation = model.conversation()
    with model.connect() as perform:
        alone = "" if model.chats else "Each line is a prompt of its own. "
        print(f"{alone}Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
        for question in _questions():
            try:
                task = model.reply(conversation, question) if model.chats else model.task(question)
            except InputError as error:
                print(f"Error: {error}", file=sys.stderr)
                continue
            with _cancelled_by_interrupt(task), TextPrinter() as printer:
                result = perform(task, printer.write)
            if model.chats and result.tokens:
                conversation.add(question, result.text)
            show_result(result, model.generation.context, json_path)


def _questions() -> Iterator[str]:
    # Importing it gives `input` line editing and a history.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    while True:
        try:
            line = _read_line()
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            # It may have been meant for an answer that had just ended.
            print("\nCtrl-D leaves.", file=sys.stderr)
        except UnicodeDecodeError:
            print(f"Error: the line is not {sys.stdin.encoding}. Check LANG.", file=sys.stderr)
        else:
            if line.strip():
                yield line


def _read_line() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    # A file of the answers gets no prompts.
    print(_PROMPT, end="", file=sys.stderr, flush=True)
    return input()


@contextlib.contextmanager
def _cancelled_by_interrupt(task: Task) -> Iterator[None]:
    """The first Ctrl-C ends the answer. If the device does not heed it, a second one leaves."""

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        task.cancel()

    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
