"""The generator in this process, and the client of one on a device, which behave alike."""

import contextlib
import os
import pickle
import signal
import threading

import numpy as np
import pytest

import tvmdeploy
from tests.generation.toys import always, ids, toy
from tests.rig import wait_until
from tests.runner.generating_packages import CONTEXT, ENDLESS, greedy_after, logits_after
from tvmdeploy import DeviceError, InputError, InterruptedRunError, UsageError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.decoding import Decoding
from tvmdeploy.execution.generation import RunnerGenerator, host_generator, open_generator
from tvmdeploy.execution.rtvm import RunnerCrashError, RunnerOptions
from tvmdeploy.package.writer import sealed_copy

PROMPT = ids("hello")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return toy(tmp_path_factory.mktemp("toy") / "toy.tar")


@pytest.fixture(params=[tvmdeploy.Generator, host_generator])
def opened(request):
    with contextlib.ExitStack() as stack:
        yield lambda package: stack.enter_context(request.param(package))


@pytest.fixture
def generator(opened, package):
    generator = opened(package)
    generator.append(PROMPT)
    return generator


def generate(generator, **options):
    if isinstance(generator, RunnerGenerator):
        return generator.generate(Decoding(**options))
    return generator.generate(**options)


@contextlib.contextmanager
def repeatedly(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.02):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def on_device(package, on):
    return open_generator(package, DeviceAccess(on), RunnerOptions(threads=1))


def test_the_history_grows_rewinds_and_resets(generator):
    tokens = list(generate(generator, max_tokens=5))
    assert (tokens, generator.finish) == (greedy_after(PROMPT, 5), "max_tokens")
    assert generator.tokens == PROMPT + tokens
    generator.rewind(3)
    np.testing.assert_array_equal(generator.logits(), logits_after(PROMPT[:3]))
    generator.set_history(ids("hex"))
    np.testing.assert_array_equal(generator.logits(), logits_after(ids("hex")))
    generator.reset()
    assert generator.tokens == []


def test_scores_are_log_probabilities(generator):
    logits = logits_after(PROMPT)
    assert generator.score([9, 10])[0] == pytest.approx(logits[9] - np.log(np.exp(logits).sum()))
    assert generator.tokens == [*PROMPT, 9, 10]


def test_generation_ends_at_a_stop_token_or_a_full_context(opened, tmp_path):
    wanted = greedy_after(PROMPT, 3)
    generator = opened(toy(tmp_path / "toy.tar", stop_tokens=wanted[-1:]))
    generator.append(PROMPT)
    assert (list(generate(generator)), generator.finish) == (wanted, "stop_token")
    list(generate(generator, ignore_eos=True))
    assert (len(generator.tokens), generator.finish) == (CONTEXT, "context_full")


def test_a_seed_gives_the_same_tokens_in_both(package):
    found = []
    for open_one in (tvmdeploy.Generator, host_generator):
        with open_one(package) as generator:
            generator.append(PROMPT)
            found.append(list(generate(generator, max_tokens=20, top_k=30, seed=2**64 - 1)))
    assert found[0] == found[1] != greedy_after(PROMPT, 20)


def test_a_loop_that_is_left_keeps_only_the_tokens_that_it_got(generator):
    first = next(generate(generator))
    generator.append([9])
    assert generator.tokens == [*PROMPT, first, 9]
    np.testing.assert_array_equal(generator.logits(), logits_after(generator.tokens))


def test_a_source_is_encoded(opened, tmp_path):
    generator = opened(toy(tmp_path / "toy.tar", source="audio", start_tokens=[4]))
    generator.encode(np.array([1.0, 2.0, 3.0, 5.0]))
    assert list(generate(generator, max_tokens=2)) == greedy_after([1, 2, 3, 5, 4], 2)
    with pytest.raises(UsageError, match="not a flat array of floats"):
        generator.encode(np.zeros(4, np.int16))


def test_another_thread_cancels(opened, tmp_path):
    generator = opened(toy(tmp_path / "toy.tar", table=always("!")))
    generator.cancel()  # Nothing is running, so it ends nothing.
    generator.append(PROMPT)
    tokens = generate(generator)
    assert next(tokens) == ENDLESS
    with repeatedly(generator.cancel):
        assert (list(tokens), generator.finish) == ([], "cancelled")
        with pytest.raises(InterruptedRunError):
            generator.append([ENDLESS])
    generator.append([9])
    assert generator.tokens == [*PROMPT, ENDLESS, 9]


def test_ctrl_c_leaves_the_generator_in_this_process_usable(package):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with tvmdeploy.Generator(package) as generator:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                generator.append([ENDLESS])
            generator.append(generator.tokenizer.encode("hello"))
            assert list(generator.generate(3)) == greedy_after(PROMPT, 3)
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda generator: generator.append([2**32]), InputError, "outside the vocabulary"),
        (lambda generator: generator.append("hello"), UsageError, "list of whole numbers"),
        (lambda generator: generator.append([9] * CONTEXT), InputError, "105 tokens.*holds 100"),
        (lambda generator: generator.rewind(-1), UsageError, "Give 0 to 5"),
        (lambda generator: generator.encode([9]), UsageError, "no encoder"),
        (lambda generator: generate(generator, max_tokens=0), UsageError, "max_tokens is 0"),
    ],
)
def test_a_refusal_changes_nothing(generator, call, error, phrase):
    with pytest.raises(error, match=phrase):
        call(generator)
    assert list(generate(generator, max_tokens=2)) == greedy_after(PROMPT, 2)


def test_a_closed_generator_says_so(package):
    for open_one in (tvmdeploy.Generator, host_generator):
        with open_one(package) as generator:
            pass
        generator.cancel()
        with pytest.raises(UsageError, match="closed"):
            generator.append(PROMPT)
    with pytest.raises(UsageError, match="pickled"):
        pickle.dumps(tvmdeploy.Generator(package))


def test_a_history_is_not_read_twice(package):
    with host_generator(package) as generator:
        generator.set_history(ids("one two"))
        generator.report(clear=True)
        generator.set_history(ids("one three"))
        assert generator.report().prefill.tokens == len("hree")


def test_a_sealed_package_generates_on_any_device(package, on):
    with sealed_copy(package) as sealed, on_device(sealed, on) as generator:
        generator.append(PROMPT)
        assert list(generate(generator, max_tokens=9)) == greedy_after(PROMPT, 9)
        with repeatedly(generator.cancel), pytest.raises(InterruptedRunError):
            generator.append([ENDLESS])


def test_thirty_seconds_of_samples_arrive_whole(tmp_path, remote):
    with on_device(toy(tmp_path / "toy.tar", source="audio"), remote.on) as generator:
        with pytest.raises(InputError, match="has 480000 samples"):
            generator.encode(np.ones(480_000))
        generator.encode(np.ones(4))


def test_a_damaged_copy_on_the_device_is_sent_again(package, phone):
    for _ in range(2):
        with on_device(package, phone.on) as generator:
            generator.append(PROMPT)
        stored = phone.root / "store" / package.sha256("mod.params")
        stored.write_bytes(stored.read_bytes()[:-1] + b"?")


def test_a_runner_that_hangs_or_dies_is_named_and_leaves_nothing(package, remote):
    with on_device(package, remote.on) as generator:
        # Only now, so that a slow start is not taken for a hang.
        generator._server._timeout_s = 0.2
        with pytest.raises(RunnerCrashError, match=r"no answer within 0\.2 s"):
            generator.append([ENDLESS])
        wait_until(lambda: not remote.pids("rtvm"))
    with on_device(package, remote.on) as generator:
        remote.signal("rtvm", signal.SIGKILL)
        with pytest.raises(DeviceError, match="killed by SIGKILL"):
            generator.append([ENDLESS])
    assert not remote.run_folders()
