"""The differential test covers what it claims to, and would notice a wrong result."""

import numpy as np
import onnx
import pytest

from tests.differential.bounds import MODELLED, bounds, mismatch
from tests.differential.builder import Builder
from tests.differential.generator import MOTIFS, OPEN_MOTIFS, QUICK_SEEDS, generate, generate_open
from tests.differential.graphs import reduced

COVERED = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("BatchNormalization", "LayerNormalization", "InstanceNormalization", "Softmax"),
    *("ReduceMean", "Reshape", "Transpose", "Slice", "Concat", "Split", "Pad", "Gather"),
    *("Resize", "DepthToSpace", "Add", "Sub", "Mul", "Div", "Relu", "Clip", "Sigmoid", "Erf"),
    *("Sqrt", "Cast", "Less", "Where", "QuantizeLinear", "DequantizeLinear"),
}


@pytest.fixture(scope="module")
def quick():
    """The graphs of the quick seeds, the motifs in each, and the motifs that each dropped."""
    return tuple(zip(*map(generate, QUICK_SEEDS), strict=True))


def test_the_quick_seeds_cover_every_motif_and_drop_few(quick):
    graphs, used, dropped = quick
    assert {motif for motifs in used for motif in motifs} == set(MOTIFS)
    assert sum(map(len, dropped)) <= 0.03 * sum(map(len, used))
    operators = {node.op for graph in graphs for node in graph.nodes}
    assert COVERED <= operators <= MODELLED
    assert len(operators) >= 65


def test_most_graphs_share_values_and_have_several_outputs(quick):
    def shares_a_value(graph):
        read = [name for node in graph.nodes for name in node.inputs if name not in graph.leaves]
        return len(read) > len(set(read))

    graphs, _, _ = quick
    assert min(len(graph.nodes) for graph in graphs) >= 12
    assert np.mean([shares_a_value(graph) for graph in graphs]) > 0.8
    assert np.mean([len(graph.outputs) > 1 for graph in graphs]) > 0.8


def test_some_output_is_the_long_tail_of_a_softmax(quick):
    tails = [
        graph.values[node.outputs[0]].min()
        for graph in quick[0]
        for node in graph.nodes
        if node.op == "Softmax" and node.outputs[0] in graph.outputs
    ]
    assert min(tails) < 1e-10


def test_a_seed_always_gives_the_same_valid_model(quick):
    model = quick[0][3].model()
    onnx.checker.check_model(model, full_check=True)
    assert generate(3)[0].model() == model


def test_most_elements_are_held_to_a_thousandth_of_themselves(quick):
    shares = [
        np.mean(bound <= 1e-3 * np.abs(graph.values[name]) + 1e-29)
        for graph in quick[0]
        for name, bound in bounds(graph).items()
    ]
    assert np.mean(shares) > 0.8


@pytest.mark.slow
def test_open_graphs_use_every_motif_and_have_empty_results():
    graphs, used, _ = zip(*map(generate_open, range(80)), strict=True)
    assert {motif for motifs in used for motif in motifs} == {*MOTIFS, *OPEN_MOTIFS}
    operators = {node.op for graph in graphs for node in graph.nodes}
    assert {"NonZero", "Compress", "Range", "If", "Loop", "Scan"} <= operators
    shapes = (
        each.values[name].shape for g in graphs for each in g.at_each_size() for name in g.outputs
    )
    assert any(0 in shape for shape in shapes)


def graph_of(build):
    b = Builder(0)
    b.shared.append(output := build(b))
    return b.graph(), output, b.values[output].copy()


def test_an_error_in_the_tail_of_a_softmax_is_caught():
    graph, output, y = graph_of(lambda b: b.op("Softmax", b.input(np.float32([0, -1, -30]))))
    assert mismatch(graph, {output: y}) is None
    y[2] *= 1.01
    assert "1 of 3 elements" in mismatch(graph, {output: y})


def test_an_error_in_a_small_channel_is_caught():
    def build(b):
        weight = b.normal(2, 4, 3, 3) * np.float32([1, 1e-7]).reshape(2, 1, 1, 1)
        return b.op("Conv", b.input(b.normal(1, 4, 8, 8)), weight, kernel_shape=[3, 3])

    graph, output, y = graph_of(build)
    y[0, 1] *= 1.01
    assert "[0, 1, " in mismatch(graph, {output: y})


def test_a_sum_that_cancels_may_be_off_by_the_rounding_of_its_terms():
    terms = np.float32([1e4, 1e-3, -1e4])
    graph, output, _ = graph_of(lambda b: b.op("ReduceSum", b.input(terms)))
    assert mismatch(graph, {output: np.float32([1e-3])}) is None
    assert mismatch(graph, {output: np.float32([0])}) is None
    assert mismatch(graph, {output: np.float32([2])})


def test_only_a_value_beside_a_tie_may_round_the_other_way():
    x = np.float32([1.2500001, 1.2])
    graph, output, _ = graph_of(lambda b: b.op("Round", b.op("Mul", b.input(x), 2.0)))
    assert mismatch(graph, {output: np.float32([2, 2])}) is None
    assert mismatch(graph, {output: np.float32([3, 3])})


@pytest.mark.parametrize("wrong", [np.nextafter(np.float32(1), 2), np.nan, np.inf])
def test_a_copy_has_to_be_exact(wrong):
    graph, output, _ = graph_of(lambda b: b.op("Tile", b.input(np.float32([1])), [2]))
    assert mismatch(graph, {output: np.float32([1, wrong])})


def test_reducing_leaves_only_the_nodes_at_fault():
    def fails(graph):
        made = {node.outputs[0] for node in graph.nodes if node.op == "Softmax"}
        return any(node.op == "MatMul" and node.inputs[0] in made for node in graph.nodes)

    graph = next(graph for graph, _, _ in map(generate, QUICK_SEEDS) if fails(graph))
    assert [node.op for node in reduced(graph, fails).nodes] == ["Softmax", "MatMul"]
