"""A cache is float16 only in a model that is rounded anyway, and only if it cannot overflow."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests import generative_models as models
from tvmdeploy.api.importing import import_source
from tvmdeploy.backends.cpu.machine import Machine
from tvmdeploy.compiler.pipeline import PassOptions, optimize_graph, plan_variant
from tvmdeploy.compiler.precision import Precision
from tvmdeploy.frontend.generative.opening import open_generative

AVX2 = Machine.of("x86_64", frozenset({"avx", "avx2", "f16c", "ssse3"}))
MIXED = Precision(mixed_precision=True)


def decoder_of(folder, precision, machine=AVX2):
    model = open_generative(folder, context=40, accept_conversion=False)
    return import_source(model, precision, machine).graphs["decode"]


def narrow_state(*arguments):
    graph = decoder_of(*arguments)
    return [graph.inputs[name].dtype == "float16" for name in graph.state]


def test_block_weights_bring_float16_where_the_cpu_converts_it(tmp_path):
    folder = models.genai_decoder(tmp_path)
    assert all(narrow_state(folder, Precision()))
    assert not any(narrow_state(folder, Precision(), Machine.of("x86_64", frozenset())))


@pytest.mark.parametrize("write", [models.optimum_decoder, models.t5])
def test_a_float_model_has_to_ask(write, tmp_path):
    folder = write(tmp_path)
    assert not any(narrow_state(folder, Precision()))
    assert all(narrow_state(folder, MIXED))


@pytest.mark.parametrize(
    ("weight", "factor", "expected"),
    [
        ("1.k", 1e4, [True, True, False, True]),
        ("0.norm", 1e4, [False, False, True, True]),
        ("0.v", 1e-5, [True, False, True, True]),
        ("0.v", np.nan, [True, False, True, True]),
    ],
)
def test_only_the_blocks_that_might_not_fit_stay_float32(weight, factor, expected, tmp_path):
    path = models.optimum_decoder(tmp_path) / "model.onnx"
    model = onnx.load(path)
    (tensor,) = (each for each in model.graph.initializer if each.name == weight)
    scaled = numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(numpy_helper.from_array(scaled, weight))
    onnx.save(model, path)
    assert narrow_state(tmp_path, MIXED) == expected


@pytest.mark.parametrize(
    "write", [models.genai_decoder, models.optimum_decoder, models.t5, models.whisper]
)
def test_norms_are_one_step_and_only_attention_reads_the_state(write, tmp_path):
    graph, options = decoder_of(write(tmp_path), MIXED), PassOptions(AVX2)
    optimize_graph(graph, options)
    module = plan_variant(graph, options)
    assert sum(call.label == "layer_norm" for call in module.calls) > 2 * models.LAYERS
    state = set(module.program.state.values())
    readers = {call.label for call in module.calls if state & {each.block for each in call.reads}}
    assert readers == {"grouped_attention"}
