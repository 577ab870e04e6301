import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tvmdeploy
from tests import tiny_models
from tests.tiny_models import FEATURES, IMAGE, OFFSET, SCORES, assert_classifier_outputs
from tvmdeploy import InputError, Session, UsageError
from tvmdeploy.package.sealing import seal_file

FEEDS = tiny_models.classifier_inputs()
_MIXED = """<ir_version: 8, opset_import: ["" : 17]>
mixed (float[2, 3] x, float[2, 3] total, int32 i, bfloat16[3] half)
    => (float[2, 3] sum, int64[2, n] found, bfloat16 picked) {
    sum = Add(x, total)
    found = NonZero(x)
    picked = Gather(half, i)
}"""


@pytest.fixture
def session(classifier):
    with Session(classifier, threads=2) as opened:
        yield opened


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model = tmp_path_factory.mktemp("mixed") / "mixed.onnx"
    onnx.save(onnx.parser.parse_model(_MIXED), model)
    return tvmdeploy.compile(model, model.with_suffix(".tar"), verify=False)


def mixed_feeds(**changes):
    half = np.array([1, 2, 3], ml_dtypes.bfloat16)
    return {"x": np.ones((2, 3), np.float32), "i": 1, "half": half} | changes


def test_it_answers_as_onnx_runtime_does(session, classifier_model):
    reference = onnxruntime.InferenceSession(classifier_model)
    assert_classifier_outputs(session.run(FEEDS), FEEDS)
    for names in (None, [], [FEATURES], [FEATURES, SCORES]):
        ours, theirs = session.run(names, input_feed=FEEDS), reference.run(names, FEEDS)
        for actual, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    for method in ("get_inputs", "get_outputs"):
        ours, theirs = (getattr(each, method)() for each in (session, reference))
        assert [(t.name, t.shape, t.type) for t in ours] == [
            (t.name, t.shape, t.type) for t in theirs
        ]


def test_any_layout_is_taken(session):
    image = FEEDS[IMAGE]
    unaligned = np.frombuffer(b"\0" + image.tobytes(), np.float32, offset=1).reshape(2, 8)
    strided, backwards = np.repeat(image, 2, 1)[:, ::2], image[::-1].copy()[::-1]
    for same in (image.T.copy().T, strided, backwards, image.astype(">f4"), unaligned):
        assert_classifier_outputs(session.run(FEEDS | {IMAGE: same}), FEEDS)
    assert_classifier_outputs(session.run(FEEDS | {IMAGE: image.tolist()}), FEEDS)


def test_results_outlive_later_runs_and_the_session(session):
    first = session.run(FEEDS)
    session.run({name: -value for name, value in FEEDS.items()})
    session.close()
    session.close()
    assert_classifier_outputs(first, FEEDS)
    for call in (lambda: session.run(FEEDS), session.reset_state):
        with pytest.raises(UsageError, match="closed"):
            call()


def test_wrong_calls_are_explained(session):
    for arguments, kind, phrase in (
        ([FEEDS | {"other": 1}], InputError, "no input named 'other'"),
        ([{IMAGE: FEEDS[IMAGE]}], InputError, "lack an input"),
        ([FEEDS | {OFFSET: np.zeros((1, 8), "f")}], InputError, r"shape \[1, 8\]"),
        ([FEEDS | {OFFSET: np.zeros(8)}], InputError, "dtype float64"),
        ([FEEDS | {OFFSET: ["a"] * 8}], InputError, "dtype str"),
        ([FEEDS | {OFFSET: [1e300] * 8}], InputError, "cannot hold"),
        ([FEEDS | {OFFSET: [[1], []]}], InputError, "not an array"),
        ([["other"], FEEDS], InputError, "no output named 'other'"),
        ([SCORES, FEEDS], UsageError, "in a list"),
        ([FEEDS[IMAGE]], UsageError, "dict of arrays"),
    ):
        with pytest.raises(kind, match=phrase):
            session.run(*arguments)
    with pytest.raises(UsageError, match="pickled"):
        pickle.dumps(session)
    assert_classifier_outputs(session.run(FEEDS), FEEDS)


def test_wrong_options_are_explained(classifier):
    for options, phrase in (
        ({"threads": 0}, "threads is 0"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cl"}, "(?i)opencl"),
        ({"input_shapes": {}}, "no option input_shapes"),
        ({"state": {SCORES: "other"}}, "no input named"),
        ({"state": {SCORES: IMAGE}}, "shape"),
    ):
        with pytest.raises(tvmdeploy.Error, match=phrase):
            Session(classifier, **options)
    with pytest.raises(InputError, match="does not exist"):
        Session("absent.tar")


def test_state_carries_over_until_it_is_reset_or_fed(mixed):
    session = Session(mixed, state={"sum": "total"})

    def step(**changes):
        return session.run(["sum"], mixed_feeds(**changes))[0].mean()

    assert [step(), step(), step(total=np.full((2, 3), 10, "f"))] == [1, 2, 11]
    with pytest.raises(InputError):
        step(i=7)
    assert step() == 12
    session.reset_state()
    assert step() == 1


def test_lengths_that_depend_on_data_scalars_and_bfloat16(mixed):
    session = Session(mixed)
    assert session.get_outputs()[1].shape == [2, None]
    for values in ([0, 1, 0, 2, 0, 3], [0] * 6, [1] * 6):
        x = np.array(values, "f").reshape(2, 3)
        outputs = session.run(mixed_feeds(x=x, total=x))
        np.testing.assert_array_equal(outputs["found"], np.array(np.nonzero(x)), strict=True)
    assert outputs["picked"] == 2 and outputs["picked"].dtype == ml_dtypes.bfloat16
    with pytest.raises(InputError, match="cannot hold"):
        session.run(mixed_feeds(total=x, i=1.5))


def test_threads_share_a_session_while_one_closes_it(session):
    def work(number):
        feeds = {IMAGE: np.full((2, 8), number, "f"), OFFSET: np.zeros(8, "f")}
        for _ in range(200):
            assert (session.run(feeds)[FEATURES] == number).all()
        halfway.wait(60)
        if number == 0:
            return session.close()
        with pytest.raises(UsageError, match="closed"):
            while True:
                assert (session.run(feeds)[FEATURES] == number).all()

    halfway = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_model_is_compiled_with_the_options(tmp_path):
    onnx.save(tiny_models.classifier("batch"), tmp_path / "net.onnx")
    feeds = tiny_models.classifier_inputs(3)
    session = Session(tmp_path / "net.onnx", input_shapes={IMAGE: (3, 8)}, verify=False)
    assert_classifier_outputs(session.run(feeds), feeds)


@pytest.mark.slow
def test_a_model_runs_on_opencl(classifier_model):
    session = Session(classifier_model, device="cl", verify=False)
    assert session.device == "opencl"
    assert_classifier_outputs(session.run(FEEDS), FEEDS)


def test_a_sealed_package_needs_its_key(classifier, tmp_path):
    sealed, key_file = tmp_path / "sealed.tar", tmp_path / "key"
    seal_file(classifier.path, sealed, bytes(range(32)))
    key_file.write_text(bytes(range(32)).hex())
    assert_classifier_outputs(Session(sealed, key_file=key_file).run(FEEDS), FEEDS)
    key_file.write_text("00" * 32)
    for wrong in (None, key_file):
        with pytest.raises(InputError, match="key"):
            Session(sealed, key_file=wrong)


_FORKING = """
import os, sys, numpy, tvmdeploy
session = tvmdeploy.Session(sys.argv[1], threads=2)
feeds = {each.name: numpy.ones(each.shape, each.dtype) for each in session.get_inputs()}
expected = session.run(None, feeds)[0]
assert not {"tvm", "onnx"} & sys.modules.keys()
if os.fork():
    assert os.wait()[1] == 0
else:
    try:
        session.run(feeds)
    except tvmdeploy.UsageError as error:
        print(error)
    session.close()
    session = tvmdeploy.Session(sys.argv[1], threads=2)
assert (session.run(None, feeds)[0] == expected).all()
"""


def test_it_needs_no_tvm_and_survives_a_fork(classifier):
    command = [sys.executable, "-W", "ignore", "-c", _FORKING, os.fspath(classifier)]
    assert "before a fork" in subprocess.check_output(command, text=True, timeout=60)
