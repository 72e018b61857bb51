"""Recipes choose their kernels by the size of a call. Here small calls take the ways that are meant for other sizes."""

import itertools

import convolution_cases
import numpy as np
import pytest
import test_pyramid
import torch
from cases import MAXIMUM, POOLINGS, assert_close, problem
from convolution_cases import Layer
from engines import TRITON, name_of
from position_cases import DEFORM, FIXED, Case
from recording import recording, variants_of

import regionops
from regionops.frameworks.torch import execution
from regionops.runtime.cuda import compiler, launcher
from regionops.runtime.cuda.recipe import Recipe


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(execution, "plans", {})


@pytest.fixture
def choose(monkeypatch):
    """Makes each recipe's first choices as given."""

    def force(*choices):
        def record(*arguments, record=execution.record):
            return Recipe(*record(*arguments)._given, forced=choices)

        monkeypatch.setattr(execution, "record", record)

    return force


@pytest.mark.parametrize("pooling", [POOLINGS[1], MAXIMUM], ids=name_of)
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("is_small", [False, True])
def test_each_way_of_gathering(pooling, copies, is_small, choose):
    choose(copies, is_small)
    maps, boxes, gradient = problem(0, (2, 72, 9, 11), (3, 5), 1.0, count=3)
    assert_close(TRITON(pooling, maps, boxes, (3, 5)), pooling.expected(maps, boxes, gradient, 1.0)[:1])


@pytest.mark.parametrize("pooling", [POOLINGS[1], POOLINGS[2]], ids=name_of)
@pytest.mark.parametrize("has_large_bins", [False, True])
def test_each_way_of_averaging_a_few_channels(pooling, has_large_bins, choose):
    choose(False, has_large_bins)
    maps, boxes, gradient = problem(6, (2, 3, 9, 21), (3, 2), 1.0, count=3)
    assert_close(TRITON(pooling, maps, boxes, (3, 2)), pooling.expected(maps, boxes, gradient, 1.0)[:1])


@pytest.mark.parametrize(
    ("channels", "is_sparse", "is_large"),
    [*itertools.product([1, 3, 8, 10, 40], [False, True], [False]), (40, False, True)],
)
def test_each_tiling_of_the_gradient_of_maxima(channels, is_sparse, is_large, choose):
    choose(is_sparse, is_large)
    maps, boxes, gradient = problem(5, (1, channels, 10, 18), (3, 5), 1.0, count=4)
    assert_close(
        TRITON(MAXIMUM, maps, boxes, (3, 5), gradient=gradient)[:2], MAXIMUM.expected(maps, boxes, gradient, 1.0)
    )


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr("regionops.ops.regions.cuda.tiles._SHORTEST_SLICE", 2)


@pytest.mark.usefixtures("short_slices")
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize(("dtype", "layout"), [("float32", "NCHW"), ("float16", "NHWC")])
def test_boxes_in_slices(pooling, dtype, layout):
    """Slices of uneven length, in two images that share their boxes and one that has none."""
    maps, boxes, gradient = problem(1, (3, 8, 5, 4), (2, 3), 1.0, count=13)
    maps, gradient, boxes[:, 0] = maps.astype(dtype), gradient.astype(dtype), np.arange(13) % 2 * 2
    there, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if layout == "NHWC" else (range(4), range(4))
    arrays = maps.transpose(there), boxes
    results = TRITON(pooling, *arrays, (2, 3), gradient=gradient.transpose(there), layout=layout)
    assert_close([result.transpose(back) for result in results[:2]], pooling.expected(maps, boxes, gradient, 1.0))


@pytest.mark.usefixtures("short_slices")
def test_a_pyramid_in_slices():
    arrays = test_pyramid.problem(2, count=7)
    assert_close(test_pyramid.run(TRITON, *arrays), test_pyramid.expected(*arrays, sampling_ratio=2))


@pytest.fixture
def small_crowds(monkeypatch):
    """Every box votes, and three votes are enough."""
    from regionops.ops.regions.cuda import crowds

    allocate = crowds.Crowds.allocate
    monkeypatch.setattr(crowds, "_SHORTEST_PART", 1)
    monkeypatch.setattr(crowds.Crowds, "allocate", lambda *arguments: allocate(*arguments)._replace(quorum=3))


def piled(channels, dtype):
    """Piles in two images, one across two tiles, among boxes that count for nothing."""
    maps, boxes, gradient = problem(7, (2, channels, 6, 18), (2, 2), 1.0, count=26)
    boxes[:, 0], boxes[:, 1:] = 0, (15, 1, 16.5, 1.4)
    boxes[1:14:2] = 1, 1, 1, 1.4, 1.4
    boxes[4, 0], boxes[6, 1:] = -1, (40, 40, 50, 50)
    return maps.astype(dtype), boxes, gradient.astype(dtype)


@pytest.mark.usefixtures("small_crowds")
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize(("channels", "dtype", "shortest_slice"), [(3, "float16", 20), (72, "float64", 512)])
def test_crowded_tiles(pooling, channels, dtype, shortest_slice, monkeypatch):
    """In slices too, and in several blocks of channels."""
    monkeypatch.setattr("regionops.ops.regions.cuda.tiles._SHORTEST_SLICE", shortest_slice)
    maps, boxes, gradient = piled(channels, dtype)
    results = TRITON(pooling, maps, boxes, (2, 2), gradient=gradient)
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))


@pytest.mark.usefixtures("small_crowds")
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
def test_a_part_of_a_crowd_with_several_blocks_of_boxes(pooling, monkeypatch):
    from regionops.ops.regions.cuda.tiles import Tiles

    def in_pairs(tiles, recipe, tiling, *arrays, cut=Tiles.__init__):
        cut(tiles, recipe, tiling._replace(boxes=2), *arrays)

    monkeypatch.setattr(Tiles, "__init__", in_pairs)
    maps, boxes, gradient = piled(3, "float32")
    results = TRITON(pooling, maps, boxes, (2, 2), gradient=gradient)
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))


@pytest.mark.usefixtures("small_crowds")
def test_crowded_tiles_of_a_pyramid():
    pyramid, boxes, gradient = test_pyramid.problem(2, count=12)
    arrays = pyramid, np.tile(boxes[:4], (3, 1)), gradient
    assert_close(test_pyramid.run(TRITON, *arrays), test_pyramid.expected(*arrays, sampling_ratio=2))


def test_whole_rows_of_position_sensitive_tiles(monkeypatch):
    monkeypatch.setattr("regionops.ops.ps_pool.cuda.blocks.MOST_PROGRAMS", 0)
    arrays, gradient = FIXED.problem(3, images=1, sides=(5, 70), count=4)
    assert_close(FIXED.run(TRITON, arrays, gradient), FIXED.expected(arrays, gradient))


@pytest.mark.parametrize(
    "case", [Case("align", regionops.ps_roi_align, (1, 2), {"sampling_ratio": 3}), DEFORM], ids=name_of
)
def test_position_sensitive_samples_that_lie_far_apart(case):
    """The gaps are skipped, in boxes that hang off the map or are inverted too."""
    arrays, gradient = case.problem(4, images=1, sides=(40, 60), count=4)
    arrays[1][:, 1:] = (3, 5, 117, 77), (117, 77, 3, 5), (-90, -50, 100, 70), (30, 20, 260, 150)
    assert_close(case.run(TRITON, arrays, None), case.expected(arrays, gradient)[:1])


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer("deep", 80, 6, (1, 2)), "float32"),
        (Layer("deep-groups", 272, 4, (1, 2), groups=2), "float16"),
        (Layer("deep-and-wide", 136, 136, (1, 2)), "float16"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_convolution_in_shares(layer, dtype, monkeypatch):
    """Six steps in five shares, of which the last two are empty."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.convolving._FEWEST_STEPS", 1)
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.convolving.PROCESSORS", 5 * layer.groups)
    case = convolution_cases.problem(layer, (2, 3, 4), dtype)
    convolution_cases.assert_close(convolution_cases.run(TRITON, case, []), case.expected(), TRITON)


@pytest.mark.parametrize(
    "layer",
    [
        Layer("many-outputs", 12, 136, (1, 2), offset_groups=2),
        Layer("merged", 4, 136, (1, 2), groups=2),
        Layer("wide", 72, 72, (1, 1)),
    ],
    ids=name_of,
)
def test_cells_that_are_fetched_a_step_ahead(layer, monkeypatch):
    """One program weighs all blocks of positions, so it fetches across the images and past the last."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.weighing.PROCESSORS", 0)
    case = convolution_cases.problem(layer, (2, 9, 4), "float16")
    convolution_cases.assert_close(convolution_cases.run(TRITON, case, ["weight"]), case.expected(), TRITON)


@pytest.mark.parametrize("budget", [100, 5000, 2**20])
@pytest.mark.parametrize(
    "layer",
    [Layer("many-outputs", 36, 136, (1, 2), offset_groups=2), Layer("narrow", 6, 4, (1, 2), offset_groups=3)],
    ids=name_of,
)
def test_stored_gradients_of_samples(layer, budget, monkeypatch):
    """There is room for no plane's, for some of an image's, and for all."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.batches.SCRATCH_BYTES", budget)
    case = convolution_cases.problem(layer, (2, 3, 4))
    convolution_cases.assert_close(convolution_cases.run(TRITON, case, ["input", "offset"]), case.expected())


@pytest.mark.parametrize("channels", [3, 20], ids=["stored", "not-stored"])
@pytest.mark.parametrize("shares", [1, 2, 3])
def test_taps_in_shares(channels, shares, monkeypatch):
    warps = 2 * (1 if channels == 3 else 4)
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.spreading._ENOUGH_WARPS", shares * warps)
    case = convolution_cases.problem(Layer("three-taps", channels, 4, (1, 3)), (2, 3, 4))
    convolution_cases.assert_close(convolution_cases.run(TRITON, case, ["input"]), case.expected())


@pytest.mark.parametrize("outputs", [27, 256])
def test_a_deep_convolution_has_the_same_kernels_at_every_size(outputs, monkeypatch):
    monkeypatch.setattr(execution, "execute", recording(lambda recipe: variants[-1].update(variants_of(recipe))))
    variants = []
    for images, *sides in (2, 24, 38), (2, 25, 37), (7, 201, 303):
        variants.append(set())
        shapes = (images, 256, *sides), (images, 18, *sides), (outputs, 256, 3, 3)
        arrays = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        output = regionops.deform_conv2d(*arrays, padding=1)
        output.backward(torch.empty_like(output))
    assert variants[0] == variants[1] == variants[2]


@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize("counts", [(2, 500), (500, 2)], ids=str)
def test_a_new_box_count_compiles_nothing_after_calls_of_other_widths(pooling, counts, monkeypatch):
    """Two widths may share their kernels for one count, but not for another."""

    def build(launch, capability):
        built.add(variant := compiler._variant(launch, capability))
        return variant

    def built_after(channels, count):
        maps = torch.empty(1, channels, 64, 64, device="meta", requires_grad=True)
        output = pooling(maps, torch.empty(count, 5, device="meta"), 7)
        output.backward(torch.empty_like(output))
        return len(built)

    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(execution, "execute", recording(lambda recipe: launcher.prepare(recipe, 90)))
    for first, second in itertools.permutations([1, 3, 5, 8, 9, 16, 24, 64], 2):
        built = set()
        monkeypatch.setattr(launcher, "_prepared", set())
        built_after(first, counts[0])
        assert built_after(second, counts[0]) == built_after(second, counts[1]), (first, second)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.finfo(np.float32).max])
def test_splitting_an_operand_keeps_the_largest_values(value):
    case = convolution_cases.problem(Layer("one-tap", 2, 2, (1, 1)), (1, 2, 2), padding=(0, 0))
    case.input[0, 0, 0, 0], case.offset[...], case.mask[...], case.weight[:, 0, 0, 0] = value, 0, 1, (1e-3, -0.5)
    output = convolution_cases.run(TRITON, case, [])["output"]
    np.testing.assert_allclose(output[0, :, 0, 0], value * case.weight[:, 0, 0, 0], rtol=1e-6)
