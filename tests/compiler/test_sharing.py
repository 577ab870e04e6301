"""One stored copy of each weight, from which variants derive their own packings at load."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import tvmdeploy
from tests.frontend.converters.test_open_layers import quantized_lstm
from tests.open_sizes import OpenNet
from tests.reference import Net
from tvmdeploy.backends.cpu.backend import CpuBackend
from tvmdeploy.backends.cpu.strassen_packing import StrassenSums
from tvmdeploy.backends.packing import Combined, Layout, Packed, Part
from tvmdeploy.compiler.build import machine_of, package_target
from tvmdeploy.compiler.codegen import build_library
from tvmdeploy.compiler.packaging import Code, write_calls
from tvmdeploy.compiler.planning.sharing import share_weights
from tvmdeploy.compiler.steps import Call, Head, Program
from tvmdeploy.compiler.views import Block
from tvmdeploy.inspection.package import describe_package
from tvmdeploy.toolchain.runner import host_cpu_features
from tvmdeploy.toolchain.target import host_target

needs_avx2 = pytest.mark.skipif("avx2" not in host_cpu_features()[1], reason="needs AVX2")


def loaded(packeds, folder):
    """What a package that reads these weights finds in each, and the calls that read them."""
    target, calls, heads = host_target(), [], []
    for packed in packeds:
        weight = Block.to_hold(packed)
        result = Block("uint8", (packed.size * weight.item_bytes,))
        calls.append(Call.copy(weight, result, ("copy",)))
        heads.append(Head(f"y{len(heads)}", result, result.shape))
    share_weights([(calls, CpuBackend(machine_of(target)))])
    derivations = [each for call in calls for each in call.derivations]
    code = Code(package_target(target), *build_library(derivations, target, None))
    package = write_calls(Program({}, heads, []), calls, code, folder / "weights.tar")
    outputs = tvmdeploy.run(package, {}, threads=3).outputs
    pairs = zip(heads, packeds, strict=True)
    return [outputs[head.name].view(packed.dtype) for head, packed in pairs], calls


def random_matrices(rng, shape, dtype):
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    return rng.standard_normal(shape).astype(dtype)


def random_layout(rng, shape, run, dtype):
    lanes = int(rng.choice([4, 8, 16]))
    group = int(rng.choice([2, 4, 8])) if dtype == "int8" else 1
    order = tuple(rng.permutation(lanes * group).tolist()) if rng.random() < 0.2 else ()
    width = lanes * int(rng.integers(1, 6))
    return Layout(shape, width, lanes, group, run, order, by_runs=bool(rng.random() < 0.2))


def test_a_layout_puts_each_element_where_it_says():
    matrices = np.arange(1, 19).reshape(1, 6, 3)
    packed = Layout((1, 6, 3), width=2, lanes=2, group=2, run=3).pack(matrices)
    first = [1, 4, 2, 5, 7, 0, 8, 0, 10, 13, 11, 14, 16, 0, 17, 0]
    assert packed.tolist() == [*first, 3, 6, 0, 0, 9, 0, 0, 0, 12, 15, 0, 0, 18, 0, 0, 0]


def test_any_layout_is_derived_from_any_other(tmp_path):
    rng, packeds = np.random.default_rng(0), []
    for dtype in ["int8", "int8", "float32", "float16"] * 3:
        run = int(rng.choice([3, 12, 70, 150]))
        shape = (int(rng.integers(1, 3)), run * int(rng.integers(1, 4)), int(rng.integers(90, 200)))
        matrices = random_matrices(rng, shape, dtype)
        stored, wanted = (random_layout(rng, shape, run, dtype) for _ in range(2))
        packeds += [Packed.of(matrices, stored), Packed.of(matrices.copy(), wanted)]
    results, calls = loaded(packeds, tmp_path)
    for result, packed in zip(results, packeds, strict=True):
        assert result.tobytes() == np.asarray(packed).tobytes(), packed.parts[0].packing
    assert not any(call.derivations for call in calls[::2])
    assert sum(bool(call.derivations) for call in calls[1::2]) >= 9


def test_combinations_and_fused_weights_are_derived(tmp_path):
    rng, packeds = np.random.default_rng(1), []
    factors = tuple(map(tuple, rng.integers(-2, 3, (7, 3)).tolist()))
    types = [("float32",) * 2, ("float16",) * 2, ("bfloat16",) * 2, ("int8", "int16")]
    for (source, target), by_runs in zip(types * 2, [False] * 4 + [True] * 4, strict=True):
        run, group = int(rng.integers(9, 90)), 2 if source == "int8" else 1
        shape = (int(rng.integers(1, 3)), 3 * run, int(rng.integers(40, 90)))
        matrices = random_matrices(rng, shape, source)
        panels = Layout(shape, 12, 4, group, run, by_runs=by_runs)
        packeds.append(Packed.of(matrices, Combined(panels, factors, target)))
        if rng.random() < 0.5:
            packeds.append(Packed.of(matrices, Layout(shape, 16, 4, 2 * group, run)))
    dense, other = (random_matrices(rng, (1, 70, 104), "float32") for _ in range(2))
    dense[0, 5], dense[0, :, 9] = 0, dense[0, :, 9] * 1e4
    plain = Layout((1, 70, 104), 16, 4)
    packeds += [
        Packed((Part(other, plain), Part(dense, plain))),
        Packed.of(dense, StrassenSums(Layout((1, 70, 104), 24, 4))),
        Packed.of(dense, plain),
        Packed((Part(dense, plain), Part(other, Layout((1, 70, 104), 12, 4)))),
    ]
    results, calls = loaded(packeds, tmp_path)
    for result, packed in zip(results, packeds, strict=True):
        wanted = np.asarray(packed).astype(np.float64)
        ulp = ml_dtypes.finfo(packed.dtype).eps if "float" in packed.dtype else 0
        np.testing.assert_allclose(result.astype(np.float64), wanted, float(ulp), 2e-6)
    assert [bool(call.derivations) for call in calls[-4:]] == [False, True, False, True]
    for call, packed in zip(calls, packeds, strict=True):
        assert call.derivations or not isinstance(packed.parts[0].packing, Combined)


def stored_share(package, net):
    """The size of mod.params, against that of the model's weights."""
    return package.members["mod.params"].size / sum(len(each.raw_data) for each in net.weights)


def assert_variants_right(net, outputs, package, **options):
    for variant in ("cpu-avx2", "cpu"):
        results = tvmdeploy.run(package, net.feeds, variant=variant, threads=2, **options).outputs
        net.assert_right(outputs, [results[name] for name in outputs], 1e-4)


def convolution(net, x, channels=32):
    return net.op("Conv", x, net.random(48, channels, 3, 3) / 16, pads=[1] * 4)


@needs_avx2
def test_a_preset_stores_plain_weights_and_one_device_expanded_ones(tmp_path):
    net = Net()
    outputs = [convolution(net, net.input(1, 32, 24, 24))]
    model, key = net.save(tmp_path, *outputs), tmp_path / "key"
    key.write_text("5a" * 32)
    package = tvmdeploy.compile(
        model, tmp_path / "a.sealed", target="linux-x86-64", verify=False, key_file=key
    )
    assert stored_share(package, net) < 1.1
    assert all(plan.derived_weight_bytes for plan in describe_package(package).plans)
    assert_variants_right(net, outputs, package, key_file=key)
    last = package.methods[0].variants[-1].plan.steps[-1].info
    assert last.sources == ("Conv0",) and last.holds
    assert "like" in package.graph["metadata"]["plans"][-1]["kernels"][-1]
    own = tvmdeploy.compile(model, tmp_path / "own.tar", verify=False)
    assert stored_share(own, net) > 1.7
    assert own.methods[0].variants[0].requires.runner_features == ()


@pytest.mark.slow
@needs_avx2
def test_recurrent_layers_and_bodies_of_open_size_share_their_weights():
    net = OpenNet()
    x = net.input("t", "n", 40)
    weight = net.weight(net.random(40, 300))
    sides = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op, [x], [f"{side}0"]),
             helper.make_node("MatMul", [f"{side}0", weight], [side])],
            side, [], [onnx.ValueInfoProto(name=side)],
        )
        for side, op in (("then", "Relu"), ("else", "Abs"))
    }  # fmt: skip
    outputs = [
        net.op("If", net.input(dtype="bool", make=lambda _, sizes: sizes["n"] > 1), **sides),
        net.op("LSTM", x, net.random(1, 384, 40) / 8, net.random(1, 384, 96) / 8, hidden_size=96),
        net.op("GRU", x, net.random(1, 282, 40) / 8, net.random(1, 282, 94) / 8, hidden_size=94),
        *quantized_lstm(net, "int8", True, 126, "forward"),
    ]
    with net.compiled(*outputs, target="linux-x86-64") as package:
        assert stored_share(package, net) < 1.1
        for n in (1, 3):
            net.resize(n=n, t=4)
            assert_variants_right(net, outputs, package)


@pytest.mark.slow
@needs_avx2
def test_an_opencl_variant_derives_its_weights_from_those_of_the_fallback(tmp_path):
    net = Net()
    image = convolution(net, net.input(1, 64, 40, 40), 64)
    outputs = [net.op("Conv", image, net.random(200, 48, 1, 1))]
    package = tvmdeploy.compile(
        net.save(tmp_path, *outputs),
        tmp_path / "both.tar",
        target="opencl, linux-x86-64",
        cpu_fallback=True,
        verify=False,
    )
    assert stored_share(package, net) < 1.1
    assert describe_package(package).plans[0].derived_weight_bytes
    results = tvmdeploy.run(package, net.feeds, variant="opencl", pre_compiled=False).outputs
    net.assert_right(outputs, [results[name] for name in outputs], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["linux-arm64", "linux-armv7"])
def test_half_weights_are_stored_once_on_arm(tmp_path, target):
    net = Net()
    image = convolution(net, net.input(1, 64, 24, 24), 64)
    model = net.save(tmp_path, net.op("Conv", image, net.random(200, 48, 1, 1)))
    package = tvmdeploy.compile(model, tmp_path / "n.tar", target=target, mixed_precision=True)
    assert stored_share(package, net) < 0.55
    # Only float32 arithmetic uses Winograd's weights. The float16 kernels read the stored ones.
    plans = describe_package(package).plans
    assert [plan.variant for plan in plans if plan.derived_weight_bytes] == ["cpu"]
    assert set(package.manifest.checks.values()) == {"emulated"}
