"""What all PyTorch modules have in common: copies, pickles, compiling and distributed training."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import regionops
import regionops.torch
from tests.support.marks import on_linux
from tests.support.torch_calls import CALLS, tensors


def inputs(given):
    """Each module's arguments, by its class's name."""
    maps, rois = given["maps"], regionops.to_rois(given["boxes"])
    return dict.fromkeys(regionops.torch.__all__, (maps, rois)) | {
        "MultiScaleRoIAlign": ([maps, given["offset"][:, :, 1:, 2:]], rois),
        "DeformPSRoIPool": (maps, rois, given["shifts"].flatten(0, 1)),
        "DeformConv2d": (maps, given["offset"], given["mask"]),
        "SelfDeformConv2d": (maps,),
    }


def modules():
    """One of each class. Their options are NumPy's numbers, which `torch.compile` would take for tensors."""
    torch.manual_seed(0)
    size, two, scale = np.array([3, 2]), np.int64(2), np.float32(0.5)
    made = [
        regionops.torch.RoIAlign(size, scale, two, np.True_, box_grad=True),
        regionops.torch.MultiScaleRoIAlign(size, np.array([0.5, 0.25]), canonical_scale=np.int32(21)),
        regionops.torch.RoIPool(size, scale),
        regionops.torch.PrRoIPool(size, scale),
        regionops.torch.PSRoIPool(two, scale),
        regionops.torch.PSRoIAlign(two, scale),
        regionops.torch.DeformPSRoIPool(two, scale, group_size=(2, 1), sample_per_part=two),
        regionops.torch.DeformConv2d(4, 6, (1, 2), 1, (0, 1), (1, two), two),
        regionops.torch.SelfDeformConv2d(4, 6, 3, padding=1),
    ]
    return nn.ModuleDict({type(module).__name__: module for module in made})


class Model(nn.Module):
    """Every module, behind a layer that learns."""

    def __init__(self):
        super().__init__()
        self.heads, self.stem = modules(), nn.Conv2d(4, 4, 1)

    def forward(self, given):
        arguments = inputs(given | {"maps": self.stem(given["maps"])})
        return sum(module(*arguments[name]).square().sum() / 100 for name, module in self.heads.items())


POOLINGS = {
    "RoIAlign": "roi_align-box_grad",
    "MultiScaleRoIAlign": "multiscale_roi_align",
    "RoIPool": "roi_pool",
    "PrRoIPool": "prroi_pool",
    "PSRoIPool": "ps_roi_pool",
    "PSRoIAlign": "ps_roi_align",
    "DeformPSRoIPool": "deform_ps_roi_pool",
}


@pytest.mark.parametrize("name", POOLINGS)
def test_a_pooling_module_is_its_function(device, name):
    module, given = modules()[name], tensors(device)
    assert torch.equal(module(*inputs(given)[name]), CALLS[POOLINGS[name]](given)[0])
    assert not module.state_dict() and "0.5" in repr(module)


def test_a_module_passes_its_layout_on(device):
    maps, rois = inputs(tensors(device))["RoIPool"]
    assert torch.equal(
        regionops.torch.RoIPool(3, layout="NHWC")(maps, rois), regionops.roi_pool(maps, rois, 3, layout="NHWC")
    )


@pytest.mark.parametrize("name", regionops.torch.__all__)
def test_copies_and_pickles(device, name):
    module, arguments = modules()[name].to(device), inputs(tensors(device))[name]
    expected, pickled = module(*arguments), pickle.dumps(module)
    twins = copy.deepcopy(module), pickle.loads(pickled)
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    for twin in twins:
        assert torch.equal(twin(*arguments), expected) and repr(twin) == repr(module)
    assert b"regionops.torch._" not in pickled


@pytest.mark.parametrize("name", regionops.torch.__all__)
def test_modules_made_on_the_meta_device(name):
    with torch.device("meta"):
        module = modules()[name]
    found = module(*inputs(tensors("meta"))[name])
    assert found.is_meta and found.shape == modules()[name](*inputs(tensors("cpu"))[name]).shape


def test_modules_compile(device):
    model, given = Model().to(device), tensors(device)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(given), model(given))


@on_linux
def test_distributed_data_parallel_averages_the_gradients(fresh_process, device, tmp_path):
    script = f"""
        import datetime, torch, torch.distributed
        from {__name__} import Model
        from tests.support.torch_calls import tensors

        def batch(rank, step):
            # In the second step one process has no boxes, and must still take part.
            return tensors("{device}", 2 * step + rank, [[5, 3], [4, 0]][step][rank], dtype=torch.float64)

        def train(rank):
            torch.distributed.init_process_group(
                "gloo", "file://{tmp_path}/store", datetime.timedelta(minutes=5), world_size=2, rank=rank
            )
            alone, model = (Model().to("{device}", torch.float64) for _ in range(2))
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            for step in range(2):
                parallel(batch(rank, step)).backward()
                ((alone(batch(0, step)) + alone(batch(1, step))) / 2).backward()
                torch.testing.assert_close(*([each.grad for each in twin.parameters()] for twin in (model, alone)))
                print(all(parameter.grad.any() for parameter in model.parameters()), flush=True)
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    assert fresh_process(script, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1").count("True") == 4
