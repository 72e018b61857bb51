"""Random problems for every operator that has gradients, with their references and their bounds on error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cases
import convolution_cases
import convolution_reference
import ml_dtypes
import numpy as np
import position_cases
import reference
from drawing import seeds
from hypothesis import strategies as st

import regionops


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

    def bounds(self, results, rounds_factors=False):
        """Sums are in float32 at least, and then rounded once. Rounding a product's factors costs an ulp a term."""
        precision = cases.TOLERANCES["float64" if results[0].dtype == np.float64 else "float32"]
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
        boxes = np.vstack([awkward, cases.random_boxes(self.random, count, (images, 1, *sides), scale, np.float64)])
        self.sprinkle(boxes[:, 0], -1)
        if self.one_of(False, False, True):
            self.sprinkle(boxes[:, 1:], math.nan, math.inf, -math.inf)
        return self.random.permutation(boxes).astype(self.geometry)

    def upstream(self, boxes, channels, size):
        """NaN for the boxes that must pass nothing on."""
        gradient = self.normal(len(boxes), channels, *size)
        if self.has_nans:
            gradient[(boxes[:, 0] < 0) | ~np.isfinite(boxes).all(1)] = np.nan
        return gradient


SCALES = 1.0, 0.5, 1 / 16, 0.3, 2.0


def _magnitudes(array):
    return np.nan_to_num(abs(array.astype(np.float64)), posinf=0)


def _pooling_terms(maps, gradient, slope):
    """A bin's weights add up to at most 1, and their slopes to at most `2 * slope`."""
    largest, upstream = _magnitudes(maps).max(initial=0), _magnitudes(gradient)
    return [largest, upstream.sum((0, 2, 3)).max(), 2 * slope * largest * upstream.sum((1, 2, 3)).max(initial=0)]


def pooling(draw, case):
    if case.options.get("sampling_ratio"):
        options = st.fixed_dictionaries({"sampling_ratio": st.integers(1, 4), "aligned": st.booleans()})
        case = replace(case, options=draw.unless_compiled(case.options, options))
    elif case.operator == "roi_align":
        case = replace(case, options={"aligned": draw.unless_compiled(False, st.booleans())})
    images, sides, size, scale = draw.one_of(2, 1, 3), draw.sides(), draw.grid((3, 5)), draw.one_of(*SCALES)
    maps, boxes = draw.normal(images, draw.channel_count(), *sides), draw.boxes(images, sides, scale)
    if case.operator == "roi_pool" and draw(st.booleans()):
        maps = maps.astype(np.float32).round().astype(maps.dtype)  # for ties
    gradient = draw.upstream(boxes, maps.shape[1], size)
    return Problem(
        [maps, boxes],
        gradient,
        lambda *arrays, **keywords: case(*arrays, size, scale, **keywords),
        lambda arrays, gradient: case.expected(*arrays, gradient, scale),
        _pooling_terms(maps, gradient, scale),
        by_row=[1],
        linear=[[0]],
    )


def pyramid(draw, sampling_ratio):
    scales = (1 / 2, 1 / 4, 1 / 8, 1 / 16)[: draw.unless_compiled(3, st.integers(1, 4))]
    options = {"sampling_ratio": sampling_ratio, "aligned": draw.unless_compiled(True, st.booleans())}
    images, channels, size = draw.one_of(2, 1, 3), draw.channel_count(), draw.grid((2, 3))
    levels = [draw.normal(images, channels, *draw.sides()) for _ in scales]
    boxes = draw.boxes(images, levels[0].shape[2:], scales[0])
    gradient = draw.upstream(boxes, channels, size)

    def operator(*arrays, **keywords):
        keywords |= {"canonical_scale": 12, "canonical_level": 3}
        return regionops.multiscale_roi_align(arrays[:-1], arrays[-1], size, scales, **options, **keywords)

    @np.errstate(all="ignore")
    def expected(arrays, gradient):
        *levels, boxes = arrays
        side = np.sqrt(np.prod(boxes[:, 3:] - boxes[:, 1:3], 1, np.float64))
        chosen = np.clip(np.nan_to_num(np.floor(3 + np.log2(side / 12) + 1e-6)), 1, len(levels)) - 1
        output, gradients = np.zeros(gradient.shape), []
        for level, (maps, scale) in enumerate(zip(levels, scales, strict=True)):
            rows = chosen == level
            output[rows], to_maps, _ = reference.roi_align(maps, boxes[rows], gradient[rows], scale, **options)
            gradients.append(to_maps)
        return output, *gradients, np.zeros(boxes.shape)

    largest, upstream, _ = _pooling_terms(np.concatenate([maps.ravel() for maps in levels]), gradient, 0)
    terms = [largest, *[upstream] * len(levels), 0]
    return Problem([*levels, boxes], gradient, operator, expected, terms, [len(levels)], [range(len(levels))])


def position_sensitive(draw, case):
    options = dict(case.options)
    if case.classes:
        options["group_size"], options["part_size"] = draw.grid(case.groups, 3), draw.grid(options["part_size"], 4)
        options["sample_per_part"] = draw.unless_compiled(options["sample_per_part"], st.integers(1, 4))
        options["trans_std"] = draw.one_of(0.1, 0.5, -0.25)
    classes = case.classes and draw.unless_compiled(case.classes, st.integers(1, 3))
    case = replace(case, size=draw.grid(case.size, 4), options=options, classes=classes)
    images, sides, scale = draw.one_of(2, 1, 3), draw.sides(largest=40), draw.one_of(*SCALES)
    outputs = draw.channel_count() * max(classes, 1)
    maps, boxes = draw.normal(images, outputs * math.prod(case.groups), *sides), draw.boxes(images, sides, scale, 20)
    arrays, gradient = [maps, boxes], draw.upstream(boxes, outputs, case.size)
    terms = _pooling_terms(maps, gradient, 0)
    if classes:
        offset = draw.normal(len(boxes), 2 * classes, *options["part_size"], dtype=draw.geometry)
        arrays.append(draw.sprinkle(offset, 0, 1, math.inf, -1e30, *[math.nan] * draw.has_nans))
        corners = np.nan_to_num(boxes[:, 1:], posinf=0, neginf=0)
        extent = ((corners[:, 2:] - corners[:, :2]).max(initial=0) + 2) * scale
        terms.append(_pooling_terms(maps, gradient, abs(options["trans_std"]) * extent)[2])
    return Problem(
        arrays,
        gradient,
        lambda *arrays, **keywords: case(*arrays, scale=scale, **keywords),
        lambda arrays, gradient: case.expected(arrays, gradient, scale),
        terms,
        by_row=range(1, len(arrays)),
        linear=[[0]],
    )


@st.composite
def layers(draw, widest):
    groups, offset_groups = draw(st.sampled_from([1, 2, 3, 8])), draw(st.integers(1, 3))
    channels = math.lcm(groups, offset_groups)
    channels *= draw(st.integers(1, max(widest // channels, 1)))
    outputs, kernel = groups * draw(st.integers(1, max(widest // groups, 1))), draw(st.tuples(*[st.integers(1, 3)] * 2))
    return convolution_cases.Layer(
        "", channels, outputs, kernel, groups, offset_groups, *draw(st.tuples(*[st.booleans()] * 2))
    )


def convolution(draw, layer):
    layer = draw.unless_compiled(layer, layers(8 if draw.is_slow else 80))
    stride, dilation, padding = (draw(st.tuples(*[st.integers(low, 3)] * 2)) for low in (1, 1, 0))
    least = [gap * (taps - 1) + 1 - 2 * pad for gap, taps, pad in zip(dilation, layer.kernel, padding, strict=True)]
    sides = map(max, draw(st.tuples(st.integers(1, 6), st.integers(1, 19)).flatmap(st.permutations)), least)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    case = convolution_cases.problem(layer, (draw.one_of(2, 1), *sides), draw.dtype, **geometry, seed=draw(seeds))
    offset = draw.normal(*case.offset.shape, dtype=draw.geometry) * draw.one_of(1.5, 0, 10)
    case.offset = draw.sprinkle(offset, 0, -1, 1, 0.5, math.inf, -math.inf, 1e30, -(2.0**31))
    names = [*case.arrays()]

    def operator(*arrays, **keywords):
        return regionops.deform_conv2d(**dict(zip(names, arrays, strict=True)), **geometry, **keywords)

    def expected(arrays, gradient):
        given = {"bias": None, "mask": None} | dict(zip(names, arrays, strict=True))
        return [
            each
            for each in convolution_reference.deform_conv2d(**given, gradient=gradient, **geometry)
            if each is not None
        ]

    maps, weight, upstream = (_magnitudes(array) for array in (case.input, case.weight, case.gradient))
    mask = 1 if case.mask is None else _magnitudes(case.mask).max()
    filters = weight.reshape(layer.groups, -1, weight.shape[1], math.prod(layer.kernel))
    shares = np.einsum("goct,ngop->ngctp", filters, upstream.reshape(len(upstream), *filters.shape[:2], -1))
    to_factor, to_bias = shares.sum((1, 2)).max() * maps.max(), upstream.sum((0, 2, 3)).max()
    terms = {
        "output": weight.sum((1, 2, 3)).max() * maps.max() * mask + (layer.has_bias and _magnitudes(case.bias).max()),
        "input": shares.sum((3, 4)).max() * mask,
        "offset": 2 * to_factor * mask,
        "weight": to_bias * maps.max() * mask,
        "bias": to_bias,
        "mask": to_factor,
    }
    by_row = [place for place, name in enumerate(names) if name in ("input", "offset", "mask")]
    linear = [[place] for place, name in enumerate(names) if name in ("input", "weight", "mask")]
    terms = [terms[name] for name in ("output", *names)]
    return Problem([*case.arrays().values()], case.gradient, operator, expected, terms, by_row, linear, weight=2)


@dataclass
class Family:
    name: str
    problem: Callable
    case: object


FAMILIES = [
    *(Family(case.name, pooling, case) for case in cases.POOLINGS),
    Family("pyramid-2", pyramid, 2),
    Family("pyramid-adaptive", pyramid, 0),
    *(
        Family(f"position-{case.name}", position_sensitive, case)
        for case in (
            position_cases.POOL,
            position_cases.MXNET,
            position_cases.ADAPTIVE,
            position_cases.FIXED,
            position_cases.DEFORM,
        )
    ),
    *(
        Family(f"convolution-{layer.name}", convolution, layer)
        for layer in (convolution_cases.PLAIN, convolution_cases.STRADDLING)
    ),
]
