"""Fixtures for the tests of the Keras layers, which also run without `conftest.py`. Load them as a plugin."""

import pytest

from tests.frameworks.keras_inputs import BACKEND


@pytest.fixture(params=[BACKEND])
def keras():
    """Imported here, so that a machine without Keras can still collect these tests."""
    import keras

    keras.utils.set_random_seed(0)
    yield keras
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")


@pytest.fixture
def layers(keras):
    import regionops.keras

    return regionops.keras
