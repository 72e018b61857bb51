"""Inputs for the tests of the Keras layers. Importing this loads no framework."""

import os

import numpy as np

BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
RANDOM = np.random.default_rng(0)
MAPS = RANDOM.normal(size=(2, 6, 7, 8)).astype("float32")
BOXES = np.sort(RANDOM.uniform(0, 13, (2, 3, 2, 2)), 2).reshape(2, 3, 4).astype("float32")


def host(tensor):
    import keras

    return keras.ops.convert_to_numpy(tensor)


def any_size(keras, channels, data_format="channels_last"):
    return keras.Input((None, None, channels) if data_format == "channels_last" else (channels, None, None))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")
