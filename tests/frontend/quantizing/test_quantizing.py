"""`--quantize`, and calibration data as people save it."""

import logging
import tempfile
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest

import tvmdeploy
from tests.quantizable import cnn, manifest_of, products_of, stored_floats
from tests.reference import Net
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.frontend.quantizing.samples import Samples
from tvmdeploy.frontend.source import open_model
from tvmdeploy.package import TensorSpec

IMAGE = TensorSpec("x", "float32", (1, 3, 4, 5))
ROWS = np.arange(1, 361, dtype="float32").reshape(6, 3, 4, 5)


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def run_quantized(net, y, **calibration):
    (got,) = net.run(y, quantize="int8", calibration=calibration)
    return relative_error(got, net.expected(y)[0])


@pytest.mark.parametrize("opset", [9, pytest.param(21, marks=pytest.mark.slow)])
def test_a_cnn_stays_in_8_bits(opset):
    net, y = cnn(opset, norms=True)
    assert 0 < run_quantized(net, y, input0=net.random(16, 3, 16, 16)) < 0.03
    assert set(products_of(net.manifest)) == {"int_conv", "int_depthwise", "int_gemm"}
    assert stored_floats(net.manifest) == []


def test_gates_upsampling_and_shared_weights():
    net = Net()
    op, shared = net.op, net.weight(net.random(16, 16, 1, 1) / 4)
    x = op("Conv", net.input(1, 16, 8, 8), shared)
    x = op("Add", op("Mul", x, net.random(16, 1, 1)), net.random(1, 16, 1, 1))
    x = op("Mul", x, op("Sigmoid", x))
    x = op("Mul", x, op("HardSigmoid", op("Conv", op("GlobalAveragePool", x), shared)))
    x = op("Conv", op("Resize", x, "", [1.0, 1.0, 2.0, 2.0]), shared)
    y = op("ConvTranspose", x, net.random(16, 4, 2, 2), strides=[2, 2])
    assert run_quantized(net, y, input0=net.random(32, 16, 8, 8)) < 0.06
    assert products_of(net.manifest)[:3] == ["int_conv"] * 3


def test_embeddings_and_channels_of_unequal_size(tmp_path):
    net = Net()
    op, gains = net.op, np.float32([200, *[1] * 63])
    x = op("Gather", net.random(4000, 64), net.feed(net.rng.integers(4000, size=(1, 12))))
    x = op("LayerNormalization", x, gains)
    y = op("Add", *(op("MatMul", x, net.random(64, 64) / gains[:, None]) for _ in range(2)))
    model, calibration = net.save(tmp_path, y), {"input0": net.rng.integers(4000, size=(40, 12))}
    package = tvmdeploy.compile(model, tmp_path / "q.tar", quantize="int8", calibration=calibration)
    got = tvmdeploy.run(package, net.feeds).outputs[y]
    assert relative_error(got, net.expected(y)[0]) < 0.15
    assert products_of(manifest_of(package)) == ["int_gemm"] * 2
    assert package.path.stat().st_size < 0.33 * model.stat().st_size


def test_a_table_that_is_a_weight_too_and_names_that_are_taken():
    net = Net()
    table = net.weight(net.random(128, 32))
    net.feeds[f"{table}_scale"] = net.random(32)
    x = net.op("Add", net.op("Gather", table, net.feed([5, 9])), f"{table}_scale")
    y = net.op("Gemm", x, table, transB=1)
    assert run_quantized(net, y, **net.feeds) < 0.03
    assert products_of(net.manifest) == ["int_gemm"]


def test_it_keeps_names_repeats_itself_and_leaves_nothing(tmp_path, monkeypatch, caplog, capfd):
    net, y = cnn(norms=True)
    path, scratch = tmp_path / "net.onnx", tmp_path / "tmp"
    onnx.save(net.model(y), path, save_as_external_data=True, size_threshold=0)
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    caplog.set_level(logging.INFO)
    options = {"quantize": "int8", "calibration": {"input0": net.random(3, 3, 16, 16)}}
    first, second = (open_model(path, **options) for _ in range(2))
    assert first.proto == second.proto
    assert first.unquantized.proto == open_model(path).proto
    assert len(list(first.samples)) == len(list(first.samples)) == 3
    kept = [node for node in first.proto.graph.node if "Linear" not in node.op_type]
    own = [node for node in net.nodes if node.op_type != "BatchNormalization"]
    assert sorted(node.name for node in kept) == sorted(node.name for node in own)
    assert {node.output[0] for node in kept} <= {node.output[0] for node in net.nodes}
    assert (caplog.text, *capfd.readouterr(), list(scratch.iterdir())) == ("", "", "", [])


def test_the_command_with_frozen_inputs_and_inner_outputs(cli):
    net = Net()
    inner = net.op("Conv", net.input(1, 4, 6, 6), net.input(4, 4, 1, 1))
    y = net.op("Conv", inner, net.random(4, 4, 3, 3))
    model = net.save(".", y)
    np.savez("weights.npz", input1=net.feeds["input1"])
    np.savez_compressed("data.npz", input0=net.random(40, 4, 6, 6), input1=net.feeds["input1"])
    flags = ["--input-values", "weights.npz", "--outputs", inner, y]
    outcome = cli("compile", model, *flags, "--quantize", "int8", "--calibration", "data.npz")
    assert (outcome.status, "WARNING" in outcome.stderr) == (0, False), outcome.stderr
    outputs = tvmdeploy.run("module.tar", {"input0": net.feeds["input0"]}).outputs
    for name, wanted in zip((inner, y), net.expected(inner, y), strict=True):
        assert 0 < relative_error(outputs[name], wanted) < 0.04
    cli("compile", model, "--quantize", "int8").assert_refused(2, "Add --calibration")
    cli("compile", model, "--calibration", "data.npz").assert_refused(2, "Add --quantize")


def test_a_tensor_without_a_range_stays_float(caplog):
    net = Net()
    x = net.feed(np.abs(net.random(1, 4, 5, 5)) / 50)
    positive = net.op("Relu", net.op("Conv", x, np.abs(net.random(4, 4, 1, 1))))
    y = net.op("Conv", positive, net.random(4, 4, 1, 1))
    samples = -np.abs(net.random(4, 4, 5, 5)) / 10
    samples[:, 0, 0, 0], samples[:, 1:, 0, 0] = 0.1, -0.3
    assert run_quantized(net, y, input0=samples) < 0.05
    assert f"{positive!r} is zero for all calibration samples" in caplog.text


def test_models_that_cannot_be_quantized(tmp_path):
    def refused(net, y, phrase, error=InputError, **options):
        with pytest.raises(error, match=phrase):
            open_model(
                net.save(tmp_path, y), **{"quantize": "int8", "calibration": net.feeds} | options
            )

    net = Net()
    x = net.input(2, 4)
    refused(net, net.op("Relu", x), "nothing to quantize")
    y = net.op("MatMul", x, net.random(4, 4))
    refused(net, y, "all zeros", calibration={x: np.zeros((6, 4))})
    refused(net, y, "Use --quantize int8", UsageError, quantize="int2")
    refused(net, y, "Leave out --calibration", UsageError, quantize="int4")
    refused(net, y, "Pass a dict", UsageError, calibration=np.ones((2, 4)))
    refused(net, net.op("QuantizeLinear", y, 0.1), "already quantized")
    net = Net()
    y = net.op("MatMul", net.op("Gather", net.random(4, 4), net.feed([1])), net.random(4, 4))
    refused(net, y, "on calibration sample 1", calibration={"input0": [[1], [7]]})


def test_ways_of_saving_samples(tmp_path, caplog):
    (folder := tmp_path / "folder").mkdir()
    for number, row in enumerate(ROWS):
        np.savez(folder / f"{number}.npz", x=row if number % 2 else row[None])
    (folder / "._0.npz").write_text("macOS")
    np.save(tmp_path / "bare.npy", ROWS)
    np.savez(tmp_path / "unnamed.npz", *ROWS[:, None])
    np.savez(tmp_path / "list.npz", x=list(ROWS[:, None]))
    np.savez(tmp_path / "fortran.npz", x=np.asfortranarray(ROWS))
    np.savez_compressed(tmp_path / "batches.npz", x=ROWS.reshape(3, 2, 3, 4, 5).astype(">f8"))
    in_memory = [{"x": ROWS.tolist()}, [{"x": row} for row in ROWS]]
    for data in (*tmp_path.iterdir(), *in_memory):
        arrays = [sample["x"] for sample in Samples(data, [IMAGE])]
        np.testing.assert_array_equal(np.concatenate(arrays), ROWS, str(data), strict=True)
    assert not caplog.text
    Samples({"x": ROWS.astype("uint8"), "labels": np.array(["cat"])}, [IMAGE])
    assert "'labels' is not an input" in caplog.text
    assert "scale the samples" in caplog.text


def test_short_batches_and_shared_values():
    specs = [TensorSpec("x", "float32", (4, 3, 4, 5)), TensorSpec("rate", "int64", ())]
    first, second = Samples({"x": ROWS, "rate": 8000}, specs)
    np.testing.assert_array_equal(second["x"], ROWS[[4, 5, 4, 5]])
    assert first["rate"] == second["rate"] == 8000
    with pytest.raises(InputError, match="2 for 'x', 3 for 'rate'"):
        Samples({"x": ROWS, "rate": [1, 2, 3]}, specs)


def test_a_file_is_read_one_sample_at_a_time(tmp_path):
    np.savez_compressed(tmp_path / "many.npz", x=np.ones((200, 25_000), "float32"))
    tracemalloc.start()
    count = sum(1 for _ in Samples(tmp_path / "many.npz", [TensorSpec("x", "float32", (25_000,))]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 200
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"images": ROWS}, "no samples for the input 'x'; it has 'images'"),
        ({}, "it has no arrays"),
        ({"x": ROWS[:0]}, "has no samples"),
        ({"x": ROWS.transpose(0, 2, 3, 1)}, r"another order. Stack the samples as \[N, 3, 4, 5\]"),
        ({"x": ROWS.reshape(6, -1)}, r"has shape \[6, 60\]"),
        ({"x": np.where(ROWS == 200, np.nan, ROWS)}, "sample 3 of .* has NaN in 'x'"),
        ({"x": np.where(ROWS == 1, -np.inf, ROWS)}, "sample 0 of .* has infinity"),
        ({"x": ROWS.astype(float) * 1e300}, "float32 cannot hold"),
        ({"x": np.array([ROWS[0], ROWS[1, :2]], object)}, "dtype object"),
    ],
)
def test_bad_samples(tmp_path, arrays, phrase):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=phrase):
        list(Samples(tmp_path / "data.npz", [IMAGE]))


def test_bad_files(tmp_path):
    with pytest.raises(InputError, match="has no npz files"):
        Samples(tmp_path, [IMAGE])
    with pytest.raises(InputError, match="cannot read"):
        Samples(tmp_path / "absent.npz", [IMAGE])
    np.savez(tmp_path / "cut.npz", x=ROWS)
    np.save(tmp_path / "cut.npy", ROWS)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:700])
        with pytest.raises(InputError, match="truncated"):
            list(Samples(path, [IMAGE]))


def test_compression_that_numpy_does_not_write_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    with zipfile.ZipFile(tmp_path / "data.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    with pytest.raises(InputError, match="compressed in a way that numpy does not write"):
        Samples(tmp_path / "data.npz", [IMAGE])
