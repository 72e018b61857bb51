"""Write the files in this folder, with release 0.2.0. The tests import this file for its models."""

import runpy
from pathlib import Path

import numpy as np
import torch
from torch import nn

import regionops
import regionops.torch

FOLDER = Path(__file__).parent
SIZE, LEVELS = (2, 3), [(3, 4), (2, 1)]
ANGLE = {"degrees": True, "clockwise": False}


def make_inputs():
    random = np.random.default_rng(0)
    rotated = random.uniform([4, 4, 3, 3, -90], [8, 8, 7, 7, 90], (2, 10, 5))
    floats = {
        "maps": random.normal(size=(2, 6, 7, 3)),
        "rotated": rotated,
        "boxes": np.concatenate([rotated[..., :2], rotated[..., :2] + rotated[..., 2:4]], 2),
        "scores": random.uniform(size=(2, 10)),
        "query": random.normal(size=(2, 5, 8)),
        "references": random.uniform(size=(2, 5, 2, 2)),
        "pyramid": random.normal(size=(2, 14, 8)),
    }
    return {name: values.astype(np.float32) for name, values in floats.items()}


def make_modules():
    modules = (
        regionops.torch.RoIAlignRotated(SIZE, 0.5, 3, False, layout="NHWC", **ANGLE),
        regionops.torch.MSDeformAttn(8, n_levels=2, n_heads=4, n_points=3),
    )
    return nn.ModuleDict({type(module).__name__: module for module in modules})


class Additions(nn.Module):
    """The new modules, and a call of each new forward operator that has no module."""

    def __init__(self, modules):
        super().__init__()
        self.layers = modules

    def forward(self, x):
        rotated, scores, classes = x["rotated"], x["scores"], (x["scores"] * 10).long() % 2
        limits = {"score_threshold": 0.1, **ANGLE}
        return {
            "RoIAlignRotated": self.layers["RoIAlignRotated"](x["maps"], [rotated[0, :2], rotated[1, :1]]),
            "MSDeformAttn": self.layers["MSDeformAttn"](x["query"], x["references"], x["pyramid"], LEVELS),
            "box_iou": regionops.box_iou(*x["boxes"], mode="giou", aligned=True, pixel_offset=1),
            "box_iou_rotated": regionops.box_iou_rotated(*rotated, mode="iof", **ANGLE),
            "nms_rotated": regionops.nms_rotated(rotated[0], scores[0], 0.4, max_output=8, **limits),
            "batched_nms_rotated": regionops.batched_nms_rotated(rotated[0], scores[0], classes[0], 0.4, **limits),
            "padded_nms_rotated": regionops.padded_nms_rotated(rotated, scores, 0.4, 8, idxs=classes, **limits).indices,
        }


def make_keras_model(x):
    import keras

    import regionops.keras as ours

    inputs = {name: keras.Input(values.shape[1:], name=name) for name, values in x.items()}
    upright = ours.NonMaxSuppression(0.4, 8, score_threshold=0.1, pixel_offset=1)
    rotated = ours.NonMaxSuppressionRotated(0.4, 8, score_threshold=0.1, **ANGLE)
    attention = ours.MSDeformAttn(num_levels=2, num_heads=4, num_points=3)
    outputs = {
        "RoIAlignRotated": ours.RoIAlignRotated(SIZE, 0.5, 3, False, **ANGLE)(inputs["maps"], inputs["rotated"]),
        "MSDeformAttn": attention(inputs["query"], inputs["references"], inputs["pyramid"], spatial_shapes=LEVELS),
        "NonMaxSuppression": upright(inputs["boxes"], inputs["scores"]).boxes,
        "NonMaxSuppressionRotated": rotated(inputs["rotated"], inputs["scores"]).boxes,
    }
    model, random = keras.Model(inputs, outputs), np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.2, weight.shape) for weight in model.weights])
    return model


def run_keras_model(model, x):
    import keras

    outputs = model({name: keras.ops.convert_to_tensor(values) for name, values in x.items()})
    return {name: keras.ops.convert_to_numpy(value) for name, value in outputs.items()}


def write_torch_files(x):
    """Save the PyTorch model in each format, and return its outputs."""
    torch.manual_seed(0)
    model = Additions(make_modules()).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / "exported.pt2")
    torch.save(model.layers, FOLDER / "pickled.pt")
    torch.save(model.layers.state_dict(), FOLDER / "state_dict.pt")
    return {name: value.detach().numpy() for name, value in model(x).items()}


def main():
    x = make_inputs()
    recorded = {"inputs": x, "operators": write_torch_files({name: torch.tensor(values) for name, values in x.items()})}
    model = make_keras_model(x)
    model.save(FOLDER / "layers.keras")
    recorded["keras"] = run_keras_model(model, x)
    arrays = {f"{group}/{name}": values for group, each in recorded.items() for name, values in each.items()}
    np.savez_compressed(FOLDER / "recorded.npz", **arrays)

    helpers = runpy.run_path(str(FOLDER.parent / "write.py"))
    for name in "exported.pt2", "layers.keras":
        helpers["repack"](FOLDER / name)
    for path in FOLDER.glob("*.*"):
        helpers["check_no_local_path"](path.name, path.read_bytes())


if __name__ == "__main__":
    main()
