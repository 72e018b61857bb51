"""With `NUMBA_DISABLE_JIT=1`, which people set to debug their own code, calls on the CPU take the portable path."""

import pytest

from tests.support.marks import needing

# How each framework makes an array, and the gradient of `pool`.
FRAMEWORKS = {
    "numpy": ("numpy.array", None),
    "torch": ("torch.tensor", "torch.autograd.functional.vjp(lambda x: pool(x).sum(), maps)[1]"),
    "jax": ("jax.numpy.array", "jax.jit(jax.grad(lambda x: pool(x).sum()))(maps)"),
    "tensorflow": ("tensorflow.constant", "tensorflow.function(lambda x: tensorflow.gradients(pool(x), x))(maps)"),
}
REASON = "NUMBA_DISABLE_JIT is set, so Numba compiles no kernels"


@pytest.mark.parametrize("framework", ["numpy", "torch", needing("jax"), needing("tensorflow")])
def test_calls_warn_once_and_take_the_portable_path(fresh_process, framework):
    array, gradient = FRAMEWORKS[framework]
    script = f"""
        import warnings, numpy, regionops, {framework}

        maps = {array}(numpy.arange(64, dtype="float32").reshape(1, 1, 8, 8))
        rois = {array}(numpy.float32([[0, 1, 1, 6, 6], [0, 1, 1, 6, 7]]))

        def pool(maps, backend=None):
            return regionops.roi_pool(maps, rois[:1], 2, backend=backend)

        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            print(*numpy.ravel(pool(maps)).astype(int))
            print(*numpy.ravel(regionops.nms(rois[:, 1:], rois[:, 4], 0.5)))
            print(*numpy.flatnonzero({gradient}))
        print(*[each.message for each in said if "regionops" in str(each.message)])
        try:
            pool(maps, "kernel")
        except RuntimeError as error:
            print(error)
    """
    assert fresh_process(script, NUMBA_DISABLE_JIT="1", CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu").splitlines() == [
        "27 30 51 54",
        "1",
        "27 30 51 54" if gradient else "",
        f"regionops takes its much slower portable path: {REASON}",
        f"roi_pool: backend 'kernel' cannot run: {REASON}",
    ]


def test_the_patch_leaves_the_cpu_to_torchvision(fresh_process):
    script = """
        import torch, torchvision, warnings
        from tests.compat.detectors import kernels, patched

        warnings.filterwarnings("error", "regionops")
        with patched(), kernels() as ran:
            for nms in torchvision.ops.nms, torch.jit.script(torchvision.ops.nms):
                print(*nms(torch.tensor([[0.0, 0, 9, 9]] * 2), torch.tensor([1.0, 2]), 0.5).tolist())
        print(*ran.theirs, len(ran.ours))
    """
    assert fresh_process(script, NUMBA_DISABLE_JIT="1", CUDA_VISIBLE_DEVICES="").split() == ["1", "1", "nms", "0"]
