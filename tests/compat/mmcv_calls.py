"""What the tests of `mmcv._ext` share."""

import json

import numpy as np
import torch

from tests.support.paths import DATA


def recorded(name, device):
    """A file's tensors by their names, and its keyword arguments."""
    with np.load(DATA / f"{name}.npz") as file:
        arrays = {key: file[key] for key in file if key not in ("op", "params")}
        return {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}, json.loads(
            str(file["params"])
        )


def assert_as_recorded(got, wanted, atol=1e-4):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=atol)


def unwritten(tensor):
    """For a result. It is strided and full of NaN, as only gradients are sure to start at zero."""
    return tensor.new_full((*tensor.shape, 2), float("nan") if tensor.is_floating_point() else -7)[..., 0]


def random(*shape, device, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).to(
        device, dtype
    )
