"""What only the Numba and Triton kernels of NMS and proposals have: grids, chunks, and the same bits on both."""

import numpy as np
import pytest
import selection_reference as reference
import torch
from engines import NUMBA, TRITON, name_of
from recording import recording, variants_of
from selection_cases import awkward, chain, clustered, disjoint, propose, rpn_outputs, run, select, spoilt

import regionops
from regionops.compat.mxnet import MultiProposal

HAS_GPU = torch.cuda.is_available()
on_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


def of_all_sizes(seed, count, dtype):
    """Clusters whose widths, heights and distances from the origin each span many powers of ten."""
    random = np.random.default_rng(seed)
    extents = 10.0 ** random.uniform(-14, 8, (count // 8, 1)) * 10.0 ** random.uniform(-2, 2, (count // 8, 2))
    starts = extents * random.normal(size=extents.shape) * 10.0 ** random.choice([-1, 0, 2, 6, 13], extents.shape)
    cluster = random.integers(len(extents), size=count)
    noise = random.normal(size=(count, 4)) * random.choice([0, 0.02, 0.3], (count, 1))
    boxes = np.hstack([starts, starts + extents])[cluster] + np.tile(extents, 2)[cluster] * noise
    return boxes.astype(dtype), random.random(count).astype(dtype)


@pytest.mark.parametrize("threshold", [-1, 0, 1e-9, 0.05, 0.3, 0.5, 0.7, 0.98, 1])
def test_the_grid_misses_no_overlap(threshold, monkeypatch):
    from regionops.ops.nms.cpu import greedy

    for seed in range(24):
        make, dtype = (of_all_sizes, clustered, spoilt)[seed % 3], (np.float32, np.float64)[seed // 3 % 2]
        boxes, scores = make(seed, 3000, dtype)
        offset, classes = seed // 6 % 2, np.arange(3000) % (1 + 2 * (seed // 12))
        boxes[:, 2:] -= offset
        found = []
        for fewest in 0, 10**9:
            monkeypatch.setattr(greedy, "_FEWEST_FOR_GRID", fewest)
            found.append(regionops.batched_nms(boxes, scores, classes, threshold, pixel_offset=offset))
        assert np.array_equal(*found), seed


def test_the_grid_takes_classes_that_differ_only_in_their_upper_bits():
    boxes, scores = clustered(0, 3000)
    classes = np.arange(3000) % 3
    wide = np.array([2**63 - 1, -(2**63), 2**63 - 2**32 - 1])[classes]
    assert np.array_equal(*(regionops.batched_nms(boxes, scores, each, 0.5) for each in (classes, wide)))


@pytest.mark.parametrize("make", [clustered, spoilt])
@pytest.mark.parametrize("bar", [None, 0.4, np.inf])
def test_sharing_out_by_class_changes_nothing(make, bar, thread_count, monkeypatch):
    monkeypatch.setattr("regionops.ops.nms.cpu.classes._BOXES_PER_SHARE", 300)
    boxes, scores = make(0, 3000)
    thread_count(3)
    for classes in np.arange(3000) % 7 - 3, np.arange(3000, dtype=np.int32) % 2 * 256:
        found = []
        for fewest in 0, 10**9:
            monkeypatch.setattr("regionops.ops.nms.cpu.FEWEST_TO_SHARE", fewest)
            found.append(select(NUMBA, regionops.batched_nms, boxes, scores, classes, 0.5, score_threshold=bar))
        assert np.array_equal(*found)


def test_fetching_ahead_changes_nothing():
    """It starts at more boxes than the plain loop can take, so these are scenes side by side."""
    boxes, scores = clustered(0, 2000, np.float64)
    boxes, scenes = boxes.round(), np.arange(20)
    tiled = (boxes + 10_000.0 * scenes[:, None, None]).reshape(-1, 4)
    kept = regionops.nms(tiled, np.tile(scores, len(scenes)), 0.5)
    assert sorted(kept) == sorted((reference.nms(boxes, scores, 0.5) + 2000 * scenes[:, None]).ravel())


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.7, 0.9])
def test_the_grid_reaches_the_farthest_and_the_most_unequal_pairs(threshold):
    """A box inside another and flush with its end, of just over the threshold's share of its length."""
    random = np.random.default_rng(0)
    lengths, starts = 2 ** random.uniform(0, 8, 2000), random.uniform(-999, 999, 2000)
    lines = 9.0 * np.arange(2000)
    outer = np.stack([starts, lines, starts + lengths, lines + 5], 1)
    inner = np.stack([starts, lines, starts + lengths * threshold * (1 + 1e-9), lines + 5], 1)
    for boxes in np.vstack([outer, inner]), np.vstack([inner, outer])[:, [1, 0, 3, 2]]:
        assert regionops.nms(boxes, -np.arange(4000.0), threshold).tolist() == list(range(2000))


@pytest.mark.parametrize("engine", [NUMBA, TRITON] if HAS_GPU else [NUMBA], ids=name_of)
@pytest.mark.parametrize("make", [clustered, awkward, spoilt])
def test_max_output_gives_the_start_of_the_whole_result(engine, make):
    boxes, scores = make(0, 9000)
    for bar in None, 0.4:
        whole = reference.nms(boxes, scores, 0.3, score_threshold=bar)
        for most in 0, 1, 7, 100, 270, 2000, 2**70:
            kept = select(engine, regionops.nms, boxes, scores, 0.3, max_output=most, score_threshold=bar)
            assert kept.tolist() == whole[:most]


def test_a_batch_does_not_depend_on_the_thread_count(thread_count):
    boxes, scores = map(np.stack, zip(*(clustered(seed, 2000) for seed in range(7)), strict=True))
    inputs = rpn_outputs(0, 7, [(40, 50), (20, 25)])
    results = []
    for count in 1, 3:
        thread_count(count)
        results.append((*select(NUMBA, regionops.padded_nms, boxes, scores, 0.5, 50), *propose(NUMBA, *inputs)))
    assert all(map(np.array_equal, *results))
    assert results[1][0][6].tolist() == reference.nms(boxes[6], scores[6], 0.5, max_output=50)


def test_soft_nms_goes_on_where_it_paused(monkeypatch):
    from regionops.ops.nms.cpu import soft

    monkeypatch.setattr(soft, "_PAIRS_PER_CALL", 1000)
    boxes, scores = clustered(0, 400)
    assert regionops.soft_nms(boxes, scores).indices.tolist() == reference.soft_nms(boxes, scores)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_is_within_one_unit_in_the_last_place(dtype):
    from regionops.runtime.cpu.arithmetic import exp
    from regionops.runtime.cpu.jit import kernel

    @kernel
    def exponentials(values, results):
        for index in range(len(values)):
            results[index] = exp(values[index])

    reach = 110 if dtype == np.float32 else 760
    values = np.concatenate([np.linspace(-reach, reach, 100_001), np.linspace(-1, 1, 100_001)]).astype(dtype)
    values = np.append(values, np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], dtype))
    exponentials(values, results := np.empty_like(values))
    with np.errstate(all="ignore"):
        exact = np.exp(values.astype(np.longdouble))
        is_finite = np.isfinite(exact.astype(dtype))
        assert (abs(results - exact) <= np.spacing(exact.astype(dtype)))[is_finite].all()
        np.testing.assert_array_equal(results[~is_finite], exact.astype(dtype)[~is_finite])


@pytest.fixture
def short_chunks_and_runs(monkeypatch):
    """So that a few hundred boxes take the paths of many thousands."""
    from regionops.frameworks.torch import execution
    from regionops.ops.nms.cuda import greedy, ranking, soft

    for module, name, value in (
        (greedy, "_MOST_WORDS", 4),
        (greedy, "_MOST_SPLITS", 2),
        (ranking, "_COUNTING_BLOCK", 32),
        (ranking, "_FIRST_RUN", 64),
        (ranking, "_RUNS_PER_MERGE", 2),
        (soft, "_BLOCK", 1024 if HAS_GPU else 32),
        (execution, "plans", {}),
    ):
        monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("short_chunks_and_runs")
@pytest.mark.parametrize("most", [330, 50])
def test_triton_over_many_chunks_and_merges(most):
    boxes, scores = map(np.stack, zip(clustered(0, 330), chain(330), strict=True))
    indices, counts = select(TRITON, regionops.padded_nms, boxes, scores.round(1), 0.6, most)
    for image in range(2):
        expected = reference.nms(boxes[image], scores[image].round(1), 0.6, max_output=most)
        assert indices[image].tolist() == expected + [-1] * (most - counts[image])


@pytest.mark.skipif(HAS_GPU, reason="a GPU does this in every test")
def test_words_that_wait_for_each_other():
    import interpreter

    from regionops.ops.nms.cuda.greedy import settle_chunk

    boxes, scores = chain(160)
    shuffled = np.random.default_rng(0).permutation(scores)
    with interpreter.side_by_side(settle_chunk):
        indices, counts = select(
            TRITON, regionops.padded_nms, np.stack([boxes] * 2), np.stack([scores, shuffled]), 0.6, 160
        )
    for image, own in enumerate([scores, shuffled]):
        assert indices[image, : counts[image]].tolist() == reference.nms(boxes, own, 0.6)


def assert_same_bits(first, second):
    assert [(each.dtype, each.tobytes()) for each in first] == [(each.dtype, each.tobytes()) for each in second]


@pytest.mark.usefixtures("short_chunks_and_runs")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_triton_and_numba_give_the_same_bits(dtype):
    inputs = rpn_outputs(0, 1, [(11, 12), (3, 4)], dtype, decimals=1)
    options = {"pre_nms_top_n": 100, "post_nms_top_n": 80}
    assert_same_bits(*(propose(engine, *inputs, **options) for engine in (TRITON, NUMBA)))
    arguments = regionops.soft_nms, *clustered(0, 70, dtype)
    assert_same_bits(*(select(engine, *arguments, method="gaussian", max_output=12) for engine in (TRITON, NUMBA)))


def multi_proposal(engine, seed, images=20, side=14):
    """Every third batch has scores that tie, and every fourth whole coordinates, with IoUs of exactly one half."""
    random = np.random.default_rng(seed)
    scores = random.random((images, 18, side, side), np.float32).round(2 if seed % 3 == 0 else 9)
    deltas = random.random((images, 36, side, side), np.float32) - 0.5 * (seed % 4 == 1)
    im_info = np.hstack([random.integers(100, 225, (images, 2)), random.uniform(0.7, 1, (images, 1))])
    options = {"rpn_pre_nms_top_n": 12000, "rpn_post_nms_top_n": 2000, "scales": (8, 16, 32), "output_score": True}
    if seed % 4 == 0:
        deltas, options = 16 * np.floor(8 * deltas - 4), options | {"iou_loss": True, "threshold": 0.5}
    arrays = scores, deltas, im_info.astype(np.float32)
    return run(engine, lambda *arrays, backend: MultiProposal(*arrays, **options), *arrays)


@pytest.mark.parametrize("seed", [3, 4])
def test_triton_and_numba_give_the_same_bits_as_mxnet(seed):
    assert_same_bits(*(multi_proposal(engine, seed, 1, 3) for engine in (TRITON, NUMBA)))


@on_a_gpu
@pytest.mark.parametrize("first", range(0, 1000, 125))
def test_a_thousand_batches_have_the_same_bits_on_both_devices(first):
    for seed in range(first, first + 125):
        assert_same_bits(*(multi_proposal(engine, seed) for engine in (TRITON, NUMBA)))
        if seed % 5 == 0:
            inputs = rpn_outputs(seed, 3, [(90, 70), (45, 35), (23, 18)], (np.float32, np.float64)[seed % 2])
            options = {"pre_nms_top_n": 2000, "post_nms_top_n": 3000, "min_size": 4}
            assert_same_bits(*(propose(engine, *inputs, **options) for engine in (TRITON, NUMBA)))
            arguments = regionops.soft_nms, *clustered(seed, 1500, inputs[0][0].dtype)
            assert_same_bits(*(select(engine, *arguments, method="gaussian") for engine in (TRITON, NUMBA)))


def test_a_million_boxes(device):
    boxes, scores = disjoint(500_000)
    kept = regionops.nms(*(torch.from_numpy(np.concatenate([each, each])).to(device) for each in (boxes, scores)), 0.5)
    assert np.array_equal(kept.cpu(), np.argsort(-scores, kind="stable"))


def fixed_shape_calls(scores, deltas, sizes):
    anchors = regionops.anchor_grid(scores.shape[2:], 8, 32, like=scores)
    found = regionops.proposal(scores, deltas, anchors, [(200, 240)] * len(scores))
    kept = regionops.padded_nms(found.boxes, found.scores, 0.3, 50, counts=found.counts)
    rois = MultiProposal(scores.repeat(1, 2, 1, 1), deltas, sizes, scales=[2], feature_stride=8)
    return *found, *kept, rois, regionops.to_rois(found.boxes, found.counts)


def network_outputs(seed, images=2, side=(25, 30), device="cuda"):
    (scores,), (deltas,), _, _ = rpn_outputs(seed, images, [side])
    return [torch.tensor(array, device=device) for array in (scores, deltas, [[200.0, 240, 1]] * images)]


@on_a_gpu
def test_a_cuda_graph_replays_proposals_and_padded_nms():
    static, fresh = network_outputs(0), network_outputs(1)
    expected = fixed_shape_calls(*fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fixed_shape_calls(*static)
    for tensor, values in zip(static, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert all(map(torch.equal, results, expected))


@on_a_gpu
def test_fixed_shapes_never_wait_for_the_gpu():
    tensors = network_outputs(0)
    expected = fixed_shape_calls(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = fixed_shape_calls(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("count", [1, 513])
def test_the_triton_kernels_stop_at_the_last_box(count):
    """A plan has room for more. Here the rows that follow in memory would win, and suppress all the others."""
    boxes, scores = (torch.tensor(array, device=TRITON.device) for array in clustered(0, 1024, np.float32))
    boxes[count:], scores[count:], classes = boxes[:count].repeat(1024, 1)[: 1024 - count], 9, (scores > 0.5).long()
    arrays = [array[:count] for array in (boxes, scores, classes)]
    expected = regionops.batched_nms(*(array.cpu() for array in arrays), 0.3)
    with TRITON.context():
        assert regionops.batched_nms(*arrays, 0.3).tolist() == expected.tolist()


@on_a_gpu
def test_one_plan_serves_many_counts_and_no_unequal_ones(monkeypatch):
    from regionops.frameworks.torch import execution

    monkeypatch.setattr(execution, "plans", {})
    boxes, scores = map(torch.tensor, clustered(0, 1100, np.float32))
    on_gpu = boxes.cuda(), scores.cuda()
    for count in range(1100):
        kept = regionops.nms(*(array[:count] for array in on_gpu), 0.5)
        assert kept.tolist() == regionops.nms(boxes[:count], scores[:count], 0.5).tolist()
    assert len(execution.plans) == 4
    with pytest.raises(ValueError, match=r"scores must have shape \(500,?\), got \(499,\)"):
        regionops.nms(on_gpu[0][:500], on_gpu[1][:499], 0.5)


def test_new_sizes_need_no_new_triton_kernel(monkeypatch):
    from regionops.frameworks.torch import execution

    monkeypatch.setattr(execution, "execute", recording(lambda recipe: variants[-1].update(variants_of(recipe))))
    variants = []
    for images, side in (1, (2, 2)), (2, (25, 31)), (5, (200, 304)), (3, (1, 1)):
        variants.append(set())
        fixed_shape_calls(*network_outputs(0, images, side, "meta"))
    assert all(each == variants[0] for each in variants)


def test_the_selection_kernels_compile(fresh_process):
    printed = fresh_process("""
        import torch, regionops.torch
        from unittest import mock
        from recording import compiled_names
        from regionops.compat.mxnet import MultiProposal
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import compiler, launcher

        def compile_only(kernel, options, backend, tensors, like):
            recipe = execution.record(kernel, options, tensors, like, capability)
            launcher.prepare(recipe, capability)
            for launch in recipe.launches:
                # A word's state must come from one load in each of the two loops that wait.
                if launch.kernel.__name__ == "settle_chunk":
                    assert compiler.compile_with_triton(launch, capability).asm["ttgir"].count("isVolatile = true") == 2
            return [torch.zeros(spec.shape, dtype=torch.int64) for spec in recipe.allocations[: kernel.result_count]]

        with mock.patch.object(execution, "execute", compile_only):
            for capability, dtype in (80, torch.float64), (90, torch.bfloat16):
                maps = torch.zeros(1, 8, 20, 20, dtype=dtype)
                regionops.proposal([maps[:, :2]] * 2, [maps] * 2, [torch.zeros(20, 20, 2, 4)] * 2, (9, 9))
                regionops.soft_nms(maps[0, 0, :, :4], maps[0, 0, 0], method="gaussian")
            MultiProposal(maps[:, :4], maps, torch.zeros(1, 3), scales=[1, 2], ratios=[1])
        print(*compiled_names())
    """)
    assert printed.split() == [
        *("decode_all", "decode_best", "emit_proposals", "fill_queue", "find_rivals", "merge_runs"),
        *("pick_and_decay", "rank_in_runs", "settle_chunk"),
    ]


@pytest.mark.parametrize("threshold", [0.0, 0.001, 0.02, 0.24, 0.26])
def test_the_grid_finds_boxes_far_smaller_than_the_typical_one(threshold):
    boxes, scores = clustered(0, 600)
    shrinkage = np.geomspace(0.003, 0.6, 200, dtype=boxes.dtype)[:, None]
    boxes[::3, 2:] = boxes[::3, :2] + shrinkage * (boxes[::3, 2:] - boxes[::3, :2])
    assert regionops.nms(boxes, scores, threshold).tolist() == list(reference.nms(boxes, scores, threshold))
