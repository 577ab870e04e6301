"""`generate`: text from a prompt or a recording, on a device."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from numpy.typing import ArrayLike

from tvmdeploy.errors import UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.decoding import Decoding, generation_of
from tvmdeploy.execution.generation import RunnerGenerator, open_generator
from tvmdeploy.execution.generation_report import GenerationReport, Phase
from tvmdeploy.execution.rtvm import RunnerOptions
from tvmdeploy.files import StrPath
from tvmdeploy.generation.chat import Conversation
from tvmdeploy.generation.tasks import Answer, Completion, Task, Transcription, Transduction
from tvmdeploy.generation.tokenizer import TOKENIZER_FILE, Messages, Tokenizer
from tvmdeploy.package import Package
from tvmdeploy.progress import Progress

Prompt = str | Messages | ArrayLike
OnText = Callable[[str], object]


@dataclass(frozen=True, kw_only=True)
class Generated:
    """`tokens` has the stop token, if one ended them, and `text` has no special tokens.

    `finish` is `stop_token`, `max_tokens`, `context_full` or `cancelled`. `first_token_ms` runs
    from the loaded model to the first token's arrival here. A figure of no work is 0.
    """

    text: str
    prompt_tokens: list[int]
    tokens: list[int]
    finish: str
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    first_token_ms: float
    total_ms: float
    peak_rss_bytes: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    on: str
    language: str | None
    audio_s: float | None
    report: GenerationReport = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {"report": self.report.document}


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    package: Package | StrPath
    key_file: StrPath | None
    system: str | None
    raw: bool
    language: str | None
    decoding: Decoding
    runner: RunnerOptions
    access: DeviceAccess

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise UsageError("--system is for the chat template, which --raw skips. Keep one.")


class Model:
    """A package that generates, and how to ask it. Only `connect` touches the device."""

    def __init__(self, options: GenerateOptions) -> None:
        self._options = options
        # A Package is reopened too, since its file may have been compiled over.
        self.package = Package(options.package, key_file=options.key_file)
        self.generation = generation_of(self.package)
        has_tokenizer = TOKENIZER_FILE in self.generation.files
        self._tokenizer = Tokenizer(self.package) if has_tokenizer else None
        has_template = bool(self._tokenizer and self._tokenizer.chat_template)
        self.chats = has_template and not options.raw and self.generation.source is None
        if options.system is not None and not self.chats:
            raise UsageError(f"package {self.package.path} has no chat template. Drop --system.")
        if options.language is not None and self.generation.source != "audio":
            raise UsageError("--language is for a model of speech. Leave it out.")

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises InputError if there is none."""
        return self._tokenizer or Tokenizer(self.package)

    def conversation(self) -> Conversation:
        return Conversation(self.tokenizer, self.generation.context, self._options.system)

    def task(self, prompt: Prompt | None, audio: StrPath | ArrayLike | None = None) -> Task:
        package, source = self.package, self.generation.source
        if source == "audio":
            if audio is None or not isinstance(prompt, str | None):
                raise UsageError(
                    f"package {package.path} transcribes speech. Give a recording with --audio."
                )
            return Transcription(package, self._tokenizer, audio, self._options.language, prompt)
        if audio is not None or prompt is None:
            raise UsageError(f"package {package.path} reads text. Give --prompt, and no --audio.")
        tokens, is_reply = self._tokens_of(prompt)
        if source:
            return Transduction(package, self._tokenizer, tokens)
        return Completion(package, self._tokenizer, tokens, is_reply=is_reply)

    def reply(self, conversation: Conversation, question: str) -> Task:
        prompt = conversation.prompt(question)
        return Completion(self.package, self.tokenizer, prompt, is_reply=True)

    def _tokens_of(self, prompt: Any) -> tuple[ArrayLike, bool]:
        """And whether they went through the chat template."""
        if isinstance(prompt, str):
            if self.chats:
                return self.conversation().prompt(prompt), True
            return self.tokenizer.encode(prompt), False
        if self._options.system is not None:
            raise UsageError("system goes with a prompt of text. Put it among the messages.")
        if isinstance(prompt, Sequence) and any(isinstance(each, Mapping) for each in prompt):
            if self._options.raw:
                raise UsageError("messages need the chat template, which raw skips. Give text.")
            return self.tokenizer.encode_chat(prompt), True
        return prompt, False

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[[Task, OnText | None], Generated]]:
        """Hold the device, and yield the function that does a task on it."""
        options = self._options
        with open_generator(self.package, options.access, options.runner) as generator:
            yield lambda task, on_text: _perform(task, generator, options.decoding, on_text)


def _perform(
    task: Task, generator: RunnerGenerator, decoding: Decoding, on_text: OnText | None
) -> Generated:
    # Chosen here, so that the result can say how to repeat it. JSON's readers keep 32 bits exact.
    seed = secrets.randbits(32) if decoding.seed is None else decoding.seed
    answer, started_at = Answer(on_text), time.perf_counter()
    task.run(generator, replace(decoding, seed=seed), answer)
    total_s = time.perf_counter() - started_at
    report = generator.report(clear=True)
    return Generated(
        text=answer.text,
        prompt_tokens=answer.prompt_tokens,
        tokens=answer.tokens,
        finish=answer.finish,
        prefill_tokens_per_s=reading_phase(report, answer.audio_s is not None).tokens_per_s,
        decode_tokens_per_s=report.decode.tokens_per_s,
        first_token_ms=1000 * ((answer.first_token_at or started_at) - started_at),
        total_ms=1000 * total_s,
        peak_rss_bytes=report.peak_rss_bytes,
        **vars(decoding.sampling(generator.generation.sampling)),
        seed=seed,
        on=generator.on,
        language=answer.language,
        audio_s=answer.audio_s,
        report=report,
    )


def reading_phase(report: GenerationReport, is_speech: bool) -> Phase:
    """The phase that read the prompt's tokens, which is the encoder's if it takes text."""
    return report.encode if report.encode.runs and not is_speech else report.prefill


def generate_text(  # noqa: PLR0913 (the public keywords)
    package: Package | StrPath,
    prompt: Prompt | None = None,
    *,
    audio: StrPath | ArrayLike | None = None,
    system: str | None = None,
    raw: bool = False,
    language: str | None = None,
    max_tokens: int | None = None,
    ignore_eos: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    on_text: OnText | None = None,
    key_file: StrPath | None = None,
    on: str = "local",
    ssh_config: StrPath | None = None,
    variant: str | None = None,
    threads: int | None = None,
    cpus: str | None = None,
    verify_weights: bool = True,
    memory_limit: int | str | None = None,
    profile: bool = False,
    timeout_s: float = RunnerOptions.timeout_s,
    lock_timeout_s: float = DeviceAccess.lock_timeout_s,
    progress: Progress | None = None,
) -> Generated:
    """Answer a prompt, or transcribe `audio`, on `local`, `adb` or `ssh://host`, as `run` does.

    `prompt` is text, a list of messages such as `{"role": "user", "content": "Hello"}`, or a list
    of token ids, which needs no tokenizer. Text goes through the model's chat template, after the
    `system` message, unless `raw` is set or there is none.

    `audio` is a file, or mono float samples at 16 kHz. Its `language` is detected unless a code
    such as `en` is given. A `prompt` beside it stands for what was said before.

    `on_text` gets each piece of the text as it comes. `temperature`, `top_k` and `top_p` default
    to the package's, and a temperature of 0 is greedy. Generation ends at a stop token, unless
    `ignore_eos` is set, or at `max_tokens`, or when the context is full.

    `timeout_s` is the longest wait for one token, or for the prompt to be read.
    """
    if not (on_text is None or callable(on_text)):
        raise UsageError(f"on_text is {on_text!r}. Give a function that takes a str.")
    runner = RunnerOptions(
        threads=threads,
        cpus=cpus,
        timeout_s=timeout_s,
        profile=profile,
        verify_weights=verify_weights,
        memory_limit=memory_limit,
        variant=variant,
    )
    options = GenerateOptions(
        package=package,
        key_file=key_file,
        system=system,
        raw=raw,
        language=language,
        decoding=Decoding(max_tokens, temperature, top_k, top_p, seed, ignore_eos),
        runner=runner,
        access=DeviceAccess(on, ssh_config, lock_timeout_s=lock_timeout_s, progress=progress),
    )
    model = Model(options)
    task = model.task(prompt, audio)
    with model.connect() as perform:
        return perform(task, on_text)
