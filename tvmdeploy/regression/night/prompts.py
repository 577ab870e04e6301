"""The inputs of a case that generates: a prompt, an encoder's source, and how much to generate."""

import numpy as np

from tvmdeploy.errors import InputError
from tvmdeploy.execution.decoding import generation_of
from tvmdeploy.package import Package
from tvmdeploy.package.generation import ENCODE, NEW_TOKENS, SOURCE, TOKENS, Generation
from tvmdeploy.package.npz import read_npz
from tvmdeploy.regression.suite import Case
from tvmdeploy.regression.suite.cases import DECODING

Arrays = dict[str, np.ndarray]

_PROMPT_TOKENS, _NEW_TOKENS = 256, 64
_NOISE_LEVEL = 0.1


def prompt_inputs(case: Case, package: Package) -> Arrays:
    """Whatever the case's `inputs` lack is seeded. The default lengths shrink to fit."""
    generation = generation_of(package)
    given = read_npz(case.inputs) if case.inputs else {}
    known = [TOKENS, SOURCE] if generation.source else [TOKENS]
    if unknown := given.keys() - set(known):
        raise InputError(
            f"{case.inputs} holds {min(unknown)!r}, and this model takes {' and '.join(known)}. "
            "Save the prompt's token ids as tokens, and an encoder's input as source."
        )
    random = np.random.default_rng(0)
    count = case.new_tokens or max(min(_NEW_TOKENS, generation.context // 4), 1)
    room = _room(generation, count)
    seeded: Arrays = {TOKENS: np.zeros(0, np.int64)}
    if generation.source == "audio":
        seeded[SOURCE] = _NOISE_LEVEL * random.standard_normal(_longest_source(package), np.float32)
    else:
        longest = _longest_source(package) if generation.source else max(room, 1)
        length = case.prompt_tokens or min(_PROMPT_TOKENS, longest)
        seeded[known[-1]] = random.integers(generation.vocabulary, size=length)
    inputs = seeded | given | {NEW_TOKENS: np.array(count)}
    if inputs[TOKENS].size > room:
        needed = generation.context - room + inputs[TOKENS].size
        raise InputError(
            f"the prompt and the new tokens take {needed} tokens, and the context holds "
            f"{generation.context}. Lower prompt_tokens or new_tokens, or raise context."
        )
    return inputs


def fit(inputs: Arrays, package: Package) -> bool:
    """Whether the inputs that were made for another package suit this one."""
    generation = generation_of(package)
    if NEW_TOKENS not in inputs or (SOURCE in inputs) != bool(generation.source):
        return False
    return inputs[TOKENS].size <= _room(generation, int(inputs[NEW_TOKENS]))


def lengths(inputs: Arrays) -> dict[str, int]:
    found = {name: array.size for name, array in inputs.items() if array.size}
    return found | {NEW_TOKENS: int(inputs[NEW_TOKENS])}


def timed_tokens(phase: str, inputs: Arrays) -> int:
    """How many tokens one latency is for. It is 0 for audio, which has no such rate."""
    if phase == DECODING:
        return 1
    read = [inputs[name] for name in (TOKENS, SOURCE) if name in inputs]
    return 0 if any(each.dtype.kind == "f" for each in read) else sum(each.size for each in read)


def _room(generation: Generation, new_tokens: int) -> int:
    """For the prompt. The prefill chooses one token, and decoding goes on from that."""
    return generation.context - len(generation.start_tokens) - new_tokens - 1


def _longest_source(package: Package) -> int:
    return next(method for method in package.methods if method.name == ENCODE).inputs[0].shape[0]
