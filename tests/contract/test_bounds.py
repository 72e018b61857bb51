"""No kernel touches memory outside its arrays, and the tools that look for that do find it."""

import os
import signal

import numpy as np
import pytest
import torch

from regionops.runtime.cpu import threads
from tests.support import guards
from tests.support.case import Inputs
from tests.support.engines import TRITON
from tests.support.every_operator import floats, map_arrays, step, tensors
from tests.support.isolation import isolated
from tests.support.marks import on_linux

HOSTILE = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e30, 2**31, -(2**31), 2**24, 1e-40, 0, -1, -0.5, 1, 8000])


class Overreaching(Inputs):
    """Boxes and offsets reach over the edges of the maps."""

    def boxes(self, *shape):
        return (super().boxes(*shape) - 2.5) * np.tile([self.width, self.height], 2) / 3.5

    def offsets(self, *shape):
        return super().offsets(*shape) * (1 + self.seed % 5)


def hostile_tensors(seed, device):
    """Small maps of any shape. Up to half of all values are hostile, but for the image indices."""
    random = np.random.default_rng(seed)
    images, height, width, count = random.integers(1, (4, 20, 20, 40)).tolist()
    given = tensors(seed, inputs=Overreaching, images=images, height=height, width=width, count=count)
    edges = np.float32([height, width, height - 1, width - 1, height - 0.5, width - 0.5])
    choices = np.concatenate([HOSTILE, edges, 2 * edges])  # boxes are scaled by one half
    for own in floats(given).values():
        for name, tensor in own.items():
            values = tensor[:, 1:] if name == "rois" else tensor
            chosen = torch.tensor(random.random(values.shape) < random.choice([0, 0.05, 0.5]))
            values[chosen] = torch.tensor(random.choice(choices, int(chosen.sum())))
    return map_arrays(lambda tensor: tensor.to(device), given)


@on_linux
@isolated
def test_hostile_values_stay_between_guard_pages():
    threads._ELEMENTS_PER_THREAD = 1  # so that small arrays are cut into jobs as large ones are
    for seed in range(16):
        torch.set_num_threads(1 + seed % 3)
        given = hostile_tensors(seed, "cpu")
        expected = step(given)
        with guards.guard_pages():
            assert torch.equal(step(given), expected), seed


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 64, 8))
def test_hostile_values_give_the_same_bits_twice_on_the_gpu(first):
    """This is above all for `compute-sanitizer`. Without it, what is read from freed memory may still show."""
    for seed in range(first, first + 8):
        given = hostile_tensors(seed, "cuda")
        expected = step(given)
        step(hostile_tensors(seed + 1, "cuda"))
        assert torch.equal(step(given), expected), seed


@pytest.mark.triton
def test_triton_scratch_can_be_separated_and_nothing_else_changes(monkeypatch):
    from regionops import nms
    from regionops.frameworks.torch import execution

    record, recipes = execution.record, []
    monkeypatch.setattr(execution, "record", lambda *given: recipes.append(record(*given)) or recipes[-1])
    monkeypatch.setattr(execution, "plans", {})
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]], device=TRITON.device)
    with guards.separate_scratch(), TRITON.context():
        assert nms(boxes, boxes[:, 0], 0.5).tolist() == [2, 1]
    (recipe,) = recipes
    slots = {getattr(parameter, "slot", 0) for launch in recipe.launches for parameter in launch.parameters}
    assert len(recipe.allocations) > recipe.output_count + 1 and max(slots) == 1 + len(recipe.allocations)


@on_linux
@isolated
def test_guard_pages_stop_a_planted_overrun():
    import resource

    from regionops.runtime.cpu.jit import kernel
    from regionops.runtime.cpu.simd import address

    @kernel
    def copy_one(array, source, target):
        address(array)[target] = address(array)[source]

    def outcome(source, target):
        if not (child := os.fork()):
            with guards.guard_pages():
                copy_one(middle, source, target)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["REGIONOPS_CACHE_DIR"] = os.devnull
    middle = np.zeros(9, np.uint8)[1:-1]
    copy_one(middle, -1, 7)
    assert outcome(0, 6) == 0
    assert [outcome(*places) for places in ((-1, 0), (7, 0), (0, -1), (0, 7))] == [-signal.SIGSEGV] * 4


@pytest.mark.slow
def test_checked_and_unchecked_kernels_are_cached_apart(fresh_process, tmp_path):
    script = """
        import logging, sys, numpy as np
        from regionops.runtime.cpu.jit import helper, kernel

        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(levelname)s")
        last = helper(lambda array: array[len(array)])
        try:
            print(kernel(lambda array: last(array))(np.arange(4)[:3]))
        except IndexError:
            print("refused")
    """
    found = [fresh_process(script, REGIONOPS_CACHE_DIR=str(tmp_path), NUMBA_BOUNDSCHECK=flag) for flag in "010"]
    # Each record is a compilation.
    assert found == ["INFO\n3", "INFO\nrefused", "3"]
