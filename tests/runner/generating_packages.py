"""Small packages with state, built straight from docs/formats.md."""

import numpy as np

from tests.runner.open_packages import OpenGraph
from tests.runner.packages import Graph

VOCABULARY, CONTEXT, CHUNK, MAX_SOURCE = 70, 100, 32, 8
ENDLESS = VOCABULARY - 1  # a run whose last token is this ends only when it is cancelled
TABLE = np.random.default_rng(0).normal(size=(101, VOCABULARY)).astype(np.float32)
TABLE[:, ENDLESS] = -np.inf
TOKENIZER = b'{"model": "none"}'


def logits_after(tokens, table=TABLE):
    """What `language_model` gives. A source counts as the first tokens."""
    row = 0
    for token in tokens:
        row = (row * 31 + token + 1) % 1009
    return table[row % len(table)]


def greedy_after(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[-count:]


def state(graph, name, dtype, shape):
    return graph._add_node({"op": "null", "name": name, "inputs": []}, [(dtype, shape)])[0]


def with_state(files, **blocks):
    metadata = files.manifest["metadata"]
    metadata["state"] = [{"name": k, "dtype": v[0], "shape": v[1]} for k, v in blocks.items()]
    for plan in metadata["plans"]:
        plan.setdefault("requires", {}).setdefault("runner_features", []).append("state")
    return files


def accumulator():
    """y is the sum of the x of all runs. It has no symbols."""
    graph, vector = Graph(), ("float32", [4])
    x, total = graph.input("x", *vector), state(graph, "total", *vector)
    graph.output("y", graph.copy(*graph.call("add", [x, total], [(*vector, total.storage)])))
    return with_state(graph.build(), total=vector)


def _store(graph, rows, place):
    graph.kernels.append({"node": len(graph.nodes), "template": "copy", "sources": [], "flops": 0})
    graph.step("__copy", [rows], [place])


def _decoder(table, context, has_source):
    graph = OpenGraph()
    new, past = graph.symbol("new_tokens", 1, CHUNK), graph.symbol("past_tokens")
    tokens = graph.input("tokens", "int64", [new])
    graph.control("__size", [graph.input("position", "int64", [])], symbol=past)
    graph.weight("vocabulary", np.frombuffer(TOKENIZER, np.uint8))
    arguments = [graph.weight("table", table)]
    if has_source:
        length = graph.symbol("source_length", 0, MAX_SOURCE)
        graph.control("__size", [graph.input(length, "int64", [])], symbol=length)
        arguments.append(graph.view(state(graph, "encoded", "int64", [MAX_SOURCE]), [length]))
    cache = state(graph, "cache", "int64", [context])
    _store(graph, tokens, ("int64", [new], cache.storage, graph.formula("*", past, 8)))
    arguments.append(graph.view(cache, [graph.formula("+", past, new)]))
    results = [("float32", [table.shape[1]]), ("int64", [])]
    logits, is_endless = graph.call("next_logits", arguments, results, ["head"], flops=new)
    graph.control("__size", [is_endless], symbol=graph.symbol("endless"))
    graph.control("__loop", condition="endless", body_nodes=0)
    graph.output("logits", logits)
    return graph


def _encoder(source):
    """Audio is at least 4 samples, which it takes for tokens."""
    graph = OpenGraph()
    is_audio = source == "audio"
    length = graph.symbol("source_length", 4 if is_audio else 1, MAX_SOURCE)
    given = graph.input("source", "float32" if is_audio else "int64", [length])
    place = ("int64", [length], state(graph, "encoded", "int64", [MAX_SOURCE]).storage)
    if is_audio:
        _, count = graph.call("to_tokens", [given], [place, ("int64", [])])
    else:
        _store(graph, given, place)
        (count,) = graph.call("count_elements", [given], [("int64", [])])
    graph.output("source_length", count)
    return graph


def language_model(table=TABLE, context=CONTEXT, **generation):
    """`generation` has further keys of metadata.generation."""
    source = generation.get("source")
    decoder, encoder = _decoder(table, context, source), source and _encoder(source)
    decoder.symbols |= encoder.symbols if encoder else {}
    files = decoder.build()
    metadata = files.manifest["metadata"]
    metadata["methods"][0]["name"] = metadata["plans"][0]["method"] = "decode"
    if encoder:
        other = encoder.build()
        files.add_variant(other, method="encode")
        metadata["methods"][1] |= other.manifest["metadata"]["methods"][0] | {"name": "encode"}
    sizes = {"context": context, "chunk": CHUNK, "vocabulary": table.shape[1]}
    metadata["generation"] = sizes | {"files": {"tokenizer.json": "vocabulary"}} | generation
    return with_state(files, cache=("int64", [context]), encoded=("int64", [MAX_SOURCE]))
