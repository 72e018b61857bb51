"""The convolution's Numba and Triton kernels: against torchvision, on any strides, and where they cut up their work."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from convolution_cases import (
    ARRAYS,
    DEPTHWISE,
    LAYERS,
    PLAIN,
    WIDE,
    Layer,
    assert_close,
    problem,
    run,
    run_tensors,
    skip_in_the_interpreter,
)
from engines import NUMBA, TRITON, Torch, from_torch, name_of, to_torch
from test_kernels import REARRANGEMENTS

from regionops.ops.deform_conv.cpu import layer as cpu_layer
from regionops.ops.deform_conv.cpu import pieces
from regionops.runtime.cpu import jit

PORTABLE = Torch("torch-portable", "portable")

each_kernel = pytest.mark.parametrize("engine", [NUMBA, TRITON], ids=name_of)


def assert_agrees_with_torchvision(engine, case):
    """It runs in float64. Offsets are made multiples of 1/256, so that float32 finds the very same positions."""
    case.offset[:] = np.round(case.offset * 256) / 256
    tensors = {name: to_torch(array).double().requires_grad_() for name, array in case.arrays().items()}
    output = torchvision.ops.deform_conv2d(**tensors, stride=case.stride, padding=case.padding, dilation=case.dilation)
    gradients = torch.autograd.grad(output, [*tensors.values()], to_torch(case.gradient).double())
    assert_close(run(engine, case), {"output": output.detach(), **dict(zip(tensors, gradients, strict=True))})


def random_problem(random, layer):
    stride, padding, dilation = (tuple(random.integers(low, low + 3, 2).tolist()) for low in (1, 0, 1))
    sides = [gap * (taps - 1) + random.integers(1, 8) for gap, taps in zip(dilation, layer.kernel, strict=True)]
    size = random.integers(1, 4), *sides
    return problem(layer, size, stride=stride, padding=padding, dilation=dilation, seed=random)


@pytest.mark.parametrize("seed", range(50))
def test_random_layers_agree_with_torchvision(seed):
    random = np.random.default_rng(seed)
    channels = int(random.choice([1, 3, 8, 12, 20, 32, 48, 66, 96, 160]))
    divisors = [size for size in range(1, channels + 1) if channels % size == 0]
    groups, offset_groups = (int(random.choice(divisors)) if random.random() < 0.6 else 1 for _ in range(2))
    outputs = groups * int(random.choice([1, 2, 3, 4, 8, 17, 40] if groups < 9 else [1, 1, 2, 4]))
    kernel = tuple(random.integers(1, 5, 2).tolist())
    layer = Layer("random", channels, outputs, kernel, groups, offset_groups, *random.random(2) < 0.7)
    case = random_problem(random, layer)
    assert_agrees_with_torchvision(NUMBA, case)
    if seed % 3 == 0:
        assert_agrees_with_torchvision(PORTABLE, case)


@each_kernel
@pytest.mark.parametrize("layer", LAYERS, ids=name_of)
def test_random_geometry_agrees_with_torchvision(engine, layer):
    skip_in_the_interpreter(engine)
    assert_agrees_with_torchvision(engine, random_problem(np.random.default_rng(layer.outputs), layer))


@pytest.mark.parametrize("layer", [PLAIN, DEPTHWISE, WIDE], ids=name_of)
@pytest.mark.parametrize("size", [(1, 67, 93), (37, 9, 11)], ids=str)
def test_large_maps_and_large_batches(device, layer, size):
    assert_agrees_with_torchvision(NUMBA if device == "cpu" else TRITON, problem(layer, size))


@pytest.mark.parametrize("layer", [PLAIN, DEPTHWISE, WIDE], ids=name_of)
@pytest.mark.parametrize("size", [(1, 120, 130), (21, 25, 30)], ids=str)
def test_results_repeat_bit_for_bit_whatever_the_thread_count(device, layer, size, thread_count):
    case, runs = problem(layer, size), []
    for threads in 1, 2, 7:
        thread_count(threads)
        runs.append([result.tobytes() for result in run(NUMBA if device == "cpu" else TRITON, case).values()])
    assert runs[0] == runs[1] == runs[2]


@each_kernel
@pytest.mark.parametrize("rearrangement", REARRANGEMENTS)
def test_any_strides(engine, rearrangement):
    if rearrangement != "sliced":
        skip_in_the_interpreter(engine)

    def rearranged(array):
        tensor = to_torch(array, engine.device)
        return REARRANGEMENTS[rearrangement if tensor.ndim == 4 else "sliced"](tensor)

    tensors = problem(PLAIN).map(rearranged)
    before = tensors.map(lambda tensor: from_torch(tensor).copy())
    assert_close(run_tensors(engine, tensors), before.expected())
    for name in *ARRAYS, "gradient":
        np.testing.assert_array_equal(from_torch(getattr(tensors, name)), getattr(before, name))


@pytest.mark.parametrize("engine", [NUMBA, PORTABLE, TRITON], ids=name_of)
@pytest.mark.parametrize("names", [("input",), ("offset", "weight", "mask", "gradient")], ids="+".join)
def test_results_follow_the_memory_format_of_their_arrays(engine, names):
    if "input" not in names:
        skip_in_the_interpreter(engine)
    case = problem(PLAIN)
    tensors = case.map(lambda array: to_torch(array, engine.device)).map(REARRANGEMENTS["channels-last"], names)
    results = run_tensors(engine, tensors)
    assert_close(results, case.expected())
    for name, result in results.items():
        follows = ("input" if name == "output" else name) in names
        assert result.is_contiguous(memory_format=torch.channels_last if follows else torch.contiguous_format), name


@pytest.mark.parametrize("layer", [PLAIN, WIDE], ids=name_of)
def test_numpy_arrays_reversed_read_only_and_swapped(layer):
    case = problem(layer)

    def reversed_view(array):
        return np.broadcast_to(np.flip(np.flip(array).copy()), array.shape)

    for form in reversed_view, lambda array: array.astype(">f4"), np.asfortranarray:
        np.testing.assert_array_equal(case.call(**case.map(form).arrays()), case.call(**case.arrays()))


@pytest.fixture
def waves_of_few_images(monkeypatch):
    """Makes the CPU cut small problems as it does large ones."""
    monkeypatch.setattr(cpu_layer, "_WAVE_BYTES", 1 << 17)
    monkeypatch.setattr(pieces, "_SHORTEST_PIECE", 5)


@pytest.mark.parametrize("layer", [PLAIN, DEPTHWISE, WIDE], ids=name_of)
@pytest.mark.parametrize("spread", [0, 0.3, 1, 8])
def test_the_cpu_gives_each_piece_of_work_the_rows_that_it_reaches(waves_of_few_images, layer, spread):
    case = problem(layer, (7, 23, 7), stride=(2, 1), padding=(3, 1), dilation=(2, 1))
    case.offset *= spread
    case.offset[2, 0, 5, 5], case.offset[4, 0, 0, 0], case.offset[5, ::2] = -9, 22, 100
    assert_agrees_with_torchvision(NUMBA, case)


def test_cpu_scratch_stops_growing_with_the_batch(waves_of_few_images, thread_count):
    def peak(images):
        tensors = problem(WIDE, (images, 20, 20)).map(to_torch)
        tracemalloc.start()  # it sees NumPy's arrays, which the scratch is, and not PyTorch's results
        try:
            run_tensors(NUMBA, tensors)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    thread_count(1)
    run(NUMBA, problem(WIDE))
    assert 100_000 < peak(40) < 1.1 * peak(4)


def test_the_cpu_compiles_nothing_for_new_sizes():
    run(NUMBA, problem(PLAIN))
    with mock.patch.object(jit, "_DiskCache", side_effect=AssertionError("a new variant of a kernel")):
        for layer in LAYERS:
            case = problem(layer, (3, 4, 9), stride=(2, 3))
            assert_close(run(NUMBA, case, ["offset"], layout="NHWC"), case.expected())


def test_images_more_than_two_billion_elements_apart(device):
    """Only the two images are ever touched, so on the CPU the rest takes no memory."""
    engine, case = NUMBA if device == "cpu" else TRITON, problem(PLAIN, dtype="float16")
    tensors = case.map(lambda array: to_torch(array, device))
    memory = torch.empty(2**31 + 1024, dtype=torch.float16, device=device)
    tensors.input = memory.as_strided(case.input.shape, (2**31 + 16, *tensors.input.stride()[1:])).copy_(tensors.input)
    assert_close(run_tensors(engine, tensors), case.expected(), engine)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_each_width_of_vector_on_the_cpu(dtype):
    """45 channels are cut into 32, 8, 4 and 1, and the gradient of their offsets is summed over two blocks."""
    case = problem(Layer("every-width", 90, 22, (1, 2), groups=2, offset_groups=2), dtype=dtype)
    assert_close(run(NUMBA, case), case.expected())


def test_offsets_that_reach_far_join_the_cpu_jobs(monkeypatch):
    from regionops.ops.deform_conv.cpu import gradients, pieces

    made = []
    monkeypatch.setattr(pieces, "_PLANE_BYTES", 0)
    monkeypatch.setattr(gradients, "cut_pieces", lambda *given: made.append(pieces.cut_pieces(*given)) or made[-1])
    case = problem(PLAIN, (1, 120, 130))
    case.offset[:, 0, :, 0], case.offset[:, 0, :, 1] = -200, 200
    assert_agrees_with_torchvision(NUMBA, case)
    assert len(made[0].rows) == 4


@pytest.mark.parametrize("features", [None, ""], ids=["this processor", "no extensions"])
def test_the_products_take_any_rows_and_panels_with_either_size_of_step(fresh_process, features):
    script = """
        import numpy as np
        from regionops.runtime.cpu.jit import kernel
        from regionops.runtime.cpu.products import PITCH, add_dot_products, multiply
        from regionops.runtime.cpu.simd import address

        @kernel
        def there_and_back(left, right, product, dots, columns):
            rows, depth = left.shape
            multiply(address(left), depth, address(right), address(product), rows, depth, columns, True)
            add_dot_products(address(product), address(right), address(dots), depth, rows, depth, columns)

        random = np.random.default_rng(0)
        for rows, columns in np.ndindex(20, 6):
            columns *= 16
            left, right = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((rows, 7), (7, PITCH)))
            product, dots = np.ones((rows, PITCH), np.float32), np.ones_like(left)
            there_and_back(left, right, product, dots, columns)
            right[:, columns:] = 0
            assert (product == 1 + left @ right).all() and (dots == 1 + product @ right.T).all()
    """
    fresh_process(script, **({} if features is None else {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}))
