"""`--quantize int4`, and block weights for generative models."""

import numpy as np
import pytest
from onnx import TensorProto

import tvmdeploy
from tests import generative_models
from tests.reference import Net
from tvmdeploy.errors import InputError
from tvmdeploy.frontend.generative import quantizing
from tvmdeploy.frontend.generative.loss import measure_loss
from tvmdeploy.frontend.generative.opening import open_generative
from tvmdeploy.frontend.generative.quantizing import quantize_generative
from tvmdeploy.frontend.onnx_session import OnnxSession
from tvmdeploy.frontend.quantizing import block_rounding
from tvmdeploy.frontend.quantizing.block_rounding import BLOCK, plan_feedback, round_blocks
from tvmdeploy.frontend.source import open_model


def restored(blocks, inputs):
    codes = blocks.codes
    if blocks.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*blocks.scales.shape, BLOCK)
    weights = (codes - np.float32(1 << blocks.bits - 1)) * blocks.scales[..., None]
    return weights.reshape(len(weights), -1).T[:inputs]


def error(actual, exact):
    actual, exact = np.float64(actual), np.float64(exact)
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def operators(source):
    return [node.op_type for node in source.proto.graph.node]


@pytest.mark.parametrize("size", [1e-9, 0.02, 1e7])
@pytest.mark.parametrize(("bits", "limit"), [(4, 0.085), (8, 0.006)])
def test_weights_of_any_size_are_rounded_closely(size, bits, limit):
    weights = Net().random(70, 50) * np.float32(size)
    weights[:, 3] = 0
    blocks = round_blocks(weights, bits)
    assert error(restored(blocks, 70), weights) < limit
    assert not restored(blocks, 70)[:, 3].any()
    if size == 0.02:
        np.testing.assert_array_equal(blocks.scales.astype(np.float16), blocks.scales)


@pytest.mark.parametrize("band", [4096, 50])
def test_feedback_lowers_the_error_on_other_rows(band, monkeypatch):
    monkeypatch.setattr(block_rounding, "_WIDEST_BAND", band)
    monkeypatch.setattr(block_rounding, "_MOST_OUTPUTS", 16)
    net = Net()
    rows = net.random(600, 8) @ net.random(8, 90) + net.random(600, 90) / 2
    rows[:, 5], rows[:, 7] = 0, rows[:, 7] * 10
    weights, unseen = net.random(90, 40), rows[500:]
    plain, fitted = (
        error(unseen @ restored(round_blocks(weights, 4, bands), 90), unseen @ weights)
        for bands in (None, plan_feedback(rows[:500]))
    )
    assert fitted < 0.7 * plain


@pytest.mark.parametrize("rows", [np.zeros((0, 32)), np.zeros((4, 32)), np.full((4, 32), np.nan)])
def test_rows_that_tell_nothing_are_not_used(rows):
    assert plan_feedback(rows) is None


def test_every_form_of_product_and_table(tmp_path):
    net = Net()
    x, ids, table = net.input(3, 40), net.feed([[5, -1]]), net.random(50, 64)
    halves = net.weight(net.random(20, 40).astype(np.float16))
    outputs = [
        net.op("MatMul", net.op("Gather", table, ids), table.T.copy()),
        net.op("Gather", net.random(20, 44), ids),
        net.op("MatMul", net.input(40), net.random(40, 16)),
        net.op("Gemm", x, net.random(24, 40), net.random(3, 1), transB=1, alpha=2.0, beta=3.0),
        net.op("Gemm", net.input(40, 2), net.random(40, 24), transA=1),
        net.op("MatMul", x, net.op("Transpose", net.op("Cast", halves, to=TensorProto.FLOAT))),
        net.op("MatMul", net.input(2, 40, dtype="float16"), net.op("Transpose", halves)),
    ]
    source = open_model(net.save(tmp_path, *outputs), quantize="int4")
    assert not {"MatMul", "Gemm", "Gather"} & {*operators(source)}
    stored = [tuple(each.dims) for each in source.proto.graph.initializer]
    assert stored.count((50, 2, 16)) == stored.count((20, 2, 16)) == 1
    results = OnnxSession(source).run(net.feeds).values()
    for actual, exact in zip(results, net.expected(*outputs), strict=True):
        assert (actual.shape, actual.dtype) == (exact.shape, exact.dtype)
        assert error(actual, exact) < 0.13


def test_spectrograms_positions_and_narrow_products_stay_float(tmp_path):
    net = Net()
    x = net.input(4, 64)
    powers = net.op("Pow", net.op("MatMul", x, net.random(64, 32)), 2.0)
    mel = net.op("Log", net.op("MatMul", powers, np.abs(net.random(32, 32))))
    positions = net.op("Range", 0, net.op("Gather", net.op("Shape", x), 0), 1)
    hidden = net.op("Add", mel, net.op("Gather", net.random(16, 32), positions))
    y = net.op("MatMul", net.op("MatMul", hidden, net.random(32, 32)), net.random(32, 2))
    found = operators(open_model(net.save(tmp_path, y), quantize="int4"))
    assert [found.count(op) for op in ("MatMulNBits", "MatMul", "Gather")] == [1, 3, 2]


def test_models_that_cannot_have_block_weights(tmp_path):
    net = Net()
    x = net.input(1, 32)
    for y, phrase in (
        (net.op("Relu", x), "nothing to quantize in blocks"),
        (net.op("MatMul", x, np.full((32, 16), np.nan, np.float32)), "holds NaN or infinity"),
    ):
        with pytest.raises(InputError, match=phrase):
            open_model(net.save(tmp_path, y), quantize="int4")
    with pytest.raises(InputError, match="already quantized"):
        quantize_generative(opened(generative_models.genai_decoder, tmp_path / "genai"), "int4")


def test_an_ordinary_model_is_compiled_and_verified(cli, tmp_path):
    net = Net()
    y = net.op("Gemm", net.input(3, 64), net.random(64, 48), net.random(48))
    model, package = net.save(tmp_path, y), tmp_path / "blocks.tar"
    result = cli("compile", model, "--quantize", "int4", "-o", package)
    assert "Against float32, on seeded inputs: SQNR" in result.stdout + result.stderr
    (case, *_) = tvmdeploy.verify(model, package).cases
    assert case.passed
    assert 18 < case.loss[0].sqnr_db < 25


def opened(write, folder):
    folder.mkdir()
    return open_generative(write(folder), context=48, accept_conversion=False)


@pytest.mark.parametrize("kind", ["optimum_decoder", "t5", "whisper"])
def test_a_generative_model(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "_CALIBRATION_TOKENS", 128)
    model = opened(getattr(generative_models, kind), tmp_path / kind)
    coarse, again, fine = (quantize_generative(model, each) for each in ("int4", "int4", "int8"))
    assert coarse.unquantized is model
    assert "GatherBlockQuantized" in operators(coarse.decoder)
    assert not coarse.encoder or "MatMulNBits" in operators(coarse.encoder)
    assert coarse.decoder.proto == again.decoder.proto
    assert coarse.decoder.quantization() == again.decoder.quantization() != {}
    coarse_loss, fine_loss = measure_loss(coarse, 60), measure_loss(fine, 60)
    assert 0 < 10 * fine_loss.kl_divergence < coarse_loss.kl_divergence < 0.2
    assert fine_loss.top_1 > coarse_loss.top_1
    assert fine_loss.perplexity_ratio == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_verify_makes_the_same_weights_or_says_that_it_cannot(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    generative_models.optimum_decoder(folder)
    package = tvmdeploy.compile(folder, tmp_path / "chat.tar", quantize="int4", context=48)
    assert tvmdeploy.verify(folder, package).passed
    monkeypatch.setattr(quantizing, "CALIBRATION_SEED", 5)
    with pytest.raises(InputError, match="another kind of CPU"):
        tvmdeploy.verify(folder, package)
