"""Arrays on several devices. Each test starts a process that has four, and calls the function before it there."""

import contextlib
import functools

import numpy as np
import pytest

import regionops
from tests.support import every_operator
from tests.support.marks import only
from tests.support.tolerances import assert_close
from tests.support.versions import set_mesh

pytestmark = pytest.mark.jax

# A machine without JAX must still be able to collect the tests.
jax, jnp = pytest.importorskip("jax"), pytest.importorskip("jax.numpy")
from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

from tests.frameworks.test_jax import gradients_and_results  # noqa: E402

each_backend = pytest.mark.parametrize("backend", ["kernel", "portable"])
each_axis_type = pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])


@pytest.fixture
def on_four_devices(fresh_process):
    def run(function, *arguments, backend):
        script = f"import {__name__} as tests; tests.{function.__name__}(*{arguments!r})"
        fresh_process(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", REGIONOPS_BACKEND=backend)

    return run


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("images", "channels"), axis_types=(AxisType[axis_type],) * 2)


def put(arrays, specs, mesh):
    return jax.device_put(arrays, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def by_image(cases):
    """The arrays, and specs that split those which grow with the batch."""
    given, longer = (every_operator.arrays(0, cases, images=images) for images in (2, 3))
    return given, every_operator.map_arrays(lambda a, b: P() if len(a) == len(b) else P("images"), given, longer)


def by_channel(array):
    return P(None, None, None, "channels") if array.ndim == 4 and array.shape[3] % 2 == 0 else P()


def results_and_gradients(arrays):
    """Eagerly on an explicit mesh that is not set, JAX can make neither `grad`'s cotangent nor a gradient of zeros."""

    def results(variables):
        outputs = every_operator.results({name: own | variables[name] for name, own in arrays.items()})
        return {name: outputs[name] for name in every_operator.DIFFERENTIABLE}, outputs

    variables = {
        name: {each: own[each] for each in every_operator.CASES[name].variables} for name, own in arrays.items()
    }
    cotangents, pull_back, outputs = jax.vjp(results, variables, has_aux=True)
    (gradients,) = pull_back(cotangents)
    zeros = every_operator.map_arrays(lambda array: np.zeros(array.shape), arrays)
    return outputs, {name: own | gradients[name] for name, own in zeros.items()}


def check_every_operator(axis_type, is_set, is_compiled):
    mesh = make_mesh(axis_type)
    given, specs = by_image(every_operator.TRACEABLE)
    for each in specs, every_operator.map_arrays(by_channel, given):
        arrays = put(given, each, mesh)
        with set_mesh(mesh) if is_set else contextlib.nullcontext():
            outputs, gradients = (jax.jit(results_and_gradients) if is_compiled else results_and_gradients)(arrays)
        every_operator.assert_as_in_pytorch(outputs, gradients, given)


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("is_set", [False, True], ids=["no-mesh", "set_mesh"])
@each_axis_type
@each_backend
def test_every_operator(on_four_devices, backend, axis_type, is_set, is_compiled):
    on_four_devices(check_every_operator, axis_type, is_set, is_compiled, backend=backend)


def check_boxes_in_every_form(axis_type):
    mesh, make = make_mesh(axis_type), every_operator.Inputs(count=4)
    maps, boxes, scores = (each.astype(np.float32) for each in (make.maps(), make.boxes(2, 4), make.normal(8)))
    given = maps, boxes, [*boxes], np.int32([3, 4]), scores

    def pooled(maps, boxes, listed, counts):
        anchors = regionops.anchor_grid(1, 1, 4, like=maps).reshape(1, 3, 4)
        forms = listed, regionops.to_rois(boxes, counts), regionops.to_rois(anchors)
        return [regionops.roi_pool(maps, rois, 2, 0.5, return_indices=True) for rois in forms]

    def gradient(maps, *others):
        output, pull_back = jax.vjp(lambda maps: pooled(maps, *others)[1].output, maps)
        return pull_back(output)[0]

    def results(transform, maps, boxes, listed, counts, scores):
        found = transform(lambda *arrays: (pooled(*arrays), gradient(*arrays)))(maps, boxes, listed, counts)
        return jax.tree.leaves((found, regionops.soft_nms(listed[0], scores[:4], max_output=3)))

    expected = results(lambda function: function, *jax.device_put(given))
    layouts = [
        (P("images"), P("images"), [P("images"), P()], P("images"), P()),
        (P(None, "channels"), P(None, "images"), [P(None, "channels"), P("images")], P(), P()),
    ]
    for specs in layouts:
        arrays = put(given, specs, mesh)
        for context in contextlib.nullcontext, functools.partial(set_mesh, mesh):
            for transform in lambda function: function, jax.jit:
                with context():
                    found = results(transform, *arrays)
                for one, other in zip(found, expected, strict=True):
                    np.testing.assert_allclose(one, other, rtol=1e-5)


@each_axis_type
@each_backend
@only(backend=["kernel"], axis_type=["Explicit"])
def test_boxes_in_every_form(on_four_devices, backend, axis_type):
    on_four_devices(check_boxes_in_every_form, axis_type, backend=backend)


def check_vmap_and_second_derivatives(axis_type):
    mesh, make = make_mesh(axis_type), every_operator.Inputs(count=2)
    given = [each.astype(np.float32) for each in (make.maps(), make.boxes(2, 2), make.normal(2, 4, 1, 1))]

    def per_image(maps, boxes, weight):
        maps = regionops.deform_conv2d(maps[None], jnp.full((1, 2, 6, 7), 0.3), weight)
        return regionops.roi_align(maps, [boxes], 1, 0.5, 1)

    def derivatives(maps, boxes, weight):
        def loss(variables):
            return (jax.vmap(per_image, (0, 0, None))(variables[0], boxes, variables[1]) ** 3).sum()

        return jax.jvp(jax.grad(loss), ((maps, weight),), ((maps, weight),))

    expected = jax.jit(derivatives)(*given)
    arrays = put(given, [P("images", "channels"), P("images"), P("channels")], mesh)
    for context in contextlib.nullcontext, functools.partial(set_mesh, mesh):
        with context():
            found = jax.jit(derivatives)(*arrays)
        assert_close(jax.device_get(jax.tree.leaves(found)), jax.tree.leaves(expected))
    if axis_type == "Explicit":
        assert [jax.typeof(each) for each in found[0]] == [jax.typeof(arrays[0]), jax.typeof(arrays[2])]


@pytest.mark.slow
@each_axis_type
def test_vmap_and_second_derivatives(on_four_devices, axis_type):
    on_four_devices(check_vmap_and_second_derivatives, axis_type, backend="")


def check_shard_map(axis_type):
    mesh = make_mesh(axis_type)
    given, specs = by_image([case for case in every_operator.TRACEABLE if case.has_kernel])
    arrays = put(given, specs, mesh)

    def on_one_device(arrays):
        assert regionops.anchor_grid(2, 4, 8, 1, like=arrays["proposal"]["scores"]).shape == (2, 2, 1, 4)
        for own in arrays.values():
            if "rois" in own:  # its one image has the index 0
                own["rois"] = regionops.to_rois(own["rois"][None, :, 1:])
        return every_operator.results(arrays)

    sharded = jax.shard_map(on_one_device, mesh=mesh, in_specs=(specs,), out_specs=P("images"))
    with set_mesh(mesh):
        gradients, outputs = jax.jit(functools.partial(gradients_and_results, results=sharded))(arrays)
    every_operator.assert_as_in_pytorch(outputs, gradients, given)
    assert outputs["roi_pool"].sharding.spec[0] == "images"

    def pool(maps):
        return regionops.roi_pool(maps, jnp.array([[0, 1, 1, 4, 4]]), 2, layout="NHWC")

    def derivatives(function, maps):
        output, pull_back = jax.vjp(function, maps)
        return np.asarray(output), np.asarray(pull_back(output)[0])

    eagerly = jax.shard_map(pool, mesh=mesh, in_specs=P("images"), out_specs=P("images"))
    maps = given["roi_pool"]["maps"]
    with set_mesh(mesh):
        found = derivatives(eagerly, arrays["roi_pool"]["maps"])
        assert pool(jax.device_put(maps)).sharding.mesh == mesh
    assert_close([each[1:] for each in found], derivatives(pool, jnp.asarray(maps[1:])))


@pytest.mark.slow
@each_axis_type
@each_backend
def test_shard_map(on_four_devices, backend, axis_type):
    on_four_devices(check_shard_map, axis_type, backend=backend)


def check_partly_manual_shard_map_under_gspmd():
    def pool(maps):
        return regionops.roi_pool(maps, jnp.array([[0, 0, 0, 7, 7]]), 2)

    jax.config.update("jax_use_shardy_partitioner", False)
    sharded = jax.shard_map(
        pool, mesh=make_mesh("Auto"), in_specs=P("images"), out_specs=P("images"), axis_names={"images"}
    )
    with pytest.warns(UserWarning, match="portable path: .* needs jax_use_shardy_partitioner"):
        output = jax.jit(sharded)(jnp.arange(128.0).reshape(2, 1, 8, 8))
    assert output.ravel().tolist() == [27, 31, 59, 63, 91, 95, 123, 127]


def test_a_partly_manual_shard_map_does_not_abort_the_older_partitioner(on_four_devices):
    on_four_devices(check_partly_manual_shard_map_under_gspmd, backend="")
