"""Forms that TVM's own importer is reported to get wrong."""

import numpy as np

from tests.reference import Net


def test_resize_by_a_fraction_keeps_the_given_scale():
    net = Net()
    x = net.feed(np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3))
    (got,) = net.run(net.op("Resize", x, "", [1, 1, 2.5, 2.5], mode="linear"))
    at = np.clip((np.arange(7) + 0.5) / 2.5 - 0.5, 0, 2)
    np.testing.assert_allclose(got[0, 0], 3 * at[:, None] + at, atol=1e-6)


def test_the_rarer_forms_of_resize():
    net = Net()
    x, scales = net.input(1, 2, 7, 9), ("", [1, 1, 0.6, 1.7])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roundings = ("floor", "ceil", "round_prefer_ceil")
    net.check(
        *(net.op("Resize", x, *scales, nearest_mode=mode) for mode in roundings),
        net.op("Resize", x, *scales, mode="linear", antialias=1),
        net.op("Resize", x, *scales, mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
        net.op(
            "Resize",
            x,
            *scales,
            mode="linear",
            coordinate_transformation_mode="half_pixel_symmetric",
        ),
        net.op(
            "Resize", x, [0, 0, 0.2, -0.1, 1, 1, 1.2, 0.8], "", [1, 2, 4, 5], mode="linear", **crop
        ),
        net.op("Resize", x, "", "", [5, 5], axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
        net.op("Resize", x, np.float32([]), np.float32([]), [1, 2, 3, 20], mode="linear"),
    )


def test_an_antialiased_resize_by_a_tiny_scale():
    net = Net()
    x = net.input(1, 2, 300, 200)
    net.check(
        net.op("Resize", x, "", "", [1, 2, 1, 3], mode="cubic", antialias=1, exclude_outside=1),
        net.op("Resize", x, "", "", [1, 2, 150, 2], mode="linear", antialias=1, exclude_outside=1),
    )
    (nothing,) = net.run(net.op("Resize", x, "", [1, 1, 1e-9, 1e-6], mode="linear", antialias=1))
    assert nothing.shape == (1, 2, 0, 0)


def test_shapes_and_counts_computed_from_shapes():
    net = Net()
    x = net.input(2, 3, 4)
    rows = net.op("Unsqueeze", net.op("Gather", net.op("Shape", x), np.int64(-2)), [0])
    flat = net.op("Reshape", x, net.op("Concat", rows, [-1], axis=0))
    net.check(flat, *net.op("TopK", flat, net.op("Min", rows, [100]), outputs=2))


def test_a_count_that_depends_on_the_data():
    net = Net()
    net.check(*net.op("TopK", net.input(5), net.feed([2]), outputs=2))


def test_extra_outputs():
    net = Net()
    x = net.input(2, 3, 4)
    net.check(
        *net.op("LayerNormalization", x, net.random(3, 4), axis=1, outputs=3),
        *net.op("Dropout", x, np.float32(0.5), outputs=2),
    )


def test_constant_negative_indices():
    net = Net()
    x, indices = net.input(3, 4), np.int64([[-1, 0], [1, -3]])
    net.check(
        net.op("Gather", x, indices),
        net.op("GatherElements", x, indices, axis=-1),
        net.op("GatherND", x, indices),
        net.op("ScatterND", x, indices, net.input(2)),
        net.op("OneHot", indices, np.int64(4), net.input(2)),
    )
