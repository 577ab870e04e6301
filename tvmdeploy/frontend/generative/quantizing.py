"""Gives a generative model block weights."""

import hashlib
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from threadpoolctl import threadpool_limits

from tvmdeploy.frontend.generative.activations import Activations, Input, input_of
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.quantizing.block_model import matrices_of, with_blocks
from tvmdeploy.frontend.quantizing.block_rounding import Blocks, plan_feedback, round_blocks
from tvmdeploy.frontend.quantizing.block_selection import Matrix
from tvmdeploy.frontend.quantizing.kinds import bits_of, refuse_quantized
from tvmdeploy.frontend.source import ModelSource

CALIBRATION_SEED = 0
_CALIBRATION_TOKENS = 1024

_log = logging.getLogger(__name__)


def quantize_generative(model: GenerativeModel, quantize: str) -> GenerativeModel:
    """8 bits need only the weights. 4 bits are fitted to text that the 8-bit model writes."""
    bits = bits_of(quantize)
    sources = [model.decoder, *filter(None, [model.encoder])]
    for source in sources:
        refuse_quantized(source.proto, model.origin)
    matrices = matrices_of(*sources)
    fine = _with_blocks(model, {each: round_blocks(each[0].read(), 8) for each in matrices})
    if bits == 8:
        return fine
    inputs = {found for each in matrices for use in each if (found := input_of(model, use))}
    with tempfile.TemporaryFile() as file:
        activations = Activations(file)
        _log.info("sampling %d tokens to quantize %s", _CALIBRATION_TOKENS, model.origin)
        activations.record(fine, inputs, _CALIBRATION_TOKENS, CALIBRATION_SEED)
        del fine
        # The products are small and many. On a busy machine BLAS's threads make them far slower.
        with threadpool_limits(1, "blas"):
            blocks = _fitted(model, matrices, activations, bits)
    fitted = _with_blocks(model, blocks)
    return replace(fitted, decoder=replace(fitted.decoder, fitted_sha256=_digest(blocks)))


def _digest(blocks: Mapping[Matrix, Blocks]) -> str:
    """Another CPU may sample other text, and so give other weights. `verify` has to know."""
    digest = hashlib.sha256()
    for each in blocks.values():
        digest.update(each.codes.data)
        digest.update(each.scales.data)
    return digest.hexdigest()


def _fitted(
    model: GenerativeModel, matrices: Sequence[Matrix], activations: Activations, bits: int
) -> dict[Matrix, Blocks]:
    # Queries, keys and values read the same rows, and so share the work on those.
    siblings: dict[tuple[Input, ...], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        siblings[tuple(filter(None, (input_of(model, use) for use in matrix)))].append(matrix)
    blocks: dict[Matrix, Blocks] = {}
    for inputs, group in siblings.items():
        bands = plan_feedback(activations.rows(inputs, group[0][0].shape[0]))
        blocks |= {matrix: round_blocks(matrix[0].read(), bits, bands) for matrix in group}
    return blocks


def _with_blocks(model: GenerativeModel, blocks: Mapping[Matrix, Blocks]) -> GenerativeModel:
    def rewritten(source: ModelSource) -> ModelSource:
        return replace(source, proto=with_blocks(source, blocks), unquantized=source)

    encoder = model.encoder and rewritten(model.encoder)
    return replace(model, decoder=rewritten(model.decoder), encoder=encoder, unquantized=model)
