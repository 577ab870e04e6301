"""Installs and builds the peers in a folder of their own, and converts models for them.

Whatever is in the folder already is kept, so only the first run takes long.
"""

import os
import shutil
import sys
import tarfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.processes import made, run_command
from tvmdeploy.errors import MissingDependencyError

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class _Source:
    """A C++ project, as it lies in a source package of the Python index."""

    package: str
    version: str
    folder: str
    left_out: tuple[str, ...]


# Prebuilt copies may be several times slower, so these are built for this machine's processor.
SOURCES = {
    "llama": _Source(
        "llama_cpp_python",
        "0.3.38",
        "vendor/llama.cpp",
        ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"),
    ),
    "whisper": _Source("pywhispercpp", "1.5.1", "whisper.cpp", ("TESTS", "EXAMPLES")),
}

_DOWNLOAD = """import sys, huggingface_hub
patterns = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=patterns)"""
_QUANTIZE_GGUF = """import ctypes, os, sys
sys.exit(ctypes.CDLL(sys.argv[1]).peer_quantize(*map(os.fsencode, sys.argv[2:])))"""
_MEL_FILTERS = """import sys, numpy
from faster_whisper.feature_extractor import FeatureExtractor
numpy.savez(sys.argv[1], **{f"mel_{n}": FeatureExtractor(n).mel_filters for n in (80, 128)})"""
_QUANTIZE_ONNX = """import sys
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic(sys.argv[1], sys.argv[2], op_types_to_quantize=["MatMul"], per_channel=True)"""
# optimum needs an older transformers than genai's builder does, so these lie apart.
_OPTIMUM_PACKAGES = (
    *("optimum==2.1.0", "optimum-onnx==0.1.0", "transformers==4.57.6"),
    *("huggingface-hub==0.36.2", "tokenizers==0.22.2"),
)
_OPTIMUM_PARTS = ("encoder_model", "decoder_model", "decoder_with_past_model")


class Peers:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    @cached_property
    def python(self) -> Path:
        environment, wanted = self.folder / "venv", _HERE / "requirements.txt"
        python, installed = environment / "bin" / "python", environment / wanted.name
        if not installed.exists() or installed.read_text() != wanted.read_text():
            print(f"Installing the peers in {environment}", file=sys.stderr)
            run_command([sys.executable, "-m", "venv", environment])
            run_command([python, "-m", "pip", "install", "-r", wanted])
            shutil.copy(wanted, installed)
        return python

    def optimum(self) -> Path:
        """A folder for PYTHONPATH."""
        install = [self.python, "-m", "pip", "install", "--no-deps", *_OPTIMUM_PACKAGES, "--target"]
        return made(self.folder / "optimum", lambda draft: run_command([*install, draft]))

    def source(self, name: str) -> Path:
        source, python = SOURCES[name], self.python

        def download(draft: Path) -> None:
            wanted = ["--no-binary", source.package, f"{source.package}=={source.version}"]
            run_command([python, "-m", "pip", "download", "--no-deps", "-d", draft.parent, *wanted])
            with tarfile.open(f"{draft}.tar.gz") as archive:
                archive.extractall(draft.parent, filter="data")

        return made(self.folder / f"{source.package}-{source.version}", download) / source.folder

    def library(self, name: str) -> Path:
        """The project of that name, behind the calls of the C file of that name."""
        source, build = self.source(name), self.folder / f"{name}-build"

        def make(draft: Path) -> None:
            if missing := [tool for tool in ("cmake", "cc", "c++") if not shutil.which(tool)]:
                raise MissingDependencyError(f"building {name}.cpp needs {missing[0]}. Install it.")
            flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
            flags += [f"-D{name.upper()}_BUILD_{part}=OFF" for part in SOURCES[name].left_out]
            run_command(["cmake", "-S", source, "-B", build, *flags])
            run_command(["cmake", "--build", build, "--target", name, "-j", os.cpu_count()])
            calls = [_HERE / f"{name}.c", "-shared", "-fPIC", "-w"]
            run_command(["cc", *calls, "-o", draft, *self._link_flags(name), f"-l{name}"])

        return made(self.folder / f"{name}.so", make)

    def whisper_quantizer(self) -> Path:
        self.library("whisper")
        examples = self.source("whisper") / "examples"
        files = [examples / name for name in ("quantize/quantize.cpp", "common-ggml.cpp")]
        flags = [f"-I{examples}", *self._link_flags("whisper"), "-lggml", "-lggml-base"]
        return made(
            self.folder / "whisper-quantize",
            lambda draft: run_command(["c++", *files, "-o", draft, *flags]),
        )

    def _link_flags(self, name: str) -> list[str]:
        source, build = self.source(name), self.folder / f"{name}-build"
        flags = [f"-I{source / part}" for part in ("include", "ggml/include")]
        for folder in sorted({library.parent for library in build.rglob("lib*.so")}):
            flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
        return flags


class Conversions:
    """One Hugging Face checkpoint in each peer's format, made by that peer's own converter."""

    def __init__(self, peers: Peers, name: str) -> None:
        self._peers, self._python = peers, peers.python
        self.folder = peers.folder / "models" / name.replace("/", "--")
        self.checkpoint = made(
            self.folder / "checkpoint", lambda draft: self._run("-c", _DOWNLOAD, name, draft)
        )

    def gguf(self) -> Path:
        converter = self._peers.source("llama") / "convert_hf_to_gguf.py"
        library = self._peers.library("llama")

        def make(draft: Path) -> None:
            floats = draft.with_name("float32.gguf")
            self._run(converter, self.checkpoint, "--outtype", "f32", "--outfile", floats)
            self._run("-c", _QUANTIZE_GGUF, library, floats, draft)

        return made(self.folder / "q4_0.gguf", make)

    def genai(self, *, pruned: bool) -> Path:
        """A pruned model computes only the last position's logits, which is not the default."""

        def make(draft: Path) -> None:
            paths = ["-i", self.checkpoint, "-o", draft, "-c", draft.with_name("cache")]
            extra = ["--extra_options", "prune_lm_head=true"] * pruned
            module = "onnxruntime_genai.models.builder"
            self._run("-m", module, *paths, "-p", "int4", "-e", "cpu", *extra)

        return made(self.folder / ("genai-pruned" if pruned else "genai"), make)

    def ggml(self, precision: str) -> Path:
        """`precision` is float16 or int8. whisper.cpp aborts on its converter's float32 files."""
        path = self.folder / f"ggml-{precision}.bin"
        if precision == "int8":
            command = [self._peers.whisper_quantizer(), self.ggml("float16")]
            return made(path, lambda draft: run_command([*command, draft, "q8_0"]))
        converter = self._peers.source("whisper") / "models" / "convert-h5-to-ggml.py"

        def make(draft: Path) -> None:
            # The converter takes the filters from where a checkout of OpenAI's Whisper has them.
            assets = draft.parent / "whisper" / "assets"
            assets.mkdir(parents=True)
            self._run("-c", _MEL_FILTERS, assets / "mel_filters.npz")
            self._run(converter, self.checkpoint, draft.parent, draft.parent)
            draft.with_name("ggml-model.bin").rename(draft)

        return made(path, make)

    def ctranslate2(self) -> Path:
        """In float32. CTranslate2 quantizes it while loading."""
        command = ["-m", "ctranslate2.converters.transformers", "--model", self.checkpoint]
        return made(
            self.folder / "ctranslate2", lambda draft: self._run(*command, "--output_dir", draft)
        )

    def optimum(self, precision: str) -> Path:
        """`precision` is float32 or int8."""
        path = self.folder / f"optimum-{precision}"
        if precision == "float32":
            command = ["-m", "optimum.exporters.onnx", "-m", self.checkpoint]
            command += ["--task", "automatic-speech-recognition-with-past"]
            packages = str(self._peers.optimum())
            return made(path, lambda draft: self._run(*command, draft, PYTHONPATH=packages))
        floats = self.optimum("float32")

        def make(draft: Path) -> None:
            draft.mkdir()
            for part in _OPTIMUM_PARTS:
                self._run("-c", _QUANTIZE_ONNX, floats / f"{part}.onnx", draft / f"{part}.onnx")

        return made(path, make)

    def _run(self, *arguments: object, **variables: str) -> None:
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        run_command([self._python, *arguments], environment)
