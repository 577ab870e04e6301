"""Hugging Face checkpoints, through transformers and PyTorch's own ONNX exporter.

The result is a folder like optimum's, whose encoder gives the cross-attention's keys and values.
"""

import gc
import json
import shutil
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
import transformers
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from tvmdeploy.errors import InputError
from tvmdeploy.frontend.formats.child.cached_modules import Decoder, Encoder, cache_tensors
from tvmdeploy.frontend.formats.child.comparison import Findings, Original, judge
from tvmdeploy.frontend.formats.child.shapes import GivenShapes

_ENCODER_FILE, _TOKENS, _OPSET = "encoder_model.onnx", "input_ids", 20
# The tracer takes sizes of 0 and 1 for fixed, and equal ones for the same.
_TRACED_NEW, _TRACED_PAST, _TRACED_SOURCE = 3, 5, 7
# The comparison appends so many tokens in turn, and has a source of another length.
_STEPS, _COMPARED_SOURCE = (4, 1, 6), 9
_OWN_FILES = {"local_files_only": True, "trust_remote_code": False}
# Some models round their ALiBi bias to bfloat16, which ONNX Runtime cannot multiply.
_WIDEN_BFLOAT16 = rewriter.pattern.RewriteRule(
    lambda op, x, y: op.Mul(x, y),
    lambda op, x, y: op.Cast(
        op.Mul(*(op.Cast(each, to=ir.DataType.FLOAT) for each in (x, y))), to=ir.DataType.BFLOAT16
    ),
    lambda _, x, y: ir.DataType.BFLOAT16 in (x.dtype, y.dtype),
)


def convert(folder: Path, shapes: GivenShapes, output: Path) -> Findings:
    torch.set_grad_enabled(False)
    # Tracing makes millions of objects that stay. Collecting and annotating them only takes time.
    gc.set_threshold(100_000)
    torch.fx.config.do_not_emit_stack_traces = True
    model = _load(folder)
    _freeze_rotary_embeddings(model)
    source = _source(model, _TRACED_SOURCE)
    own, cross = cache_tensors(_forward(model, _tokens(model, 1), source))
    own = [cache.repeat(1, 1, _TRACED_PAST, 1) for cache in own]
    is_text = model.main_input_name == _TOKENS  # audio features have a fixed length
    if source is not None:
        inputs = {model.main_input_name: _open(1) if is_text else None}
        file = output.parent / _ENCODER_FILE
        _export(Encoder(model), (source,), inputs, _names("cross", cross), file)
    inputs = {_TOKENS: _open(1)} | dict.fromkeys(_names("past", own), _open(2))
    inputs |= dict.fromkeys(_names("cross", cross), _open(2) if is_text else None)
    example = (_tokens(model, _TRACED_NEW), *own, *cross)
    _export(Decoder(model, len(own)), example, inputs, ["logits", *_names("present", own)], output)
    shutil.copyfile(folder / "config.json", output.parent / "config.json")
    warnings = _write_tokenizer(folder, output.parent)
    findings = _compare(model, own, output)
    return Findings(findings.differences, findings.warnings + warnings)


def _load(folder: Path) -> Any:
    described = json.loads((folder / "config.json").read_bytes())
    if described.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model of the type "
            f"{described.get('model_type')!r}, and code that comes with a checkpoint is never run. "
            "Upgrade transformers, or export the model with optimum and give that folder."
        )
    config = transformers.AutoConfig.from_pretrained(folder, **_OWN_FILES)
    if (
        type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        and config.is_encoder_decoder
    ):
        kind = transformers.AutoModelForSpeechSeq2Seq
    elif (
        type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        and config.is_encoder_decoder
    ):
        kind = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = transformers.AutoModelForCausalLM
    else:
        raise InputError(
            f"a model of the type {config.model_type!r} does not generate tokens from text or "
            "speech. Export it to ONNX, and give that file."
        )
    model, report = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        weights_only=True,
        output_loading_info=True,
        **_OWN_FILES,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"it lacks weights that generating needs, such as {missing[0]!r}. Give a complete "
            "checkpoint of a model that generates, or export this one to ONNX and give that file."
        )
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        raise InputError("it is a mixture of experts, which is not supported. Use a dense model.")
    return model.eval()


def _freeze_rotary_embeddings(model: Any) -> None:
    """Some change their frequencies past a length. The context ends there."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"


def _tokens(model: Any, count: int) -> torch.Tensor:
    vocabulary = model.get_output_embeddings().weight.shape[0]
    return torch.from_numpy(np.random.default_rng(count).integers(0, vocabulary, (1, count)))


def _source(model: Any, length: int) -> torch.Tensor | None:
    if not model.config.is_encoder_decoder:
        return None
    if model.main_input_name == _TOKENS:
        return _tokens(model, length)
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            model.name_or_path, **_OWN_FILES
        )
    except OSError as error:
        raise InputError(
            "it has no preprocessor_config.json. Copy that of its base model."
        ) from error
    rate = extractor.sampling_rate
    noise = np.random.default_rng(length).normal(0, 0.1, rate).astype(np.float32)
    return extractor(noise, sampling_rate=rate, return_tensors="pt")[model.main_input_name]


def _forward(model: Any, tokens: torch.Tensor, source: torch.Tensor | None) -> Any:
    if source is None:
        return model(input_ids=tokens, use_cache=True)
    return model(**{model.main_input_name: source}, decoder_input_ids=tokens, use_cache=True)


def _names(kind: str, tensors: Sequence[torch.Tensor]) -> list[str]:
    return [f"{kind}.{at // 2}.{('key', 'value')[at % 2]}" for at in range(len(tensors))]


def _open(axis: int) -> Any:
    return {axis: torch.export.Dim.DYNAMIC}


def _export(
    module: torch.nn.Module,
    example: tuple[torch.Tensor, ...],
    inputs: dict[str, Any],
    outputs: list[str],
    file: Path,
) -> None:
    program = torch.onnx.export(
        module.eval(),
        example,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(tuple(inputs.values()),),
        opset_version=_OPSET,
        optimize=False,
        verbose=False,
    )
    _simplify(program.model)
    program.save(file, external_data=True)


def _simplify(model: Any) -> None:
    """The exporter's own optimizer has patterns whose time grows with the square of the layers."""
    optimizer.fold_constants(model, onnx_shape_inference=True)
    rewriter.rewrite(model, [rules.mul_by_1_rule, rules.add_0_rule, _WIDEN_BFLOAT16])
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    passes.NameFixPass()(model)


def _write_tokenizer(folder: Path, destination: Path) -> list[str]:
    """As transformers builds it, which may differ from the checkpoint's file. Gives any warning."""
    has_own = (folder / "tokenizer.json").is_file()
    if not (has_own or [*folder.glob("vocab.json"), *folder.glob("*.model")]):
        return []
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_OWN_FILES)
        tokenizer.backend_tokenizer.save(str(destination / "tokenizer.json"))
    except Exception:
        traceback.print_exc()
        if not has_own:
            return [
                "no tokenizer.json could be made of its vocabulary, so it takes only token ids."
            ]
    return []


def _compare(model: Any, own: Sequence[torch.Tensor], decoder: Path) -> Findings:
    """A few tokens at a time through the exported cache, against all at once in transformers."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def session(file: Path) -> Any:
        return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    tokens, source = _tokens(model, sum(_STEPS)), _source(model, _COMPARED_SOURCE)
    names = _names("past", own)
    feeds = {name: cache[:, :, :0].numpy() for name, cache in zip(names, own, strict=True)}
    if source is not None:
        cross = session(decoder.parent / _ENCODER_FILE).run(
            None, {model.main_input_name: source.numpy()}
        )
        feeds |= zip(_names("cross", cross), cross, strict=True)
    ends, rows, stepper = np.cumsum(_STEPS), [], session(decoder)
    for part in np.split(tokens.numpy(), ends[:-1], axis=1):
        logits, *caches = stepper.run(None, feeds | {_TOKENS: part})
        feeds |= zip(names, caches, strict=True)
        rows.append(logits[0, -1])
    expected = _forward(model, tokens, source).logits[0].numpy()[ends - 1]
    return judge(Original("transformers", lambda _: [expected]), [], {"logits": np.stack(rows)})
