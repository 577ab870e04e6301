"""Each runtime that transcribes speech, greedily and in English, behind one interface."""

import ctypes
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.generative.ours import Runner

_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


class Transcriber(Protocol):
    def transcribe(self, samples: np.ndarray) -> str:
        """The text of up to 30 s of float32 samples at 16 kHz."""


class Tvmdeploy(Runner):
    def __init__(self, file: str, threads: int) -> None:
        from tvmdeploy.generation.tokenizer import Tokenizer

        super().__init__(file, threads)
        self._tokenizer = Tokenizer(self.package)

    def transcribe(self, samples: np.ndarray) -> str:
        from tvmdeploy.execution.decoding import Decoding
        from tvmdeploy.generation.tasks import Answer, Transcription

        task, answer = Transcription(self.package, self._tokenizer, samples, "en", None), Answer()
        task.run(self.generator, Decoding(temperature=0), answer)
        return answer.text


class WhisperCpp:
    def __init__(self, file: str, threads: int, library: str, flash_attention: bool) -> None:
        self._calls = calls = ctypes.CDLL(library)
        calls.peer_open.restype, calls.peer_transcribe.restype = ctypes.c_void_p, ctypes.c_char_p
        if not (opened := calls.peer_open(file.encode(), flash_attention)):
            raise RuntimeError(f"cannot load {file}")
        self._context, self._threads = ctypes.c_void_p(opened), threads

    def transcribe(self, samples: np.ndarray) -> str:
        text = self._calls.peer_transcribe(
            self._context, ctypes.c_void_p(samples.ctypes.data), len(samples), self._threads
        )
        if text is None:
            raise RuntimeError("whisper_full failed")
        return str(text.decode(errors="replace"))


class _Checkpoint:
    """The features and the tokenizer, for the runtimes that have none, as faster-whisper does."""

    def __init__(self, folder: str) -> None:
        # CTranslate2 imports these for its converters if it can.
        sys.modules["torch"] = sys.modules["transformers"] = None  # type: ignore[assignment]
        self._library: Any = importlib.import_module("faster_whisper")
        bands = json.loads(Path(folder, "config.json").read_text())["num_mel_bins"]
        self._extractor = self._library.feature_extractor.FeatureExtractor(bands)
        tokenizers = importlib.import_module("tokenizers")
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.prompt = [self.tokenizer.token_to_id(token) for token in _PROMPT]
        self.settings = json.loads(Path(folder, "generation_config.json").read_text())

    def features(self, samples: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._library.audio.pad_or_trim(self._extractor(samples))[None])


class CTranslate2:
    def __init__(self, file: str, threads: int, checkpoint: str, precision: str, mkl: bool) -> None:
        os.environ["CT2_USE_MKL"] = str(int(mkl))
        self._checkpoint = _Checkpoint(checkpoint)
        self._library: Any = importlib.import_module("ctranslate2")
        self._model = self._library.models.Whisper(
            file, compute_type=precision, intra_threads=threads, inter_threads=1
        )

    def transcribe(self, samples: np.ndarray) -> str:
        features = self._library.StorageView.from_array(self._checkpoint.features(samples))
        (result,) = self._model.generate(features, [self._checkpoint.prompt], beam_size=1)
        return str(self._checkpoint.tokenizer.decode(result.sequences_ids[0]))


class OnnxRuntime:
    """optimum's three models, in a loop with less overhead than its own."""

    def __init__(self, file: str, threads: int, checkpoint: str, spinning: bool) -> None:
        self._checkpoint = _Checkpoint(checkpoint)
        library = importlib.import_module("onnxruntime")
        options = library.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        # Each session has its own threads, which may keep spinning through the next one's run.
        options.add_session_config_entry("session.force_spinning_stop", str(int(not spinning)))
        self._encoder, self._first, self._next = (
            library.InferenceSession(f"{file}/{part}.onnx", options, ["CPUExecutionProvider"])
            for part in ("encoder_model", "decoder_model", "decoder_with_past_model")
        )
        self._cache_names = {
            session: [
                output.name.replace("present", "past_key_values")
                for output in session.get_outputs()[1:]
            ]
            for session in (self._first, self._next)
        }

    def transcribe(self, samples: np.ndarray) -> str:
        checkpoint, settings = self._checkpoint, self._checkpoint.settings
        (states,) = self._encoder.run(None, {"input_features": checkpoint.features(samples)})
        session, tokens = self._first, list(checkpoint.prompt)
        cache: dict[str, np.ndarray] = {}
        feeds = {"input_ids": np.array([tokens]), "encoder_hidden_states": states}
        suppressed = settings["suppress_tokens"] + settings["begin_suppress_tokens"]
        while tokens[-1] != settings["eos_token_id"] and len(tokens) < settings["max_length"]:
            logits, *presents = session.run(None, feeds)
            cache.update(zip(self._cache_names[session], presents, strict=True))
            logits[0, -1, suppressed] = -np.inf
            tokens.append(int(logits[0, -1].argmax()))
            session, suppressed = self._next, settings["suppress_tokens"]
            feeds = {"input_ids": np.array([tokens[-1:]]), **cache}
        return str(checkpoint.tokenizer.decode(tokens))
