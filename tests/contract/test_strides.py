"""Every array of every operator, `grad_output` included, in every order of strides and both layouts.

The property tests draw strides at random, and so meet any one order, layout and array only now and then.
"""

import itertools
import random

import numpy as np
import pytest

from tests.support import drawing
from tests.support.case import Inputs
from tests.support.drawing import DENSE, PORTABLE, Strides
from tests.support.engines import NUMBA, TRITON, name_of
from tests.support.every_operator import WITH_KERNELS
from tests.support.tolerances import TOLERANCES

pytestmark = pytest.mark.usefixtures("both_ways")

ORDERS = list(itertools.permutations(range(4)))


def arrangements(arrays):
    """Each order for all arrays at once, and then for each array alone. Of higher ranks, 24 orders."""
    yield from ([Strides(order)] * len(arrays) for order in ORDERS)
    for place, array in enumerate(arrays):
        orders = list(itertools.permutations(range(array.ndim)))
        for order in orders if array.ndim <= 4 else random.Random(0).sample(orders, len(ORDERS)):
            yield [Strides(order) if other == place else DENSE for other in range(len(arrays))]


@pytest.fixture
def in_layout(case, layout, monkeypatch):
    """`function(*arrays, backend)`, its arrays, and `grad_output` if there is one."""
    arrays = case.arrays(Inputs(height=5, width=7, channels=36), layout)

    def function(*given, backend):
        monkeypatch.setenv("REGIONOPS_BACKEND", backend or "")
        return case(dict(zip(arrays, given, strict=True)), layout)

    gradient = np.cos(function(*arrays.values(), backend="portable")[0]) if case.variables else None
    return function, [*arrays.values()], gradient


def assert_close(results, expected):
    for found, wanted in zip(results, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=TOLERANCES["float32"] * abs(wanted).max())


each_case = pytest.mark.parametrize(
    ("case", "layout"),
    [(case, layout) for case in WITH_KERNELS for layout in ("NCHW", "NHWC")[: 1 + bool(case.maps)]],
    ids=lambda value: getattr(value, "name", value),
)


@each_case
@pytest.mark.parametrize("engine", [NUMBA, TRITON, PORTABLE], ids=name_of)
@pytest.mark.only("triton-interpreter", "torch-portable", case=[])
def test_every_order_of_strides(engine, case, in_layout):
    function, arrays, gradient = in_layout
    expected = drawing.run(PORTABLE, lambda *given: function(*given, backend="portable"), arrays, gradient)
    for strides in arrangements([*arrays, *([gradient] if case.variables else [])]):
        found = drawing.run(engine, lambda *given: function(*given, backend=engine.backend), arrays, gradient, strides)
        assert_close(found, expected)


@each_case
def test_every_order_of_strides_in_numpy(in_layout):
    def arranged(array, strides):
        order = strides.axes(array.ndim)
        return array.transpose(order).copy().transpose(np.argsort(order))

    function, arrays, _ = in_layout
    expected = function(*arrays, backend="portable")
    for strides in arrangements(arrays):
        assert_close(function(*map(arranged, arrays, strides), backend="kernel"), expected)


@each_case
def test_a_masked_array_is_refused_in_every_place(case, in_layout):
    function, arrays, _ = in_layout
    for place, array in enumerate(arrays):
        with pytest.raises(TypeError, match=rf"^{case.name}: \S+ must not be a masked array"):
            function(*arrays[:place], np.ma.masked_less(array, 0), *arrays[place + 1 :], backend=None)
