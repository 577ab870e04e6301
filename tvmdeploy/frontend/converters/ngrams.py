"""TfIdfVectorizer on integers: every run of tokens is compared with every n-gram."""

import operator
from functools import reduce

import numpy as np

from tvmdeploy.frontend.converters.terms import Term
from tvmdeploy.frontend.onnx_node import Converter, OnnxNode
from tvmdeploy.graph.builder import GraphBuilder
from tvmdeploy.graph.ir import Value
from tvmdeploy.sizes import at_most, maximum, minimum, product


def _zeros(graph: GraphBuilder, tokens: Term, grams: np.ndarray) -> Value:
    return graph.broadcast(Value.constant(0, "float32"), (tokens.value.shape[0], 1, len(grams)))


def _occurrences(tokens: Term, grams: np.ndarray, most_skipped: int) -> Term:
    """[batch, 1, gram], from tokens of [batch, position, 1]."""
    graph, length, size = tokens.graph, tokens.value.shape[1], grams.shape[1]
    total = Term(graph, _zeros(graph, tokens, grams))
    for step in range(1, most_skipped + 2 if size > 1 else 2):
        if at_most(length, (size - 1) * step):
            break
        starts = maximum(length - (size - 1) * step, 0)
        firsts = [minimum(i * step, length) for i in range(size)]
        same = (tokens.part(1, at, at + starts).equals(grams[:, i]) for i, at in enumerate(firsts))
        total += graph.reduce(reduce(operator.and_, same).cast("float32").value, [1], "sum")
    return total


def _tf_idf(graph: GraphBuilder, node: OnnxNode) -> Value:
    x, pool, mode = node[0], np.array(node.attribute("pool_int64s")), node.attribute("mode")
    places = np.array(node.attribute("ngram_indexes"))
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ValueError(f"the mode {mode!r} is unknown")
    if len(set(places)) < len(places) or places.min() < 0:
        raise ValueError("each n-gram needs an output position of its own")
    tokens, counts = Term(graph, x).cast("int64").reshape(product(x.shape[:-1]), x.shape[-1], 1), []
    sizes = range(node.attribute("min_gram_length"), node.attribute("max_gram_length") + 1)
    for size, grams in enumerate(np.split(pool, node.attribute("ngram_counts")[1:]), 1):
        grams = grams.reshape(-1, size)
        if size in sizes and len(grams):
            counts.append(_occurrences(tokens, grams, node.attribute("max_skip_count")).value)
        else:
            counts.append(_zeros(graph, tokens, grams))
    # Outputs that no n-gram names read a zero at the end.
    all_counts = graph.pad(graph.concat(counts, 2), [(0, 0), (0, 0), (0, 1)], 0)
    sources = np.full(places.max() + 1, -1)
    sources[places] = np.arange(len(places))
    result = Term(graph, graph.take(all_counts, {2: Value.constant(sources[None, None])}))
    if mode == "IDF":
        result = result.map("min", 1)
    if mode != "TF" and "weights" in node.attrs:
        result *= np.array(node.attrs["weights"])
    return result.reshape(*x.shape[:-1], len(sources)).value


CONVERTERS: dict[str, Converter] = {"TfIdfVectorizer": _tf_idf}
