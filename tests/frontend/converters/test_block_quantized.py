import ml_dtypes
import numpy as np
import pytest

import tvmdeploy
from tests.block_weights import BlockNet, packed
from tests.reference import Net, assert_close


def params_bytes(net):
    return net.manifest["metadata"]["checksums"]["mod.params"]["bytes"]


def test_activations_are_rounded_as_onnx_runtime_rounds_them():
    net = BlockNet()
    x = net.feed(net.random(3, 200))
    outputs = [net.product(x, net.matrix(200, 24, 4, block, "packed")) for block in (32, 64)]
    for got, wanted in zip(net.run(*outputs), Net.expected(net, *outputs), strict=True):
        assert_close(got, wanted, 2e-4)  # without the rounding, they are 5e-3 apart


def test_a_table_that_is_tied_to_the_head_is_stored_once():
    net = BlockNet()
    (levels, scales), _ = matrix = net.matrix(256, 1000, short=True)
    ids = net.feed(np.int64([[0, 999, -1, 517, -1000]]))
    rows = net.microsoft(
        "GatherBlockQuantized", levels.reshape(1000, -1), ids, scales, block_size=32
    )
    net.check(rows, net.product(net.input(1, 256), matrix))
    assert params_bytes(net) < 1.03 * (levels.nbytes + scales.nbytes / 2)


def lookup(net, dtype, shape, axes, indices, bits=4, zeros=False, scale_dtype="float32"):
    blocks = [-(-n // 16) if axis == axes[1] else n for axis, n in enumerate(shape)]

    def stored(shape):
        levels = net.rng.integers(0, 1 << bits, shape)
        if dtype == "uint8":
            return packed(levels, bits)
        return (levels - 8 * (dtype == "int4")).astype(getattr(ml_dtypes, dtype))

    inputs = [stored(shape), indices, net.random(*blocks, dtype=scale_dtype)]
    inputs += [stored(blocks)] * zeros
    options = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 16, "bits": bits}
    return net.microsoft("GatherBlockQuantized", *inputs, **options)


def test_lookups_of_every_form():
    net = BlockNet()
    ids, few = net.feed(np.int64([[3, -2], [0, 18]])), net.feed(np.int32([1, -1, 0]))
    net.check(
        lookup(net, "uint8", (19, 48), (0, 1), ids, zeros=True),
        lookup(net, "uint8", (19, 3, 40), (0, 2), ids, bits=8, zeros=True),
        lookup(net, "uint8", (19, 32), (0, 1), np.int64([[4, -1]]), bits=8),
        lookup(net, "int4", (19, 21), (0, 1), ids),
        lookup(net, "int4", (3, 20, 19), (2, 1), few, zeros=True),
        lookup(net, "uint4", (19, 32), (0, 1), net.feed(np.array(5)), scale_dtype="float16"),
        lookup(net, "uint4", (5, 19), (1, 1), ids, zeros=True),
    )


def test_an_index_beyond_the_table_is_refused_although_its_panel_is_padded():
    net = BlockNet()
    with pytest.raises(tvmdeploy.InputError, match="index"):
        net.run(lookup(net, "uint8", (19, 32), (0, 1), net.feed(np.int64([19]))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "only 2, 4 and 8 bits"),
        ({"block_size": 24}, "power of two"),
        ({"N": 9}, "weights have 256 elements, where 288 are needed"),
        ({"weight_prepacked": 1}, "export the model for the CPU"),
        ({"K": 60}, "K is 60"),
    ],
)
def test_attributes_that_do_not_fit_are_named(changes, message):
    net = BlockNet()
    constants, attributes = net.matrix(64, 8)
    with pytest.raises(tvmdeploy.InputError, match=message):
        net.run(net.product(net.input(2, 64), (constants, attributes | changes)))
