"""The building blocks of the Numba kernels: products, conversions, copies and the exponential."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from regionops.runtime.cpu import copies, simd
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import aligned_empty, as_stored
from tests.support.marks import only


@pytest.mark.parametrize("features", [None, ""], ids=["this processor", "no extensions"])
@only(features=[None])
def test_the_products_take_any_rows_and_panels_with_either_size_of_step(fresh_process, features):
    script = """
        import numpy as np
        from regionops.runtime.cpu.jit import kernel
        from regionops.runtime.cpu.products import PITCH, add_dot_products, multiply
        from regionops.runtime.cpu.simd import address

        @kernel
        def there_and_back(left, right, product, dots, columns):
            rows, depth = left.shape
            multiply(address(left), depth, address(right), address(product), rows, depth, columns, True)
            add_dot_products(address(product), address(right), address(dots), depth, rows, depth, columns)

        random = np.random.default_rng(0)
        for rows, columns in np.ndindex(20, 6):
            columns *= 16
            left, right = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((rows, 7), (7, PITCH)))
            product, dots = np.ones((rows, PITCH), np.float32), np.ones_like(left)
            there_and_back(left, right, product, dots, columns)
            right[:, columns:] = 0
            assert (product == 1 + left @ right).all() and (dots == 1 + product @ right.T).all()
    """
    fresh_process(script, **({} if features is None else {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_cpu_converts_every_half_value_as_numpy_does(dtype):
    from regionops.runtime.cpu import packing, simd
    from regionops.runtime.cpu.jit import kernel
    from regionops.runtime.cpu.memory import as_stored

    @kernel
    def convert_in_a_test(source, target):
        packing.pack(source, 0, 0, packing.Window(0, 0, 1, source.shape[3]), simd.address(target), 1)

    def convert(array, dtype):
        result = np.empty(array.shape, dtype)
        convert_in_a_test(as_stored(array).reshape(1, 1, 1, -1), as_stored(result))
        return result

    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        midpoints = exact[:-1] + (exact[1:] - exact[:-1]) / 2
        near = [np.nextafter(midpoints, np.float32(side)) for side in (-np.inf, np.inf)]
        singles = np.concatenate([exact, midpoints, *near, np.float32([65519.9, 65520, 1e38, 3.4e38, 1e-30])])
        np.testing.assert_array_equal(convert(halves, np.float32), exact)
        np.testing.assert_array_equal(convert(singles, dtype).astype("f4"), singles.astype(dtype).astype("f4"))


@kernel
def stream_or_copy_in_a_test(source, target, streams):
    origin, place, steps = simd.address(source), simd.address(target), simd.element_strides(target)
    if streams and copies.stream(origin, simd.element_strides(source)[1], place, steps, target.shape):
        return True
    copies.copy(origin, simd.element_strides(source), place, steps, target.shape)
    return False


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("streams", [False, True])
@only(dtype=["float32"])
def test_copies_write_their_target_and_nothing_around_it(dtype, streams):
    random, streamed = np.random.default_rng(0), set()
    for channels, pixels in (7, 9), (8, 15), (11, 40), (16, 16), (16, 49), (35, 17), (32, 257), (21, 530):
        source = random.normal(size=(pixels, channels + 3)).astype(dtype).T[:channels]
        widened = source.astype(np.promote_types(dtype, "float32"), order="F")
        for steps in (pixels, 1), (pixels + 5, 1), (1, channels), (1, 64), (2 * pixels, 2):
            for shift in 0, 3:
                found, expected = (aligned_empty((100 * pixels + 256,), dtype) for _ in range(2))
                found[:] = expected[:] = -7
                strides = [step * found.itemsize for step in steps]
                target, wanted = (as_strided(each[shift:], source.shape, strides) for each in (found, expected))
                wanted[:] = source
                if stream_or_copy_in_a_test(widened, as_stored(target), streams):
                    streamed.add(steps[0] == 1)
                np.testing.assert_array_equal(found, expected)
    assert streamed == ({False, True} if streams else set())


@pytest.mark.parametrize("count", [1, 21, copies.STREAMED_BYTES // 4 + 21])
def test_clearing_stops_at_both_ends(count):
    values = aligned_empty((count + 6,), np.float32)
    values[:] = 1
    clear(values[3:-3], 2)
    assert not values[3:-3].any() and values.sum() == 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_is_within_one_unit_in_the_last_place(dtype):
    from regionops.runtime.cpu.arithmetic import exp
    from regionops.runtime.cpu.jit import kernel

    @kernel
    def exponentials(values, results):
        for index in range(len(values)):
            results[index] = exp(values[index])

    reach = 110 if dtype == np.float32 else 760
    values = np.concatenate([np.linspace(-reach, reach, 100_001), np.linspace(-1, 1, 100_001)]).astype(dtype)
    values = np.append(values, np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], dtype))
    exponentials(values, results := np.empty_like(values))
    with np.errstate(all="ignore"):
        exact = np.exp(values.astype(np.longdouble))
        is_finite = np.isfinite(exact.astype(dtype))
        assert (abs(results - exact) <= np.spacing(exact.astype(dtype)))[is_finite].all()
        np.testing.assert_array_equal(results[~is_finite], exact.astype(dtype)[~is_finite])
