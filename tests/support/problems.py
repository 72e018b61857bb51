"""A random problem of an operator that has gradients, with its reference and its bounds on error."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.support.boxes import random_boxes
from tests.support.drawing import seeds
from tests.support.tolerances import TOLERANCES


@dataclass
class Problem:
    """Arrays are NCHW. Results are the output and then each array's gradient."""

    arrays: list
    gradient: np.ndarray
    operator: Callable
    """`operator(*arrays, layout=, backend=)`."""
    reference: Callable
    """`reference(arrays, gradient)` gives the results in float64."""
    terms: list
    """For each result, a bound on the sum of the magnitudes of the terms in any one of its elements."""
    by_row: list
    """The places of the arrays that have a row for each row of the output."""
    linear: list
    """Sets of places. The output, less any bias, is linear in the arrays of each."""
    weight: int | None = None
    """The place of an array whose axes are the same in either layout."""
    has_layout: bool = True

    def bounds(self, results, rounds_factors=False):
        """Sums are in float32 at least, and then rounded once. Rounding a product's factors costs an ulp a term."""
        precision = TOLERANCES["float64" if results[0].dtype == np.float64 else "float32"]
        if rounds_factors and results[0].itemsize == 2:
            precision += float(ml_dtypes.finfo(results[0].dtype).eps)
        bounds = []
        for result, terms in zip(results, self.terms, strict=False):
            kind = ml_dtypes.finfo(result.dtype)
            rounding = np.nan_to_num(abs(result.astype(np.float64))) * float(kind.eps) + float(kind.smallest_subnormal)
            bounds.append(precision * terms + rounding / 2)
        return bounds


@dataclass
class Draw:
    """Hypothesis draws sizes, options and awkward values. A generator that it seeds fills the large arrays."""

    draw: Callable
    dtype: str
    channels: int
    is_compiled: bool
    """Whether to keep fixed whatever a Triton kernel is compiled for."""
    is_slow: bool
    has_nans: bool = True

    def __post_init__(self):
        self.random = np.random.default_rng(self.draw(seeds))
        self.geometry = np.float64 if self.dtype == "float64" else np.float32

    def __call__(self, strategy):
        return self.draw(strategy)

    def one_of(self, *values):
        return self(st.sampled_from(values))

    def unless_compiled(self, fixed, strategy):
        return fixed if self.is_compiled else self(strategy)

    def channel_count(self):
        """The Numba kernels are compiled for three ranges."""
        low, high = (1, 2) if self.channels < 3 else (3, 31) if self.channels < 32 else (32, 140)
        return self.unless_compiled(self.channels, st.integers(low, low + 8 if self.is_slow else high))

    def grid(self, fixed, largest=7):
        return self.unless_compiled(fixed, st.tuples(*[st.integers(1, 3 if self.is_slow else largest)] * 2))

    def sides(self, usual=12, largest=70):
        return self(st.tuples(*[st.integers(1, usual) | st.integers(1, 18 if self.is_slow else largest)] * 2))

    def normal(self, *shape, dtype=None):
        return self.random.normal(size=shape).astype(dtype or self.dtype)

    def sprinkle(self, array, *values):
        if chosen := self(st.lists(st.sampled_from(values), max_size=3)):
            places = self.random.random(array.shape) < self.one_of(0.02, 0.3)
            array[places] = self.random.choice(chosen, places.sum())
        return array

    def boxes(self, images, sides, scale, most=60):
        """Ordinary boxes, shuffled with some whose ends are whole, halves, reversed, far away or not finite."""

        def ends(length):
            fine, halves = (
                st.integers(-3 * parts, (length + 3) * parts).map(lambda n, p=parts: n / p) for parts in (64, 2)
            )
            return st.one_of(halves, fine, halves, fine, st.integers(-300, 300)).map(lambda end: end / scale)

        rows = st.tuples(st.integers(0, images - 1), *map(ends, sides[::-1] * 2))
        awkward = np.reshape(self(st.lists(rows, max_size=5)), (-1, 5))
        count = self.one_of(3, 0, 1, 6 if self.is_slow else most)
        boxes = np.vstack([awkward, random_boxes(self.random, count, (images, 1, *sides), scale, np.float64)])
        self.sprinkle(boxes[:, 0], -1)
        if self.one_of(False, False, True):
            self.sprinkle(boxes[:, 1:], math.nan, math.inf, -math.inf)
        return self.random.permutation(boxes).astype(self.geometry)

    def grad_output(self, boxes, channels, size):
        """NaN for the boxes that must pass nothing on."""
        gradient = self.normal(len(boxes), channels, *size)
        if self.has_nans:
            gradient[(boxes[:, 0] < 0) | ~np.isfinite(boxes).all(1)] = np.nan
        return gradient


def magnitudes(array):
    return np.nan_to_num(abs(array.astype(np.float64)), posinf=0)


@dataclass
class Family:
    """An entry of `FAMILIES` in a `drawn.py`. `problem(draw, case)` gives a `Problem`."""

    name: str
    problem: Callable
    case: object
