"""A call beyond a limit is refused before it has cost any time or memory."""

import numpy as np
import pytest

import regionops
from regionops.compat.mxnet import MultiProposal
from regionops.runtime.spec import Spec
from tests.support.isolation import isolated, memory_cap, time_cap
from tests.support.marks import on_linux

pytestmark = on_linux


def beyond_the_limits():
    """Each is a function, the shapes of its arrays, and what its error says."""

    def bound(function, *arguments, **keywords):
        return lambda *arrays: function(*arrays, *arguments, **keywords)

    def deformed(maps, boxes, *arguments, **keywords):
        return regionops.deform_ps_roi_pool(maps, boxes, None, *arguments, **keywords)

    def pyramid(maps, boxes, size, levels=1, **keywords):
        scales = [2.0**-level for level in range(levels)]
        return regionops.multiscale_roi_align([maps] * levels, boxes, size, scales, **keywords)

    small = (1, 1, 8, 8), (1, 5)
    sampled = regionops.roi_align, regionops.ps_roi_align, pyramid
    for pooling in *sampled, regionops.roi_pool, regionops.prroi_pool, regionops.ps_roi_pool, deformed:
        yield bound(pooling, (1, 4097)), small, "output_size must be between 1 and 4096"
        yield bound(pooling, 1), [(1, 1, 2**20 + 1, 2**10), (1, 5)], "at most 1048576 rows"
        yield bound(pooling, 1), [(1, 1, 2**10, 2**20 + 1), (1, 5)], "at most 1048576 columns"
        yield bound(pooling, 1), [(1, 1, 2**16, 2**15), (1, 5)], "at most 2147483647 cells"
        yield bound(pooling, 1), [(2**24 + 1, 1, 8, 8), (1, 5)], "at most 16777216 images"
        yield bound(pooling, 1), [(1, 2**31, 1, 1), (1, 5)], "at most 2147483647 channels"
        yield bound(pooling, 4096), [(1, 1, 8, 8), (128, 5)], "at most 2147483647 bins"
    for pooling in sampled:
        yield bound(pooling, 1, sampling_ratio=1025), small, "sampling_ratio must be at most 1024"
    yield bound(pyramid, 1, levels=17), small, "between 1 and 16 levels"

    yield bound(deformed, 1, group_size=4097), small, "group_size must be between 1 and 4096"
    yield bound(deformed, 1, part_size=4097), small, "part_size must be between 1 and 4096"
    yield bound(deformed, 1, sample_per_part=1025), small, "sample_per_part must be between 1 and 1024"
    classes = (1, 128, 8, 8), (1, 5)
    shifted = regionops.deform_ps_roi_pool
    yield bound(shifted, 4096, part_size=1), [*classes, (1, 256, 1, 1)], "2147483647 bins in all boxes and classes"
    yield bound(shifted, 1, part_size=4096), [*classes, (1, 256, 4096, 4096)], "2147483647 parts"

    convolve = regionops.deform_conv2d
    for option in "stride", "padding", "dilation":
        shapes = (1, 1, 1, 1), (1, 2, 1, 1), (1, 1, 1, 1)
        yield bound(convolve, **{option: 2**20 + 1}), shapes, rf"{option} must be between \d and 1048576"
    yield convolve, [(1, 1, 2**20 + 1, 1), (1, 2, 2**20 + 1, 1), (1, 1, 1, 1)], "at most 1048576 rows"
    yield convolve, [(1, 1, 1, 2**20 + 1), (1, 2, 1, 2**20 + 1), (1, 1, 1, 1)], "at most 1048576 columns"
    sparse = bound(convolve, stride=2**20)
    yield sparse, [(1, 1, 2**16, 2**15), (1, 2, 1, 1), (1, 1, 1, 1)], "at most 2147483647 cells"
    yield sparse, [(1, 1, 2**15, 2**15), (1, 18, 1, 1), (1, 1, 3, 3)], "at most 8589934592 taps times cells"
    yield sparse, [(1, 1, 129, 128), (1, 2 * 129 * 128, 1, 1), (1, 1, 129, 128)], "at most 16384 taps in the kernel"
    yield convolve, [(1, 2**16, 1, 1), (1, 2, 1, 1), (2**15, 2**16, 1, 1)], "at most 2147483647 elements in weight"
    yield convolve, [(1, 1, 2**15, 2**14), (1, 2, 2**15, 2**14), (1, 1, 1, 1)], "536870911 taps times positions"

    many, too_many = 2**26 + 1, "at most 67108864 boxes in an image"
    yield bound(regionops.nms, 0.5), [(many, 4), (many,)], too_many
    yield bound(regionops.batched_nms, 0.5), [(many, 4), (many,), Spec((many,), "int32")], too_many
    yield bound(regionops.soft_nms, max_output=1), [(many, 4), (many,)], too_many
    yield bound(regionops.soft_nms), [(2**18 + 1, 4), (2**18 + 1,)], "max_output may be at most 262143"
    yield bound(regionops.padded_nms, 0.5, 1), [(1, many, 4), (1, many)], too_many
    yield bound(regionops.padded_nms, 0.5, many), [(1, 1, 4), (1, 1)], "max_output must be between 0 and 67108864"

    yield regionops.proposal, [(1, 1, 8193, 8192), (1, 4, 8193, 8192), (8193, 8192, 1, 4), (1, 2)], too_many
    one_anchor = (1, 1, 1, 1), (1, 4, 1, 1), (1, 1, 1, 4), (1, 2)
    yield bound(regionops.proposal, post_nms_top_n=many), one_anchor, "post_nms_top_n must be between 0 and 67108864"
    yield MultiProposal, [(1, 24, 4096, 4096), (1, 48, 4096, 4096), (1, 3)], too_many
    yield bound(MultiProposal, scales=range(1, 87)), [(1, 516, 1, 1), (1, 1032, 1, 1), (1, 3)], "at most 256 anchors"

    def anchors(map_size, count):
        return lambda like: regionops.anchor_grid(map_size, 1, range(1, count + 1), range(1, count + 1), like=like)

    yield anchors((1, 2**20 + 1), 1), [(1,)], "map_size must be between 0 and 1048576"
    yield anchors(4096, 3), [(1,)], too_many
    yield anchors(1, 10_000), [(1,)], "at most 65536 anchors in a cell"


def assert_all_refused(call):
    """`call(function, specs)` calls it on arrays that take no memory."""

    def specs(shapes):
        return [shape if isinstance(shape, Spec) else Spec(shape, "float32") for shape in shapes]

    # The framework loads what it needs, and starts its threads.
    call(lambda maps, boxes: regionops.roi_pool(maps, boxes, 1, backend="portable"), specs([(1, 1, 1, 1), (1, 5)]))
    with memory_cap(128 << 20), time_cap(20):
        for function, shapes, message in beyond_the_limits():
            with pytest.raises(ValueError, match=message):
                call(function, specs(shapes))


@isolated
def test_numpy_pytorch_and_jax_refuse_at_once():
    import jax
    import torch

    def in_numpy(function, specs):
        function(*(np.broadcast_to(np.zeros((), spec.dtype), spec.shape) for spec in specs))

    def in_pytorch(function, specs):
        function(*(torch.zeros((), dtype=getattr(torch, spec.dtype)).expand(spec.shape) for spec in specs))

    def in_jax(function, specs):
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs))

    for call in in_numpy, in_pytorch, in_jax:
        assert_all_refused(call)


@pytest.mark.tensorflow
@isolated
def test_tensorflow_refuses_at_once():
    import tensorflow as tf

    def trace(function, specs):
        traced = tf.function(lambda *arrays: function(*arrays))
        traced.get_concrete_function(*(tf.TensorSpec(spec.shape, spec.dtype) for spec in specs))

    assert_all_refused(trace)
