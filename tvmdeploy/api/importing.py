"""Reads a model, and imports it as the graphs of its methods."""

from tvmdeploy.api.options import ModelOptions
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.compiler.build import Model
from tvmdeploy.compiler.passes.cache_precision import cache_dtypes
from tvmdeploy.compiler.passes.state import stateful_methods
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.errors import UsageError
from tvmdeploy.frontend.generative.kinds import is_generative
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.progress import Progress, Step
from tvmdeploy.toolchain.target import Target

Source = ModelSource | GenerativeModel

_NOT_FOR_GENERATION = {
    "input_shapes": "--input-shapes",
    "dims": "--dim",
    "input_values": "--input-values",
    "outputs": "--outputs",
    "calibration": "--calibration",
}


def check_generation_options(
    options: ModelOptions, target: Target, min_sqnr: float | None = None
) -> None:
    """Refuses what a model that generates cannot take, before it is exported."""
    if not is_generative(options.model, options.model_format):
        return
    if target.opencl is not None:
        raise UsageError("tokens are generated only on the CPU. Leave opencl out of --target.")
    if min_sqnr is not None:
        raise UsageError(f"{options.model} generates tokens. Leave --min-sqnr out.")


def open_source(
    options: ModelOptions, precision: Precision, notify: Progress = lambda step: None
) -> Source:
    if is_generative(options.model, options.model_format):
        return open_for_generation(options, precision.quantize, notify)
    return options.open(precision)


def open_for_generation(
    options: ModelOptions, quantize: str | None, notify: Progress
) -> GenerativeModel:
    for name, flag in _NOT_FOR_GENERATION.items():
        if getattr(options, name) is not None:
            raise UsageError(
                f"{options.model} generates tokens, so {flag} does not apply. Leave it out, or "
                "compile one of its ONNX files as an ordinary model."
            )
    from tvmdeploy.frontend.generative.opening import open_generative

    notify(Step(f"Reading {options.model}, after exporting it if it is a new checkpoint"))
    model = open_generative(
        options.model, context=options.context, accept_conversion=options.accept_conversion
    )
    if not quantize:
        return model
    from tvmdeploy.frontend.generative.quantizing import quantize_generative

    notify(Step(f"Quantizing to {quantize}"))
    return quantize_generative(model, quantize)


def import_source(source: Source, precision: Precision, cpu: Machine) -> Model:
    if isinstance(source, ModelSource):
        return Model.of(import_model(source))
    decoder = import_model(source.decoder)
    encoder = import_model(source.encoder) if source.encoder else None
    dtypes = cache_dtypes(decoder, encoder, source.caches, precision) if cpu.converts_half else {}
    graphs = stateful_methods(decoder, encoder, source.caches, source.generation.context, dtypes)
    return Model(graphs, source.generation, source.files)
