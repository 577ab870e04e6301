"""Downloads the files of a model on the Hugging Face Hub that compiling needs, and no others."""

import functools
import importlib.util
import logging
import os
from pathlib import Path

from tvmdeploy.errors import Error, InputError, MissingDependencyError
from tvmdeploy.frontend.formats.extras import CHECKPOINT, install_command, require_extra
from tvmdeploy.frontend.generative.layout import (
    SETTINGS_FILES,
    Layout,
    choose_layout,
    is_described,
    layout_of,
)

_log = logging.getLogger(__name__)


@functools.cache  # so that the cache's key and the package are of one revision
def snapshot(name: str) -> Layout:
    if importlib.util.find_spec("huggingface_hub") is None:
        raise MissingDependencyError(
            f"there is no file or folder {name}, and downloading a model of that name needs "
            f"huggingface_hub. In tvmdeploy's checkout, run: {install_command(CHECKPOINT)}"
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return _download(name)
    except Error:
        raise
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        if (earlier := _downloaded_before(name)) is not None:
            _log.info("the Hugging Face Hub did not answer, so %s is read from its cache", name)
            return earlier
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(
            f"there is no file or folder {name}, and the Hugging Face Hub gave no model of that "
            f"name: {reason}. Check the name and the network. A gated model needs `hf auth login`."
        ) from error


def _download(name: str) -> Layout:
    from huggingface_hub import HfApi, hf_hub_download

    names = [each.rfilename for each in HfApi().model_info(name, timeout=30).siblings or ()]
    settings = [Path(hf_hub_download(name, file)) for file in SETTINGS_FILES if file in names]
    if not settings or not is_described(settings[0].parent):
        raise InputError(
            f"{name} on the Hugging Face Hub has no config.json at its top. Download the folder or "
            "the file that you mean, and give its path."
        )
    layout = choose_layout(settings[0].parent, names, name)
    if layout.checkpoint:
        require_extra(Path(name), CHECKPOINT)  # before gigabytes are downloaded in vain
    graphs = tuple(layout.graphs.values())
    for file in names:
        # Exporters name external data after its graph.
        if file in layout.checkpoint or file.startswith(graphs):
            hf_hub_download(name, file)
    return layout


def _downloaded_before(name: str) -> Layout | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = (try_to_load_from_cache(name, file) for file in SETTINGS_FILES)
        file = next((each for each in found if isinstance(each, str)), None)
        return layout_of(Path(file).parent) if file else None
    except (InputError, ValueError):
        return None
