"""Every operator gives the same bits in workers, on threads and on side streams."""

from unittest import mock

import pytest
import torch

from tests.support.every_operator import map_arrays, results, step, tensors
from tests.support.isolation import at_once, isolated
from tests.support.marks import on_linux

# Enough for every operator on maps to use two threads.
LARGE = {"height": 80, "width": 90, "count": 1500}


def step_in_worker(seeds):
    # A loader sets one thread, since PyTorch's own do not survive a fork. Ours must.
    with mock.patch.object(torch, "get_num_threads", lambda: 2):
        return step(tensors(seeds[0], **LARGE)).numpy().tobytes()


@on_linux
@isolated
def test_forked_and_spawned_data_loader_workers():
    torch.set_num_threads(1)
    # Start our threads, but not autograd's: beside a GPU, PyTorch would refuse a backward pass in the forked child.
    with mock.patch.object(torch, "get_num_threads", lambda: 2):
        results(tensors(0, **LARGE))
    found = []
    for method, workers in ("fork", 2), ("spawn", 1):
        options = {"num_workers": workers, "multiprocessing_context": method, "timeout": 120}
        found.append(list(torch.utils.data.DataLoader(range(3), collate_fn=step_in_worker, **options)))
    assert found[0] == found[1] == [step_in_worker([seed]) for seed in range(3)]


def test_eight_threads_at_once(device, thread_count):
    thread_count(2)
    inputs = [tensors(seed, device, **LARGE) for seed in range(2)]
    expected = [*map(step, inputs)]
    results = at_once(lambda number: [step(inputs[number % 2]) for _ in range(2)], 8)
    assert all(torch.equal(found, expected[number % 2]) for number, own in enumerate(results) for found in own)


@pytest.mark.gpu
def test_every_operator_stays_on_its_side_cuda_stream():
    inputs = [tensors(seed, "cuda") for seed in range(8)]
    expected = [*map(step, inputs)]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = map_arrays(torch.zeros_like, inputs[number])
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
            map_arrays(torch.Tensor.copy_, late, inputs[number])
            return torch.equal(step(late), expected[number])

    assert all(at_once(work, 8))
