"""Write the files in this folder. Run it with release 0.1.0 on the path, as README.md describes.

The tests import this file for `make_modules` and the `run_*` functions. Each model takes one dictionary of inputs and
returns one of outputs. Heights differ from widths and options from their defaults, so that a swap changes the numbers.
"""

import copy
import io
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import regionops
import regionops.torch
from regionops.compat import mxnet
from regionops.compat import torchvision as stand_ins

FOLDER = Path(__file__).parent
SIZE = 2, 3


def make_inputs():
    """Two images of 12×14 pixels, with feature maps at strides 2 and 4. All maps are channels-first."""
    random = np.random.default_rng(0)
    shapes = {
        "maps": (2, 6, 6, 7),
        "coarse_maps": (2, 6, 3, 4),
        "part_offset": (3, 2, 2, 3),
        "offset": (2, 12, 3, 6),
        "mask": (2, 6, 3, 6),
        "logits": (2, 2, 3, 4),
        "deltas": (2, 8, 3, 4),
    }
    floats = {name: random.normal(size=shape) for name, shape in shapes.items()}
    floats["deltas"] *= 0.2
    floats["rois"] = [[0, 1.3, 0.6, 6.2, 5.1], [0, 4.4, 2.7, 15.2, 12.9], [1, -0.8, 1.9, 10.6, 9.3]]
    corners = random.uniform(0, 4, (2, 10, 2))
    floats["boxes"] = np.concatenate([corners, corners + random.uniform(3, 6, corners.shape)], 2)
    floats["scores"] = random.uniform(size=(2, 10))
    floats["anchors"] = regionops.anchor_grid((3, 4), 4, 6, (0.5, 2))
    floats["image_info"] = [[12, 14, 1], [11, 13, 1]]
    integers = {"classes": random.integers(0, 2, (2, 10)), "counts": np.array([10, 7], np.int64)}
    return {name: np.asarray(values, np.float32) for name, values in floats.items()} | integers


def make_modules():
    """Every module of `regionops.torch` and `regionops.compat.torchvision`, in containers that PyTorch can pickle."""
    ours, geometry = regionops.torch, {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0)}
    own_modules = [
        ours.RoIAlign(SIZE, 0.5, 3, True, box_grad=True),
        ours.MultiScaleRoIAlign(SIZE, (0.5, 0.25), 3, True, canonical_scale=8, canonical_level=2),
        ours.RoIPool(SIZE, 0.5),
        ours.PrRoIPool(SIZE, 0.5),
        ours.PSRoIPool(SIZE, 0.5),
        ours.PSRoIAlign(SIZE, 0.5, 3),
        ours.DeformPSRoIPool((4, 3), 0.5, group_size=(2, 1), part_size=SIZE, sample_per_part=3, trans_std=0.2),
        ours.DeformConv2d(6, 4, **geometry, groups=2),
        ours.SelfDeformConv2d(6, 2, **geometry, dilation=(1, 2), padding_mode="reflect"),
    ]
    stand_in_modules = [
        stand_ins.RoIAlign(SIZE, 0.5, 3, True),
        stand_ins.MultiScaleRoIAlign(["maps", "coarse_maps"], SIZE, 3, canonical_scale=8, canonical_level=2),
        stand_ins.RoIPool(SIZE, 0.5),
        stand_ins.PSRoIPool(SIZE, 0.5),
        stand_ins.PSRoIAlign(SIZE, 0.5, 3),
        stand_ins.DeformConv2d(6, 4, **geometry, groups=2),
    ]
    groups = {"own": own_modules, "stand_ins": stand_in_modules}
    return nn.ModuleDict(
        {name: nn.ModuleDict({type(module).__name__: module for module in group}) for name, group in groups.items()}
    )


def run_modules(modules, x):
    outputs = run_own_modules(modules["own"], x)
    return outputs | {f"torchvision.{name}": value for name, value in StandIns(modules["stand_ins"])(x).items()}


def run_own_modules(modules, x):
    special_arguments = {
        "MultiScaleRoIAlign": ([x["maps"], x["coarse_maps"]], x["rois"]),
        "DeformPSRoIPool": (x["maps"], x["rois"], x["part_offset"]),
        "DeformConv2d": (x["maps"], x["offset"], x["mask"]),
        "SelfDeformConv2d": (x["maps"],),
    }
    return {name: module(*special_arguments.get(name, (x["maps"], x["rois"]))) for name, module in modules.items()}


class StandIns(nn.Module):
    """The stand-ins for torchvision, which are the only modules that TorchScript can compile."""

    def __init__(self, modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        maps, rois, boxes, scores = x["maps"], x["rois"], x["boxes"][0], x["scores"][0]
        boxes_by_image = [rois[:2, 1:], rois[2:, 1:]]
        return {
            "RoIAlign": self.RoIAlign(maps, rois),
            "MultiScaleRoIAlign": self.MultiScaleRoIAlign(x, boxes_by_image, [(12, 14), (12, 14)]),
            "RoIPool": self.RoIPool(maps, boxes_by_image),
            "PSRoIPool": self.PSRoIPool(maps, rois),
            "PSRoIAlign": self.PSRoIAlign(maps, rois),
            "DeformConv2d": self.DeformConv2d(maps, x["offset"], x["mask"]),
            "nms": stand_ins.nms(boxes, scores, 0.3),
            "batched_nms": stand_ins.batched_nms(boxes, scores, x["classes"][0], 0.3),
        }


class EveryOperator(nn.Module):
    """The modules of `regionops.torch`, and a call of each forward operator that has no module."""

    def __init__(self, modules):
        super().__init__()
        self.layers = modules

    def forward(self, x):
        maps, rois, boxes, scores = x["maps"], x["rois"], x["boxes"], x["scores"]
        logits, deltas, image_info = x["logits"], x["deltas"], x["image_info"]
        limits = {"score_threshold": 0.1, "pixel_offset": 1}
        top_n = {"pre_nms_top_n": 20, "post_nms_top_n": 6}
        results = {
            "roi_pool": regionops.roi_pool(maps, rois, SIZE, 0.5, return_indices=True),
            "nms": [regionops.nms(boxes[0], scores[0], 0.4, max_output=8, **limits)],
            "batched_nms": [regionops.batched_nms(boxes[0], scores[0], x["classes"][0], 0.4, **limits)],
            "padded_nms": regionops.padded_nms(boxes, scores, 0.4, 8, idxs=x["classes"], counts=x["counts"], **limits),
            "soft_nms": regionops.soft_nms(boxes[0], scores[0], method="gaussian", sigma=0.4, **limits),
            "proposal": regionops.proposal(
                logits, deltas, x["anchors"], image_info[:, :2], iou_threshold=0.4, min_size=3, **top_n, **limits
            ),
            "MultiProposal": mxnet.MultiProposal(
                torch.cat([-logits, logits], 1), deltas, image_info, 20, 6, 0.4, 3, (2,), (0.5, 2), 4, True
            ),
            "PSROIPooling": [mxnet.PSROIPooling(maps[:, :4], rois, 0.5, output_dim=1, pooled_size=3, group_size=2)],
        }
        outputs = {f"{name}.{index}": value for name, values in results.items() for index, value in enumerate(values)}
        return run_own_modules(self.layers, x) | outputs


def keras_inputs(x):
    """The inputs that the Keras model takes, channels-last, with a padded batch of three boxes for each image."""
    maps = "maps", "coarse_maps", "offset", "mask", "logits", "deltas"
    inputs = {name: x[name].transpose(0, 2, 3, 1) for name in maps}
    part_offset = x["part_offset"].transpose(0, 2, 3, 1)
    return inputs | {"boxes": x["boxes"][:, :3], "part_offset": np.stack([part_offset, -part_offset])}


def make_keras_model(x):
    """Every layer of `regionops.keras`, and the Keras layer of PreciseRoIPooling."""
    import keras

    import regionops.keras as ours
    from regionops.compat.prroi_pool import PreciseRoIPooling

    inputs = {name: keras.Input(values.shape[1:], name=name) for name, values in keras_inputs(x).items()}
    maps, boxes = inputs["maps"], inputs["boxes"]
    rois = keras.ops.pad(keras.ops.reshape(boxes, (-1, 4)), [(0, 0), (1, 0)])
    pyramid = ours.MultiScaleRoIAlign(SIZE, (0.5, 0.25), 3, True, canonical_scale=4.5, canonical_level=2)
    deformable = ours.DeformPSRoIPool((4, 3), 0.5, group_size=(2, 1), part_size=SIZE, sample_per_part=3, trans_std=0.2)
    proposal = ours.Proposal(4, 6, (0.5, 2), pre_nms_top_n=20, post_nms_top_n=6, iou_threshold=0.4, min_size=3)
    convolution = ours.DeformConv2D(4, (3, 2), groups=2, strides=(2, 1), padding="same", activation="tanh")
    outputs = {
        "RoIAlign": ours.RoIAlign(SIZE, 0.5, 3, True, box_grad=True)(maps, boxes),
        "MultiScaleRoIAlign": pyramid([maps, inputs["coarse_maps"]], boxes),
        "RoIPool": ours.RoIPool(SIZE, 0.5)(maps, boxes),
        "PrRoIPool": ours.PrRoIPool(SIZE, 0.5)(maps, boxes),
        "PSRoIPool": ours.PSRoIPool(SIZE, 0.5)(maps, boxes),
        "PSRoIAlign": ours.PSRoIAlign(SIZE, 0.5, 3)(maps, boxes),
        "DeformPSRoIPool": deformable(maps, boxes, inputs["part_offset"]),
        "DeformConv2D": convolution(maps[:, :, :6], inputs["offset"], inputs["mask"]),
        "SelfDeformConv2D": ours.SelfDeformConv2D(2, (3, 2), dilation_rate=(1, 2))(maps),
        "PreciseRoIPooling": PreciseRoIPooling(*SIZE, 0.5, "channels_last")([maps, rois]),
    }
    outputs |= {f"Proposal.{index}": value for index, value in enumerate(proposal(inputs["logits"], inputs["deltas"]))}
    assert {name.partition(".")[0] for name in outputs} >= set(ours.__all__)

    model, random = keras.Model(inputs, outputs), np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.2, weight.shape) for weight in model.weights])
    return model


def run_keras_model(model, x):
    import keras

    outputs = model({name: keras.ops.convert_to_tensor(values) for name, values in keras_inputs(x).items()})
    return {name: keras.ops.convert_to_numpy(value) for name, value in outputs.items()}


def write_torch_files(x, schemas):
    """Save the PyTorch models, and return the outputs of each."""
    torch.manual_seed(0)
    modules = make_modules().eval()
    assert set(modules["own"]) == set(regionops.torch.__all__)
    assert set(modules["stand_ins"]) == {name for name in stand_ins.__all__ if name[0].isupper()}
    for parameter in modules.parameters():
        nn.init.normal_(parameter, std=0.2)
    every_operator = EveryOperator(modules["own"])

    scripted = torch.jit.script(StandIns(modules["stand_ins"]))
    scripted.save(FOLDER / "scripted.pt")
    # Tracing leaves proxies in the stand-in for `MultiScaleRoIAlign`, so it gets a copy.
    torch.save(torch.fx.symbolic_trace(StandIns(copy.deepcopy(modules["stand_ins"]))), FOLDER / "fx.pt")
    traced = torch.jit.trace(every_operator, (x,), strict=False)
    traced.save(FOLDER / "traced.pt")

    program = torch.export.export(every_operator, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / "exported.pt2")
    forward_operators = {re.match(r"regionops::(\w+)", each)[1] for each in schemas if "_gradient" not in each}
    assert set(re.findall(r"ops\.regionops\.(\w+)", program.graph_module.code)) == forward_operators
    assert set(re.findall(r"regionops::(\w+)", str(traced.inlined_graph))) == forward_operators

    outputs = {"modules": run_modules(modules, x), "stand_ins": scripted(x), "operators": every_operator(x)}
    torch.testing.assert_close(traced(x), outputs["operators"], rtol=0, atol=0)
    torch.testing.assert_close(program.module()(x), outputs["operators"], rtol=0, atol=0)

    # Pickled after its first call, the stand-in for `MultiScaleRoIAlign` holds a `LevelMapper`.
    torch.save(modules, FOLDER / "pickled.pt")
    torch.save(modules.state_dict(), FOLDER / "state_dict.pt")
    return {model: {name: value.detach().numpy() for name, value in each.items()} for model, each in outputs.items()}


def repack(path):
    """Compress an archive, and drop TorchScript's debug records, which hold the paths of source files."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def check_no_local_path(name, content):
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                check_no_local_path(f"{name}/{member}", archive.read(member))
    for folder in FOLDER.resolve(), Path(regionops.__file__).parent, Path(sys.prefix), Path.home():
        assert bytes(folder) not in content, f"{name} contains {folder}"


def main():
    schemas = sorted(str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("regionops::"))
    (FOLDER / "schemas.txt").write_text("\n".join(schemas) + "\n")

    x = make_inputs()
    recorded = {"inputs": x} | write_torch_files({name: torch.tensor(values) for name, values in x.items()}, schemas)
    model = make_keras_model(x)
    model.save(FOLDER / "layers.keras")
    recorded["keras"] = run_keras_model(model, x)
    arrays = {f"{group}/{name}": values for group, each in recorded.items() for name, values in each.items()}
    np.savez_compressed(FOLDER / "recorded.npz", **arrays)

    for name in "scripted.pt", "traced.pt", "exported.pt2", "layers.keras":
        repack(FOLDER / name)
    for path in FOLDER.glob("*.*"):
        check_no_local_path(path.name, path.read_bytes())


if __name__ == "__main__":
    main()
