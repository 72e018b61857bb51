"""What all PyTorch modules have in common: copies, pickles, compiling and distributed training."""

import copy
import pickle

import pytest
import torch
from torch import nn

import regionops
import regionops.torch
from tests.support.case import collect
from tests.support.marks import on_linux
from tests.support.torch_calls import tensors

MODULES = {module.name: module for module in collect("MODULES")}


def inputs(name, device):
    """The arguments of the module of this class."""
    return MODULES[name].arguments(**tensors(MODULES[name].case, device))


def all_tensors(device, seed=0, **keywords):
    """For `Model`."""
    return {name: tensors(module.case, device, seed, **keywords) for name, module in MODULES.items()}


def modules():
    """One of each class."""
    torch.manual_seed(0)
    return nn.ModuleDict({name: module.make() for name, module in MODULES.items()})


class Model(nn.Module):
    """Every module, behind a layer that learns."""

    def __init__(self):
        super().__init__()
        widths = {name: given["maps"].shape[1] for name, given in all_tensors("cpu").items()}
        self.heads = modules()
        self.stems = nn.ModuleDict({name: nn.Conv2d(width, width, 1) for name, width in widths.items()})

    def forward(self, given):
        total = 0
        for name, head in self.heads.items():
            own = {**given[name], "maps": self.stems[name](given[name]["maps"])}
            total = total + head(*MODULES[name].arguments(**own)).square().sum() / 100
        return total


@pytest.mark.parametrize("name", [name for name in MODULES if name.endswith(("Pool", "Align"))])
def test_a_pooling_module_is_its_function(device, name):
    module, case = modules()[name], MODULES[name].case
    assert torch.equal(module(*inputs(name, device)), case(tensors(case, device))[0])
    assert not module.state_dict() and "0.5" in repr(module)


def test_a_module_passes_its_layout_on(device):
    maps, rois = inputs("RoIPool", device)
    assert torch.equal(
        regionops.torch.RoIPool(3, layout="NHWC")(maps, rois), regionops.roi_pool(maps, rois, 3, layout="NHWC")
    )


@pytest.mark.parametrize("name", regionops.torch.__all__)
def test_copies_and_pickles(device, name):
    module, arguments = modules()[name].to(device), inputs(name, device)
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
    found = module(*inputs(name, "meta"))
    assert found.is_meta and found.shape == modules()[name](*inputs(name, "cpu")).shape


def test_modules_compile(device):
    model, given = Model().to(device), all_tensors(device)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(given), model(given))


@on_linux
@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(fresh_process, device, tmp_path):
    script = f"""
        import datetime, torch, torch.distributed
        from {__name__} import Model, all_tensors

        def batch(rank, step):
            # In the second step one process has no boxes, and must still take part.
            return all_tensors("{device}", 2 * step + rank, count=[[5, 3], [4, 0]][step][rank], dtype=torch.float64)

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
