"""What the property tests of NMS and of proposals share."""

import math

import pytest
from hypothesis import strategies as st

from tests.ops.nms import running
from tests.support import drawing
from tests.support.drawing import DENSE, SCATTERED, any_strides, compiles_triton
from tests.support.engines import ENGINES, Torch

TRACED = [engine.name for engine in ENGINES if not isinstance(engine, Torch)]
each_type = pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])


def one_of(*values):
    return st.sampled_from(values)


thresholds = one_of(0.5, 0.3, 0.7, 0.25, 1 / 3, 0.0, 1.0, 0.05, -0.5)


def run(draw, engine, function, *arrays, traced=True):
    """With drawn strides, where the engine has any. On a real GPU each new mix of them would be compiled."""
    if not isinstance(engine, Torch):
        return running.run(engine, function, *arrays, traced=traced)
    strides = (
        [draw(one_of(DENSE, SCATTERED))] * len(arrays)
        if compiles_triton(engine)
        else [draw(any_strides) for _ in arrays]
    )
    with drawing.on_threads(draw(one_of(1, 3))):
        return drawing.run(engine, lambda *tensors: function(*tensors, backend=engine.backend), arrays, None, strides)


def nms_options(draw):
    return {"score_threshold": draw(one_of(None, None, 0.25, 0.0, -math.inf)), "pixel_offset": draw(one_of(0, 1))}
