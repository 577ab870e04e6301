"""Keras files, of Keras 3 and of Keras 2."""

import importlib.util
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from tvmdeploy.errors import InputError, MissingDependencyError
from tvmdeploy.frontend.formats.child.comparison import Original
from tvmdeploy.frontend.formats.child.shapes import GivenShapes
from tvmdeploy.frontend.formats.child.tf_graph import convert_function

_EXPORT = 'Load it in Python, call model.export("folder"), and give that folder.'


def convert(file: Path, shapes: GivenShapes, output: Path) -> Original:
    model = _load(file)
    if not getattr(model, "inputs", None):
        raise InputError(f"the model does not declare its inputs. {_EXPORT}")
    sequential = type(model).__name__ == "Sequential"
    takes = model.inputs[0] if sequential else model.input
    gives = model.outputs if sequential else model.output
    tensors = tf.nest.flatten(takes)
    names = _keys(takes) or [tensor.name.removesuffix(":0") for tensor in tensors]
    inputs = {n: tf.TensorSpec(t.shape, t.dtype) for n, t in zip(names, tensors, strict=True)}
    last = [model.layers[-1].name] * len(model.outputs)
    outputs = _keys(gives) or (last if sequential else model.output_names)

    def call(*values: Any) -> list[Any]:
        return tf.nest.flatten(model(tf.nest.pack_sequence_as(takes, values), training=False))

    return convert_function(call, inputs, outputs, shapes, output, "Keras")


def _keys(structure: Any) -> list[str]:
    """The names in a flat dict, in the order in which TensorFlow flattens it."""
    flat = isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values()))
    return sorted(structure) if flat else []


def _load(file: Path) -> Any:
    version, config = _description(file)
    # Keras 2 has no safe mode for HDF5, so this cannot be left to the loaders.
    if any(each.get("class_name") in ("Lambda", "__lambda__") for each in _objects(config)):
        raise InputError(f"it has a Lambda layer, whose code would run on loading. {_EXPORT}")
    old = version.startswith(("1.", "2."))
    with tempfile.TemporaryDirectory() as folder:
        # The loaders go by the suffix, and Keras 2 also wrote HDF5 under the name .keras.
        link = Path(folder, "model.h5" if h5py.is_hdf5(file) else "model.keras")
        link.symlink_to(file)
        if old and importlib.util.find_spec("tf_keras"):
            return _load_with(importlib.import_module("tf_keras"), link)
        # Keras 3 would load this activation, and compute it with another slope.
        if old and any("hard_sigmoid" in each.values() for each in _objects(config)):
            raise _needs_keras_2(version)
        try:
            return _load_with(keras, link)
        except Exception as error:
            if old:
                raise _needs_keras_2(version) from error
            raise


def _load_with(package: Any, file: Path) -> Any:
    try:
        return package.models.load_model(str(file), compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        signs = ("Could not locate", "Unknown layer", "Unknown activation")
        for line in str(error).splitlines():
            if sign := next((sign for sign in signs if sign in line), None):
                what = line[line.index(sign) :].partition(". ")[0]
                raise InputError(
                    f"it needs code that is not in Keras ({what}). {_EXPORT}"
                ) from None
        raise


def _needs_keras_2(version: str) -> MissingDependencyError:
    # Without --no-deps, pip would put TensorFlow's GPU build over the CPU build.
    series = ".".join(tf.__version__.split(".")[:2])
    return MissingDependencyError(
        f"it was written by Keras {version}, and Keras 3 cannot read it correctly. "
        f'Run: pip install --no-deps "tf-keras=={series}.*"'
    )


def _description(file: Path) -> tuple[str, Any]:
    """The version of Keras that wrote the file, and the model's configuration."""
    if not h5py.is_hdf5(file):
        with zipfile.ZipFile(file) as archive:
            version = json.loads(archive.read("metadata.json")).get("keras_version", "")
            return version, json.loads(archive.read("config.json"))
    with h5py.File(file) as archive:
        version, config = archive.attrs.get("keras_version", ""), archive.attrs.get("model_config")
    if config is None:
        raise InputError(
            "it holds weights but no model. Build the model, load the weights into it, "
            'and call model.save("model.keras").'
        )
    return version.decode() if isinstance(version, bytes) else version, json.loads(config)


def _objects(config: Any) -> Iterator[dict]:
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from _objects(item)
