"""The forms that the pooling operators' arguments may take."""

import numpy as np
import pytest
import torch

import regionops
from tests.ops.common.cases import OPERATORS, each_operator
from tests.ops.common.pooling import problem

MAPS, BOXES = np.ones((2, 4, 8, 8), np.float32), np.array([[0, 1, 1, 6, 6]], np.float32)
# The other families have such tests in their own files.
each_plain_operator = pytest.mark.parametrize("operator", OPERATORS[:3], ids=lambda operator: operator.__name__)


@each_operator
def test_boxes_as_a_list_and_as_integers(operator, convert):
    maps = problem(0, (3, 4, 8, 8), (2, 2), 1.0)[0]
    boxes = np.array([[0, 1, 2, 5, 6], [0, 0, 0, 3, 7], [2, 2, 1, 7, 4]])
    expected = operator(maps, boxes.astype(np.float32), 2)
    per_image = [convert(boxes[boxes[:, 0] == image, 1:].astype(np.float16)) for image in range(3)]
    for given in per_image, tuple(per_image), convert(boxes), convert(boxes.astype(np.uint8)):
        result = operator(convert(maps), given, 2)
        assert type(result) is type(convert(maps))
        np.testing.assert_array_equal(result, expected)


@each_operator
def test_a_list_of_half_boxes_for_many_images(operator):
    maps = torch.arange(300.0).reshape(300, 1, 1, 1).expand(300, 1, 4, 4)
    boxes = [torch.tensor([[1, 1, 2, 2]], dtype=torch.bfloat16)] * 300
    assert operator(maps, boxes, 1).flatten().tolist() == list(range(300))


@each_operator
def test_no_images_and_no_channels(operator, convert):
    assert tuple(operator(convert(MAPS[:0]), [], 1).shape) == (0, 4, 1, 1)
    assert tuple(operator(convert(MAPS[:, :0]), convert(BOXES), 2).shape) == (1, 0, 2, 2)


@pytest.mark.parametrize(
    "size", [3, [3, 3], np.int64(3), np.array([3, 3]), torch.tensor(3), torch.Size([3, 3])], ids=repr
)
@each_operator
def test_output_sizes(operator, size):
    assert operator(MAPS.repeat(9, 1), BOXES, size, np.float32(0.5)).shape[2:] == (3, 3)


@each_operator
def test_the_environment_sets_the_default_backend(operator, monkeypatch):
    expected = operator(MAPS, BOXES, 2)
    monkeypatch.setattr("regionops.frameworks.numpy.run_kernels", None)
    monkeypatch.setenv("REGIONOPS_BACKEND", "portable")
    np.testing.assert_allclose(operator(MAPS, BOXES, 2), expected, rtol=1e-6)
    monkeypatch.setenv("REGIONOPS_BACKEND", "fast")
    with pytest.raises(ValueError, match="REGIONOPS_BACKEND must be 'kernel' or 'portable', got 'fast'"):
        operator(MAPS, BOXES, 2)


def test_the_environment_may_be_a_plain_dict(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="REGIONOPS_BACKEND must be"):
        patch.setattr("os.environ", {"REGIONOPS_BACKEND": "other"})
        regionops.nms(np.zeros((1, 4)), np.zeros(1), 0.5)
