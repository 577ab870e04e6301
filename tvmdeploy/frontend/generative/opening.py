"""Opens a language or speech model, from any of the forms that it is published in."""

import logging
from dataclasses import replace
from pathlib import Path

from tvmdeploy.files import StrPath
from tvmdeploy.frontend.generative.decoder import (
    make_canonical,
    require_caches,
    rotary_limit,
    split_branches,
    vocabulary_of,
)
from tvmdeploy.frontend.generative.editing import Editor
from tvmdeploy.frontend.generative.encoder import canonical_encoder
from tvmdeploy.frontend.generative.kinds import find_layout
from tvmdeploy.frontend.generative.layout import DECODER, ENCODER, FIRST, Layout, layout_of
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.generative.probing import takes_several_tokens
from tvmdeploy.frontend.generative.settings import Settings
from tvmdeploy.frontend.generative.signature import signature_of
from tvmdeploy.package.generation import LOGITS, NEW_TOKENS, PAST_TOKENS, SOURCE_LENGTH, TOKENS

_log = logging.getLogger(__name__)


def open_generative(
    model: StrPath, *, context: int | None = None, accept_conversion: bool = False
) -> GenerativeModel:
    origin, layout = Path(model), find_layout(model)
    settings = Settings(layout.folder)
    settings.context(context)  # to refuse one before the export, which is slow
    if is_exported := bool(layout.checkpoint):
        from tvmdeploy.frontend.formats.conversion import converted_checkpoint

        export = converted_checkpoint(origin, layout.folder, layout.files(), accept_conversion)
        settings, layout = Settings(export, layout.folder), layout_of(export)
    _log.info("reading %s of %s", " and ".join(layout.graphs.values()), layout.folder)
    return _canonical(origin, layout, settings, context, is_exported)


def _canonical(
    origin: Path, layout: Layout, settings: Settings, wanted: int | None, is_compared: bool
) -> GenerativeModel:
    """A model that `is_compared` with its framework is known to take several tokens."""
    graphs = {role: Editor(layout.folder / name) for role, name in layout.graphs.items()}
    decoder, first = split_branches(graphs[DECODER])
    decoder.reserve(TOKENS, LOGITS)
    decoder.prune()
    require_caches(decoder, ENCODER in graphs)
    signature, context = signature_of(decoder), settings.context(wanted, rotary_limit(decoder))
    takes_one = decoder.dims(signature.tokens)[-1] == 1
    vocabulary, encoder = vocabulary_of(decoder, signature, settings), None
    if ENCODER in graphs:
        first = graphs.get(FIRST, first)
        encoder = canonical_encoder(graphs[ENCODER], first, decoder, signature, settings)
    make_canonical(decoder, signature, settings, vocabulary, encoder.results if encoder else {})
    generation = settings.generation(context, vocabulary, encoder.source if encoder else None)
    dims = {
        NEW_TOKENS: range(1, generation.chunk + 1),
        PAST_TOKENS: range(context),
        SOURCE_LENGTH: range(1, settings.source_limit(context) + 1),
    }
    caches = {name: cache.output for name, cache in signature.caches.items()}
    source = decoder.source(origin, dims)
    model = GenerativeModel(origin, source, caches, None, generation, settings.files())
    is_causal = all(each.joined_by == "GroupQueryAttention" for each in signature.caches.values())
    if takes_one or not (is_compared or is_causal or takes_several_tokens(model)):
        model = _token_by_token(model, is_slow=encoder is None)
    return replace(model, encoder=encoder.model.source(origin, dims) if encoder else None)


def _token_by_token(model: GenerativeModel, is_slow: bool) -> GenerativeModel:
    """A decoder that follows an encoder is given few tokens, so it loses little."""
    _log.log(
        logging.WARNING if is_slow else logging.INFO,
        "%s was exported for one new token at a time, so it reads a prompt as slowly as it "
        "generates. Compile its checkpoint instead.",
        model.origin,
    )
    decoder = replace(model.decoder, dims={**model.decoder.dims, NEW_TOKENS: 1})
    return replace(model, decoder=decoder, generation=replace(model.generation, chunk=1))
