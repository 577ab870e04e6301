"""The whole way from a float model to a quantized one."""

import logging
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnxruntime.quantization import QDQQuantizer, QuantType, TensorData

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.onnx_order import all_nodes, keep_needed_nodes, standard_opset
from tvmdeploy.frontend.quantizing.balancing import balance, find_factors
from tvmdeploy.frontend.quantizing.draft import Draft
from tvmdeploy.frontend.quantizing.ranges import Range, measure_ranges
from tvmdeploy.frontend.quantizing.samples import Samples
from tvmdeploy.frontend.quantizing.scales import Scales
from tvmdeploy.frontend.quantizing.selection import select
from tvmdeploy.frontend.quantizing.weights import (
    fold_into_convolutions,
    quantize_tables,
    weight_axes,
)

_FIRST_PER_CHANNEL_OPSET = 13
_SUFFIXES = ("_scale", "_zero_point", "_quantized")

_Products = Mapping[str, list[onnx.NodeProto]]

_log = logging.getLogger(__name__)


def quantize_model(draft: Draft, data: Samples | Scales) -> tuple[onnx.ModelProto, Scales]:
    """From samples, or from the scales that samples once gave for this model."""
    fold_into_convolutions(draft)
    axes, chosen = weight_axes(draft), select(draft)
    if not quantize_tables(draft) and not axes:
        raise InputError(
            f"{draft.origin} has nothing to quantize: no convolution, product or embedding table "
            "with float32 weights. Leave out --quantize and --calibration, or export it as float32."
        )
    products = {x: nodes for x, nodes in chosen.products.items() if x not in chosen.tensors}
    if isinstance(data, Scales):
        _apply(draft, data, products)
    else:
        data = _calibrate(draft, data, chosen.tensors, products, chosen.follows)
    return _insert_pairs(draft, data.ranges, axes), data


def _calibrate(
    draft: Draft,
    samples: Samples,
    tensors: Collection[str],
    products: _Products,
    follows: Mapping[str, str],
) -> Scales:
    """This balances the products too."""
    measured, squares = measure_ranges(draft, samples, tensors, products)
    ranges, factors = _usable(measured), {}
    for x, nodes in products.items():
        if x in ranges:
            low, high = ranges.pop(x)
            factors[x] = find_factors(draft, nodes, (low, high), squares[x])
            balance(draft, x, nodes, factors[x])
            ranges[nodes[0].input[0]] = (low * factors[x]).min(), (high * factors[x]).max()
    for name in ranges:
        leader = name
        while follows.get(leader) in ranges:
            leader = follows[leader]
        ranges[name] = ranges[leader]
    return Scales({n: (float(low), float(high)) for n, (low, high) in ranges.items()}, factors)


def _apply(draft: Draft, scales: Scales, products: _Products) -> None:
    def refusal(name: str) -> InputError:
        return InputError(
            f"the package was not quantized from {draft.origin}: its scales for {name!r} do not "
            "fit. Give the package's own model, or compile this one."
        )

    for x, factors in scales.factors.items():
        if x not in products or draft.values[x].shape[-1:] != factors.shape:
            raise refusal(x)
        balance(draft, x, products[x], factors)
    for name in scales.ranges:
        if not draft.is_float_activation(name):
            raise refusal(name)


def _usable(ranges: Mapping[str, Range]) -> dict[str, Range]:
    infinite = [name for name, ends in ranges.items() if not np.isfinite(ends).all()]
    zero = [name for name, ends in ranges.items() if not np.any(ends)]
    for names, fault in ((infinite, "NaN or infinite for some"), (zero, "zero for all")):
        if names:
            more = f" (like {len(names) - 1} more)" if names[1:] else ""
            _log.warning(
                "%r%s is %s calibration samples, so it has no range and stays float32",
                *(names[0], more, fault),
            )
    return {name: ends for name, ends in ranges.items() if name not in (*infinite, *zero)}


def _insert_pairs(
    draft: Draft, ranges: Mapping[str, tuple[float, float]], axes: Mapping[str, int]
) -> onnx.ModelProto:
    model = draft.model(draft.outputs)
    for info in model.graph.output:
        if info.name in ranges:
            info.CopyFrom(draft.info(info.name))
    model.graph.value_info.extend(map(draft.info, ranges))
    # Without this mark, the quantizer writes the model to a file to infer its types.
    onnx.helper.set_model_props(model, {"onnx.infer": "onnxruntime.quant"})
    # The quantizer does not check that the names it makes up are free.
    made_up = {name + suffix for name in (*ranges, *axes) for suffix in _SUFFIXES}
    aliases = {
        name: draft.add(name, draft.values[name]) for name in sorted(made_up & {*draft.values})
    }
    _swap_names(model.graph, aliases)
    opset = standard_opset(model.opset_import, 0)
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range={
            aliases.get(name, name): TensorData(
                lowest=np.asarray(low, np.float32), highest=np.asarray(high, np.float32)
            )
            for name, (low, high) in ranges.items()
        },
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[],  # the tensors are named below instead
        # Its own pair has scales by channel in any opset, which spares converting an old model.
        extra_options={"UseQDQContribOps": opset < _FIRST_PER_CHANNEL_OPSET},
    )
    for name in ranges:
        quantizer.quantize_activation_tensor(aliases.get(name, name))
    for name, axis in axes.items():
        quantizer.quantize_weight_tensor_per_channel(aliases.get(name, name), axis)
    model = quantizer.quantize_model()
    _swap_names(model.graph, aliases)
    keep_needed_nodes(model.graph, draft.origin)
    return model


def _swap_names(graph: onnx.GraphProto, pairs: Mapping[str, str]) -> None:
    other = {**pairs, **{second: first for first, second in pairs.items()}}
    for entries in (graph.input, graph.output, graph.value_info, graph.initializer):
        for entry in entries:
            entry.name = other.get(entry.name, entry.name)
    for node in all_nodes(graph.node):
        for names in (node.input, node.output):
            names[:] = [other.get(name, name) for name in names]
