"""Has a model converted to ONNX in a child process.

The frameworks bring an LLVM that clashes with TVM's, print a lot, and crash on damaged files.
"""

import collections
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tvmdeploy.errors import CheckError, InputError, MissingDependencyError
from tvmdeploy.extents import Extent
from tvmdeploy.files import FileSpan
from tvmdeploy.frontend.formats.contents import check_contents, model_files
from tvmdeploy.frontend.formats.extras import CHECKPOINT, converter_versions, require_extra
from tvmdeploy.frontend.formats.store import MODEL_FILE, cached_conversion

OUTCOME_FILE = "outcome.json"
BATCH = "batch"  # the name that an open batch size of a TensorFlow model gets

_CHILD = (sys.executable, "-P", "-m", "tvmdeploy.frontend.formats.child")
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "KERAS_BACKEND": "tensorflow",
    "TF_USE_LEGACY_KERAS": "0",
    # This overrides the places where torch.export.load asks for full unpickling.
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
}
_log = logging.getLogger(__name__)


def converted(
    model: Path,
    name: str,
    input_shapes: Mapping[str, Sequence[Extent]],
    accept: bool,
    dims: Collection[str] = (),
) -> Path:
    """CheckError if the conversion differs from the model, unless that is to be `accept`ed."""
    try:
        files = model_files(model, name)
        check_contents(files[0], name)
        require_extra(model, name)
        digests = [FileSpan.whole(file).sha256() for file in files]
    except OSError as error:
        raise InputError(
            f"cannot read the model {error.filename or model}: {error.strerror}. "
            "Give the path of a model file, or of a SavedModel's folder."
        ) from error
    # A PyTorch program keeps its open dimensions, so one conversion serves every shape.
    shapes = _given({}, ()) if name == "pytorch" else _given(input_shapes, dims)
    return _cached(model, files[0], name, digests, shapes, accept) / MODEL_FILE


def converted_checkpoint(model: Path, folder: Path, files: Sequence[Path], accept: bool) -> Path:
    """The folder of the ONNX form of the checkpoint `model`, whose `files` are in `folder`."""
    require_extra(model, CHECKPOINT)
    try:
        digests = [f"{file.name} {FileSpan.whole(file).sha256()}" for file in files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename or model}: {error.strerror}.") from error
    return _cached(model, folder, CHECKPOINT, digests, _given({}, ()), accept)


def _cached(
    model: Path, file: Path, name: str, digests: list[str], shapes: dict[str, object], accept: bool
) -> Path:
    code = [FileSpan.whole(file).sha256() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    identity = json.dumps([name, digests, shapes, converter_versions(name), code], sort_keys=True)
    entry = cached_conversion(
        hashlib.sha256(identity.encode()).hexdigest()[:32],
        lambda folder: _convert(model, file, name, shapes, folder),
        # Without its outcome, a conversion that differs would pass for a good one.
        lambda folder: "differences" in _outcome(folder),
    )
    _log.info("the ONNX form of %s is %s", model, entry / MODEL_FILE)
    _report(model, _outcome(entry), accept)
    return entry


def _report(model: Path, outcome: dict, accept: bool) -> None:
    for warning in outcome["warnings"]:
        _log.warning("%s: %s", model, warning)
    if not (differences := "; ".join(outcome["differences"])):
        return
    if not accept:
        raise CheckError(
            f"the conversion of {model} to ONNX does not give the model's results: {differences}. "
            "Export the model in another format, or give --accept-conversion to use it as it is."
        )
    _log.warning("%s: its conversion to ONNX gives other results: %s.", model, differences)


def _given(shapes: Mapping[str, Sequence[Extent]], dims: Collection[str]) -> dict[str, object]:
    """The child's `GivenShapes`. Ranges and empty axes are left to the importer."""
    by_input = {
        str(name): [size if isinstance(size, int) and size > 0 else None for size in shape]
        for name, shape in shapes.items()
    }
    return {"by_input": by_input, "names_batch": BATCH in dims}


def _convert(model: Path, file: Path, name: str, shapes: dict[str, object], folder: Path) -> None:
    _log.info("converting %s to ONNX", model)
    last: collections.deque[str] = collections.deque([""], maxlen=1)
    with subprocess.Popen(
        [*_CHILD, name, file.absolute(), json.dumps(shapes), folder],
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        try:
            for line in filter(None, map(str.rstrip, child.stdout or ())):
                _log.info("converter: %s", line)
                last.append(line)
            child.wait()
        finally:
            child.kill()
    outcome = _outcome(folder)
    if "error" in outcome:
        kind = MissingDependencyError if outcome["missing"] else InputError
        raise kind(f"cannot convert {model}: {outcome['error']}")
    if not outcome:
        status = child.returncode
        how = signal.strsignal(-status) if status < 0 else last[0][:300] or f"status {status}"
        raise InputError(
            f"cannot convert {model}: the converter crashed ({how}). The file may be damaged, or "
            "too large for the memory. Add -v to see the converter's messages."
        )


def _outcome(folder: Path) -> dict:
    try:
        return json.loads((folder / OUTCOME_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
