"""torchvision's detectors from end to end, patched against unpatched, and the time inside the replaced operators."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchmarks import report
from regionops.compat.torchvision import _proposals, patch, unpatch


class Effort(NamedTuple):
    images: int
    size: tuple[int, int]
    warm_up_steps: int
    timed_steps: int
    clocked_steps: int
    """Further steps, in which the operators are timed."""


class Batch(NamedTuple):
    images: list[Tensor]
    targets: list[dict[str, Tensor]]


EFFORTS = {"cuda": Effort(2, (800, 1216), 2, 12, 6), "cpu": Effort(1, (400, 608), 1, 4, 2)}
MODELS = {"Faster R-CNN": detection.FasterRCNN, "Mask R-CNN": detection.MaskRCNN, "RetinaNet": detection.RetinaNet}
CLASSES = 91

# The mean and deviation of each channel of these layers' outputs. With them hundreds or thousands of an image's
# boxes pass the score threshold, and the coarser levels get a share of the proposals.
OUTPUTS = {
    **{f"backbone.fpn.layer_blocks.{level}.0": (0.0, 1.35**level) for level in range(4)},
    "rpn.head.cls_logits": (-4.0, 1.5),
    "rpn.head.bbox_pred": (0.0, 0.15),
    "roi_heads.box_predictor.cls_score": (0.0, 0.65),
    "roi_heads.box_predictor.bbox_pred": (0.0, 0.5),
    "head.classification_head.cls_logits": (-7.0, 0.9),
    "head.regression_head.bbox_reg": (0.0, 0.15),
}


def tables(device: str) -> Iterator[report.Table]:
    effort = EFFORTS[device]
    batch = f"{effort.images} of {effort.size[0]}×{effort.size[1]}"
    precisions = _precisions(torch.float16 if device == "cuda" else torch.bfloat16, device)

    rows = []
    with _default_convolutions():
        for name, kind in MODELS.items():
            model, batches = _prepare(kind, effort, device)
            for training in False, True:
                for precision, dtype in precisions.items():
                    labels = [name, batch, "training" if training else "inference", precision]
                    step = (_training_step if training else _inference_step)(model, device, dtype)
                    rows.append([*labels, *_compare(model, step, batches, effort, device)])
                    print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Model", "Images", "Step", "Precision", "torchvision (ms)", "Patched (ms)", "Speed-up"]
    header += ["In the operators (ms)", "In the patched operators (ms)", "Speed-up of the operators"]
    yield report.Table("detectors", header, rows)


def _precisions(half: torch.dtype, device: str) -> dict[str, torch.dtype | None]:
    """Each precision to time, with its autocast type."""
    name = str(half).removeprefix("torch.")
    if device == "cpu" and (slowdown := _convolution_time(half) / _convolution_time(torch.float32)) > 2:
        print(f"Autocast is left out: {name} convolutions take {slowdown:.0f}× as long here.", file=sys.stderr)
        return {"float32": None}
    return {"float32": None, f"autocast, {name}": half}


@contextlib.contextmanager
def _default_convolutions() -> Iterator[None]:
    """The other sections switch TF32 off. Models are run with it."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _convolution_time(dtype: torch.dtype) -> float:
    maps, weight = torch.randn(1, 256, 24, 24, dtype=dtype), torch.randn(256, 256, 3, 3, dtype=dtype)
    return min(_timed("cpu", torch.conv2d, maps, weight)[1] for _ in range(4))


def _prepare(kind: type[nn.Module], effort: Effort, device: str) -> tuple[nn.Module, list[Batch]]:
    torch.manual_seed(0)
    top = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)} if kind is detection.RetinaNet else {}
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, **top)
    model = kind(backbone, CLASSES, min_size=effort.size[0], max_size=effort.size[1]).to(device).eval()
    views = _views(effort.size, device)
    with torch.no_grad():
        _calibrate(model, [next(views)])
        batches = []
        for _ in range(effort.warm_up_steps + effort.timed_steps + effort.clocked_steps):
            images = [next(views) for _ in range(effort.images)]
            batches.append(Batch(images, [_target(found, effort.size) for found in model(images)]))
    return model, batches


def _views(size: tuple[int, int], device: str) -> Iterator[Tensor]:
    """Ever new crops of four photographs, two by two. The numbers of boxes vary, but no image comes out empty."""
    from skimage import data

    def tile(photograph: Tensor) -> Tensor:
        top, bottom, left, right = torch.randint(1, 80, (4,)).tolist()
        crop = photograph[None, :, top:-bottom, left:-right]
        return nn.functional.interpolate(crop, (size[0] // 2, size[1] // 2), mode="bilinear")[0]

    pixels = data.astronaut(), data.coffee(), data.chelsea(), data.stereo_motorcycle()[0]
    photographs = [torch.tensor(each, device=device).permute(2, 0, 1) / 255 for each in pixels]
    while True:
        tiles = [*map(tile, photographs)]
        yield torch.cat([torch.cat(tiles[:2], 2), torch.cat(tiles[2:], 2)], 1)


def _calibrate(model: nn.Module, images: list[Tensor]) -> None:
    """Scales random layers on their first input. As they are, their activations overflow and their scores all tie."""

    def normalise(layer: Any, inputs: tuple[Tensor]) -> None:
        layer.running_var, layer.running_mean = torch.var_mean(inputs[0], (0, 2, 3))

    def rescale(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
        hooks.pop(name).remove()  # a head is called again for each further level
        mean, deviation = OUTPUTS[name]
        found_deviation, found_mean = torch.std_mean(layer.forward(*inputs).transpose(0, 1).flatten(1), 1)
        factor = deviation / found_deviation
        layer.weight.transpose(0, -1).mul_(factor)
        layer.bias.sub_(found_mean).mul_(factor).add_(mean)

    hooks = {}
    for name, layer in model.named_modules():
        if isinstance(layer, ops.FrozenBatchNorm2d):
            if name.endswith("bn3"):
                layer.weight.fill_(0.2)  # with stronger residuals, a random network makes noise of any new image
            hooks[name] = layer.register_forward_pre_hook(normalise)
        elif name in OUTPUTS:
            hooks[name] = layer.register_forward_pre_hook(partial(rescale, name))
    model(images)
    for hook in hooks.values():
        hook.remove()


def _target(detections: dict[str, Tensor], size: tuple[int, int]) -> dict[str, Tensor]:
    """Some of the model's own detections, with elliptic masks. As after training, several proposals match each."""
    boxes, labels = detections["boxes"], detections["labels"]
    chosen = ops.remove_small_boxes(boxes, 8)[: torch.randint(3, 16, ()).item()]
    if not len(chosen):
        raise AssertionError("a detector with calibrated weights found nothing")
    x, y, width, height = ops.box_convert(boxes[chosen], "xyxy", "cxcywh").T[..., None, None]
    rows, columns = (torch.arange(side, device=boxes.device) for side in size)
    masks = ((columns - x) / width) ** 2 + ((rows[:, None] - y) / height) ** 2 < 0.25
    return {"boxes": boxes[chosen], "labels": labels[chosen], "masks": masks.to(torch.uint8)}


def _inference_step(model: nn.Module, device: str, dtype: torch.dtype | None) -> Callable[[Batch], Tensor]:
    def step(batch: Batch) -> Tensor:
        with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
            return model(batch.images)[0]["scores"]

    model.eval()
    return step


def _training_step(model: nn.Module, device: str, dtype: torch.dtype | None) -> Callable[[Batch], Tensor]:
    # At a rate of zero the optimiser does all its work, and both sides keep meeting the same model.
    optimiser = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.0, momentum=0.9)
    scaler = torch.amp.GradScaler(device, init_scale=16.0, enabled=dtype == torch.float16)

    def step(batch: Batch) -> Tensor:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = sum(model(*batch).values())
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        return loss.detach()

    model.train()
    return step


def _compare(
    model: nn.Module, step: Callable[[Batch], Tensor], batches: Sequence[Batch], effort: Effort, device: str
) -> list[str]:
    """Each side sees each batch once, so that neither has met its numbers of boxes before."""
    first_clocked = effort.warm_up_steps + effort.timed_steps
    times: dict[bool, list[float]] = {False: [], True: []}
    for number, batch in enumerate(batches):
        for is_patched in (False, True) if number % 2 else (True, False):
            torch.manual_seed(number)
            with contextlib.ExitStack() as stack:
                if is_patched:
                    patch()
                    stack.callback(unpatch)
                spans = stack.enter_context(_clocks(model, is_patched, device)) if number >= first_clocked else None
                result, seconds = _timed(device, step, batch)
            if not (result.numel() and result.isfinite().all()):
                raise AssertionError(f"{type(model).__name__} gave {result}, {'' if is_patched else 'un'}patched")
            times[is_patched].append(seconds if spans is None else sum(spans))

    def cells(steps: slice) -> list[str]:
        theirs, ours = (_typical(times[is_patched][steps]) for is_patched in (False, True))
        return [report.figure(theirs, 1e3), report.figure(ours, 1e3), f"{theirs / ours:.2f}"] if ours else [""] * 3

    return [*cells(slice(effort.warm_up_steps, first_clocked)), *cells(slice(first_clocked, None))]


def _typical(times: list[float]) -> float:
    """Whoever goes first pays for what PyTorch prepares for a new shape, so each order has a median of its own."""
    return (statistics.median(times[::2]) + statistics.median(times[1::2])) / 2


@contextlib.contextmanager
def _clocks(model: nn.Module, is_patched: bool, device: str) -> Iterator[list[float]]:
    """Gives the times of the pyramid's pooling, with its backward pass, and of proposals, NMS and mask targets."""
    spans: list[float] = []

    def clocked(function: Callable[..., Any], *arguments: Any) -> Any:
        outer = len(spans)
        result, seconds = _timed(device, function, *arguments)
        spans[outer:] = [seconds]  # in place of the calls within this one
        if getattr(result, "requires_grad", False):
            # An extra backward pass, since the model's own cannot be timed in parts.
            backward = partial(torch.autograd.grad, retain_graph=True)
            spans.append(_timed(device, backward, result, arguments[0], torch.ones_like(result))[1])
        return result

    places = [(ops.poolers, "_multiscale_roi_align"), (ops.boxes, "batched_nms"), (detection.roi_heads, "roi_align")]
    if is_patched:
        places += [(_proposals, "propose")]
    elif hasattr(model, "rpn"):
        places += [(model.rpn.box_coder, "decode"), (model.rpn, "filter_proposals")]
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(mock.patch.object(owner, name, partial(clocked, getattr(owner, name))))
        yield spans


def _timed(device: str, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """From an idle device to an idle device."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    result = function(*arguments)
    wait()
    return result, time.perf_counter() - start
