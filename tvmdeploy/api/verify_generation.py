"""`verify` for a package that generates tokens."""

from collections.abc import Mapping
from dataclasses import replace

from tvmdeploy.api.importing import open_for_generation
from tvmdeploy.api.options import ArraysOrFile, ModelOptions
from tvmdeploy.errors import InputError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.decoding import generation_of
from tvmdeploy.execution.generation import open_generator
from tvmdeploy.execution.rtvm import RunnerOptions
from tvmdeploy.frontend.formats.store import temporary_conversions
from tvmdeploy.frontend.generative.kinds import is_generative
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.package import Package
from tvmdeploy.package.inputs import named_arrays
from tvmdeploy.progress import Progress, Step
from tvmdeploy.verification.generation.judging import judge_trials, precision_name
from tvmdeploy.verification.generation.trials import given_trials, seeded_trials
from tvmdeploy.verification.references import ONNX_RUNTIME
from tvmdeploy.verification.result import Verification


def verify_generation(
    source: ModelOptions,
    package: Package,
    prompts: Mapping[str, ArraysOrFile],
    tolerances: tuple[float | None, float | None],
    runner: RunnerOptions,
    access: DeviceAccess,
) -> Verification:
    """`prompts` has the arrays of each case, and is empty for seeded ones."""
    given = {name: named_arrays(arrays) for name, arrays in prompts.items()}
    with temporary_conversions(package.seal is not None):
        model = _paired_model(source, package, access.notify)
        access.notify(Step(f"Running {ONNX_RUNTIME}"))
        trials = given_trials(model, given) if given else seeded_trials(model, fills_context=True)
    precision = precision_name(model, package)
    with open_generator(package, access, runner) as generator:
        access.notify(Step("Comparing logits"))
        cases = judge_trials(trials, generator, precision, *tolerances)
        variant = generator.report().variant
    return Verification(
        ONNX_RUNTIME, generator.on, package.plans[0], precision, tuple(cases), variant=variant
    )


def _paired_model(source: ModelOptions, package: Package, notify: Progress) -> GenerativeModel:
    """The model with the package's context and quantization."""
    own, quantize = generation_of(package), package.manifest.precision.get("quantize")
    if not is_generative(source.model, source.model_format):
        raise InputError(
            f"{package.path} generates tokens, and {source.model} is no folder or name of a "
            "language or speech model. Name the one that it was compiled from."
        )
    model = open_for_generation(replace(source, context=own.context), quantize, notify)
    theirs = model.generation
    if (theirs.vocabulary, theirs.source) != (own.vocabulary, own.source):
        raise InputError(
            f"{package.path} was not compiled from {source.model}: their vocabularies or encoders "
            "differ. Name the model that it was compiled from."
        )
    if model.decoder.quantization() != (package.manifest.quantization or {}):
        raise InputError(
            f"quantizing {source.model} here does not give the weights of {package.path}. Either "
            "it is another model, or the package was compiled on another kind of CPU or with "
            "another ONNX Runtime, which sample other text. Verify where it was compiled, or "
            "compile it again here."
        )
    return model
