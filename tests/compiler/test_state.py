"""Caches become state that is written in place, and a decoder's weights are stored once."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tvmdeploy
from tests import generative_models as models
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.package import Package
from tvmdeploy.package.plan import Weight


def compiled(folder, **keywords):
    return tvmdeploy.compile(folder, folder.with_suffix(".tar"), **keywords)


def weights_of(package):
    plans = (method.variants[0].plan for method in package.methods)
    nodes = (node for plan in plans for node in plan.nodes if isinstance(node, Weight))
    return {node.name: node.outputs[0] for node in nodes}


def edited(folder, change):
    model = onnx.load(folder / "model.onnx")
    change(model.graph)
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    def round_weights(graph):
        for tensor in graph.initializer:
            if len(tensor.dims) == 2 and tensor.data_type == tensor.FLOAT:
                rounded = numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
                tensor.CopyFrom(numpy_helper.from_array(rounded.astype("float32"), tensor.name))

    folder = models.optimum_decoder(tmp_path_factory.mktemp("state") / "decoder")
    return compiled(edited(folder, round_weights), context=40)


def test_the_cache_is_state_as_long_as_the_context(decoder):
    assert [spec.name for spec in decoder.inputs] == ["tokens", "position"]
    assert [(s.name, s.shape) for s in decoder.outputs] == [("logits", (models.VOCABULARY,))]
    shape = (1, models.CACHE_HEADS, 40, models.HEAD_SIZE)
    assert [(s.dtype, s.shape) for s in decoder.manifest.state] == [("float32", shape)] * 4
    assert decoder.manifest.checks == {"cpu": "host"}


def test_exact_weights_take_16_bits_and_the_tied_table_is_stored_once(decoder):
    sizes = [(each.dtype, int(np.prod(each.shape))) for each in weights_of(decoder).values()]
    assert {dtype for dtype, size in sizes if size >= 1024} == {"bfloat16"}
    assert [size for _, size in sizes if size >= models.VOCABULARY * models.WIDTH] == [
        models.VOCABULARY * models.WIDTH
    ]


@pytest.mark.parametrize(("count", "position"), [(1, 40), (1, -1), (9, 32)])
def test_no_run_writes_outside_the_cache(decoder, count, position):
    inputs = {"tokens": np.zeros(count, "int64"), "position": np.int64(position)}
    with tvmdeploy.Session(decoder) as session, pytest.raises(InputError, match=r"40|39"):
        session.run(inputs)


def test_the_package_carries_the_tokenizer(decoder, tmp_path):
    original = (decoder.path.with_suffix("") / "tokenizer.json").read_bytes()
    assert decoder.read_file("tokenizer.json") == original
    with pytest.raises(InputError, match=r"no file named 'vocab\.txt'.*tokenizer\.json"):
        decoder.read_file("vocab.txt")
    content = decoder.path.read_bytes()
    (tmp_path / "damaged.tar").write_bytes(content.replace(original, original.swapcase()))
    with pytest.raises(InputError, match=r"tokenizer\.json does not match its checksum"):
        Package(tmp_path / "damaged.tar").read_file("tokenizer.json")


def test_a_cache_that_is_joined_in_another_way_is_still_right(tmp_path):
    def join_in_parts(graph):
        (join,) = (node for node in graph.node if node.output[0] == "present.0.value")
        at, rows = list(graph.node).index(join), join.input.pop()
        bounds = {"0": 0, "1": 1, "2": 2, "end": 1000}
        graph.initializer.extend(
            numpy_helper.from_array(np.array([n]), k) for k, n in bounds.items()
        )
        for name, start, stop in (("head", "0", "1"), ("tail", "1", "end")):
            join.input.append(name)
            graph.node.insert(at, onnx.helper.make_node("Slice", [rows, start, stop, "2"], [name]))

    folder = edited(models.optimum_decoder(tmp_path / "decoder"), join_in_parts)
    assert compiled(folder, context=40).manifest.checks == {"cpu": "host"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"context": 1}, "context is 1"),
        ({"dims": {"length": 4}}, "--dim does not apply"),
        ({"target": "opencl, llvm"}, "only on the CPU"),
    ],
)
def test_options_that_do_not_suit_a_decoder(decoder, tmp_path, keywords, message):
    with pytest.raises(UsageError, match=message):
        tvmdeploy.compile(decoder.path.with_suffix(""), tmp_path / "out.tar", **keywords)


def test_a_context_for_one_onnx_file_is_refused(decoder, tmp_path):
    with pytest.raises(UsageError, match="--context is for the folder"):
        tvmdeploy.compile(
            decoder.path.with_suffix("") / "model.onnx", tmp_path / "o.tar", context=8
        )
