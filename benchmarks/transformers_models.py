"""transformers' Deformable DETR and Mask2Former from end to end, patched against unpatched."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import report
from benchmarks.detectors import _default_convolutions, _precisions, _timed, _typical
from regionops.compat.transformers import patch, unpatch


class Effort(NamedTuple):
    images: int
    size: tuple[int, int]
    warm_up_steps: int
    timed_steps: int


EFFORTS = {"cuda": Effort(2, (800, 1216), 2, 4), "cpu": Effort(1, (416, 608), 1, 4)}
CLASSES, OBJECTS = 80, 7


def tables(device: str) -> Iterator[report.Table]:
    if importlib.util.find_spec("transformers") is None:
        print("transformers is not installed, so its models are left out.", file=sys.stderr)
        return
    effort = EFFORTS[device]
    batch = f"{effort.images} of {effort.size[0]}×{effort.size[1]}"
    precisions = _precisions(torch.bfloat16, device)

    rows = []
    with _default_convolutions():
        for name, build in {
            "Deformable DETR, ResNet-50": _deformable_detr,
            "Mask2Former, Swin-T": _mask2former,
        }.items():
            torch.manual_seed(0)
            with torch.device(device):
                model, labels = build(effort)
                images = torch.randn(effort.images, 3, *effort.size)
            _spread_samples(model.to(device))
            for training in False, True:
                for precision, dtype in precisions.items():
                    step = _training_step(model, images, labels) if training else _inference_step(model, images)
                    cells = _compare(name, step, dtype, effort, device)
                    rows.append([name, batch, "training" if training else "inference", precision, *cells])
                    print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Model", "Images", "Step", "Precision", "transformers (ms)", "Patched (ms)", "Speed-up"]
    header += ["Peak (MB)", "Patched peak (MB)"] if device == "cuda" else []
    yield report.Table("transformers", header, rows)


def _deformable_detr(effort: Effort) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and the labels of a batch."""
    import transformers

    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4])
    config = transformers.DeformableDetrConfig(backbone_config=backbone, num_labels=CLASSES)
    model = transformers.DeformableDetrForObjectDetection(config)
    for name, buffer in model.named_buffers():
        if name.endswith("layer.2.normalization.weight"):
            buffer.fill_(0.2)  # with stronger residuals, the activations of a random network overflow
    for name, parameter in model.named_parameters():
        if ".stages." in name:
            parameter.requires_grad_(".stages.0." not in name)  # as the paper trains it. transformers would freeze all
    labels = [
        {"class_labels": torch.randint(CLASSES, (OBJECTS,)), "boxes": torch.rand(OBJECTS, 4) * 0.4 + 0.2}
        for _ in range(effort.images)
    ]
    return model, {"labels": labels}


def _mask2former(effort: Effort) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    model = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig(num_labels=CLASSES))
    masks = [(torch.rand(OBJECTS, *effort.size) < 0.1).float() for _ in range(effort.images)]
    return model, {"mask_labels": masks, "class_labels": [torch.randint(CLASSES, (OBJECTS,)) for _ in masks]}


def _spread_samples(model: nn.Module) -> None:
    """At first all queries have the same offsets and weights. After training they vary, offsets by a pixel or two."""
    for name, parameter in model.named_parameters():
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)


Step = Callable[[contextlib.AbstractContextManager[Any]], Tensor]
"""Runs the forward pass in the given context."""


def _inference_step(model: nn.Module, images: Tensor) -> Step:
    def step(autocast: contextlib.AbstractContextManager[Any]) -> Tensor:
        with torch.no_grad(), autocast:
            return model(pixel_values=images)[0]

    model.eval()
    return step


def _training_step(model: nn.Module, images: Tensor, labels: dict[str, Any]) -> Step:
    # At a rate of zero the optimiser does all its work, and both sides keep meeting the same model.
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.0)

    def step(autocast: contextlib.AbstractContextManager[Any]) -> Tensor:
        with autocast:
            loss = model(pixel_values=images, **labels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    model.train()
    return step


def _compare(name: str, step: Step, dtype: torch.dtype | None, effort: Effort, device: str) -> list[str]:
    times: dict[bool, list[float]] = {False: [], True: []}
    peaks = {}
    for number in range(effort.warm_up_steps + effort.timed_steps):
        for is_patched in (False, True) if number % 2 else (True, False):
            (patch if is_patched else unpatch)()
            torch.manual_seed(number)
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            result, seconds = _timed(device, step, torch.autocast(device, dtype, enabled=dtype is not None))
            if not result.isfinite().all():
                raise AssertionError(f"{name} gave {result}, {'' if is_patched else 'un'}patched")
            times[is_patched].append(seconds)
            if device == "cuda":
                peaks[is_patched] = f"{torch.cuda.max_memory_allocated() / 1e6:.0f}"
    unpatch()
    theirs, ours = (_typical(times[is_patched][effort.warm_up_steps :]) for is_patched in (False, True))
    return [
        report.figure(theirs, 1e3),
        report.figure(ours, 1e3),
        f"{theirs / ours:.2f}",
        *(peaks[each] for each in sorted(peaks)),
    ]
