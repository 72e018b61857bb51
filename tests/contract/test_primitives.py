"""What the core gives every primitive."""

import copy
import pickle

import numpy as np
import pytest
import torch

import regionops
from regionops.frameworks import framework_of
from regionops.frameworks.torch.library import check_schema
from regionops.ops.roi_pool import op, shapes
from regionops.runtime.spec import Spec


def as_array(framework, values):
    if framework == "numpy":
        return values
    if framework == "torch":
        return torch.tensor(values)
    module = pytest.importorskip(framework)
    return module.numpy.asarray(values) if framework == "jax" else module.constant(values)


@pytest.mark.parametrize("backend", ["kernel", "portable"])
@pytest.mark.parametrize(
    "name",
    [
        "numpy",
        "torch",
        pytest.param("jax", marks=pytest.mark.jax),
        pytest.param("tensorflow", marks=pytest.mark.tensorflow),
    ],
)
def test_any_framework_calls_a_backward_primitive(name, backend):
    grad_output, argmax = np.float32([[[[3, 5]]]]), np.int32([[[[2], [3]]]])
    arrays = [as_array(name, each) for each in (grad_output, np.float32([[0, 0, 0, 1, 1]]), argmax)]
    options, inputs = (
        shapes.PoolOptions(1, 2, 1.0, "NCHW"),
        shapes.BackwardInputs(*arrays, Spec((1, 1, 2, 2), "float32")),
    )
    grads = framework_of("roi_pool", "grad_output", arrays[0]).call(op.BACKWARD, options, backend, inputs)
    assert np.asarray(grads.grad_input).tolist() == [[[[0, 0], [3, 5]]]]


@pytest.mark.parametrize(
    ("old", "new"),
    [("Tensor winners, ", ""), ("float spatial_scale", "int spatial_scale"), ("-> Tensor", "-> (Tensor, Tensor)")],
)
def test_a_schema_must_match_the_named_tuples(old, new):
    primitive = copy.copy(op.BACKWARD)
    check_schema(primitive)
    primitive.schema = primitive.schema.replace(old, new)
    with pytest.raises(TypeError, match="the schema of _roi_pool_map_gradient must have the types Tensor Tensor"):
        check_schema(primitive)


@pytest.mark.parametrize("name", regionops.__all__)
def test_functions_are_pickled_by_their_public_names(name):
    assert pickle.dumps(getattr(regionops, name), 0).startswith(f"cregionops\n{name}\n".encode())


MODULES_IN_0_1_0 = {
    "deform_conv.api": "deform_conv2d",
    "nms.api": "nms batched_nms padded_nms soft_nms Kept Rescored",
    "proposal.api": "proposal Proposals",
    "proposal.boxes": "anchor_grid to_rois",
    "ps_pool.api": "ps_roi_pool ps_roi_align deform_ps_roi_pool",
    "roi_average.api": "roi_align prroi_pool",
    "roi_average.pyramid": "multiscale_roi_align",
    "roi_pool.api": "roi_pool Pooled",
}


@pytest.mark.parametrize("first", ["roi_average.pyramid", "proposal.boxes"])
def test_functions_that_0_1_0_pickled_load_in_a_new_process(fresh_process, first):
    """As a model does that holds `functools.partial(regionops.roi_align, ...)`."""
    names = [(module, name) for module in (first, *MODULES_IN_0_1_0) for name in MODULES_IN_0_1_0[module].split()]
    pickles = [f"cregionops.ops.{module}\n{name}\n.".encode() for module, name in names]
    script = f"import pickle; print(*[pickle.loads(each).__name__ for each in {pickles}])"
    assert fresh_process(script).split() == [name for _, name in names]
