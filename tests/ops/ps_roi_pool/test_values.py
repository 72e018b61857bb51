"""Position-sensitive pooling on every backend, against the plain loop.

Most tests share a few options and channel counts, since each new one compiles kernels.
"""

import dataclasses

import numpy as np
import pytest
import torch
from cases import assert_close
from engines import ENGINES, NUMBA, TRITON, from_torch, name_of, to_torch
from position_cases import ADAPTIVE, DEFORM, FIXED, MXNET, POOL, WIDE, Case
from test_kernels import REARRANGEMENTS

import regionops

# These run every kernel and the portable path. The other engines run the same code, and take long to trace it.
DIRECT = [engine for engine in ENGINES if engine.name.startswith(("numpy", "torch", "triton"))]
ON_GPU = "interpreter" not in TRITON.name

each_engine = pytest.mark.parametrize("engine", ENGINES, ids=name_of)
each_direct_engine = pytest.mark.parametrize("engine", DIRECT, ids=name_of)
each_kernel = pytest.mark.parametrize("engine", [NUMBA, TRITON], ids=name_of)


def cases(*chosen):
    return pytest.mark.parametrize("case", chosen, ids=name_of)


def check(engine, case, arrays, gradient):
    assert_close(case.run(engine, arrays, gradient), case.expected(arrays, gradient))


@each_engine
def test_random_and_awkward_boxes(engine):
    check(engine, ADAPTIVE, *ADAPTIVE.problem(0, images=1, sides=(4, 9), awkward=True))


@each_direct_engine
@cases(POOL, MXNET, FIXED, DEFORM)
def test_the_other_rules(engine, case):
    check(engine, case, *case.problem(1, images=2 if case is DEFORM else 1, sides=(4, 7), awkward=True))


@pytest.mark.parametrize("engine", [NUMBA, *DIRECT[3:]], ids=name_of)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(DEFORM, "float64"), (ADAPTIVE, "float64"), (DEFORM, "float16"), (POOL, "bfloat16")],
    ids=lambda value: getattr(value, "name", value),
)
def test_other_types_are_right_to_their_rounding(engine, case, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    arrays, gradient = case.problem(2, images=1, sides=(4, 5), scale=0.3, dtype=dtype)
    arrays[1][3, 1] = np.nan
    results = case.run(engine, arrays, gradient, scale=0.3)
    assert [result.dtype for result in results] == [array.dtype for array in (arrays[0], *arrays)]
    assert_close(results, case.expected(arrays, gradient, 0.3))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_offsets_may_have_another_type_than_the_maps(device, dtype):
    arrays, gradient = DEFORM.problem(3)
    arrays[2] = arrays[2].astype(dtype)
    results = DEFORM.run(NUMBA if device == "cpu" else TRITON, arrays, gradient)
    assert results[3].dtype == dtype
    assert_close([*results[:3], results[3].astype(min(dtype, "float32"))], DEFORM.expected(arrays, gradient))


@each_direct_engine
@cases(ADAPTIVE, DEFORM, WIDE)
def test_nhwc(engine, case):
    arrays, gradient = case.problem(4, images=1, sides=(4, 5), count=3)
    moved = [np.moveaxis(array, 1, 3).copy() if array.ndim == 4 else array for array in (*arrays, gradient)]
    results = case.run(engine, moved[:-1], moved[-1], layout="NHWC")
    results = [np.moveaxis(result, 3, 1) if result.ndim == 4 else result for result in results]
    assert_close(results, case.expected(arrays, gradient))


@each_kernel
@pytest.mark.parametrize("rearrangement", REARRANGEMENTS)
def test_any_strides(engine, rearrangement):
    arrays, gradient = DEFORM.problem(5, images=1, sides=(3, 4), count=2)
    tensors = [REARRANGEMENTS[rearrangement](to_torch(array, engine.device)) for array in (*arrays, gradient)]
    before = [from_torch(tensor).copy() for tensor in tensors]
    with engine.context():
        output = DEFORM(*(tensor.requires_grad_() for tensor in tensors[:3]), backend="kernel")
        gradients = torch.autograd.grad(output, tensors[:3], tensors[3], materialize_grads=True)
    assert output.is_contiguous()
    assert_close([*map(from_torch, (output, *gradients))], DEFORM.expected(before[:3], before[3]))
    for tensor, original in zip(tensors, before, strict=True):
        np.testing.assert_array_equal(from_torch(tensor), original)


def test_numpy_arrays_reversed_and_read_only():
    arrays, _ = DEFORM.problem(6)
    views = [np.broadcast_to(np.flip(np.flip(array).copy()), array.shape) for array in arrays]
    np.testing.assert_array_equal(DEFORM(*views), DEFORM(*arrays))


@each_direct_engine
@pytest.mark.parametrize("missing", ["boxes", "images", "cells", "channels"])
def test_empty_inputs(engine, missing):
    case = dataclasses.replace(DEFORM, channels=0) if missing == "channels" else DEFORM
    arrays, gradient = case.problem(7, sides=(3, 4), count=0 if missing in ("boxes", "cells") else 2)
    if missing == "images":
        arrays[0], arrays[1][:, 0] = arrays[0][:0], -1
    if missing == "cells":
        arrays[0] = arrays[0][:, :, :0, :0]
    assert_close(case.run(engine, arrays, gradient), [0 * array for array in (gradient, *arrays)])


@each_direct_engine
@cases(POOL, DEFORM)
def test_padding_and_broken_boxes_leave_the_others_alone(engine, case):
    arrays, gradient = case.problem(8, images=1, sides=(4, 5), count=11)
    boxes = arrays[1]
    boxes[1, 0], boxes[2] = -1, (-1, np.nan, 1, 6, np.inf)
    boxes[3, 1], boxes[4, 3:], boxes[5, 2] = np.nan, np.inf, -np.inf
    if not engine.sees_values:
        boxes[6:10, 0] = 1, -2, 0.5, np.nan
    for array in gradient, *arrays[2:]:
        array[1:6] = np.nan
    expected = case.expected(arrays, gradient)
    assert not expected[0][1:3].any() and np.isnan(expected[0][3:6]).all() and np.isfinite(expected[1]).all()
    assert_close(case.run(engine, arrays, gradient), expected)


@each_engine
def test_hostile_offsets(engine):
    arrays, gradient = DEFORM.problem(0, images=1, sides=(4, 5), count=7)
    offset = arrays[2]
    hostile = np.random.default_rng(9).random(offset.shape) < 0.3
    offset[hostile] = np.resize([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e38, 2.0**31, -(2.0**32)], hostile.sum())
    spoiled = np.isnan(DEFORM.expected(arrays, gradient)[0])
    gradient[spoiled] = np.nan
    expected = DEFORM.expected(arrays, gradient)
    assert 0 < spoiled.mean() < 0.2 and all(np.isfinite(each).all() for each in expected[1:])
    assert_close(DEFORM.run(engine, arrays, gradient), expected)


@each_direct_engine
def test_no_offsets_are_zero_offsets(engine):
    arrays, gradient = DEFORM.problem(10, images=1, sides=(4, 5))
    expected = DEFORM.expected([*arrays[:2], 0 * arrays[2]], gradient)
    assert_close(DEFORM.run(engine, arrays[:2], gradient), expected)


@each_direct_engine
@cases(POOL, ADAPTIVE, DEFORM)
def test_huge_boxes(engine, case):
    """The first three are checked. For the rest, no loop over their samples would end."""
    arrays, gradient = case.problem(11, images=1, sides=(3, 4), count=6)
    arrays[1][:3, 1:] = [0, 0, 8000, 8000], [-1e5, 1, 5e4, 6], [-3000, -4000, 5000, 4100]
    arrays[1][3:, 1:] = [0, 0, 1e30, 1e30], [-1e30, -2e30, 1e30, 1e30], [-3e38, -3e38, 3e38, 3e38]
    gradient[3:] = 0
    results = case.run(engine, arrays, gradient)
    assert all(np.isfinite(result).all() for result in results)
    expected = case.expected([arrays[0], *(array[:3] for array in arrays[1:])], gradient[:3])
    assert_close([results[0][:3], *results[1:2]], expected)


@each_direct_engine
@cases(POOL, ADAPTIVE, DEFORM)
def test_a_bad_cell_reaches_just_the_bins_that_give_it_weight(engine, case):
    arrays, gradient = case.problem(12, images=1, sides=(4, 5), count=8)
    clean = case.expected(arrays, gradient)[0]
    arrays[0][0, :, 1, 2] += 1000
    reached = case.expected(arrays, gradient)[0] != clean
    arrays[0][0, :, 1, 2] = np.inf
    assert 0 < reached.mean() < 1
    assert_close(case.run(engine, arrays, None), [np.where(reached, np.inf, clean)])


@each_direct_engine
def test_parts_round_as_float32_does(engine):
    """Bin 13 of 22 reads part 12. More positions than bins leave some channels unread."""
    case = Case("", regionops.deform_ps_roi_pool, (1, 22), {"group_size": (2, 1), "sample_per_part": 1}, 1, 1)
    arrays, gradient = case.problem(13, images=1, sides=(4, 5), count=1)
    arrays[1][0, 1:] = 2, 2, 6, 6
    expected = case.expected(arrays, gradient)
    assert expected[3][..., 12].any() and not expected[3][..., 13].any() and not expected[1][:, 1].any()
    assert_close(case.run(engine, arrays, gradient), expected)


@each_kernel
def test_a_tile_finds_its_items_among_many(engine, monkeypatch):
    """Several slices, more words than a program looks through at once, and more items than one step takes."""
    from regionops.ops.ps_pool.cuda import blocks

    case, count = WIDE, 400
    if not ON_GPU:
        # Smaller blocks bring the same about with as few items as the interpreter has time for.
        case, count = dataclasses.replace(WIDE, channels=3), 32
        monkeypatch.setattr(blocks, "SHORTEST_SLICE", 96)
        monkeypatch.setitem(blocks.TILINGS, 4, blocks.TILINGS[4]._replace(words=2, items=16))
    check(engine, case, *case.problem(14, images=3, sides=(3, 4), count=count))


@each_kernel
@pytest.mark.parametrize("channels", [1, 3, 21, 40, 136])
def test_a_few_boxes_on_maps_of_several_tiles(engine, channels):
    """Each of these channel counts has its own tiling on the GPU. The CPU copies only the cells that it reads."""
    case = Case("", regionops.deform_ps_roi_pool, (2, 2), {"sample_per_part": 2}, channels)
    sides = (70, 90) if engine is NUMBA or ON_GPU else (5, 17) if channels > 32 else (9, 66 if channels > 1 else 34)
    (maps, boxes), gradient = case.problem(15, images=1, sides=sides, count=8)
    boxes[:, 3:] = np.minimum(boxes[:, 3:], boxes[:, 1:3] + 7)
    boxes[0, 1:] = 2 * sides[1] - 9, 2 * sides[0] - 9, 2 * sides[1], 2 * sides[0]
    maps, upstream = (np.moveaxis(array, 1, 3).copy() for array in (maps, gradient))
    results = case.run(engine, [maps, boxes], upstream, layout="NHWC")[:2]
    expected = case.expected([np.moveaxis(maps, 3, 1), boxes], gradient)
    assert_close([np.moveaxis(result, 3, 1) for result in results], expected)


def test_the_offsets_gradient_for_a_few_boxes_on_a_large_map():
    check(NUMBA, DEFORM, *DEFORM.problem(17, sides=(150, 160), count=3))


@cases(ADAPTIVE, DEFORM, WIDE)
def test_results_repeat_bit_for_bit_whatever_the_thread_count(device, case, thread_count):
    arrays, gradient = case.problem(16, images=1, sides=(90, 70), count=3000)
    runs = []
    for threads in 1, 2, 7:
        thread_count(threads)
        runs.append([result.tobytes() for result in case.run(NUMBA if device == "cpu" else TRITON, arrays, gradient)])
    assert runs[0] == runs[1] == runs[2]


def test_the_kernels_compile(fresh_process):
    printed = fresh_process("""
        import torch
        from unittest import mock
        from position_cases import ADAPTIVE, POOL, WIDE
        from recording import compiled_names, recording
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler

        compile_only = recording(lambda recipe: [compiler.build(launch, capability) for launch in recipe.launches])

        for capability, case, dtype in (
            (80, POOL, torch.float64), (80, WIDE, torch.bfloat16),
            (90, ADAPTIVE, torch.float32), (90, WIDE, torch.float16),
        ):
            maps = torch.empty(2, 9, 9, 72, dtype=dtype, device="meta", requires_grad=True)
            offset = [torch.empty(900, 3, 2, 2, device="meta", requires_grad=True)] * case.classes
            with mock.patch.object(execution, "execute", compile_only):
                output = case(maps, torch.empty(900, 5, device="meta"), *offset, layout="NHWC")
                output.backward(torch.empty_like(output))
        print(*compiled_names())
    """)
    assert printed == "add_parts add_slices average_items mark_items spread_items weigh_item_slopes"
