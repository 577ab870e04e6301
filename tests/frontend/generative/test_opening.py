"""Each kind of folder in the canonical form, against its own files on ONNX Runtime."""

import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from scipy import signal

from tests import generative_models as models
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.frontend.generative.editing import Editor
from tvmdeploy.frontend.generative.log_mel import LogMel
from tvmdeploy.frontend.generative.opening import open_generative
from tvmdeploy.frontend.generative.reference import Reference
from tvmdeploy.frontend.onnx_graph import import_model
from tvmdeploy.frontend.onnx_session import OnnxSession
from tvmdeploy.graph import ops
from tvmdeploy.package.generation import Sampling

TOKENS = np.random.default_rng(0).integers(0, models.VOCABULARY, 12)
STEPS = (4, 5, 11, 12)  # the lengths after each append


def original_logits(file, **given):
    """Of every position, from one run without a past."""
    session = onnxruntime.InferenceSession(file)
    known = {"input_ids": TOKENS[None], "attention_mask": np.ones((1, len(TOKENS)), "int64")}
    known |= {"position_ids": np.arange(len(TOKENS))[None], **given}
    feeds = {}
    for each in session.get_inputs():
        dtype = "float16" if "16" in each.type else "float32"
        empty = np.zeros((1, models.CACHE_HEADS, 0, models.HEAD_SIZE), dtype)
        feeds[each.name] = known.get(each.name, empty)
    return session.run(None, feeds)[0][0]


def assert_gives(model, expected, source=None, tolerance=1e-4):
    reference = Reference(model, threads=1)
    if source is not None:
        reference.encode(source)
    for end in STEPS if model.generation.chunk > 1 else range(1, len(TOKENS) + 1):
        logits = reference.append(TOKENS[reference.length : end])
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, expected[end - 1], atol=tolerance)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_graph(path, edit):
    model = onnx.load(path)
    edit(model.graph)
    onnx.save(model, path)


def log_mel(samples, bands):
    """By the textbook, in double precision."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, 200, "reflect"), 400)[::160]
    power = np.abs(np.fft.rfft(frames[:-1] * signal.get_window("hann", 400))) ** 2
    hertz = np.linspace(0, 8000, 80001)
    mels = np.where(
        hertz < 1000, hertz * 0.015, 15 + 27 * np.log(hertz / 1000 + 1e-30) / np.log(6.4)
    )
    edges = np.interp(np.linspace(0, mels[-1], bands + 2), mels, hertz)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(hertz[::400], each, [0, 2 / np.ptp(each), 0]) for each in corners]
    decades = np.log10(np.maximum(np.array(filters) @ power.T, 1e-10))
    return ((np.maximum(decades, decades.max() - 8) + 4) / 4).astype("float32")


def sound():
    """Half a second of noise, and then silence."""
    return np.pad(np.random.default_rng(0).normal(0, 0.1, 8000), (0, 8000)).astype("float32")


@pytest.fixture
def folder(tmp_path):
    return models.optimum_decoder(tmp_path / "model")


@pytest.mark.parametrize(
    ("write", "options", "tolerance"),
    [
        (models.optimum_decoder, {}, 1e-4),
        (models.optimum_decoder, {"dtype": "float16"}, 0.02),
        (models.genai_decoder, {"accuracy_level": 0, "window": 3}, 1e-4),
    ],
)
def test_a_decoder_gives_the_last_logits_after_any_past(tmp_path, write, options, tolerance):
    model = open_generative(write(tmp_path, **options))
    assert_gives(model, original_logits(tmp_path / "model.onnx"), tolerance=tolerance)
    assert model.decoder.dims == {"new_tokens": range(1, 257), "past_tokens": range(models.LIMIT)}
    graph = import_model(model.decoder)
    assert list(graph.inputs) == ["tokens", *model.caches]
    assert not any(isinstance(node.op, ops.ReadSize) for node in graph.nodes)


@pytest.mark.parametrize("write", [models.optimum_decoder, models.genai_decoder])
def test_the_head_computes_one_row(tmp_path, write):
    source = open_generative(write(tmp_path), context=8).decoder
    head = [node for node in source.proto.graph.node if node.op_type.startswith("MatMul")][-1]
    feeds = {name: np.zeros((1, 2, 0, 16), "float32") for name in source.inputs()}
    (rows,) = OnnxSession(source, head.output).run(feeds | {"tokens": TOKENS}).values()
    assert rows.shape == (1, 1, models.VOCABULARY)


def test_a_tied_head_is_stored_once_and_stays_on_disk(folder):
    weights = open_generative(folder).decoder.proto.graph.initializer
    (table,) = [each for each in weights if models.VOCABULARY in each.dims]
    assert table.external_data[0].value == "model.onnx"


def test_inputs_are_recognised_without_their_names(folder):
    expected, editor = original_logits(folder / "model.onnx"), Editor(folder / "model.onnx")
    ends = [*editor.inputs, *editor.outputs]
    editor.rename(lambda name: f"end{ends.index(name)}" if name in ends else name)
    editor.inputs = dict(reversed(editor.inputs.items()))
    editor.outputs = dict(reversed(editor.outputs.items()))
    (folder / "model.onnx.new").write_bytes(editor.source(folder).proto.SerializeToString())
    (folder / "model.onnx.new").rename(folder / "decoder_model_merged.onnx")
    assert_gives(open_generative(folder), expected)


@pytest.mark.parametrize("causal", [True, False])
def test_a_merged_decoder_takes_as_many_tokens_as_it_is_right_for(folder, tmp_path, caplog, causal):
    with caplog.at_level(logging.WARNING):
        model = open_generative(models.optimum_decoder(tmp_path / "m", merged=True, causal=causal))
    assert model.generation.chunk == (256 if causal else 1)
    assert ("one new token at a time" in caplog.text) != causal
    assert_gives(model, original_logits(folder / "model.onnx"))


@pytest.mark.parametrize("merged", [True, False])
@pytest.mark.parametrize("write", [models.t5, models.whisper])
def test_an_encoder_gives_the_keys_and_values_of_the_source(tmp_path, write, merged):
    split = write(tmp_path / "split", merged=False)
    model = open_generative(write(tmp_path / "model", merged=merged))
    mask = np.ones((1, 5), "int64")
    if write is models.t5:
        source, feeds = TOKENS[2:7], {"input_ids": TOKENS[None, 2:7], "attention_mask": mask}
    else:
        source, feeds = sound(), {"input_features": log_mel(sound(), models.MELS)[None]}
    (states,) = onnxruntime.InferenceSession(split / "encoder_model.onnx").run(None, feeds)
    given = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    assert_gives(model, original_logits(split / "decoder_model.onnx", **given), source)
    assert model.generation.chunk == 256
    encoder, decoder = import_model(model.encoder), import_model(model.decoder)
    assert list(encoder.inputs) == ["source"] and len(encoder.outputs) == 2 * models.LAYERS
    assert {*decoder.inputs} == {"tokens", *model.caches, *encoder.outputs}
    # Nothing else of the decoder comes along with its keys and values.
    assert sum(node.op_type == "Softmax" for node in model.encoder.proto.graph.node) == 1


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel_features(tmp_path, bands):
    empty = helper.make_model(onnx.GraphProto(), opset_imports=[helper.make_opsetid("", 13)])
    empty.ir_version = 8
    editor = Editor(tmp_path, empty)
    editor.declare("x", TensorProto.FLOAT, [16000])
    name = LogMel(bands, 400, 160, 16000).add_to(editor, "x")
    editor.outputs[name] = helper.make_empty_tensor_value_info(name)
    features = OnnxSession(editor.source(tmp_path)).run({"x": sound()})[name]
    np.testing.assert_allclose(features[0], log_mel(sound(), bands), atol=1e-4)


def test_a_folder_may_keep_its_graphs_in_onnx(folder):
    expected = original_logits(folder / "model.onnx")
    (folder / "onnx").mkdir()
    (folder / "onnx" / "model_q4.onnx").write_text("less exact")
    (folder / "model.onnx").rename(folder / "onnx" / "model_fp16.onnx")
    assert_gives(open_generative(folder), expected)


def test_the_context_is_the_models_limit_up_to_4096(folder):
    assert open_generative(folder).generation.context == models.LIMIT
    assert open_generative(folder, context=10).generation.chunk == 10
    with pytest.raises(UsageError, match=f"of 321 tokens .* limit of {models.LIMIT}"):
        open_generative(folder, context=321)
    edit_json(folder / "config.json", max_position_embeddings=10000)
    assert open_generative(folder).generation.context == 4096
    assert open_generative(folder, context=10000).decoder.dims["past_tokens"] == range(10000)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_the_context_ends_where_longrope_changes_frequencies(folder, key):
    edit_json(folder / "config.json", original_max_position_embeddings=40)
    assert open_generative(folder).generation.context == models.LIMIT
    edit_json(folder / "config.json", **{key: {"short_factor": [1], "long_factor": [4]}})
    assert open_generative(folder).generation.context == 40


def test_the_context_ends_where_the_graph_takes_other_angles(tmp_path):
    def choose_angles(graph):
        attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
        total, cos = attention.input[6:8]
        result = helper.make_tensor_value_info("own", onnx.TensorProto.FLOAT, None)
        long, short = (
            helper.make_graph([helper.make_node(op, [cos], ["own"])], op, [], [result])
            for op in ("Neg", "Identity")
        )
        attention.input[7] = "chosen"
        bound = helper.make_tensor("bound", onnx.TensorProto.INT32, [], [40])
        choice = helper.make_node("If", ["far"], ["chosen"], then_branch=long, else_branch=short)
        test = helper.make_node("Greater", [total, "bound"], ["far"])
        graph.node.extend([helper.make_node("Constant", [], ["bound"], value=bound), test, choice])

    edit_graph(models.genai_decoder(tmp_path) / "model.onnx", choose_angles)
    assert open_generative(tmp_path).generation.context == 40
    with pytest.raises(UsageError, match="limit of 40"):
        open_generative(tmp_path, context=41)


def test_the_authors_advice_is_kept(folder):
    advice = folder / "generation_config.json"
    edit_json(advice, eos_token_id=[7, 9, 50256], temperature=0.5, top_p=0.9)
    generation = open_generative(folder).generation
    assert generation.stop_tokens == (7, 9, models.END_OF_TURN)
    assert generation.sampling == Sampling()
    edit_json(advice, do_sample=True)
    assert open_generative(folder).generation.sampling == Sampling(0.5, 50, 0.9)
    edit_json(advice, top_p="most")
    with pytest.raises(InputError, match="top_p of 'most'"):
        open_generative(folder)


def test_advice_that_is_not_followed_is_named(folder, caplog):
    edit_json(folder / "generation_config.json", repetition_penalty=1.1, num_beams=1)
    with caplog.at_level(logging.WARNING):
        open_generative(folder)
    assert "ask for repetition_penalty, which" in caplog.text


def test_a_speech_model_starts_and_suppresses_as_it_says(tmp_path):
    model = open_generative(models.whisper(tmp_path))
    assert model.generation.source == "audio"
    assert model.generation.start_tokens == (models.SPECIAL["<|startoftranscript|>"],)
    assert model.generation.suppressed_tokens[:2] == (1, 2)
    assert model.generation.suppressed_first_tokens == (3, models.END_OF_TEXT)
    assert "preprocessor_config.json" in model.files
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"put its preprocessor_config\.json"):
        open_generative(tmp_path)


def test_genai_describes_speech_in_its_own_way(tmp_path):
    models.whisper(tmp_path)
    for name in ("preprocessor_config.json", "generation_config.json"):
        (tmp_path / name).unlink()
    sizes = {"chunk_size": 1, "hop_length": 160, "n_fft": 400, "n_mel": models.MELS}
    steps = [{"operation": {"type": "LogMelSpectrum", "attrs": sizes}}]
    described = json.dumps({"feature_extraction": {"sequence": steps}})
    (tmp_path / "audio_processor_config.json").write_text(described)
    model = open_generative(tmp_path)
    assert model.encoder.inputs()["source"].shape == (models.SAMPLES,)
    assert model.generation.start_tokens == (models.SPECIAL["<|startoftranscript|>"],)


def test_a_cache_that_slides_is_kept_whole(tmp_path):
    def slide(graph):
        for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
            node.attribute.append(helper.make_attribute("sliding_window_cache", 1))

    file = models.genai_decoder(tmp_path, window=3, accuracy_level=0) / "model.onnx"
    expected = original_logits(file)
    edit_graph(file, slide)
    assert_gives(open_generative(tmp_path), expected)


def test_a_tokenizer_is_optional(folder):
    assert open_generative(folder).files["chat_template.jinja"] == models.CHAT_TEMPLATE.encode()
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    assert list(open_generative(folder).files) == ["generation_config.json"]


def test_a_state_that_does_not_only_grow_is_refused(folder):
    def overwrite(graph):
        (node,) = [node for node in graph.node if node.output[0] == "present.1.value"]
        node.op_type = "Add"
        del node.attribute[:]

    edit_graph(folder / "model.onnx", overwrite)
    with pytest.raises(InputError, match=r"'past_key_values\.1\.value' .* not a cache that only"):
        open_generative(folder)


def test_missing_parts_are_named(tmp_path):
    models.t5(tmp_path, merged=False)
    (tmp_path / "decoder_with_past_model.onnx").unlink()
    with pytest.raises(InputError, match="has no cache of keys and values"):
        open_generative(tmp_path)
    (tmp_path / "decoder_model.onnx").unlink()
    with pytest.raises(InputError, match="neither a checkpoint's weights"):
        open_generative(tmp_path)
    (models.t5(tmp_path) / "encoder_model.onnx").unlink()
    with pytest.raises(InputError, match=r"encoder_model\.onnx"):
        open_generative(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match=r"cannot read .*config\.json"):
        open_generative(tmp_path)
