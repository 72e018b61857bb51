"""What every pooling operator refuses, in every framework."""

import re

import numpy as np
import pytest
import torch

import regionops
from tests.ops.common.cases import each_operator, multiscale_roi_align

MAPS, BOXES = np.ones((2, 4, 8, 8), np.float32), np.array([[0, 1, 1, 6, 6]], np.float32)


def worded_for(operator, pattern):
    """A pyramid has lists where the others have a map and a scale."""
    if operator is multiscale_roi_align:
        pattern = re.sub("^input", r"inputs\\[0\\]", pattern)
        pattern = re.sub("^spatial_scale.*", "spatial_scales must be", pattern)
    return f"{operator.__name__}: .*{pattern}"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": MAPS[None]}, ValueError, "input must have shape (N, C, H, W), got (1, 2, 4, 8, 8)"),
        ({"input": MAPS.astype(np.int32)}, TypeError, "input must be float32, float64, float16 or bfloat16, got int32"),
        ({"input": MAPS[:, :, :0, :0]}, ValueError, "input must have at least one pixel"),
        ({"boxes": BOXES[:, 1:]}, ValueError, "boxes must have shape (K, 5), got (1, 4); put the image index"),
        ({"boxes": BOXES[0]}, ValueError, "boxes must have shape (K, 5), got (5,)"),
        ({"boxes": BOXES > 0}, TypeError, "boxes must hold floats or integers, got bool"),
        ({"boxes": None}, TypeError, "boxes must be a"),
        ({"boxes": [BOXES[:, 1:]]}, ValueError, "one array for each of the 2 images, got 1"),
        ({"boxes": [BOXES, BOXES]}, ValueError, "boxes[0] must have shape (K, 4), got (1, 5)"),
        *(
            ({"boxes": np.float32([[0, 1, 1, 6, 6], [index, 1, 1, 6, 6]])}, ValueError, "boxes[1, 0] must be the index")
            for index in (2, 1e6, -2, 0.5, np.nan)
        ),
        ({"output_size": 0}, ValueError, "output_size must be between 1 and 4096, got (0, 0)"),
        ({"output_size": (2, -1)}, ValueError, "output_size must be between 1 and 4096, got (2, -1)"),
        ({"output_size": 10**30}, ValueError, "output_size must be between 1 and 4096"),
        ({"output_size": (2, 2, 2)}, ValueError, "output_size must be an integer or (height, width)"),
        ({"output_size": 2.0}, TypeError, "output_size must be an integer, got 2.0"),
        *(
            ({"spatial_scale": scale}, ValueError, "spatial_scale must be positive and finite")
            for scale in (np.nan, np.inf, 0, -1)
        ),
        ({"spatial_scale": "1"}, TypeError, "spatial_scale must be a constant number, got '1'"),
        ({"layout": "HWCN"}, ValueError, "layout must be 'NCHW' or 'NHWC', got 'HWCN'"),
        ({"backend": "cuda"}, ValueError, "backend must be 'kernel' or 'portable', got 'cuda'"),
    ],
)
@each_operator
def test_errors_name_the_operator_the_argument_and_the_value(operator, convert, change, error, message):
    def converted(value):
        if isinstance(value, list):
            return [*map(convert, value)]
        return convert(value) if isinstance(value, np.ndarray) else value

    arguments = {"input": MAPS, "boxes": BOXES, "output_size": 2} | change
    with pytest.raises(error, match=worded_for(operator, re.escape(message))):
        operator(**{name: converted(value) for name, value in arguments.items()})


@each_operator
def test_arrays_of_no_framework_or_of_two(operator):
    with pytest.raises(
        TypeError, match=r"input.* must be a NumPy, PyTorch, JAX or TensorFlow array, got builtins\.list"
    ):
        operator(MAPS.tolist(), BOXES, 2)
    with pytest.raises(TypeError, match=r"boxes must be a PyTorch array like input.* got numpy\.ndarray"):
        operator(torch.tensor(MAPS), BOXES, 2)


@pytest.mark.parametrize("requires_grad", [False, True])
@each_operator
def test_tensors_on_two_devices(operator, device, requires_grad):
    maps = torch.tensor(MAPS, device=device, requires_grad=requires_grad)
    elsewhere = "meta" if device == "cpu" else "cpu"
    for boxes in (
        torch.ones(1, 5, device=elsewhere),
        [torch.ones(1, 4, device=where) for where in (device, elsewhere)],
    ):
        with pytest.raises(ValueError, match=f"{operator.__name__}: boxes.* must be on the device of input"):
            operator(maps, boxes, 2)


@pytest.mark.parametrize(
    ("map_shape", "count", "size", "subject"),
    [
        ((1, 1, 2**20 + 1, 1), 1, 1, "rows"),
        ((1, 1, 2**16, 2**16), 1, 1, "pixels"),
        ((2**24 + 1, 1, 1, 1), 1, 1, "images"),
        ((1, 1, 1, 1), 200, 4096, "bins"),
    ],
)
@each_operator
def test_limits_are_refused_before_any_work(operator, map_shape, count, size, subject):
    with pytest.raises(ValueError, match=rf"there may be at most \d+ {subject}"):
        operator(np.broadcast_to(np.float32(0), map_shape), np.zeros((count, 5), np.float32), size)


@pytest.mark.parametrize("images", [2, 300])
def test_each_image_can_be_named_and_no_other(images):
    maps = np.ones((images, 1, 2, 2), np.float32)
    assert regionops.roi_align(maps, np.array([[-1, 0, 0, 1, 1], [images - 1, 0, 0, 1, 1]]), 1).sum() == 1
    with pytest.raises(ValueError, match=f"one of the {images} images"):
        regionops.roi_align(maps, np.array([[images, 0, 0, 1, 1]]), 1)
