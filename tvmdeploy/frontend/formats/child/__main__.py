"""Converts one model: FORMAT FILE SHAPES FOLDER. Leaves the ONNX file and the outcome there."""

import dataclasses
import importlib
import json
import os
import re
import sys
import traceback
from pathlib import Path

from tvmdeploy.errors import Error, MissingDependencyError
from tvmdeploy.frontend.formats.child.comparison import Findings, compare
from tvmdeploy.frontend.formats.child.shapes import GivenShapes
from tvmdeploy.frontend.formats.conversion import OUTCOME_FILE
from tvmdeploy.frontend.formats.extras import CHECKPOINT, install_command
from tvmdeploy.frontend.formats.store import MODEL_FILE

_MODULES = {
    "tflite": "from_tflite",
    "keras": "from_keras",
    "savedmodel": "from_saved_model",
    "pb": "from_frozen_graph",
    "pytorch": "from_pytorch",
    CHECKPOINT: "from_transformers",
}


def _outcome(name: str, file: Path, shapes: GivenShapes, output: Path) -> dict:
    try:
        module = importlib.import_module(f"{__package__}.{_MODULES[name]}")
    except Exception as error:
        traceback.print_exc()
        remedy = f"In tvmdeploy's checkout, run: {install_command(name)}"
        return {"error": f"its converter does not start: {_gist(error)}. {remedy}", "missing": True}
    try:
        original = module.convert(file, shapes, output)
    except Error as error:
        traceback.print_exc()
        return {"error": str(error), "missing": isinstance(error, MissingDependencyError)}
    except Exception as error:
        traceback.print_exc()
        remedy = "It may be damaged, or beyond the converter. Add -v to see all its messages."
        return {"error": f"{_gist(error)}. {remedy}", "missing": False}
    # A model with a cache takes several runs to compare, which its converter has made.
    findings = original if isinstance(original, Findings) else compare(original, output)
    return dataclasses.asdict(findings)


def _gist(error: BaseException) -> str:
    """The first cause, on one line. The frameworks wrap it in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split()).rstrip(".")
    return f"{text[:400]}{'...' if len(text) > 400 else ''} ({type(error).__name__})"


if __name__ == "__main__":
    _name, _file, _shapes, _folder = sys.argv[1:]
    _result = _outcome(
        _name, Path(_file), GivenShapes(**json.loads(_shapes)), Path(_folder, MODEL_FILE)
    )
    Path(_folder, OUTCOME_FILE).write_text(json.dumps(_result))
    sys.stdout.flush()
    # Unloading a framework takes seconds.
    os._exit(0)
