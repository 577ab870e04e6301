"""Keras's applications with seeded weights, as TFLite files in float32 and in int8."""

import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

APPLICATIONS = {
    "keras_mobilenetv2": "MobileNetV2",
    "keras_mobilenetv3": "MobileNetV3Large",
    "keras_efficientnetv2": "EfficientNetV2B0",
    "keras_resnet50": "ResNet50",
}
INPUT_SHAPE = (1, 224, 224, 3)


def picture(random: np.random.Generator) -> np.ndarray:
    """Pixels from 0 to 255, with patches of colour, so that pooling does not even them out."""
    patches = random.uniform(0, 191, (1, 7, 7, 3)).repeat(32, axis=1).repeat(32, axis=2)
    return (patches + random.uniform(0, 64, INPUT_SHAPE)).astype(np.float32)


def tflite(name: str, samples: Iterable[np.ndarray], int8: bool) -> bytes:
    """In int8 every operator is an integer one, between a float32 input and float32 logits."""
    import tensorflow as tf

    pictures = list(samples)
    model = _seeded(APPLICATIONS[name], np.concatenate(pictures))
    with tempfile.TemporaryDirectory() as folder:
        signature = [tf.TensorSpec(INPUT_SHAPE, tf.float32, name="input")]
        archive = tf.Module()
        archive.weights = [weight.value for weight in model.weights]
        serve = tf.function(lambda x: {"logits": model(x)}, input_signature=signature)
        tf.saved_model.save(archive, folder, serve.get_concrete_function())
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        if int8:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: ([each] for each in pictures)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        return bytes(converter.convert())


def _seeded(application: str, batch: np.ndarray) -> Any:
    """With Keras's initial statistics, the activations would die out after a few blocks."""
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, application)(
        weights=None, input_shape=INPUT_SHAPE[1:], classifier_activation=None
    )
    random = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            # Centred on zero, each rectifier would amplify rounding errors, unlike in a trained
            # network.
            layer.gamma.assign(random.uniform(0.4, 0.8, layer.gamma.shape))
            layer.beta.assign(random.uniform(0.2, 1.0, layer.beta.shape))
            layer.momentum = 0.0
        elif isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
        elif getattr(layer, "bias", None) is not None:
            layer.bias.assign(random.normal(0, 0.1, layer.bias.shape))
    model(batch, training=True)
    return model
