"""Random deformable convolutions for the property tests."""

import math

import numpy as np
from hypothesis import strategies as st

import regionops
from tests.ops.deform_conv import cases, reference
from tests.support.drawing import seeds
from tests.support.problems import Family, Problem, magnitudes


@st.composite
def layers(draw, widest):
    groups, offset_groups = draw(st.sampled_from([1, 2, 3, 8])), draw(st.integers(1, 3))
    channels = math.lcm(groups, offset_groups)
    channels *= draw(st.integers(1, max(widest // channels, 1)))
    outputs, kernel = groups * draw(st.integers(1, max(widest // groups, 1))), draw(st.tuples(*[st.integers(1, 3)] * 2))
    return cases.Layer("", channels, outputs, kernel, groups, offset_groups, *draw(st.tuples(*[st.booleans()] * 2)))


def convolution(draw, layer):
    layer = draw.unless_compiled(layer, layers(8 if draw.is_slow else 80))
    stride, dilation, padding = (draw(st.tuples(*[st.integers(low, 3)] * 2)) for low in (1, 1, 0))
    least = [gap * (taps - 1) + 1 - 2 * pad for gap, taps, pad in zip(dilation, layer.kernel, padding, strict=True)]
    sides = map(max, draw(st.tuples(st.integers(1, 6), st.integers(1, 19)).flatmap(st.permutations)), least)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    case = cases.problem(layer, (draw.one_of(2, 1), *sides), draw.dtype, **geometry, seed=draw(seeds))
    offset = draw.normal(*case.offset.shape, dtype=draw.geometry) * draw.one_of(1.5, 0, 10)
    case.offset = draw.sprinkle(offset, 0, -1, 1, 0.5, math.inf, -math.inf, 1e30, -(2.0**31))
    names = [*case.arrays()]

    def operator(*arrays, **keywords):
        return regionops.deform_conv2d(**dict(zip(names, arrays, strict=True)), **geometry, **keywords)

    def expected(arrays, gradient):
        given = {"bias": None, "mask": None} | dict(zip(names, arrays, strict=True))
        return [each for each in reference.deform_conv2d(**given, gradient=gradient, **geometry) if each is not None]

    maps, weight, grad_output = (magnitudes(array) for array in (case.input, case.weight, case.gradient))
    mask = 1 if case.mask is None else magnitudes(case.mask).max()
    filters = weight.reshape(layer.groups, -1, weight.shape[1], math.prod(layer.kernel))
    shares = np.einsum("goct,ngop->ngctp", filters, grad_output.reshape(len(grad_output), *filters.shape[:2], -1))
    to_factor, to_bias = shares.sum((1, 2)).max() * maps.max(), grad_output.sum((0, 2, 3)).max()
    terms = {
        "output": weight.sum((1, 2, 3)).max() * maps.max() * mask + (layer.has_bias and magnitudes(case.bias).max()),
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


FAMILIES = [Family(f"convolution-{layer.name}", convolution, layer) for layer in (cases.PLAIN, cases.STRADDLING)]
