"""The Triton kernels of proposals, with those of NMS that they launch: the CPU's bits, and no wait for the GPU."""

import numpy as np
import pytest
import torch

import regionops
from regionops.compat.mxnet import MultiProposal
from tests.ops.nms.cases import clustered
from tests.ops.nms.running import run, select
from tests.ops.proposal.cases import rpn_outputs
from tests.ops.proposal.running import propose
from tests.support.engines import NUMBA, TRITON
from tests.support.recording import recording, variants_of

pytestmark = pytest.mark.triton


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


@pytest.mark.gpu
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


def fixed_shape_calls(scores, deltas, sizes):
    anchors = regionops.anchor_grid(scores.shape[2:], 8, 32, like=scores)
    found = regionops.proposal(scores, deltas, anchors, [(200, 240)] * len(scores))
    kept = regionops.padded_nms(found.boxes, found.scores, 0.3, 50, counts=found.counts)
    rois = MultiProposal(scores.repeat(1, 2, 1, 1), deltas, sizes, scales=[2], feature_stride=8)
    return *found, *kept, rois, regionops.to_rois(found.boxes, found.counts)


def network_outputs(seed, images=2, side=(25, 30), device="cuda"):
    (scores,), (deltas,), _, _ = rpn_outputs(seed, images, [side])
    return [torch.tensor(array, device=device) for array in (scores, deltas, [[200.0, 240, 1]] * images)]


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_fixed_shapes_never_wait_for_the_gpu():
    tensors = network_outputs(0)
    expected = fixed_shape_calls(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = fixed_shape_calls(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))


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
        from tests.support.recording import compiled_names
        from regionops.compat.mxnet import MultiProposal
        from regionops.frameworks.torch import execution
        from regionops.runtime.cuda import launcher
        from regionops.runtime.cuda.lowering import Lowering

        def compile_only(primitive, options, backend, tensors, specs):
            recipe = execution.record(primitive, options, tensors, specs, capability)
            launcher.prepare(recipe, capability)
            for launch in recipe.launches:
                # A word's state must come from one load in each of the two loops that wait.
                if launch.kernel.__name__ == "nms_decide_kernel":
                    assert str(Lowering(launch, capability).run_to("ttgir")).count("isVolatile = true") == 2
            return [torch.zeros(spec.shape, dtype=torch.int64) for spec in recipe.outputs]

        with mock.patch.object(execution, "execute", compile_only):
            for capability, dtype in (80, torch.float64), (90, torch.bfloat16):
                maps = torch.zeros(1, 8, 20, 20, dtype=dtype)
                regionops.proposal([maps[:, :2]] * 2, [maps] * 2, [torch.zeros(20, 20, 2, 4)] * 2, (9, 9))
                regionops.soft_nms(maps[0, 0, :, :4], maps[0, 0, 0], method="gaussian")
            MultiProposal(maps[:, :4], maps, torch.zeros(1, 3), scales=[1, 2], ratios=[1])
        print(*compiled_names())
    """)
    nms = "decide", "gather_sorted", "merge_runs", "overlap_mask", "sort_runs"
    names = "mxnet_proposal_decode", *(f"nms_{name}" for name in nms), "proposal_decode", "proposal_write"
    names += "soft_nms_rounds", "soft_nms_start"
    assert printed.split() == [f"{name}_kernel" for name in names]
