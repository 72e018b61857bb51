"""The Triton kernels of `roi_align` and `roi_pool`: each choice of a recipe, and what only a real GPU can show."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import regionops
from regionops.frameworks import settings
from regionops.frameworks.torch import execution
from regionops.runtime.cuda import compiler, launcher
from tests.ops.common.cases import POOLINGS, each_pooling
from tests.ops.common.pooling import problem
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.engines import TRITON, name_of, to_torch
from tests.support.marks import only
from tests.support.recording import recording, variants
from tests.support.tolerances import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("no_plans")]


def tensors(seed, map_shape=(2, 64, 30, 40), count=50):
    return [to_torch(array, "cuda") for array in problem(seed, map_shape, (7, 7), 1.0, count=count)]


def step(pooling, maps, boxes, gradient):
    variables = maps.detach().requires_grad_(), boxes.detach().requires_grad_()
    output = pooling(*variables, 7)
    return output.detach(), *torch.autograd.grad(output, variables, gradient, materialize_grads=True)


@pytest.mark.gpu
@each_pooling
def test_threads_on_side_streams(pooling):
    inputs = [tensors(seed) for seed in range(4)]
    expected = [step(pooling, *each) for each in inputs]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            maps, boxes, gradient = inputs[number]
            late = torch.zeros_like(maps)
            torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read the zeros
            late.copy_(maps)
            return all(all(map(torch.equal, step(pooling, late, boxes, gradient), expected[number])) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.gpu
@each_pooling
def test_new_box_counts_and_image_sizes_load_no_new_kernel(pooling, caplog):
    from regionops.runtime.cuda import compiler

    step(pooling, *tensors(0))
    known = len(compiler._compilations)
    with caplog.at_level(logging.INFO, "regionops.compile"):
        for images, height, width, count in ((1, 16, 32, 1), (3, 17, 5, 2000), (2, 200, 304, 16), (1, 2, 2, 129)):
            step(pooling, *tensors(0, (images, 64, height, width), count))
    assert len(compiler._compilations) == known and not caplog.records


@pytest.mark.gpu
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize("map_shape", [(2, 3, 30, 40), (2, 80, 30, 40), (2, 80, 200, 304)], ids=str)
def test_piles_of_boxes_repeat_their_bits(pooling, map_shape):
    """Which of a hot tile's programs is the last to finish changes from run to run."""
    maps, boxes, gradient = problem(0, map_shape, (7, 7), 1.0, count=600)
    boxes[100:300], boxes[400:] = (0, 15, 3, 16.5, 4.5), (1, 0, 0, 0, 0)
    gradient /= 100
    first, *others = (TRITON(pooling, maps, boxes, 7, gradient=gradient)[1] for _ in range(10))
    assert_close([first], [pooling.expected(maps, boxes, gradient, 1.0)[1]])
    assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.gpu
def test_a_wrong_image_index_raises_only_on_request(monkeypatch):
    maps, boxes, _ = tensors(0)
    boxes[3, 0] = 7
    assert regionops.roi_align(maps, boxes, 7)[3].isnan().all()
    monkeypatch.setenv("REGIONOPS_CHECK", "1")
    with pytest.raises(ValueError, match=r"boxes\[3, 0\] must be the index of one of the 2 images"):
        regionops.roi_align(maps, boxes, 7)


@pytest.mark.gpu
def test_without_triton_the_portable_path_runs_with_a_warning(monkeypatch):
    maps, boxes, _ = tensors(0)
    expected = regionops.roi_pool(maps, boxes, 7)
    monkeypatch.setattr(execution, "plans", {})
    monkeypatch.setattr(execution, "unavailable_reason", lambda index: "Triton is not installed")
    monkeypatch.setattr(settings, "_reasons_given", set())
    with pytest.warns(UserWarning, match="portable path: Triton is not installed"):
        assert torch.equal(regionops.roi_pool(maps, boxes, 7), expected)
    with pytest.raises(RuntimeError, match="backend 'kernel' cannot run: Triton is not installed"):
        regionops.roi_pool(maps, boxes, 7, backend="kernel")


@pytest.mark.parametrize("pooling", [POOLINGS[1], MAXIMUM], ids=name_of)
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("is_small", [False, True])
def test_each_way_of_gathering(pooling, copies, is_small, forced, launches):
    forced.update(channels_last_copy=copies, few_outputs=is_small)
    maps, boxes, gradient = problem(0, (2, 72, 9, 11), (3, 5), 1.0, count=3)
    assert_close(TRITON(pooling, maps, boxes, (3, 5)), pooling.expected(maps, boxes, gradient, 1.0)[:1])
    kernel = "roi_pool_forward_kernel" if pooling is MAXIMUM else "roi_align_forward_table_kernel"
    assert bool(launches.of("copy_maps_kernel")) == copies
    assert (launches.argument(kernel, "config").unroll == 8) == is_small


@pytest.mark.usefixtures("short_splits")
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize(("dtype", "layout"), [("float32", "NCHW"), ("float16", "NHWC")])
def test_boxes_in_splits(pooling, dtype, layout, launches):
    """Splits of uneven length, in two images that share their boxes and one that has none."""
    maps, boxes, gradient = problem(1, (3, 8, 5, 4), (2, 3), 1.0, count=13)
    maps, gradient, boxes[:, 0] = maps.astype(dtype), gradient.astype(dtype), np.arange(13) % 2 * 2
    there, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if layout == "NHWC" else (range(4), range(4))
    arrays = maps.transpose(there), boxes
    results = TRITON(pooling, *arrays, (2, 3), gradient=gradient.transpose(there), layout=layout)
    assert_close([result.transpose(back) for result in results[:2]], pooling.expected(maps, boxes, gradient, 1.0))
    assert launches.of("reduce_partials_kernel") and tile_index_of(pooling, launches).num_splits > 1


def tile_index_of(pooling, launches):
    kernel = "roi_pool_grad_input_kernel" if pooling is MAXIMUM else "roi_align_grad_input_kernel"
    return launches.argument(kernel, "index")


def piled(channels, dtype):
    """Piles in two images, one across two tiles, among boxes that count for nothing."""
    maps, boxes, gradient = problem(7, (2, channels, 6, 18), (2, 2), 1.0, count=26)
    boxes[:, 0], boxes[:, 1:] = 0, (15, 1, 16.5, 1.4)
    boxes[1:14:2] = 1, 1, 1, 1.4, 1.4
    boxes[4, 0], boxes[6, 1:] = -1, (40, 40, 50, 50)
    return maps.astype(dtype), boxes, gradient.astype(dtype)


@pytest.mark.usefixtures("small_hot_tiles")
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize(("channels", "dtype", "min_bins_per_split"), [(3, "float16", 20), (72, "float64", 512)])
@only(channels=[3])
def test_hot_tiles(pooling, channels, dtype, min_bins_per_split, monkeypatch, launches):
    """With split-K too, and in several blocks of channels."""
    monkeypatch.setattr("regionops.ops.common.cuda.tile_index._MIN_BINS_PER_SPLIT", min_bins_per_split)
    maps, boxes, gradient = piled(channels, dtype)
    results = TRITON(pooling, maps, boxes, (2, 2), gradient=gradient)
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))
    hot = tile_index_of(pooling, launches).hot
    assert (hot.num_probes, hot.min_hits) == (len(boxes), 3)


@pytest.mark.usefixtures("small_hot_tiles")
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@only(pooling=[MAXIMUM])
def test_a_split_of_a_hot_tile_with_several_blocks_of_boxes(pooling, monkeypatch, launches):
    from regionops.ops.common.cuda.tile_index import TileGrid

    def in_pairs(tiles, recipe, config, *arrays, cut=TileGrid.__init__):
        cut(tiles, recipe, config._replace(boxes=2), *arrays)

    monkeypatch.setattr(TileGrid, "__init__", in_pairs)
    maps, boxes, gradient = piled(3, "float32")
    results = TRITON(pooling, maps, boxes, (2, 2), gradient=gradient)
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))
    assert tile_index_of(pooling, launches).hot.num_probes == len(boxes)


@pytest.mark.usefixtures("as_t4")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_backward_pass_without_tensor_cores(launches, dtype):
    pooling, (maps, boxes, gradient) = POOLINGS[0], problem(1, (1, 12, 6, 9), (2, 2), 1.0, count=4)
    maps, gradient = maps.astype(dtype), gradient.astype(dtype)
    results = TRITON(pooling, maps, boxes, (2, 2), gradient=gradient)
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))
    assert launches.argument("roi_align_grad_input_kernel", "config").bins == 16


@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
@pytest.mark.parametrize("counts", [(2, 500), (500, 2)], ids=str)
def test_a_new_box_count_compiles_nothing_after_calls_of_other_widths(pooling, counts, monkeypatch):
    """Two widths may share their kernels for one count, but not for another."""

    def built_after(channels, count):
        maps = torch.empty(1, channels, 64, 64, device="meta", requires_grad=True)
        output = pooling(maps, torch.empty(count, 5, device="meta"), 7)
        output.backward(torch.empty_like(output))
        return len(built)

    def build(launches, capability, other_sizes, backward):
        built.update(variants([*launches, *other_sizes], capability))

    monkeypatch.setattr(compiler, "build", build)
    monkeypatch.setattr(execution, "execute", recording(lambda recipe: launcher._binaries_for_call(recipe, 90)))
    for first, second in itertools.permutations([1, 3, 5, 8, 9, 16, 24, 64], 2):
        built = set()
        monkeypatch.setattr(launcher, "_searched", set())
        built_after(first, counts[0])
        assert built_after(second, counts[0]) == built_after(second, counts[1]), (first, second)


@pytest.mark.parametrize("capability", [75, 80, 90])
@only(capability=[90])
def test_the_triton_kernels_compile(fresh_process, capability, pytestconfig):
    """Short of every combination: float32 alone."""
    is_thorough = pytestconfig.getoption("--every-combination")
    chosen = slice(None) if is_thorough else slice(1)
    printed = fresh_process(f"""
        import regionops, torch
        from unittest import mock
        from tests.ops.common.cases import POOLINGS
        from tests.ops.roi_align.cases import OTHER_ALIGNS
        from tests.support.recording import compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import launcher

        compile_only = recording(lambda recipe: launcher.prepare(recipe, {capability}), {capability})
        forms = (torch.float32, "NCHW"), (torch.float16, "NHWC"), (torch.bfloat16, "NHWC"), (torch.float64, "NCHW")
        for dtype, layout in forms[{chosen}]:
            for pooling in POOLINGS + (OTHER_ALIGNS[2:] if dtype == torch.float16 else []):
                maps = torch.empty(1, 128, 128, 128, dtype=dtype, device="meta", requires_grad=True)
                boxes = torch.empty(9000, 5, device="meta", requires_grad=True)
                with mock.patch.object(execution, "execute", compile_only):
                    output = pooling(maps, boxes, 7, layout=layout)
                    output.backward(torch.empty_like(output))
            if dtype.itemsize == 4 or dtype == torch.float16:
                with mock.patch.object(execution, "execute", compile_only):
                    regionops.roi_align(maps[:, :1, :, :1], boxes, 28, layout=layout)
                    ratio = 2 if layout == "NCHW" else 0
                    output = regionops.multiscale_roi_align([maps, maps], boxes, 7, (1, 0.5), ratio, layout=layout)
                    output.backward(torch.empty_like(output))
        print(*compiled_names())
    """)
    roi_align = "forward_inline", "forward_large_bins", "forward_table", "grad_boxes", "grad_input", "weights"
    assert printed.split() == [
        *("copy_maps_kernel", "reduce_grad_boxes_kernel", "reduce_partials_kernel"),
        *(f"roi_align_{name}_kernel" for name in roi_align),
        *(f"roi_pool_{name}_kernel" for name in ("forward", "grad_input", "index")),
    ]
