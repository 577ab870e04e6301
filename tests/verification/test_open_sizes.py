"""The check in `compile`, and `verify`, on packages whose sizes or path a run decides."""

import numpy as np
import onnx
import onnx.parser
import pytest

import tvmdeploy
from tests.open_sizes import OpenNet
from tests.verification import samples
from tvmdeploy.errors import UsageError
from tvmdeploy.verification import trial_sizes


@pytest.fixture
def parsed(tmp_path):
    def save(text, name="net.onnx"):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> net {text}')
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return save


def compiled(model, **options):
    return tvmdeploy.compile(model, model.with_suffix(".tar"), verify=False, **options)


def passed(model, package=None, inputs=None, **options):
    result = tvmdeploy.verify(model, package or compiled(model), inputs, **options)
    assert result.passed, result.cases[-1].explanation()
    return [case for case in result.cases if "zeros" not in case.name]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    net = OpenNet()
    hidden = net.op("Tanh", net.op("MatMul", net.input("batch", "length", 8), net.random(8, 8)))
    model = net.save(tmp_path_factory.mktemp("dense"), net.op("MatMul", hidden, net.random(8, 4)))
    return model, compiled(model, dims={"length": "2..300"})


def test_the_sizes_run_from_the_smallest_to_the_bound(dense, cli):
    sizes = [tuple(case.dims.values()) for case in passed(*dense)]
    assert sizes == [(1, 2), (3, 41), (1, 128), (2, 300)]
    ran = cli("verify", dense[0], dense[1].path, "--dim", "batch=5", "--json", "r.json")
    assert "seeded inputs at batch=5, length=2: passed" in ran.stdout
    assert "regions of zeros at batch=5, length=39: passed" in ran.stdout
    with pytest.raises(UsageError, match="no open dimension named 'n'"):
        tvmdeploy.verify(*dense, dims={"n": 1})


def test_given_inputs_keep_their_sizes(dense):
    (case,) = passed(*dense, {"input0": np.ones((2, 7, 8))})
    assert case.dims == {"batch": 2, "length": 7}


def test_a_costly_model_gets_smaller_sizes(dense, monkeypatch):
    monkeypatch.setattr(trial_sizes, "_BUDGET", (1, 1))
    first, second = (case.dims for case in passed(*dense))
    assert first["length"] < second["length"] <= 5


def test_a_wrong_kernel_is_named(dense, tmp_path):
    damaged, kernel = samples.with_damaged_weight(dense[1].path, "MatMul0", tmp_path / "d.tar")
    result = tvmdeploy.verify(dense[0], damaged)
    assert not result.passed and result.cases[-1].divergence.kernel.name == kernel


def test_sizes_at_which_the_model_does_not_run_are_replaced(parsed, cli):
    model = parsed("""(float[1, 2, h, w] x) => (y) <float[4] up = {1, 1, 8, 8}> {
        small = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (x)
        large = Resize(small, , up)
        y = Concat <axis = 1> (x, large)
    }""")
    ran = cli("compile", model, "-o", "n.tar")
    assert "Sizes: (h, w) = (8, 8), (72, 72), (224, 224), (288, 296)." in ran.stdout, ran.stderr


def test_related_dimensions_get_sizes_that_fit(parsed):
    model = parsed("""(float[1, past] cache, float[1, length] x, float[1, total] mask) => (y) {
        keys = Concat <axis = 1> (cache, x)
        y = Mul(keys, mask)
    }""")
    sizes = [case.dims for case in passed(model)]
    assert len(sizes) == 4 and min(sizes[0].values()) == 0


def test_lengths_and_speeds_are_seeded_as_in_use(parsed):
    model = parsed("""(float[b, t] x, int64[b] valid, float speed) => (y, wave)
        <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float frames = {40}> {
        longest = ReduceMax <keepdims = 0> (valid)
        positions = Range(zero, longest, one)
        limits = Unsqueeze(valid, last)
        mask = Less(positions, limits)
        y = Where(mask, x, speed)
        exact = Div(frames, speed)
        count = Cast <to = 7> (exact)
        wave = Range(zero, count, one)
    }""")
    for case in passed(model):
        assert case.inputs["valid"].max() == case.dims["t"]
        assert 40 <= case.outputs[1].actual.size < 50


def test_the_reference_gets_the_same_noise(parsed):
    model = parsed("(float[n] x) => (y) { noise = RandomNormalLike(x) y = Add(x, noise) }")
    assert not any(case.by_kernel for case in passed(model))


def test_a_seeded_loop_ends_and_both_branches_run(parsed):
    model = parsed("""(float[n] x, bool forever, bool negates) => (z) {
        y = Loop(, forever, x) <body = body (int64 i, bool going, float[n] a) => (on, b) {
            on = Identity(going)
            b = Tanh(a)
        }>
        z = If(negates) <
            then_branch = first () => (p) { p = Neg(y) },
            else_branch = second () => (q) { q = Concat <axis = 0> (y, y) }
        >
    }""")
    cases = passed(model)
    assert not any(case.inputs["forever"] for case in cases)
    assert {bool(case.inputs["negates"]) for case in cases} == {False, True}


SELECTION = """(float[n] x) => (y) <float limit = {%s}, float[2] weights = {1, 2}> {
    score = Sigmoid(x)
    kept = Greater(score, limit)
    places = NonZero(kept)
    real = Cast <to = 1> (places)
    column = Transpose(real)
    spread = Mul(column, weights)
    y = Softmax(spread)
}"""


def test_a_near_tie_may_change_a_size_and_a_wrong_size_fails(parsed):
    model = parsed(SELECTION % 0.6)
    package, x = compiled(model), {"x": np.float32([-1, np.log(1.5), 2, 3])}
    (case,) = passed(parsed(SELECTION % 0.599999, "low.onnx"), package, x)
    (other,) = passed(parsed(SELECTION % 0.600001, "high.onnx"), package, x)
    assert case.outputs[0].expected.shape != other.outputs[0].expected.shape
    (wrong,) = tvmdeploy.verify(parsed(SELECTION % 0.9, "other.onnx"), package, x).cases
    assert not wrong.passed and wrong.divergence.tensor.name == "kept"


DURATIONS = """(float[n] x) => (y) <float pace = {%s}, int64 zero = {0}, int64 one = {1}> {
    frames = Mul(x, pace)
    durations = Ceil(frames)
    total = ReduceSum <keepdims = 0> (durations)
    count = Cast <to = 7> (total)
    y = Range(zero, count, one)
}"""


def test_a_sum_of_whole_numbers_has_no_near_tie(parsed, tmp_path):
    """A sealed package shows only its outputs, so the reference's movement alone decides."""
    (key := tmp_path / "key").write_text("5a" * 32)
    package, x = compiled(parsed(DURATIONS % 2.0), key_file=key), {"x": [1.2, 2.5]}
    passed(parsed(DURATIONS % 2.0000005, "tied.onnx"), package, x)
    assert not tvmdeploy.verify(parsed(DURATIONS % 2.1, "other.onnx"), package, x)


def test_the_phase_of_bins_that_are_only_rounding_may_be_anything(parsed):
    model = parsed("""(float[1, n, 1] x) => (y) <int64 step = {5}, int64 frame = {20}> {
        bins = STFT(x, step, , frame)
        real, imaginary = Split <axis = 3, num_outputs = 2> (bins)
        ratio = Div(imaginary, real)
        y = Atan(ratio)
    }""")
    passed(model, inputs={"x": np.float32([0.3] * 40 + [0.7, 0.1] * 20).reshape(1, -1, 1)})


SUPPRESSION = """(float[1, n, 4] boxes, float[1, 1, n] scores) => (y)
    <int64[1] most = {9}, float[1] overlap = {%s}> {
    y = NonMaxSuppression(boxes, scores, most, overlap)
}"""


def test_an_overlap_at_the_threshold_may_go_either_way(parsed):
    package = compiled(parsed(SUPPRESSION % 0.500001))
    inputs = {"boxes": [[[0, 0, 1, 1], [0, 0, 1, 2]]], "scores": [[[0.9, 0.8]]]}
    (case,) = passed(parsed(SUPPRESSION % 0.499999, "low.onnx"), package, inputs)
    assert not case.outputs[0].matches
    assert not tvmdeploy.verify(parsed(SUPPRESSION % 0.4, "other.onnx"), package, inputs)


LOOP = """(float[n] x, int64 trips) => (z) <float gain = {%s}> {
    start = Tanh(x)
    y = Loop(trips, , start) <body = body (int64 i, bool going, float[n] a) => (on, b) {
        on = Identity(going)
        scaled = Mul(a, gain)
        b = Sin(scaled)
    }>
    z = Softmax(y)
}"""


def test_a_loop_is_judged_as_a_whole(parsed):
    chaotic, inputs = parsed(LOOP % 9.0), {"x": np.linspace(0.1, 1, 33), "trips": 40}
    package = compiled(chaotic)
    passed(parsed(LOOP % 9.000001, "rounded.onnx"), package, inputs)
    (case,) = tvmdeploy.verify(
        parsed(LOOP % 9.1, "other.onnx"), package, inputs | {"trips": 2}
    ).cases
    assert not case.passed and case.divergence


def test_an_open_axis_that_the_reference_squeezes_away_is_no_mismatch(parsed):
    cases = passed(parsed("(float[n, 1, 3] x) => (y) { s = Squeeze(x) y = Relu(s) }"))
    assert cases[0].dims == {"n": 1}


def test_samples_of_several_sizes_calibrate_a_package_that_stays_open(dense, tmp_path):
    random = np.random.default_rng(0)
    data = [{"input0": random.uniform(-1, 1, (2, length, 8))} for length in (5, 90)]
    package = tvmdeploy.compile(dense[0], tmp_path / "q.tar", quantize="int8", calibration=data)
    assert str(package.inputs[0]) == "input0: float32 [batch, length, 8]"
    assert [bool(case.loss) for case in passed(dense[0], package)] == [False, False, True, False]
