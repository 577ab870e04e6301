import numpy as np
import onnx
import pytest

import tvmdeploy
from tests import tiny_models
from tests.reference import Net
from tests.verification import samples
from tvmdeploy.api.checking.levels import check_compiled
from tvmdeploy.devices import Job, connect
from tvmdeploy.frontend.source import open_model
from tvmdeploy.verification import references
from tvmdeploy.verification.model import ReferenceModel
from tvmdeploy.verification.seeding import Seeder


def check(model, package):
    return check_compiled(open_model(model), tvmdeploy.Package(package))


def test_it_passes_while_another_job_has_the_device(cnn):
    with connect("local") as link, Job(link):
        result = check(*cnn)
    assert result.checked and result.summary.startswith("Checked against ONNX Runtime")


def test_a_wrong_package_names_the_kernel_and_the_way_out(cnn, tmp_path):
    package, kernel = samples.with_damaged_weight(cnn[1], "Conv9", tmp_path / "bad.tar")
    with pytest.raises(tvmdeploy.CheckError, match=f"diverges is {kernel} .*--no-verify"):
        check(cnn[0], package)


def test_a_package_for_another_cpu_is_not_run(cnn, tmp_path):
    def need_more(metadata):
        metadata["target"]["cpu_features"].append("future")

    result = check(cnn[0], tiny_models.unpack(cnn[1], tmp_path / "other", need_more))
    assert not result.checked and "lacks future" in result.summary


def test_onnx_reference_overrules_a_faulty_onnx_runtime(cnn, monkeypatch, caplog):
    load = references._LOADERS[references.ONNX_RUNTIME]

    def load_faulty(model):
        run = load(model)
        return lambda feeds: [each + 1 for each in run(feeds)]

    monkeypatch.setitem(references._LOADERS, references.ONNX_RUNTIME, load_faulty)
    assert "onnx.reference" in check(*cnn).summary
    assert "does not match ONNX Runtime" in caplog.text


def test_it_falls_back_and_then_warns_as_the_references_refuse(cnn, monkeypatch, caplog):
    def refuse(model):
        raise RuntimeError("no such kernel")

    monkeypatch.setitem(references._LOADERS, references.ONNX_RUNTIME, refuse)
    assert "onnx.reference" in check(*cnn).summary
    assert tvmdeploy.verify(*cnn).reference == "onnx.reference"
    monkeypatch.setitem(references._LOADERS, references.ONNX_REFERENCE, refuse)
    assert not check(*cnn).checked and "were not checked" in caplog.text
    with pytest.raises(tvmdeploy.InputError, match="ONNX Runtime cannot run the model: no such"):
        tvmdeploy.verify(*cnn)


def test_half_precision_has_its_own_tolerance(tmp_path):
    net = Net()
    x = net.input(8, 32, dtype="float16")
    for _ in range(6):
        weight = net.random(32, 32, dtype="float16") / np.float16(4)
        x = net.op("Add", x, net.op("Tanh", net.op("MatMul", x, weight)))
    model = net.save(tmp_path, x)
    package = tvmdeploy.compile(model, tmp_path / "n.tar")
    result = tvmdeploy.verify(model, package)
    assert result.passed and result.precision == "float16"
    changed = samples.with_changed_weight(net.model(x), "MatMul6")
    model.write_bytes(changed.SerializeToString())
    with pytest.raises(tvmdeploy.CheckError, match="MatMul6"):
        check(model, package)


def test_seeded_inputs_are_varied_and_valid(tmp_path):
    net = Net()
    tokens, mask = net.input(1, 64, dtype="int64"), "attention_mask"
    net.feeds[tokens] %= 5
    net.feeds[mask] = np.ones((1, 64), np.int64)
    rows = net.op("Gather", net.random(5, 4), net.op("Reshape", tokens, [-1]))
    model = net.save(tmp_path, rows, net.op("Neg", mask), net.op("Log", net.input(9)))
    package = tvmdeploy.compile(model, tmp_path / "n.tar")
    paired = ReferenceModel(open_model(model), package)
    seeded = Seeder(references.Reference(references.ONNX_RUNTIME, paired)).complete({}, {})
    inputs, outputs = seeded.inputs, seeded.outputs
    assert set(inputs[tokens].flat) == set(range(5)) and inputs[mask].sum() == 48
    assert all(np.isfinite(each).all() for each in outputs.values())


@pytest.mark.parametrize("kind", ["NaN", "range"])
def test_seeded_inputs_avoid_what_onnx_leaves_undefined(tmp_path, kind):
    net = Net()
    if kind == "NaN":
        y = net.op("QuantizeLinear", net.op("Sqrt", net.input(67)), 0.01, np.uint8(3))
    else:
        y = net.op("Cast", net.op("Mul", net.input(67), 255.0), to=onnx.TensorProto.UINT32)
    model = net.save(tmp_path, y)
    case = tvmdeploy.verify(model, tvmdeploy.compile(model, tmp_path / "n.tar")).cases[0]
    assert case.passed and case.inputs["input0"].min() > 0 and len(case.outputs) == 1


def test_a_kernel_is_named_when_none_writes_a_whole_tensor(tmp_path):
    def save(shift):
        net = Net()
        return net.save(tmp_path, net.op("NonZero", net.op("Max", net.input(9), shift)))

    package = tvmdeploy.compile(save(0.0), tmp_path / "n.tar")
    with pytest.raises(tvmdeploy.CheckError, match="first kernel that diverges is"):
        check(save(1.0), package)


def test_a_scan_may_pass_its_input_through(tmp_path):
    net = Net()
    body = onnx.parser.parse_graph(
        "body (float[2] s, float[2] x) => (float[2] t, float[2] x) { t = Add(s, x) }"
    )
    inputs = net.input(2), net.input(2, 3)
    results = net.op("Scan", *inputs, body=body, num_scan_inputs=1, scan_input_axes=[1], outputs=2)
    model = net.save(tmp_path, *results)
    package = tvmdeploy.compile(model, tmp_path / "n.tar")
    assert check(model, package).summary == "Checked against ONNX Runtime: largest error 0."


def test_a_quantized_model_passes_though_its_roundings_flip(tmp_path):
    net = Net()
    x, step, zero = net.input(32, 512), np.float32(1 / 64), np.int8(0)
    for _ in range(4):
        x = net.op("DequantizeLinear", net.op("QuantizeLinear", x, step, zero), step, zero)
        # Whole weights and a scale of one in twenty put many results next to a half step.
        # The reference adds 512 of them up in another order.
        x = net.op("MatMul", x, np.sign(net.random(512, 512)) * np.float32(0.05))
    model = net.save(tmp_path, x)
    package = tvmdeploy.compile(model, tmp_path / "n.tar")
    assert check(model, package).summary.endswith("ONNX Runtime, kernel by kernel.")
    model.write_bytes(samples.with_changed_weight(net.model(x), "MatMul5").SerializeToString())
    with pytest.raises(tvmdeploy.CheckError, match="MatMul5"):
        check(model, package)


@pytest.mark.slow
def test_both_plans_are_checked(cnn, tmp_path):
    options = {"target": "opencl, llvm", "cpu_fallback": True}
    package = tvmdeploy.compile(cnn[0], tmp_path / "both.tar", **options)
    assert check(cnn[0], package).checked
    damaged, kernel = samples.with_damaged_weight(package, "Conv3", tmp_path / "bad.tar")
    with pytest.raises(tvmdeploy.CheckError, match=f"the opencl plan .* is {kernel} "):
        check(cnn[0], damaged)


def test_a_cast_that_overflows_for_ordinary_inputs_is_checked_on_small_ones(tmp_path):
    net = Net()
    y = net.op("Cast", net.op("Exp", net.op("Mul", net.input(99), 40.0)), to=3)
    model = net.save(tmp_path, y)
    assert check(model, tvmdeploy.compile(model, tmp_path / "n.tar", verify=False)).checked
