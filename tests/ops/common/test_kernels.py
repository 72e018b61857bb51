"""The Numba and Triton kernels at the sizes where they change how they cut up their work."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import MAXIMUM, POOLINGS, assert_close, problem, random_boxes
from engines import NUMBA, TRITON, from_torch, name_of, to_torch

import regionops

each_pooling = pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)
each_kernel = pytest.mark.parametrize("engine", [NUMBA, TRITON], ids=name_of)


@each_kernel
@each_pooling
@pytest.mark.parametrize(
    ("map_shape", "output_size"),
    [((1, 1, 1, 1), (2, 2)), ((3, 3, 1, 17), (1, 1)), ((1, 2, 9, 1), (35, 2)), ((1, 141, 5, 6), (9, 8))],
    ids=str,
)
def test_odd_shapes(engine, pooling, map_shape, output_size):
    maps, boxes, gradient = problem(0, map_shape, output_size, 0.5, count=3)
    results = engine(pooling, maps, boxes, output_size, 0.5, gradient=gradient)
    assert_close(results[: 2 if 1 in map_shape[2:] else 3], pooling.expected(maps, boxes, gradient, 0.5))


@each_kernel
@pytest.mark.parametrize("pooling", [POOLINGS[0], MAXIMUM], ids=name_of)
def test_a_tile_finds_its_boxes_among_many(engine, pooling, monkeypatch):
    """More boxes than a Triton program looks through at once, and more bins on one tile than its queue holds."""
    monkeypatch.setattr("regionops.ops.regions.cuda.tiles._SHORTEST_SLICE", 10**6)
    maps, boxes, gradient = problem(1, (2, 3, 4, 4), (3, 5), 1.0, count=270)
    if "interpreter" in engine.name:
        if pooling is not MAXIMUM:
            pytest.skip("takes a minute in the interpreter, and finds its bins with the same code")
        boxes[20:240, 0] = -1
    results = engine(
        pooling, maps, boxes, (3, 5), gradient=gradient, **({} if pooling is MAXIMUM else {"box_grad": False})
    )
    assert_close(results[:2], pooling.expected(maps, boxes, gradient, 1.0))


@each_pooling
@pytest.mark.parametrize(("channels", "count"), [(1, 400), (5, 3), (70, 300)])
def test_maps_larger_than_a_slab(device, pooling, channels, count):
    random = np.random.default_rng(2)
    maps, _, gradient = problem(2, (2, channels, 150, 260), (3, 5), 1.0, count=count)
    boxes = random_boxes(random, count, (2, channels, 20, 20), 1.0)
    boxes[:, 1:] += np.tile(random.uniform(0, 1, (count, 2)) * (250, 140), 2)
    results = (NUMBA if device == "cpu" else TRITON)(pooling, maps, boxes, (3, 5), gradient=gradient)
    assert_close(results, pooling.expected(maps, boxes, gradient, 1.0))


@each_pooling
@pytest.mark.parametrize("channels", [3, 130])
def test_results_repeat_bit_for_bit_whatever_the_thread_count(device, pooling, channels, thread_count):
    maps, boxes, gradient = problem(3, (1, channels, 90, 70), (7, 7), 1.0, count=900)
    runs = []
    for threads in 1, 2, 7:
        thread_count(threads)
        results = (NUMBA if device == "cpu" else TRITON)(pooling, maps, boxes, 7, gradient=gradient)
        runs.append([result.tobytes() for result in results])
    assert runs[0] == runs[1] == runs[2]


def test_roi_pool_selects_the_same_bits_on_both_devices():
    count = 12 if "interpreter" in TRITON.name else 5000
    maps, boxes, _ = problem(4, (2, 9, 60, 70), (7, 7), 0.3, count=count)
    arguments = regionops.roi_pool, maps.round(), boxes.round(), 7, 0.3
    on_cpu, on_gpu = (engine(*arguments, return_indices=True) for engine in (NUMBA, TRITON))
    assert [result.tobytes() for result in on_cpu] == [result.tobytes() for result in on_gpu]


def _sliced(tensor):
    padded = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return padded[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def _misaligned_channels_last(tensor):
    order = (0, *range(2, tensor.ndim), 1)
    dense = tensor.permute(order)
    moved = tensor.new_empty(tensor.numel() + 1)[1:].view(dense.shape).copy_(dense)
    return moved.permute(*np.argsort(order))


REARRANGEMENTS = {
    "sliced": _sliced,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "channels-last": lambda tensor: tensor.movedim(1, -1).contiguous().movedim(-1, 1),
    "misaligned": _misaligned_channels_last,
    "expanded": lambda tensor: tensor[:, :1].expand_as(tensor) if tensor.ndim == 4 else tensor,
}


@each_kernel
@each_pooling
@pytest.mark.parametrize("rearrangement", REARRANGEMENTS)
def test_any_strides(engine, pooling, rearrangement):
    arrays = problem(5, (2, 16, 6, 9), (3, 5), 1.0)
    maps, boxes, gradient = (REARRANGEMENTS[rearrangement](to_torch(array, engine.device)) for array in arrays)
    before = [from_torch(tensor).copy() for tensor in (maps, boxes, gradient)]
    with engine.context():
        output = pooling(maps.requires_grad_(), boxes.requires_grad_(), (3, 5), backend="kernel")
        gradients = torch.autograd.grad(output, (maps, boxes), gradient, materialize_grads=True)
    assert output.is_contiguous()
    assert_close([*map(from_torch, (output, *gradients))], pooling.expected(*before, 1.0))
    for tensor, original in zip((maps, boxes, gradient), before, strict=True):
        np.testing.assert_array_equal(from_torch(tensor), original)


@each_pooling
def test_numpy_arrays_reversed_read_only_swapped_and_unaligned(pooling):
    maps, boxes, _ = problem(6, (2, 16, 6, 9), (3, 5), 1.0)

    def reversed_view(array):
        return np.broadcast_to(np.flip(np.flip(array).copy()), array.shape)

    def in_a_record(array):
        records = np.zeros(array.shape, [("flag", "u1"), ("value", "f4")])
        records["value"] = array
        return records["value"]

    for form in reversed_view, in_a_record, lambda array: array.astype(">f4"), np.asfortranarray:
        np.testing.assert_array_equal(pooling(form(maps), form(boxes), (3, 5)), pooling(maps, boxes, (3, 5)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_cpu_converts_every_half_value_as_numpy_does(dtype):
    from regionops.runtime.cpu import simd, slabs
    from regionops.runtime.cpu.jit import kernel
    from regionops.runtime.cpu.memory import as_stored

    @kernel
    def convert_in_a_test(source, target):
        slabs.pack(source, 0, 0, slabs.Window(0, 0, 1, source.shape[3]), simd.address(target), 1)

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


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernels_compile(fresh_process, capability, pytestconfig):
    """Short of every combination: each type for one architecture, and the rarer two for one size of call."""
    is_thorough = pytestconfig.getoption("--every-combination")
    chosen = slice(None) if is_thorough else slice(capability == 90, None, 2)
    printed = fresh_process(f"""
        import regionops, torch
        from unittest import mock
        from cases import OTHER_ALIGNS, POOLINGS
        from recording import compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler, launcher

        @recording
        def compile_only(recipe):
            if {is_thorough} or dtype in (torch.float32, torch.float16):
                launcher.prepare(recipe, {capability})
            for launch in recipe.launches:
                compiler.build(launch, {capability})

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
    assert printed.split() == [
        *("add_shares", "add_slices", "average_bands", "average_planes", "average_samples", "copy_maps", "fill_bands"),
        *("fill_weights", "reward_winners", "spread_bins", "take_maxima", "weigh_slopes"),
    ]


@pytest.mark.parametrize("operator", [regionops.roi_align, regionops.prroi_pool, regionops.ps_roi_align])
def test_the_mean_of_a_million_cells_keeps_its_digits(device, operator):
    maps, boxes = torch.ones(1, 1, 1002, 1002, device=device), torch.tensor([[0.0, 1, 1, 1001, 1001]], device=device)
    # Each of the two sums has a thousand equal terms, whose roundings may all go one way.
    assert abs(operator(maps, boxes, 1).item() - 1) < 2 * 1000 * 2**-25
