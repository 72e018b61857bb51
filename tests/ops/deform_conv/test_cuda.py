"""Where the convolution's Triton kernels cut up their work, and what only a real GPU can show of them."""

import logging

import numpy as np
import pytest
import torch

import regionops
from regionops.frameworks.torch import execution
from regionops.runtime.cuda.recipe import Recipe
from tests.ops.deform_conv.cases import PLAIN, Layer, problem
from tests.ops.deform_conv.running import assert_close, run, run_tensors
from tests.support.engines import HAS_GPU, NUMBA, TRITON, name_of, to_torch
from tests.support.marks import only
from tests.support.recording import recording, variants_of

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("no_plans")]

POINTWISE = Layer("pointwise", 8, 8, (1, 1), offset_groups=2)


def test_triton_takes_a_batch_in_chunks_of_images_and_of_offset_groups(monkeypatch, launches):
    case = problem(POINTWISE, (3, 4, 5), padding=(0, 0))
    monkeypatch.setattr(execution, "plans", {})
    for budget in 1, 4000:
        monkeypatch.setattr("regionops.ops.deform_conv.cuda.chunks.SCRATCH_BYTES", budget)
        execution.plans.clear()
        launches.clear()
        assert_close(run(TRITON, case), case.expected())
        assert len(launches.of("deform_conv_search_kernel")) > 1


def test_triton_with_the_blocks_that_fit_tensor_memory(monkeypatch, launches):
    monkeypatch.setattr(Recipe, "has_tensor_memory", True)
    case = problem(Layer("wide", 136, 136, (1, 2)), (1, 3, 5), padding=(0, 0))
    assert_close(run(TRITON, case), case.expected())
    assert launches.argument("deform_conv_grad_input_kernel", "blocks").lanes == 64


@pytest.mark.usefixtures("as_t4")
@pytest.mark.parametrize("channels", [8, 40])
def test_triton_without_tensor_cores(launches, channels):
    case = problem(Layer("any", channels, channels, (1, 2)), (1, 3, 5), padding=(0, 0))
    assert_close(run(TRITON, case), case.expected())
    assert launches.argument("deform_conv_forward_kernel", "blocks").positions == 32


@pytest.mark.parametrize(("channels", "side", "kernel"), [(256, 66, 3), (3, 224, 32), (8, 3, 3)])
def test_triton_scratch_stops_growing_with_the_batch(channels, side, kernel):
    from regionops.ops.deform_conv import api, op, shapes

    stride = kernel if kernel > 3 else 1
    positions = (side - kernel) // stride + 1
    options = shapes.BackwardOptions(*api.conv_options("", stride, 0, 1, "NCHW"), *[True] * 5)
    images = 700_000 if side == 3 else 400
    sizes = (channels, positions), (channels, side), (2 * kernel**2, positions), (kernel**2, positions)
    *maps, mask = (torch.empty(images, count, length, length, device="meta") for count, length in sizes)
    weight = torch.empty(channels, channels, kernel, kernel, device="meta")
    recipe = execution.record(op.BACKWARD, options, (*maps, weight, mask), (), 90)
    assert sum(4 * np.prod(spec.shape) for spec in recipe.allocations[5:]) < 128 << 20


def test_triton_splits_a_hot_tile(launches):
    """All samples lie on the corner of four tiles, and are more than one program takes."""
    case = problem(POINTWISE, (1, 15, 18), padding=(0, 0))
    rows, columns = np.mgrid[:15, :18]
    case.offset[0, 0], case.offset[0, 1] = 7.25 - rows, 7.5 - columns
    assert_close(run(TRITON, case, ["input"]), case.expected())
    assert len(launches.of("deform_conv_grad_input_kernel")) == 2  # the first is for the further segments


def test_triton_finds_samples_that_come_from_afar():
    case = problem(POINTWISE, (1, 18, 27), stride=(2, 1), padding=(0, 0))
    case.offset[:, :2] *= 8
    case.offset[:, 3] -= 14
    assert_close(run(TRITON, case, ["input"]), case.expected())


def scatter(case, spread):
    """Half of the samples go anywhere in a corner of the map, some of them exactly onto a pixel."""
    random = np.random.default_rng(0)
    places = np.mgrid[: case.offset.shape[2], : case.offset.shape[3]]
    anywhere = (random.uniform(-2, spread, case.offset.shape) * 4).round() / 4
    anywhere -= np.tile(places, (case.offset.shape[1] // 2, 1, 1))
    case.offset[..., ::2] = anywhere[..., ::2]
    return case


def test_triton_sorts_the_lists_of_samples_that_come_from_everywhere(monkeypatch, forced, launches):
    forced.update(sort_lists=True)
    monkeypatch.setattr(
        "regionops.ops.deform_conv.cuda.tile_lists._MAX_WINDOW", -900
    )  # the fullest lists are still searched
    case = scatter(problem(Layer("pointwise", 2, 2, (1, 1)), (1, 18, 20), padding=(0, 0)), 13)
    assert_close(run(TRITON, case, ["input"]), case.expected())
    assert launches.of("deform_conv_sort_lists_kernel")


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [20, 90, 300])
def test_scattered_samples_on_a_large_map_repeat_their_bits_on_the_gpu(spread):
    case = scatter(problem(PLAIN, (2, 260, 300)), spread)
    first, second = run(TRITON, case, ["input"]), run(TRITON, case, ["input"])
    assert_close(first, run(NUMBA, case, ["input"]), TRITON)
    assert first["input"].tobytes() == second["input"].tobytes()


@pytest.mark.parametrize(
    ("capability", "dtype", "channels"),
    [(90, "float16", 256), (80, "bfloat16", 256), (75, "float16", 256), (90, "float32", 8)]
    + [(capability, "float32", 256) for capability in (75, 80, 100)],
)
@only(channels=[8])
def test_the_convolution_kernels_compile(fresh_process, capability, dtype, channels):
    printed = fresh_process(f"""
        import torch, regionops
        from tests.support.recording import binaries, compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import launcher

        execution.execute = recording(lambda recipe: launcher.prepare(recipe, {capability}), {capability})
        maps = [(2, depth, 200, 200) for depth in ({channels}, 18, 9)]
        shapes = *maps[:2], ({channels}, {channels}, 3, 3), ({channels},), maps[2]
        *arrays, mask = (torch.empty(shape, dtype=torch.{dtype}, device="meta", requires_grad=True) for shape in shapes)
        output = regionops.deform_conv2d(*arrays, padding=1, mask=mask)
        output.backward(torch.empty_like(output))
        print(max(binary.shared_bytes for binary in binaries().values()), *compiled_names())
    """)
    shared_bytes, *names = printed.split()
    # 8.6 and 8.9 run the same code as 8.0, and have 99 KB.
    assert int(shared_bytes) <= {75: 64, 80: 99, 90: 227, 100: 227}[capability] * 1024
    own = "append_far", "forward", "grad_bias", "grad_input", "grad_offset", "grad_weight"
    own += "pack_weight", "reduce_grad_weight", "search", "sort_lists", "widen_windows"
    assert names == [
        "clear_kernel",
        "copy_maps_kernel",
        *(f"deform_conv_{name}_kernel" for name in own),
        "reduce_partials_kernel",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90, 100])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_kernels_of_narrow_spans_compile(fresh_process, capability, dtype):
    printed = fresh_process(f"""
        import torch, regionops
        from tests.support.recording import binaries, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import launcher

        execution.execute = recording(lambda recipe: launcher.prepare(recipe, {capability}), {capability})
        for span in 1, 4, 8, 16:
            shapes = (2, 20, 20, 8 * span), (2, 20, 20, 8 * 18), (64, 8 * span, 3, 3)
            arrays = [torch.empty(shape, dtype=torch.{dtype}, device="meta", requires_grad=True) for shape in shapes]
            output = regionops.deform_conv2d(*arrays, padding=1, layout="NHWC")
            output.backward(torch.empty_like(output))
        print(max(binary.shared_bytes for binary in binaries().values()))
    """)
    assert int(printed) <= {75: 64, 80: 99, 90: 227, 100: 227}[capability] * 1024


@pytest.mark.slow
def test_no_product_of_registers_runs_on_into_the_next_step(fresh_process):
    """With Triton 3.6, that gives wrong sums on Hopper now and then."""
    printed = fresh_process("""
        import re, torch, regionops
        from tests.support.recording import recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda.lowering import Lowering

        def inspect(recipe):
            for launch in recipe.launches:
                code = str(Lowering(launch, 90).run_to("ttgir"))
                if re.search("warp_group_dot .*dot_op", code):
                    print(launch.kernel.__name__, max(map(int, re.findall("pendings = ([0-9]+)", code))))

        execution.execute = recording(inspect)
        for outputs in 128, 256:
            shapes = (8, 128, 64, 64), (8, 18, 64, 64), (outputs, 128, 3, 3)
            input, offset, weight = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes)
            output = regionops.deform_conv2d(input, offset, weight.requires_grad_(), padding=1)
            output.backward(torch.empty_like(output))
    """)
    assert set(printed.splitlines()) == {"deform_conv_forward_kernel 0", "deform_conv_grad_weight_kernel 0"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer("128", 128, 128), "bfloat16"),
        (Layer("256", 256, 256), "float16"),
        (Layer("256", 256, 256), "float32"),
        (Layer("128", 128, 128), "float32"),
        (Layer("64", 64, 64), "float32"),
        (Layer("uneven", 328, 264), "float16"),
        (Layer("uneven", 328, 264), "float32"),
        (Layer("resnext", 256, 256, groups=32), "float16"),
        (Layer("video", 128, 64, offset_groups=16), "bfloat16"),
        (Layer("video", 64, 64, offset_groups=8), "float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else name_of(value),
)
def test_the_gpu_agrees_with_the_cpu_on_wide_layers_and_repeats_its_bits(layer, dtype):
    case = problem(layer, (2, 50, 76), dtype)
    first, second = run(TRITON, case), run(TRITON, case)
    assert_close(first, run(NUMBA, case.map(lambda array: array.astype(np.float32))), TRITON)
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


def on_the_gpu(size, seed=0):
    return problem(PLAIN, size, seed=seed).map(lambda array: to_torch(array, "cuda"))


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_convolution_and_its_gradients():
    static, fresh = on_the_gpu((2, 30, 40)), on_the_gpu((2, 30, 40), seed=1)
    expected = run_tensors(TRITON, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_tensors(TRITON, static)
    for name in *static.arrays(), "gradient":
        getattr(static, name).detach().copy_(getattr(fresh, name).detach())
    graph.replay()
    assert all(torch.equal(results[name], expected[name]) for name in expected)


@pytest.mark.gpu
def test_new_batch_and_image_sizes_load_no_new_gpu_kernel(caplog):
    from regionops.runtime.cuda import compiler

    run_tensors(TRITON, on_the_gpu((2, 30, 40)))
    known = len(compiler._compilations)
    with caplog.at_level(logging.INFO, "regionops.compile"):
        for size in (1, 16, 32), (3, 17, 5), (5, 200, 304), (1, 2, 2):
            run_tensors(TRITON, on_the_gpu(size))
    assert len(compiler._compilations) == known and not caplog.records


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer("deep", 80, 6, (1, 2)), "float32"),
        (Layer("deep-groups", 272, 4, (1, 2), groups=2), "float16"),
        (Layer("deep-and-wide", 136, 136, (1, 2)), "float16"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_convolution_in_splits(layer, dtype, monkeypatch, launches):
    """Six steps in five splits, of which the last two are empty."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.forward._MIN_STEPS_PER_SPLIT", 1)
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.forward.NUM_SMS", 5 * layer.groups)
    case = problem(layer, (2, 3, 4), dtype)
    assert_close(run(TRITON, case, []), case.expected(), TRITON)
    assert launches.argument("reduce_partials_kernel", "num_splits") > 1


@pytest.mark.parametrize(
    "layer",
    [
        Layer("many-outputs", 12, 136, (1, 2), offset_groups=2),
        Layer("merged", 4, 136, (1, 2), groups=2),
        Layer("wide", 72, 72, (1, 1)),
    ],
    ids=name_of,
)
@only(layer=["merged"])
def test_pixels_that_are_fetched_a_step_ahead(layer, monkeypatch, launches):
    """One program takes all blocks of positions, so it fetches across the images and past the last."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.backward_weight.NUM_SMS", 0)
    case = problem(layer, (2, 9, 4), "float16")
    assert_close(run(TRITON, case, ["weight"]), case.expected(), TRITON)
    assert launches.argument("deform_conv_grad_weight_kernel", "blocks").prefetch_corners


@pytest.mark.parametrize("budget", [100, 5000, 2**20])
@pytest.mark.parametrize(
    "layer",
    [Layer("many-outputs", 36, 136, (1, 2), offset_groups=2), Layer("narrow", 6, 4, (1, 2), offset_groups=3)],
    ids=name_of,
)
@only(budget=[5000])
def test_stored_gradients_of_samples(layer, budget, monkeypatch, launches):
    """There is room for no plane's, for some of an image's, and for all."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.chunks.SCRATCH_BYTES", budget)
    case = problem(layer, (2, 3, 4))
    assert_close(run(TRITON, case, ["input", "offset"]), case.expected())
    assert launches.argument("deform_conv_grad_input_kernel", "STORED") == (layer.name == "narrow" or budget > 100)


@pytest.mark.parametrize("channels", [3, 20], ids=["stored", "not-stored"])
@pytest.mark.parametrize("splits", [1, 2, 3])
def test_taps_in_splits(channels, splits, monkeypatch, launches):
    warps = 2 * (1 if channels == 3 else 4)
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.backward_input._MIN_WARPS", splits * warps)
    case = problem(Layer("three-taps", channels, 4, (1, 3)), (2, 3, 4))
    assert_close(run(TRITON, case, ["input"]), case.expected())
    assert launches.argument("deform_conv_grad_input_kernel", "num_splits") == splits
    assert launches.argument("deform_conv_grad_input_kernel", "STORED") == (channels == 3)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer("video", 32, 5, (1, 3), offset_groups=4), "float16"),
        (Layer("odd-spans", 15, 5, (1, 2), offset_groups=5), "float32"),
        (Layer("single-channels", 4, 3, (1, 2), offset_groups=4, has_mask=False), "float64"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_many_narrow_offset_groups(layer, dtype, layout, monkeypatch, launches):
    """The budget holds some of an image's groups, so that their planar copies take turns."""
    monkeypatch.setattr("regionops.ops.deform_conv.cuda.chunks.SCRATCH_BYTES", 6000)
    case = problem(layer, (2, 3, 4), dtype)
    assert_close(run(TRITON, case, layout=layout), case.expected(), TRITON)
    is_packed_already = layer.name == "single-channels" and layout == "NCHW"
    assert bool(launches.of("deform_conv_pack_input_kernel")) != is_packed_already
    assert len(launches.of("deform_conv_search_kernel")) > 2
    assert not launches.argument("deform_conv_search_kernel", "sampling").offset.channels_last


def test_a_narrow_span_with_more_taps_than_one_block(forced, launches):
    forced.update(split_k=False)
    case = problem(Layer("many-taps", 2, 2, (3, 6)), (1, 3, 7), padding=(0, 0))
    assert_close(run(TRITON, case, ["input"]), case.expected())


@pytest.mark.skipif(HAS_GPU, reason="a compiled kernel would not see the change")
@pytest.mark.parametrize("channels", [1, 3])
def test_a_narrow_span_in_the_products_of_the_oldest_triton(channels, monkeypatch):
    import triton.language as tl

    monkeypatch.setattr("regionops.ops.deform_conv.cuda.narrow_tiles._MIN_SIDE", tl.constexpr(16))
    case = problem(Layer("narrow", channels, 2, (1, 2)), (1, 9, 10))
    assert_close(run(TRITON, case, ["input"]), case.expected())


def test_a_window_of_several_patches():
    """The samples from all four corners of the positions meet in one tile."""
    case = problem(Layer("pointwise", 2, 2, (1, 1)), (1, 35, 34), padding=(0, 0))
    case.offset[...] = 100
    for row, column in (0, 0), (0, 33), (34, 0), (31, 31), (32, 32), (34, 33):
        case.offset[0, :, row, column] = 10.25 - row, 11.5 - column
    assert_close(run(TRITON, case, ["input"]), case.expected())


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


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.finfo(np.float32).max])
def test_splitting_an_operand_keeps_the_largest_values(value):
    case = problem(Layer("one-tap", 2, 2, (1, 1)), (1, 2, 2), padding=(0, 0))
    case.input[0, 0, 0, 0], case.offset[...], case.mask[...], case.weight[:, 0, 0, 0] = value, 0, 1, (1e-3, -0.5)
    output = run(TRITON, case, [])["output"]
    np.testing.assert_allclose(output[0, :, 0, 0], value * case.weight[:, 0, 0, 0], rtol=1e-6)
