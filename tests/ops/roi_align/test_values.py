"""The values of the averaging operators. Those that `roi_pool` is checked for too are in `ops/common`."""

import json

import numpy as np
import pytest

import regionops
from tests.ops.common.pooling import problem
from tests.ops.roi_align.cases import ADAPTIVE, PRECISE
from tests.support.engines import ENGINES, name_of
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.parametrize("engine", ENGINES, ids=name_of)


def test_precise_pooling_keeps_its_digits_in_tiny_boxes(engine):
    maps, _, gradient = problem(5, (1, 9, 8, 300), (3, 5), 1.0, count=1)
    boxes = np.array([[0, 280.25, 3.5, 280.251, 3.5001]], np.float32)
    results = engine(PRECISE, maps, boxes, (3, 5), gradient=gradient)
    assert_close(results, PRECISE.expected(maps, boxes, gradient, 1.0))


def test_half_precision_sums_in_float32(engine):
    maps, boxes = np.ones((1, 1, 128, 128), np.float16), np.array([[0, 0, 0, 128, 128]], np.float32)
    if "interpreter" in engine.name or "portable" in engine.name or "xla" in engine.name:
        maps, boxes = (maps[..., :48, :48], boxes * 48 / 128)  # they take a step a pixel; 48² is past float16's 2048
    assert engine(ADAPTIVE, maps, boxes, 1)[0].item() == 1


def test_the_original_precise_pooling(engine):
    record = np.load(DATA / "prroi_fractional.npz")
    options = json.loads(str(record["params"]))
    size = options["pooled_height"], options["pooled_width"]
    arguments = record["features"], record["rois"], size, options["spatial_scale"]
    results = engine(regionops.prroi_pool, *arguments, gradient=record["grad_output"])
    assert_close(results, (record["output"], record["grad_features"], record["grad_rois"]))
