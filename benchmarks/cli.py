"""The subcommands and their options. A subcommand's module is imported only when it runs."""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.arm.cores import CORES
from tvmdeploy.cli.arguments import input_shapes, positive_int
from tvmdeploy.errors import Error, InputError

PEER_MODELS = (
    *("resnet18", "resnet50", "mobilenetv2", "mobilenetv3", "efficientnet", "shufflenet"),
    *("unet", "minilm", "vit", "audio"),
)
_MAIN_MODELS = ("resnet50", "mobilenetv2", "minilm")
_OPEN_MODELS = (
    *("minilm", "minilm_quantized", "piper", "kokoro", "kokoro_quantized", "resnet50_open"),
    *("detr_open", "wav2vec2", "yolo", "faster_rcnn"),
)
_KERAS = ("keras_mobilenetv2", "keras_mobilenetv3", "keras_efficientnetv2", "keras_resnet50")
_KERAS_INT8 = tuple(f"{name}_int8" for name in _KERAS)
_QUANTIZED_MODELS = ("resnet50_qdq", "mobilenetv2_qdq", "minilm_quantized", *_KERAS_INT8)
_PRESET_MODELS = ("mobilenetv2", "resnet50", "detr", "resnet50_qdq", "keras_efficientnetv2_int8")
_ARM_MODELS = (*_KERAS, "minilm", *_KERAS_INT8, "minilm_quantized")
MODULES = {"peers": "peers.command", "arm": "arm.command", "cycles": "arm.profile"}


def _subcommand(
    subparsers: Any,
    name: str,
    summary: str,
    *,
    models: Sequence[str] = (),
    files: bool = True,
    rounds: int = 0,
    threads: Sequence[int] = (),
) -> Callable[..., Any]:
    """Adds the shared options for which a default is given, and returns a function that adds more.

    `files` says whether ONNX files are accepted beside the named models.
    """
    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(input_shapes={}, folder=None)

    def add(flag: str, text: str, **settings: Any) -> None:
        if default := settings.get("default"):
            words = default if isinstance(default, list | tuple) else [default]
            text += f" (default: {' '.join(map(str, words))})"
        parser.add_argument(flag, help=text, **settings)

    if models:
        text = "a model's name, from docs/development.md" + ", or an ONNX file" * files
        add("models", text, nargs="*", metavar="MODEL", default=models)
        text = "holds the named models (default: $TVMDEPLOY_MODELS or ~/.cache/tvmdeploy/models)"
        add("--model-folder", text, type=Path, metavar="DIR")
    if models and files:
        add("--input-shapes", 'of the ONNX files, as "x:[1,3,64,64]"', type=input_shapes)
    if rounds:
        add("--rounds", "samples of each side", type=positive_int, metavar="N", default=rounds)
    if threads:
        add("--threads", "counts", type=positive_int, nargs="+", metavar="N", default=threads)
    if name not in ("models", "search", "cycles"):
        add("--folder", "keep the packages and other working files here", type=Path, metavar="DIR")
    return add


def _count(default: int) -> dict[str, Any]:
    return {"type": positive_int, "metavar": "N", "default": default}


def _add_inference_subcommands(verbs: Any) -> None:
    text = "Time float32 inference against ONNX Runtime, OpenVINO, MNN and LiteRT"
    add = _subcommand(verbs, "peers", text, models=PEER_MODELS, rounds=12, threads=[1, 2])
    peers = ["onnxruntime", "openvino", "mnn", "litert"]
    add("--peers", "the runtimes to time", nargs="*", choices=peers, default=peers)
    add("--skip", "parts to leave out", nargs="+", choices=["growth", "roofline"], default=[])
    add("--all-kernels", "list every kernel, not only the worst", action="store_true")
    add("--tune", "tune for each model and thread count", type=positive_int, metavar="SECONDS")
    add("--records", "keep tuning records here, or use those there", type=Path, metavar="DIR")
    add("--json", "save the results", type=Path, metavar="FILE")
    add("--load", "show saved results instead of measuring", type=Path, metavar="FILE")
    add("--chart", "write the chart as SVG", type=Path, metavar="FILE")

    text = "Time one open package at several sizes, against fixed ones and ONNX Runtime"
    add = _subcommand(
        verbs, "sizes", text, models=_OPEN_MODELS, files=False, rounds=8, threads=[1, 2]
    )
    add(
        "--no-fixed",
        "leave out the fixed packages, which take long to compile",
        action="store_true",
    )

    text = "Compare run, load and compile times with another installation of tvmdeploy"
    add = _subcommand(verbs, "compare", text, models=PEER_MODELS, rounds=20, threads=[1, 2])
    add("--against", "the other installation's interpreter", required=True, metavar="PYTHON")
    add("--compile-rounds", "compilations by each installation", **_count(2))

    text = "Time the start to the first result against ONNX Runtime, and measure the footprint"
    _subcommand(verbs, "startup", text, models=_MAIN_MODELS, rounds=7, threads=[1, 2])

    text = "Measure the size, load time, speed and compile time of the presets' packages"
    add = _subcommand(verbs, "presets", text, models=_PRESET_MODELS, rounds=8, threads=[1, 2])
    text = "the interpreter of the installation that compiles one variant (default: this one)"
    add("--against", text, metavar="PYTHON")
    add("--compile-rounds", "compilations of each kind", **_count(1))

    text = "Measure quantized models' speed and error, and the size of each kind of package"
    add = _subcommand(
        verbs, "precision", text, models=_QUANTIZED_MODELS, files=False, rounds=5, threads=[1, 2]
    )
    add("--samples", "inputs to measure the error on", **_count(24))
    add("--no-sizes", "leave out the packages' sizes", action="store_true")

    text = "Time the OpenCL path against the CPU path and TVM's dlight schedules"
    _subcommand(verbs, "opencl", text, models=_MAIN_MODELS, rounds=3)


def _add_arm_subcommands(verbs: Any) -> None:
    cores = {"nargs": "+", "choices": list(CORES), "default": ["a55", "a76", "x2"]}
    text = "Count modelled cycles on ARM cores, against LiteRT, MNN and ONNX Runtime"
    add = _subcommand(verbs, "arm", text, models=_ARM_MODELS)
    add("--half", "models to count in float16 too", nargs="*", metavar="MODEL", default=_KERAS[:3])
    add("--cores", "the cores to model", **cores)
    peers = ["litert", "mnn", "onnxruntime"]
    add("--peers", "the runtimes to count", nargs="*", choices=peers, default=peers)
    add("--target", "of our packages", default="android-arm64")
    add("--prepare", "count only the peers, whose counts are kept", action="store_true")

    add = _subcommand(verbs, "cycles", "List the modelled cycles of AArch64 packages' kernels")
    add("packages", "a package for AArch64", nargs="+", type=Path, metavar="PACKAGE")
    add("--cores", "the cores to model", **cores)
    add("--by-kind", "add up the kernels of each kind", action="store_true")
    add("--assembly", "print the hottest blocks of the kernels that match", metavar="REGEX")
    add("--blocks", "for each of those kernels", **_count(3))
    add("--exact", "compute the multiply-adds, if branches depend on them", action="store_true")
    add("--input", "an npz file (default: random inputs)", type=Path, metavar="FILE")
    add("--variant", "the one to run (default: the runner's choice)", metavar="NAME")
    add("--runner", "a static rtvm for AArch64 (default: built)", type=Path, metavar="FILE")


def _add_generative_subcommands(verbs: Any) -> None:
    def subcommand(name: str, summary: str, checkpoint: str) -> Callable[..., Any]:
        add = _subcommand(verbs, name, summary, rounds=8, threads=[1, 2])
        add("--checkpoint", "a name on Hugging Face", metavar="NAME", default=checkpoint)
        text = "the peers are installed and built here (default: peers, in the models' folder)"
        add("--peer-folder", text, type=Path, metavar="DIR")
        add("--prepare", "build, convert and compile, and time nothing", action="store_true")
        add("--reuse", "use the packages that are in --folder already", action="store_true")
        return add

    text = "Time a language model in 4 bits against llama.cpp and onnxruntime-genai"
    add = subcommand("generate", text, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--text", "measure the perplexity on the start of this file", type=Path, metavar="FILE")
    add("--windows", "of 512 tokens, for the perplexity", **_count(8))

    text = "Time Whisper against CTranslate2, whisper.cpp and ONNX Runtime"
    add = subcommand("transcribe", text, "openai/whisper-tiny")
    text = "up to 30 s of English speech (default: whisper.cpp's sample)"
    add("--audio", text, type=Path, metavar="FILE")
    precisions = ["float32", "int8"]
    add("--precisions", "of the weights", nargs="+", choices=precisions, default=precisions)


def _add_overhead_subcommands(verbs: Any) -> None:
    text = "Time `tvmdeploy compile` on a cache hit"
    _subcommand(verbs, "cache", text, models=["resnet50"], rounds=7)
    _subcommand(verbs, "session", "Time `Session.run` on a tiny model", rounds=400)

    text = "Time what `tvmdeploy run` adds to an inference. Empties each device's store"
    add = _subcommand(verbs, "deploy", text, models=["resnet50"], rounds=9)
    add("--on", "a device; may be repeated", action="append", required=True, metavar="WHERE")

    add = _subcommand(verbs, "scaling", "Measure how compile time and memory grow with the graph")
    graphs = ["chain", "fan", "skips", "blocks"]
    add("--graphs", "the synthetic graphs", nargs="+", choices=graphs, default=graphs)
    add("--nodes", "of the smaller graph; the larger has ten times as many", **_count(1000))


def _add_tuning_subcommands(verbs: Any) -> None:
    text = "Measure what tuning gains and costs"
    add = _subcommand(verbs, "tuning", text, models=["mobilenetv2"], rounds=21)
    parts = ["cpu", "opencl", "servers"]
    add("--parts", "what to measure", nargs="+", choices=[*parts, "trial"], default=parts)
    add("--time-budget", "for cpu and opencl", type=positive_int, metavar="SECONDS", default=180)
    add("--on", "the device, for trial", metavar="WHERE", default="local")
    add("--trials", "for trial", **_count(200))

    add = _subcommand(verbs, "search", "Count the tuner's trials on recorded configuration spaces")
    add("--seeds", "searches to average", **_count(20))
    add("--record", "measure the spaces again first, on this machine", action="store_true")


def _add_nightly_subcommands(verbs: Any) -> None:
    text = "Count the false alarms and catches of `tvmdeploy bench`"
    add = _subcommand(verbs, "detection", text, rounds=100, threads=[1])
    add("--identical", "nights with the same package", type=int, metavar="N", default=100)
    add("--rebuilt", "nights with other bytes, as fast", type=int, metavar="N", default=100)
    add("--slower", "nights with a tenth more work", type=int, metavar="N", default=100)
    states = ["quiet", "busy"]
    add("--conditions", "of the machine", nargs="+", choices=states, default=states)
    add("--neighbours", "processes that keep it busy", **_count(1))

    add = _subcommand(verbs, "report", "Measure how `tvmdeploy report` grows with the history")
    add("--cases", "in each history", **_count(100))
    add("--nights", "of the larger history; the smaller has a tenth", **_count(1096))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure tvmdeploy, and print Markdown tables. Run it on an idle machine.",
        epilog="The exit code is 1 if outputs are wrong or a figure misses its goal.",
    )
    verbs = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
    text = "Download or export models ahead of time, and print their paths"
    _subcommand(verbs, "models", text, models=["resnet18", *_MAIN_MODELS], files=False)
    _add_inference_subcommands(verbs)
    _add_arm_subcommands(verbs)
    _add_generative_subcommands(verbs)
    _add_overhead_subcommands(verbs)
    _add_tuning_subcommands(verbs)
    _add_nightly_subcommands(verbs)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    module = MODULES.get(options.subcommand, options.subcommand)
    options.keep_files = options.folder is not None
    try:
        with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as temporary:
            options.folder = (options.folder or Path(temporary)).absolute()
            try:
                options.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot create the folder: {error}. Check --folder.") from error
            importlib.import_module(f"benchmarks.{module}").run(options)
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    return 0
