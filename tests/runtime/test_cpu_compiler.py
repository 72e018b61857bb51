"""Our variant of Numba's compiler: its builtins, how often it compiles a helper, and what it leaves alone."""

import itertools

import numba
import numpy as np
import pytest

from regionops.runtime.cpu import pipeline
from regionops.runtime.cpu.jit import helper, inlined, kernel, specialised

FLOATS = [np.nan, -np.inf, -0.0, 0.0, 2.5]


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    """The cache does not notice edits to the kernels of a test."""
    monkeypatch.setenv("REGIONOPS_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    "first, second", [("float32", "float32"), ("float32", "int64"), ("int32", "int64"), ("uint32", "int32")]
)
def test_min_and_max_give_the_values_and_types_of_numbas(first, second):
    def extremes(left, right):
        # The product shows the type's width, which Python's numbers do not.
        return min(left[0], right[0]), max(left[0], right[0]), max(left[0], 0), min(left[0], right[0]) * np.float32(0.1)

    def values(dtype):
        return np.array(FLOATS if dtype == "float32" else [-3, 0, 2**31 - 1]).astype(dtype)[:, None]

    ours, numbas = kernel(extremes), numba.njit(extremes)
    for pair in itertools.product(values(first), values(second)):
        assert repr(ours(*pair)) == repr(numbas(*pair))


def test_int_rounds_towards_zero():
    @kernel
    def integers(real, unsigned):
        return int(real), int(-real), int(real > 0), int(unsigned[0])

    assert repr(integers(np.float32(2.75), np.uint64([2**64 - 1]))) == repr((2, -2, 1, 2**64 - 1))


def test_range_counts_as_pythons_does():
    def visit(start, stop, step):
        code = 0
        for value in range(start, stop, step):
            for inner in range(value):
                code = (31 * code + inner + 1) % 1_000_003
            for inner in range(*(value, stop)):
                code = (37 * code + inner + 9) % 1_000_003
            code += 1
        return code

    compiled = kernel(visit)
    for bounds in itertools.product(range(-4, 5), range(-4, 5), (-3, -1, 1, 2, 9)):
        assert compiled(*bounds) == visit(*bounds)


@pytest.mark.parametrize("decorator, count", [(helper, 1), (inlined, 1), (specialised, 2)])
def test_only_a_specialised_helper_is_compiled_for_each_constant(monkeypatch, decorator, count):
    compiled, compile_function = [], pipeline.compile_function

    def note(function, *arguments):
        compiled.append(function.__name__)
        return compile_function(function, *arguments)

    monkeypatch.setattr(pipeline, "compile_function", note)

    @decorator
    def scale(value, factor):
        return value * factor

    @kernel
    def one(value):
        return scale(value, 2) + scale(value, 3)

    @kernel
    def another(value):
        return scale(value, 3)

    assert (one(1.5), another(1.5)) == (7.5, 4.5)
    assert compiled.count("scale") == count


def test_other_numba_code_keeps_its_builtins_and_passes():
    @kernel
    def ours(count):
        return min(count, 3)

    @numba.njit
    def theirs(count):
        steps = range(count)
        return min(count, 7, 9), len(steps), sum([step for _ in range(2) for step in steps])

    assert ours(4) == 3 and theirs(4) == (4, 4, 12)


def test_the_notice_covers_compiling_but_not_loading(monkeypatch):
    from regionops.runtime import notice

    entered, compiling = [], notice.compiling
    monkeypatch.setattr(notice, "compiling", lambda: entered.append(None) or compiling())

    def double(number):
        return 2 * number

    assert kernel(double)(2) == 4 and len(entered) == 1
    assert kernel(double)(3) == 6 and len(entered) == 1
