"""Tiny seeded language and speech models, in the folders that their exporters write.

Each function fills `folder` and returns it. The tokenizer has a token for every byte.
"""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

LAYERS, WIDTH, HEADS, CACHE_HEADS, HEAD_SIZE, LIMIT = 2, 64, 4, 2, 16, 320
MELS, SAMPLES, FRAMES = 80, 16000, 50  # the speech model hears one second at a time
_WORDS = ("th", "he", "in", "er", "an", "re", "on", "at", "en", "nd", "ti", "es", "or", "te", "of")
_WORDS += ("ed", "is", "it", "al", "ar", "st", "to", "nt")
_SPECIAL = ("endoftext", "im_start", "im_end", "startoftranscript", "en", "de", "translate")
_SPECIAL += ("transcribe", "notimestamps")
SPECIAL = {f"<|{name}|>": 256 + len(_WORDS) + at for at, name in enumerate(_SPECIAL)}
VOCABULARY = 256 + len(_WORDS) + len(SPECIAL)
END_OF_TEXT, END_OF_TURN = SPECIAL["<|endoftext|>"], SPECIAL["<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FLOAT, _INT64, _INT32 = TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32
_BLOCK = 32


def optimum_decoder(folder, *, dtype="float32", merged=False, causal=True, seed=0):
    """Like Llama: grouped heads, rotary embeddings, and a head that is a copy of the table.

    Unless it is `causal`, the graph with a cache is right only for one new token.
    """

    def graph(has_past):
        net = _Net(seed, dtype)
        x = net.Gather(net.weight("table", VOCABULARY, WIDTH), net.ids())
        mask = net.input("attention_mask", _INT64, "batch", "past + length")
        positions = net.input("position_ids", _INT64, "batch", "length")
        past = net.past_length("past_key_values.0.key", CACHE_HEADS) if has_past else 0
        bias = net.padding_bias(mask)
        if causal or not has_past:
            bias = net.Add(bias, net.causal_bias(past))
        angles = net.Mul(net.Cast(net.Unsqueeze(positions, [1, 3]), to=_FLOAT), _frequencies(2))
        turn = [net.Cast(each, to=net.type) for each in (net.Cos(angles), net.Sin(angles))]
        for layer in range(LAYERS):
            normed = net.rms_norm(x, f"{layer}.norm")
            q = net.rotated(net.heads(normed, f"{layer}.q", HEADS), *turn)
            k = net.rotated(net.heads(normed, f"{layer}.k", CACHE_HEADS), *turn)
            v = net.heads(normed, f"{layer}.v", CACHE_HEADS)
            k = net.repeated(net.cached(k, f"{layer}.key", CACHE_HEADS, has_past))
            v = net.repeated(net.cached(v, f"{layer}.value", CACHE_HEADS, has_past))
            x = net.Add(x, net.attention(q, k, v, bias, f"{layer}.o"))
            x = net.Add(x, net.gated(net.rms_norm(x, f"{layer}.mlp"), f"{layer}", net.dense))
        return net.with_logits(net.MatMul(net.rms_norm(x, "norm"), net.transposed("table")))

    _describe(folder, {"model_type": "llama", "max_position_embeddings": LIMIT}, END_OF_TURN)
    if merged:
        _save_merged(graph(True), graph(False), folder / "decoder_model_merged.onnx")
    else:
        graph(True).save(folder / "model.onnx")
    return folder


def genai_decoder(folder, *, window=-1, accuracy_level=4, seed=0):
    """As onnxruntime-genai's builder writes it: 4-bit blocks, in external data."""
    net = _Net(seed)
    ids, mask = net.ids(), net.input("attention_mask", _INT64, "batch", "total")
    last = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), [1]), to=_INT32)
    total = net.Cast(net.Gather(net.Shape(mask), 1), to=_INT32)
    angles = np.arange(LIMIT, dtype="float32")[:, None] * _frequencies(1)
    turn = net.constant(np.cos(angles)), net.constant(np.sin(angles))
    blocks = {"bits": 4, "block_size": _BLOCK, "domain": "com.microsoft"}

    def dense(x, name, depth, columns):
        sizes = {"K": depth, "N": columns, "accuracy_level": accuracy_level}
        return net.MatMulNBits(x, *net.blocks(name, depth, columns), **sizes, **blocks)

    def add_and_norm(x, y, name):
        gain, microsoft = net.gain(name), {"domain": "com.microsoft", "epsilon": 1e-5}
        results = [net.name(), "", "", net.name()]
        net.SkipSimplifiedLayerNormalization(x, y, gain, outputs=results, **microsoft)
        return results[3], results[0]

    table, scales = net.blocks("table", WIDTH, VOCABULARY)
    table = net.Reshape(table, [VOCABULARY, WIDTH // 2])
    x = net.GatherBlockQuantized(table, ids, scales, gather_axis=0, quantize_axis=1, **blocks)
    normed = net.SimplifiedLayerNormalization(x, net.gain("norm"), epsilon=1e-5, axis=-1)
    for layer in range(LAYERS):
        shape = ("batch", CACHE_HEADS, "past", "kv_cache_dim")
        names = [f"{layer}.key", f"{layer}.value"]
        pasts = [net.input(f"past_key_values.{name}", _FLOAT, *shape) for name in names]
        presents = [net.output(f"present.{name}", *shape[:2], "total", shape[3]) for name in names]
        qkv = dense(normed, f"{layer}.qkv", WIDTH, (HEADS + 2 * CACHE_HEADS) * HEAD_SIZE)
        mixed = net.GroupQueryAttention(
            *(qkv, "", "", *pasts, last, total, *turn),
            outputs=[net.name(), *presents],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=CACHE_HEADS,
            local_window_size=window,
            do_rotary=1,
        )
        x, normed = add_and_norm(x, dense(mixed, f"{layer}.o", WIDTH, WIDTH), f"{layer}.mlp")
        x, normed = add_and_norm(x, net.gated(normed, f"{layer}", dense), f"{layer}.norm")
    net.with_logits(dense(normed, "table", WIDTH, VOCABULARY))
    _write_tokenizer(folder, END_OF_TURN)
    net.save(folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    model = {"context_length": LIMIT, "eos_token_id": END_OF_TURN, "vocab_size": VOCABULARY}
    model["decoder"] = {"filename": "model.onnx", "head_size": HEAD_SIZE}
    search = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0}
    _write(folder / "genai_config.json", {"model": model, "search": search})
    return folder


def t5(folder, *, merged=True, seed=0):
    """Text to text, with a bias by relative position. Both decoders are under one If."""
    net = _Net(seed)
    x = net.Gather(net.weight("table", VOCABULARY, WIDTH), net.ids())
    mask = net.input("attention_mask", _INT64, "batch", "length")
    bias = net.Add(net.padding_bias(mask), net.relative_bias(0, "encoder.bias"))
    config = {"model_type": "t5", "n_positions": LIMIT, "is_encoder_decoder": True}
    _describe(folder, config, END_OF_TEXT, decoder_start_token_id=SPECIAL["<|im_start|>"])
    net.encoded(x, bias, "length").save(folder / "encoder_model.onnx")
    _save_decoders(folder, merged, seed, is_speech=False)
    return folder


def whisper(folder, *, merged=False, seed=0):
    """Speech to text, with learnt positions. The two decoders are files of their own."""
    net = _Net(seed)
    features = net.input("input_features", _FLOAT, "batch", MELS, 2 * FRAMES)
    x = net.Conv(features, net.weight("conv", WIDTH, MELS, 3), strides=[2], pads=[1, 1])
    x = net.Add(net.Transpose(x, perm=[0, 2, 1]), net.weight("frames", FRAMES, WIDTH))
    _describe(
        folder,
        {"model_type": "whisper", "max_target_positions": LIMIT, "is_encoder_decoder": True},
        END_OF_TEXT,
        decoder_start_token_id=SPECIAL["<|startoftranscript|>"],
        suppress_tokens=[1, 2, *range(END_OF_TEXT + 1, VOCABULARY)],
        begin_suppress_tokens=[3, END_OF_TEXT],
        is_multilingual=True,
        lang_to_id={name: SPECIAL[name] for name in ("<|en|>", "<|de|>")},
        task_to_id={name: SPECIAL[f"<|{name}|>"] for name in ("transcribe", "translate")},
        no_timestamps_token_id=SPECIAL["<|notimestamps|>"],
    )
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": MELS}
    sizes = {"chunk_length": 1, "hop_length": 160, "n_fft": 400, "sampling_rate": SAMPLES}
    _write(folder / "preprocessor_config.json", extractor | sizes)
    net.encoded(x, None, FRAMES).save(folder / "encoder_model.onnx")
    _save_decoders(folder, merged, seed, is_speech=True)
    return folder


def _save_decoders(folder, merged, seed, is_speech):
    later, first = (_cross_decoder(seed, has_past, is_speech) for has_past in (True, False))
    if merged:
        _save_merged(later, first, folder / "decoder_model_merged.onnx")
    else:
        later.save(folder / "decoder_with_past_model.onnx")
        first.save(folder / "decoder_model.onnx")


def _cross_decoder(seed, has_past, is_speech):
    net = _Net(seed)
    x = net.Gather(net.weight("table", VOCABULARY, WIDTH), net.ids())
    past = net.past_length("past_key_values.0.decoder.key", HEADS) if has_past else 0
    bias, source_bias = net.causal_bias(past), None
    if is_speech:
        x = net.Add(x, net.Gather(net.weight("positions", LIMIT, WIDTH), net.positions(past)[0]))
    else:
        bias = net.Add(bias, net.relative_bias(past, "decoder.bias"))
        mask = net.input("encoder_attention_mask", _INT64, "batch", "source")
        source_bias = net.padding_bias(mask)
    for layer in range(LAYERS):
        normed = net.rms_norm(x, f"{layer}.norm")
        q, k, v = (net.heads(normed, f"{layer}.{part}", HEADS) for part in "qkv")
        k = net.cached(k, f"{layer}.decoder.key", HEADS, has_past)
        v = net.cached(v, f"{layer}.decoder.value", HEADS, has_past)
        x = net.Add(x, net.attention(q, k, v, bias, f"{layer}.o"))
        q = net.heads(net.rms_norm(x, f"{layer}.cross"), f"{layer}.cross.q", HEADS)
        shape, cross = ("batch", HEADS, "source", HEAD_SIZE), []
        for name in (f"{layer}.encoder.key", f"{layer}.encoder.value"):
            if has_past:
                cross.append(net.input(f"past_key_values.{name}", _FLOAT, *shape))
                continue
            states = net.input("encoder_hidden_states", _FLOAT, "batch", "source", WIDTH)
            # As traced code does, this takes the batch size from the decoder's own tokens.
            rows = net.heads(states, name, HEADS, batch_of=x)
            cross.append(net.Identity(rows, outputs=[net.output(f"present.{name}", *shape)]))
        x = net.Add(x, net.attention(q, *cross, source_bias, f"{layer}.cross.o"))
        x = net.Add(x, net.gated(net.rms_norm(x, f"{layer}.mlp"), f"{layer}", net.dense))
    head = net.transposed("table") if is_speech else net.weight("head", WIDTH, VOCABULARY)
    return net.with_logits(net.MatMul(net.rms_norm(x, "norm"), head))


class _Net:
    """`net.Add(a, b)` adds a node. A weight's values depend only on the seed and its name."""

    def __init__(self, seed, dtype="float32"):
        self.seed, self.dtype = seed, np.dtype(dtype)
        self.type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.nodes, self.weights, self.inputs, self.outputs, self.names = [], {}, {}, {}, 0

    def __getattr__(self, op):
        def add(*inputs, outputs=None, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            outputs = outputs or [self.name()]
            self.nodes.append(helper.make_node(op, names, outputs, **attributes))
            return outputs[0]

        return add

    def name(self):
        self.names += 1
        return f"t{self.names}"

    def constant(self, value):
        array = np.asarray(value, self.dtype if isinstance(value, float) else None)
        return self.Constant(value=numpy_helper.from_array(array))

    def random(self, name):
        return np.random.default_rng([self.seed, *name.encode()])

    def weight(self, name, *shape):
        # Small tables keep a model with a tied head from repeating its last token.
        scale = 0.1 if name in ("table", "conv", "positions") else shape[0] ** -0.5
        self.weights[name] = (self.random(name).standard_normal(shape) * scale).astype(self.dtype)
        return name

    def gain(self, name):
        self.weights[name] = self.random(name).uniform(0.5, 1.5, WIDTH).astype(self.dtype)
        return name

    def transposed(self, name):
        self.weights[f"{name}.T"] = self.weights[name].T
        return f"{name}.T"

    def blocks(self, name, depth, columns):
        random, shape = self.random(name), (columns, depth // _BLOCK)
        low, high = random.integers(1, 16, (2, *shape, _BLOCK // 2), np.uint8)
        self.weights[name] = low | high << 4
        scales = random.uniform(0.15, 0.3, shape) * random.choice([-1, 1], shape) / depth**0.5
        self.weights[f"{name}.scales"] = scales.astype(self.dtype)
        return name, f"{name}.scales"

    def input(self, name, element, *shape):
        self.inputs[name] = helper.make_tensor_value_info(name, element, shape)
        return name

    def output(self, name, *shape):
        self.outputs[name] = helper.make_tensor_value_info(name, self.type, shape)
        return name

    def ids(self):
        return self.input("input_ids", _INT64, "batch", "length")

    def past_length(self, name, heads):
        past = self.input(name, self.type, "batch", heads, "past", HEAD_SIZE)
        return self.Gather(self.Shape(past), 2)

    def positions(self, past):
        """Of the queries and of the keys."""
        total = self.Add(past, self.Gather(self.Shape("input_ids"), 1))
        return self.Range(past, total, 1), self.Range(0, total, 1)

    def distances(self, past):
        queries, keys = self.positions(past)
        return self.Sub(self.Unsqueeze(queries, [1]), keys)

    def causal_bias(self, past):
        return self.Where(self.GreaterOrEqual(self.distances(past), 0), 0.0, -np.inf)

    def padding_bias(self, mask):
        hidden = self.Sub(1.0, self.Cast(self.Unsqueeze(mask, [1, 2]), to=self.type))
        return self.Mul(hidden, float(np.finfo(self.dtype).min))

    def relative_bias(self, past, name):
        buckets = self.Min(self.Abs(self.distances(past)), 7)
        return self.Transpose(self.Gather(self.weight(name, 8, HEADS), buckets), perm=[2, 0, 1])

    def rms_norm(self, x, name):
        mean = self.ReduceMean(self.Pow(x, 2.0), [-1])
        return self.Mul(
            self.gain(name), self.Mul(x, self.Div(1.0, self.Sqrt(self.Add(mean, 1e-5))))
        )

    def dense(self, x, name, depth, columns):
        return self.MatMul(x, self.weight(name, depth, columns))

    def gated(self, x, name, dense):
        gate, up = (dense(x, f"{name}.{part}", WIDTH, 2 * WIDTH) for part in ("gate", "up"))
        product = self.Mul(self.Mul(gate, self.Sigmoid(gate)), up)
        return dense(product, f"{name}.down", 2 * WIDTH, WIDTH)

    def heads(self, x, name, count, batch_of=None):
        batch = self.Gather(self.Shape(batch_of or x), [0])
        shape = self.Concat(batch, [-1, count, HEAD_SIZE], axis=0)
        rows = self.Reshape(self.dense(x, name, WIDTH, count * HEAD_SIZE), shape)
        return self.Transpose(rows, perm=[0, 2, 1, 3])

    def rotated(self, x, cos, sin):
        half = HEAD_SIZE // 2
        low, high = self.Slice(x, [0], [half], [3]), self.Slice(x, [half], [HEAD_SIZE], [3])
        return self.Add(self.Mul(x, cos), self.Mul(self.Concat(self.Neg(high), low, axis=-1), sin))

    def cached(self, new, name, heads, has_past):
        present = [self.output(f"present.{name}", "batch", heads, "past + length", HEAD_SIZE)]
        if not has_past:
            return self.Identity(new, outputs=present)
        past = self.input(f"past_key_values.{name}", self.type, "batch", heads, "past", HEAD_SIZE)
        return self.Concat(past, new, axis=-2, outputs=present)

    def repeated(self, x):
        copies = self.Expand(self.Unsqueeze(x, [2]), [1, 1, HEADS // CACHE_HEADS, 1, 1])
        return self.Reshape(copies, [0, HEADS, -1, HEAD_SIZE])

    def attention(self, q, k, v, bias, name):
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), HEAD_SIZE**-0.5)
        mixed = self.MatMul(self.Softmax(self.Add(scores, bias) if bias else scores, axis=-1), v)
        rows = self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        return self.dense(rows, name, WIDTH, WIDTH)

    def encoded(self, x, bias, length):
        normed = self.rms_norm(x, "encoder.norm")
        q, k, v = (self.heads(normed, f"encoder.{part}", HEADS) for part in "qkv")
        x = self.Add(x, self.attention(q, k, v, bias, "encoder.o"))
        x = self.Add(x, self.gated(self.rms_norm(x, "encoder.mlp"), "encoder", self.dense))
        states = self.output("last_hidden_state", "batch", length, WIDTH)
        self.Identity(self.rms_norm(x, "encoder.last"), outputs=[states])
        return self

    def with_logits(self, x):
        self.Identity(x, outputs=[self.output("logits", "batch", "length", VOCABULARY)])
        self.outputs = {"logits": self.outputs["logits"]} | self.outputs
        return self

    def save(self, path, **options):
        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        ends = list(self.inputs.values()), list(self.outputs.values())
        graph = helper.make_graph(self.nodes, "main", *ends, weights)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **options)


def _save_merged(later, first, path):
    for name in first.outputs.keys() - later.outputs.keys():
        later.Identity(np.zeros((0, HEADS, 1, HEAD_SIZE), later.dtype), outputs=[name])
    outputs = list(first.outputs.values())
    net = _Net(0)
    net.inputs, net.outputs = first.inputs | later.inputs, first.outputs
    net.weights = first.weights | later.weights
    net.If(
        net.input("use_cache_branch", TensorProto.BOOL, 1),
        outputs=list(first.outputs),
        then_branch=helper.make_graph(later.nodes, "with_past", [], outputs),
        else_branch=helper.make_graph(first.nodes, "no_past", [], outputs),
    )
    net.save(path)


def _frequencies(copies):
    return np.tile(1e4 ** -np.arange(0, 1, 2 / HEAD_SIZE), copies).astype("float32")


def _describe(folder, config, stop, **generation):
    _write_tokenizer(folder, stop, ends_text=config["model_type"] == "t5")
    _write(folder / "config.json", config | {"vocab_size": VOCABULARY})
    _write(folder / "generation_config.json", {"eos_token_id": stop, **generation})


def _write_tokenizer(folder, stop, ends_text=False):
    """A model that stops at the end of a turn gets the chat template."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *_WORDS]
    tokenizer = Tokenizer(
        models.BPE({piece: at for at, piece in enumerate(pieces)}, list(map(tuple, _WORDS)))
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    end = tokenizer.id_to_token(stop)
    if ends_text:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {end}", special_tokens=[(end, stop)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    _write(folder / "tokenizer_config.json", {"eos_token": end})
    if stop == END_OF_TURN:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def _write(path, document):
    path.write_text(json.dumps(document))
