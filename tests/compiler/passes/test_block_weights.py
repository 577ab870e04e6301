import json

import numpy as np
import pytest

import tvmdeploy
from tests.block_weights import BlockNet


def test_projections_that_only_views_read_are_one_product():
    net = BlockNet()
    x = net.input("n", 64)
    parts = [
        net.product(x, net.matrix(64, columns, zeros="packed"), bias=bias)
        for columns, bias in ((40, net.random(40)), (8, None), (24, net.random(24)))
    ]
    heads = [net.op("Softmax", net.op("Reshape", each, [0, -1, 8])) for each in parts]
    assert net.check(*heads, sizes={"n": [1, 19]}).count("int_block_gemm") == 1


def test_many_siblings_are_each_multiplied_once():
    net = BlockNet()
    x = net.input(1, 32)
    net.check(*(net.op("Transpose", net.product(x, net.matrix(32, 16))) for _ in range(11)))
    assert sum(kernel["flops"] for kernel in net.kernels) == 11 * 2 * 32 * 16


def test_a_gated_layer_rounds_its_input_once_and_is_only_its_products():
    net = BlockNet()
    x = net.input(5, 64)
    gate, up = (net.product(x, net.matrix(64, 48)) for _ in range(2))
    y = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
    assert net.check(y) == ["round_blocks", "int_block_gemm", "int_block_gemm"]


def test_only_the_rows_that_are_read_are_multiplied():
    net = BlockNet()
    y = net.product(net.input(9, 64), net.matrix(64, 32))
    net.check(net.op("Gather", y, np.array(8)))
    assert sum(kernel["flops"] for kernel in net.kernels) == 2 * 64 * 32


def test_the_report_names_the_types(tmp_path):
    net = BlockNet()
    x = net.input(2, 64)
    outputs = net.product(x, net.matrix(64, 8)), net.product(x, net.matrix(64, 8, 8), 0)
    levels, scales = net.matrix(64, 8)[0]
    table = levels.reshape(8, -1), net.feed(np.int64([3])), scales
    outputs += (net.microsoft("GatherBlockQuantized", *table, block_size=32),)
    report = tmp_path / "report.json"
    tvmdeploy.compile(net.save(tmp_path, *outputs), tmp_path / "n.tar", dump_offloads=report)
    types = [(n["precision"], n["weights"]) for n in json.loads(report.read_text())["nodes"]]
    assert types == [("int8", "int4"), ("float32", "int8"), ("float32", "int4")]


@pytest.mark.slow
def test_opencl_multiplies_by_expanded_weights(tmp_path):
    net = BlockNet()
    y = net.product(net.input(3, 72), net.matrix(72, 20, zeros="packed"))
    model = net.save(tmp_path, y, net.product(net.input(72), net.matrix(72, 20, 8)))
    package = tvmdeploy.compile(model, tmp_path / "n.tar", target="opencl, llvm", verify=False)
    result = tvmdeploy.verify(model, package)
    assert result.passed and (result.device, result.precision) == ("opencl", "float32")


@pytest.mark.slow
def test_block_products_can_be_tuned(tmp_path):
    net, records = BlockNet(), tmp_path / "records.json"
    model = net.save(tmp_path, net.product(net.input(40, 256), net.matrix(256, 128)))
    result = tvmdeploy.tune(model, records, trials=4, threads=1)
    assert result.trials and not result.failed_trials
    assert tvmdeploy.compile(model, tmp_path / "n.tar", tuning_records=records)
