"""The forms of `spatial_shapes` in JAX and TensorFlow."""

import numpy as np
import pytest

from tests.ops.ms_deform_attn.cases import SHAPES, problem
from tests.support.marks import only
from tests.support.tolerances import assert_close

CASE, OTHER, WRONG = problem(), problem([(7, 3), (6, 11)], images=3, queries=5, seed=1), [(3, 5), (3, 2)]
each_host_form = pytest.mark.parametrize("form", [list, np.array], ids=["list", "numpy"])


def as_maps(case):
    """The levels as `(N, H, W, heads, channels)`, then the locations and weights."""
    parts = np.split(case.value, np.cumsum(np.prod(case.shapes, 1))[:-1], 1)
    levels = [part.reshape(len(part), *shape, 2, 4) for part, shape in zip(parts, case.shapes, strict=True)]
    return *levels, case.locations, case.weights


@pytest.mark.jax
@pytest.mark.filterwarnings("error:.*int64")
@each_host_form
def test_jax_checks_shapes_in_host_memory_under_jit(form):
    import jax

    def compiled(shapes):
        return jax.jit(lambda *arrays: CASE.call(*arrays, shapes=form(shapes)))(*CASE.arrays)

    assert_close([np.asarray(compiled(SHAPES))], CASE.expected())
    for shapes, message in (WRONG, "must have the 21 pixels"), ([(2**32 + 3, 5), (4, 2)], "must be between 1 and"):
        with pytest.raises(ValueError, match=message):
            compiled(shapes)


@pytest.mark.jax
@pytest.mark.filterwarnings("error:.*int64")
def test_jax_checks_its_own_arrays_until_they_are_traced():
    import jax

    arrays, compiled = jax.device_put(CASE.arrays), jax.jit(CASE.call)
    for shapes in jax.numpy.array(WRONG), list(jax.numpy.array(WRONG)):
        with pytest.raises(ValueError, match="must have the 21 pixels"):
            CASE.call(*arrays, shapes=shapes)
    assert np.isnan(compiled(*arrays, shapes=WRONG)).all()
    assert_close([np.asarray(compiled(*arrays, shapes=SHAPES))], CASE.expected())


@pytest.mark.jax
def test_jax_exports_with_the_symbolic_sizes_of_the_maps():
    import jax
    from jax import export

    def function(*arrays):
        value = jax.numpy.concatenate([level.reshape(level.shape[0], -1, 2, 4) for level in arrays[:2]], 1)
        return CASE.call(value, *arrays[2:], shapes=[level.shape[1:3] for level in arrays[:2]])

    specs = export.symbolic_args_specs(as_maps(CASE), ("n, a, b, ...", "n, c, d, ...", "n, q, ...", "n, q, ..."))
    exported = export.export(jax.jit(function))(*specs)
    assert_close([np.asarray(exported.call(*as_maps(OTHER)))], OTHER.expected())


@pytest.mark.tensorflow
@each_host_form
def test_tensorflow_checks_shapes_in_host_memory_while_it_traces(tf, form):
    with pytest.raises(ValueError, match="must have the 21 pixels"):
        tf.function(lambda *arrays: CASE.call(*arrays, shapes=form(WRONG)))(*CASE.arrays)


@pytest.mark.tensorflow
def test_tensorflows_own_forms(tf):
    arrays = [*map(tf.constant, CASE.arrays)]
    lists = (lambda pairs: [*map(tf.TensorShape, pairs)]), (lambda pairs: list(tf.constant(pairs)))
    for form in tf.constant, tf.Variable, *lists:
        assert_close([CASE.call(*arrays, shapes=form(SHAPES)).numpy()], CASE.expected())
        with pytest.raises(ValueError, match="must have the 21 pixels"):
            CASE.call(*arrays, shapes=form(WRONG))


@pytest.mark.tensorflow
@pytest.mark.parametrize("backend", ["kernel", "portable"])
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
@only(backend=["kernel"])
def test_a_tensorflow_graph_takes_the_sizes_of_its_maps(tf, backend, jit_compile):
    def function(*arrays):
        value = tf.concat([tf.reshape(level, [tf.shape(level)[0], -1, 2, 4]) for level in arrays[:2]], 1)
        shapes = [tf.shape(arrays[0])[1:3], (tf.shape(arrays[1])[1], tf.shape(arrays[1], tf.int64)[2])]
        return CASE.call(value, *arrays[2:], shapes=shapes, backend=backend)

    shapes = [None, None, None, 2, 4], [None, None, None, 2, 4], [None, None, 2, 2, 2, 2], [None, None, 2, 2, 2]
    graph = tf.function(function, [*map(tf.TensorSpec, shapes)], jit_compile=jit_compile)
    for case in CASE, OTHER:
        assert_close([graph(*as_maps(case)).numpy()], case.expected())
