"""The grid of kept boxes, which the Triton kernels search where there are very many."""

import numpy as np
import pytest
import torch

import regionops
from regionops.frameworks.torch import execution
from tests.ops.nms.cases import awkward, barely_overlapping, clustered, of_all_sizes, spoilt
from tests.ops.nms.running import select
from tests.support.engines import HAS_GPU, TRITON
from tests.support.recording import recording, variants_of

pytestmark = pytest.mark.triton

COUNT = 3000 if HAS_GPU else 200


@pytest.fixture
def always_a_grid(short_chunks_and_runs, monkeypatch, launches):
    monkeypatch.setattr("regionops.ops.nms.cuda.kept_grid._MIN_BOXES", 0)
    yield
    assert launches.of("nms_search_grid_kernel")


def of_all_sizes_that_fit(seed, count, dtype):
    """One box that does not fit would send the whole image past the grid."""
    boxes, scores = of_all_sizes(seed, count, dtype)
    extents = boxes[:, 2:] - boxes[:, :2]
    boxes[((extents < 2.0**-39) | (abs(boxes[:, :2]) > 2.0**35 * extents)).any(1)] = 0
    return boxes, scores


@pytest.mark.usefixtures("always_a_grid")
@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.7, 0.98, 1] if HAS_GPU else [0.5])
@pytest.mark.parametrize(
    ("make", "dtype", "offset"),
    [
        (clustered, np.float32, 0),
        (awkward, np.float32, 1),
        (spoilt, np.float32, 0),
        (of_all_sizes, np.float64, 1),
        (of_all_sizes_that_fit, np.float32, 0),
        (of_all_sizes_that_fit, np.float64, 0),
    ],
)
def test_it_misses_no_overlap(make, dtype, offset, threshold):
    boxes, scores = make(0, COUNT, dtype)
    boxes[:, 2:] -= offset
    arguments = boxes, scores, np.arange(COUNT) % 2 * 2**40, threshold
    expected = regionops.batched_nms(*arguments, pixel_offset=offset)
    assert select(TRITON, regionops.batched_nms, *arguments, pixel_offset=offset).tolist() == expected.tolist()


@pytest.mark.usefixtures("always_a_grid")
@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.7, 0.9] if HAS_GPU else [0.7])
def test_it_reaches_the_farthest_and_the_most_unequal_pairs(threshold):
    for boxes in barely_overlapping(COUNT // 2, threshold):
        assert select(TRITON, regionops.nms, boxes, -np.arange(COUNT + 0.0), threshold).tolist() == [*range(COUNT // 2)]


@pytest.mark.usefixtures("always_a_grid")
def test_each_image_has_its_own():
    """The first does not fit, and the last is cut short by its count."""
    boxes, scores = map(np.stack, zip(*(clustered(seed, COUNT) for seed in range(3)), strict=True))
    boxes[0, 0] = 0, 0, 1e-20, 1e-10
    counts = np.array([COUNT, COUNT, COUNT - 30])

    def padded(boxes, scores, counts, backend=None):
        return regionops.padded_nms(boxes, scores, 0.6, COUNT // 3, counts=counts, backend=backend)

    np.testing.assert_equal(select(TRITON, padded, boxes, scores, counts), tuple(padded(boxes, scores, counts)))


def test_a_small_call_compiles_all_that_a_large_one_launches(monkeypatch, no_plans):
    variants = []
    monkeypatch.setattr(execution, "execute", recording(lambda recipe: variants.append(variants_of(recipe))))
    for count in 24, 100_000:
        boxes = torch.empty(1, count, 4, device="meta")
        regionops.padded_nms(boxes, boxes[..., 0], 0.5, 100_000)
    assert variants[0] == variants[1]


@pytest.mark.gpu
@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.7])
def test_very_many_boxes(threshold, launches):
    boxes, scores = clustered(0, 200_000)
    kept = select(TRITON, regionops.nms, boxes, scores, threshold)
    assert np.array_equal(kept, regionops.nms(boxes, scores, threshold))
    assert bool(launches.of("nms_search_grid_kernel")) == (threshold > 0.1)
