"""What holds for every operator that has gradients, on random shapes, strides, types and special values."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support import drawing
from tests.support.case import collect
from tests.support.drawing import CHANNELS_LAST, DENSE, DIRECT, SCATTERED, any_strides, assert_same, compiles_triton
from tests.support.engines import ENGINES, NUMBA, TRITON, name_of
from tests.support.marks import only
from tests.support.problems import Draw

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


FAMILIES = collect("FAMILIES", "drawn")


@dataclass
class Form:
    """What kernels are compiled for. Only a real GPU keeps to the layout, the strides and the exact channel count."""

    dtype: str
    channels: int
    layout: str
    strides: drawing.Strides

    @property
    def name(self):
        return f"{self.dtype}x{self.channels}"


USUAL, DOUBLE = Form("float32", 9, "NCHW", DENSE), Form("float64", 40, "NHWC", DENSE)
WIDE, NARROW = Form("float32", 72, "NCHW", CHANNELS_LAST), Form("float32", 1, "NCHW", DENSE)
FORMS = [USUAL, DOUBLE, WIDE, NARROW, Form("float16", 40, "NCHW", SCATTERED), Form("bfloat16", 64, "NHWC", DENSE)]
pytestmark = [pytest.mark.parametrize("family", FAMILIES, ids=name_of), pytest.mark.usefixtures("both_ways")]


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=name_of)


def families(*names):
    return [family for family in FAMILIES if family.name in names]


ONE_OF_EACH = families("align-2-aligned", "maximum", "position-deform", "convolution-plain", "attention-bilinear")
SLOW = [engine.name for engine in ENGINES if drawing.cost_of(engine) > 3]


def draw_problem(draw, engine, family, form, **keywords):
    """The problem, and a function that solves it and its like in one drawn layout and with drawn strides."""
    if form.dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    draw = Draw(draw, form.dtype, form.channels, compiles_triton(engine), engine.name in SLOW, **keywords)
    problem = family.problem(draw, family.case)
    count = len(problem.arrays) + 1
    layout = draw.unless_compiled(form.layout, st.sampled_from(["NCHW", "NHWC"]))
    strides = draw.unless_compiled([form.strides] * count, st.tuples(*[st.just(DENSE) | any_strides] * count))
    return problem, functools.partial(solve, engine, layout=layout, strides=strides)


def solve(engine, problem, layout, strides):
    def moved(arrays, axes):
        """The first is the output or its gradient."""
        moves = layout == "NHWC" and problem.has_layout
        is_map = [moves and array.ndim == 4 and place != problem.weight for place, array in enumerate(arrays, -1)]
        return [array.transpose(axes) if move else array for array, move in zip(arrays, is_map, strict=True)]

    def function(*arrays):
        return (problem.operator(*arrays, layout=layout, backend=engine.backend),)

    gradient, *arrays = moved([problem.gradient, *problem.arrays], NHWC)
    results = moved(drawing.run(engine, function, arrays, gradient, strides), NCHW)
    assert all(result.dtype == array.dtype for result, array in zip(results, [gradient, *arrays], strict=False))
    return results


def bounds_of(engine, problem, results):
    return problem.bounds(
        results, rounds_factors=problem.weight is not None and engine.name in (TRITON.name, "jax-gpu")
    )


def assert_within(results, expected, bounds):
    for place, (got, wanted, bound) in enumerate(zip(results, expected, bounds, strict=False)):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        assert got.shape == wanted.shape
        wrong = ~((abs(got - wanted) <= bound) | (np.isnan(got) & np.isnan(wanted)))
        assert not wrong.any(), f"result {place} at {np.argwhere(wrong)[0]}: {got[wrong][0]}, not {wanted[wrong][0]}"


@each("engine", ENGINES)
@each("form", FORMS)
@only("torch", "torch-portable", "torch-cuda-portable", form=[USUAL])
@only("torch", family=families("precise", "maximum", "position-deform"), form=[WIDE])
@only("triton-interpreter", family=families("maximum"), form=[USUAL])
@only(
    "numpy",
    "numpy-portable",
    "jax",
    "jax-portable",
    "jax-gpu",
    "jax-gpu-portable",
    "tensorflow",
    "tensorflow-portable",
    form=[],
)
def test_results_are_those_of_the_reference(for_all, engine, family, form):
    @for_all
    def check(draw):
        problem, solve = draw_problem(draw, engine, family, form)
        results = solve(problem)
        assert_within(results, problem.reference(problem.arrays, problem.gradient), bounds_of(engine, problem, results))


@each("engine", DIRECT)
@each("form", [USUAL, DOUBLE])
@only("torch", form=[USUAL])
@only("torch-portable", family=ONE_OF_EACH, form=[DOUBLE])
@only("triton-interpreter", form=[])
def test_backward_is_the_transpose_of_forward(for_all, engine, family, form):
    """Element by element: for one output's gradient `g` and any `x` that it is linear in, the output is `g · x`."""

    @for_all
    def check(draw):
        problem, solve = draw_problem(draw, engine, family, form, has_nans=False)
        if not problem.gradient.size:
            return
        element = tuple(draw(st.integers(0, size - 1)) for size in problem.gradient.shape)
        problem.gradient = np.zeros_like(problem.gradient)
        problem.gradient[element] = 1
        results = solve(problem)
        output, *gradients = (result.astype(np.float64) for result in results)
        bias = sum(array[element[1]] for array in problem.arrays if array.ndim == 1)
        for places in problem.linear:
            total = sum(np.sum(gradients[place] * problem.arrays[place]) for place in places)
            if np.isnan(output[element]):
                assert not any(gradients[place].any() for place in places)
            else:
                # Either side adds up the same terms.
                assert abs(total + bias - output[element]) <= 2 * bounds_of(engine, problem, results)[0][element]


@each("engine", DIRECT)
@each("form", [USUAL, WIDE])
@only("torch", form=[USUAL])
@only("triton", form=[USUAL])
@only("torch-portable", "triton-interpreter", form=[])
def test_results_do_not_depend_on_layout_or_strides(for_all, engine, family, form):
    @for_all
    def check(draw):
        problem, solve = draw_problem(draw, engine, family, form)
        if not compiles_triton(engine) and problem.gradient.size:
            axis = draw(st.integers(1, problem.gradient.ndim - 1))
            problem.gradient = np.broadcast_to(problem.gradient.take([0], axis), problem.gradient.shape)
            problem.arrays[0] = np.broadcast_to(problem.arrays[0].take([0], axis), problem.arrays[0].shape)
        results = solve(problem)
        dense = replace(problem, arrays=[array.copy() for array in problem.arrays], gradient=problem.gradient.copy())
        other = solve(dense, layout="NHWC" if solve.keywords["layout"] == "NCHW" else "NCHW", strides=None)
        assert_agree(engine, problem, results, other)


def assert_agree(engine, problem, results, others):
    """Pooling on the CPU adds in one order. Elsewhere that follows the sizes or the strides."""
    if engine is NUMBA and problem.weight is None:
        assert_same(results, others)
    else:
        bounds = zip(*(bounds_of(engine, problem, each) for each in (results, others)), strict=True)
        assert_within(results, others, map(sum, bounds))


@each("engine", [NUMBA, TRITON])
@each("form", [USUAL, WIDE, NARROW, DOUBLE])
@only("torch", form=[USUAL])
@only("triton-interpreter", form=[])
def test_results_repeat_exactly_on_any_number_of_threads(for_all, engine, family, form):
    @for_all
    def check(draw):
        problem, solve = draw_problem(draw, engine, family, form)
        with drawing.on_threads(1):
            alone = solve(problem)
        with drawing.on_threads(draw(st.sampled_from([3, 2, 16]))):
            assert [result.tobytes() for result in solve(problem)] == [result.tobytes() for result in alone]


@each("engine", DIRECT)
@each("form", [USUAL, WIDE, DOUBLE])
@only("torch", form=[USUAL])
@only("torch-portable", family=ONE_OF_EACH, form=[USUAL])
@only("triton-interpreter", form=[])
def test_a_row_does_not_depend_on_the_others(for_all, engine, family, form):
    """A row is a box, or else an image. The others are dropped, and strangers with any values come."""

    @for_all
    def check(draw):
        problem, solve = draw_problem(draw, engine, family, form)
        if not len(problem.gradient):
            return
        kept = draw(st.lists(st.integers(0, len(problem.gradient) - 1), min_size=1, max_size=4))
        strangers, random = draw(st.integers(0, 3)), np.random.default_rng(draw(drawing.seeds))

        def with_strangers(array):
            values = random.choice(
                [np.nan, np.inf, 3e38, -3e38, 1e30, -(2.0**31), 1e-40, 0, 3, -1e5], (strangers, *array.shape[1:])
            )
            if array.ndim == 2:
                values[:, 0], values[:, 1:] = 0, np.where(random.random(values[:, 1:].shape) < 0.5, values[:, 1:], 1)
            return np.concatenate([values.astype(array.dtype), array[kept]])

        arrays = [
            with_strangers(array) if place in problem.by_row else array for place, array in enumerate(problem.arrays)
        ]
        before, after = (
            solve(problem),
            solve(replace(problem, arrays=arrays, gradient=with_strangers(problem.gradient))),
        )
        places = [0, *(place + 1 for place in problem.by_row)]
        rows = replace(problem, terms=[problem.terms[place] for place in places])
        assert_agree(
            engine, rows, [before[place][kept] for place in places], [after[place][strangers:] for place in places]
        )


@each("engine", DIRECT)
@each("form", [USUAL, WIDE])
@only("torch", form=[USUAL])
@only("torch-portable", "triton-interpreter", form=[])
def test_a_bad_pixel_reaches_the_outputs_that_weigh_it_and_no_other_image(for_all, engine, family, form):
    @for_all
    def check(draw):
        problem, solve = draw_problem(draw, engine, family, form)
        maps, value = problem.arrays[0], draw(st.sampled_from([np.nan, np.inf]))
        image, _, row, column = (draw(st.integers(0, size - 1)) for size in maps.shape)
        clean = problem.reference(problem.arrays, problem.gradient)[0]
        maps[image, :, row, column] = 1e6
        # A weight that rounding alone could make is no weight.
        is_reached = abs(problem.reference(problem.arrays, problem.gradient)[0] - clean) > 10
        maps[image, :, row, column] = value
        output = solve(problem)[0]
        assert not np.isfinite(output[is_reached]).any()
        owners = np.arange(len(output)) if 0 in problem.by_row else problem.arrays[problem.by_row[0]][:, 0]
        apart = output[owners != image]
        assert_within([apart], [clean[owners != image]], bounds_of(engine, problem, [apart]))
