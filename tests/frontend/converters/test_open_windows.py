"""Windows, resizing and sampling on open sizes, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tvmdeploy
from tests.open_sizes import OpenNet

slow = pytest.mark.slow
IMAGES = {"n": [1, 2], "h": [7, 8, 9, 20], "w": [10, 7, 33, 12]}


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", pytest.param("SAME_LOWER", marks=slow)])
def test_same_padding_with_strides(auto_pad):
    net, form = OpenNet(), {"auto_pad": auto_pad, "strides": [2, 3]}
    x, pool = net.input("n", "c", "h", "w"), {"kernel_shape": [3, 4], **form}
    net.check(
        net.op("Conv", x, net.random(4, 3, 3, 4), **form),
        net.op("MaxPool", x, **pool),
        net.op("AveragePool", x, **pool),
        sizes={"c": [3], **IMAGES},
    )


@slow
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pools(ceil_mode):
    net = OpenNet()
    x = net.input("n", 3, "h", "w")
    form = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": ceil_mode}
    net.check(
        *net.op("MaxPool", x, outputs=2, dilations=[2, 1], storage_order=ceil_mode, **form),
        *(net.op("AveragePool", x, count_include_pad=n, **form) for n in (0, 1)),
        net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=ceil_mode),
        net.op("LpPool", x, **form),
        *(net.op(f"Global{kind}Pool", x) for kind in ("Average", "Max")),
        net.op("LRN", x, size=3, alpha=0.5),
        sizes=IMAGES,
    )


@slow
def test_transposed_convolutions():
    net = OpenNet()
    x, weight = net.input("n", 4, "h", "w"), net.random(4, 3, 4, 3)
    forms = [
        {"strides": [2, 3], "pads": [1, 2, 1, 0], "output_padding": [1, 0]},
        {"strides": [2, 1], "dilations": [1, 2], "group": 2, "pads": [5, 0, 0, 1]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ]
    net.check(*(net.op("ConvTranspose", x, weight, **form) for form in forms), sizes=IMAGES)


@slow
def test_a_transposed_convolution_to_a_fixed_shape():
    net = OpenNet()
    result = net.op(
        "ConvTranspose", net.input(1, 2, "w"), net.random(2, 3, 5), strides=[2], output_shape=[14]
    )
    net.check(result, sizes={"w": [6, 7]})


def test_an_input_shorter_than_its_window_is_refused():
    net = OpenNet()
    result = net.op("Conv", net.input(1, 1, "t"), net.random(2, 1, 9), strides=[4])
    with net.compiled(result) as package:
        net.resize(t=8)
        with pytest.raises(tvmdeploy.InputError):
            net.execute(package, 1)


def scales(*spatial):
    return ["", np.float32([1, 1, *spatial])]


def test_whole_factors_need_no_positions():
    net = OpenNet()
    x, torch = net.input("n", 3, "h", "w"), {"coordinate_transformation_mode": "asymmetric"}
    templates = net.check(
        net.op("Resize", x, *scales(2, 2), nearest_mode="floor", **torch),
        net.op("Resize", x, *scales(1, 3)),
        sizes=IMAGES,
    )
    assert "positions" not in templates


@pytest.mark.parametrize("mode", ["nearest", pytest.param("linear", marks=slow)])
def test_resizing_to_another_tensor(mode):
    net = OpenNet()
    x, like = net.input("n", 3, "h", "w"), net.input("n", 3, "y", "x")
    result = net.op("Resize", x, "", "", net.op("Shape", like), mode=mode)
    net.check(result, sizes={**IMAGES, "y": [13, 1, 27, 6], "x": [19, 21, 11, 90]})


@slow
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"],
)
def test_resizing_by_constant_scales(mode, coordinates):
    net, form = OpenNet(), {"mode": mode, "coordinate_transformation_mode": coordinates}
    x = net.input("n", 2, "h", "w")
    pairs = [(2, 3), (1 / 7, 1.2345678)]
    net.check(*(net.op("Resize", x, *scales(*pair), **form) for pair in pairs), sizes=IMAGES)


@slow
def test_nearest_picks_agree_at_every_length():
    net = OpenNet()
    x, like = net.input("a"), net.input("b")
    net.check(
        *(
            net.op("Resize", x, "", "", net.op("Shape", like), nearest_mode=mode)
            for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        ),
        *(net.op("Resize", x, "", np.float32([scale])) for scale in (0.7, 1.1, 4 / 3)),
        sizes={"a": range(10, 60), "b": [61, 75, 1, 90, 84]},
    )


@slow
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_by_what_the_data_say(mode):
    net = OpenNet()
    x = net.input("n", 2, "h", "w")
    factors = net.input(2, make=lambda *_: net.rng.uniform(0.3, 3, 2))
    lengths = net.input(2, dtype="int64", make=lambda *_: net.rng.integers(1, 30, 2))
    roi = net.input(
        4, make=lambda *_: net.rng.uniform([-0.2, -0.2, 0.5, 0.5], [0.4, 0.4, 1.1, 1.1])
    )
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    roi = net.op(
        "Gather", net.op("Concat", np.float32([0, 1]), roi, axis=0), [0, 0, 2, 3, 1, 1, 4, 5]
    )
    image = {"axes": [2, 3], "mode": mode}
    net.check(
        net.op("Resize", x, "", net.op("Concat", np.float32([1, 1]), factors, axis=0), mode=mode),
        net.op("Resize", x, "", "", lengths, **image),
        net.op("Resize", x, "", "", lengths, keep_aspect_ratio_policy="not_smaller", **image),
        net.op("Resize", x, roi, np.float32([1, 1, 2, 1.5]), mode=mode, **crop),
        sizes=IMAGES,
    )


@slow
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_to_a_fixed_size(mode):
    net = OpenNet()
    x = net.input(1, 2, "h", "w")
    result = net.op("Resize", x, "", "", [1, 2, 5, 11], mode=mode, antialias=1, exclude_outside=1)
    net.check(result, sizes={"h": IMAGES["h"], "w": IMAGES["w"]})


@slow
def test_grid_sample():
    net = OpenNet()
    x, grid = net.input("n", 3, "h", "w"), net.input("n", "y", 3, 2)
    forms = itertools.product(["zeros", "border", "reflection"], [0, 1])
    net.check(
        *(net.op("GridSample", x, grid, padding_mode=p, align_corners=a) for p, a in forms),
        sizes={**IMAGES, "y": [1, 9]},
    )


@slow
def test_deformable_convolution():
    net = OpenNet()
    inputs = [net.input("n", 4, "h", "w"), net.random(6, 4, 3, 3), net.input("n", 18, "h", "w")]
    net.check(net.op("DeformConv", *inputs, pads=[1] * 4), sizes=IMAGES)


@pytest.mark.parametrize(
    ("mode", "samples", "channels"),
    [
        ("avg", 0, 19),
        pytest.param("avg", 2, 200, marks=slow),
        pytest.param("max", 0, 3, marks=slow),
        pytest.param("max", 2, "c", marks=slow),
    ],
)
def test_roi_align(mode, samples, channels):
    def corners(shape, _):
        starts = net.rng.uniform(-30, 30, (shape[0], 2))
        return np.c_[starts, starts + net.rng.uniform(0.5, 12, starts.shape) ** 2]

    net = OpenNet()
    x, boxes = net.input("n", channels, "h", "w"), net.input("k", 4, make=corners)
    images = net.input("k", dtype="int64", make=lambda k, sizes: net.rng.integers(0, sizes["n"], k))
    form = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": samples}
    result = net.op("RoiAlign", x, boxes, images, mode=mode, **form)
    sizes = {**IMAGES, "k": [40, 0, 1, 17], "c": [1, 21, 150]}
    assert "roi_align" in net.check(result, sizes=sizes, dims={"k": "0..64"})


def test_roi_align_is_quick_for_any_box_and_checks_its_image():
    net = OpenNet()
    boxes = np.float32([[-1e9, -1e9, 1e9, 1e9], [0, 0, np.inf, 3], [np.nan] * 4, [4, 4, 1, 1]])
    images = net.feed([0] * 4)
    result = net.op("RoiAlign", net.feed(net.random(1, 2, 5, 5)), net.feed(boxes), images)
    with net.compiled(result) as package:
        np.testing.assert_allclose(net.execute(package, 1)[result], 0, atol=1e-9)
        net.feeds[images][2] = 1
        with pytest.raises(tvmdeploy.InputError, match="out of range"):
            net.execute(package, 1)
