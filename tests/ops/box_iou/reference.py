"""Box overlap by obvious means: torchvision's formulas in float64, and polygon clipping in 60 digits."""

import math

import mpmath
import numpy as np
import torch

exact = mpmath.MPContext()
exact.dps = 60


def upright(first, second, mode="iou", pixel_offset=0):
    """Of float64 tensors whose rows broadcast, so that autograd gives the gradient."""
    starts, ends = (first[..., :2], second[..., :2]), (first[..., 2:] + pixel_offset, second[..., 2:] + pixel_offset)
    sides = [end - start for start, end in zip(starts, ends, strict=True)]
    intersection = (torch.minimum(*ends) - torch.maximum(*starts)).relu().prod(-1)
    union = sides[0].prod(-1) + sides[1].prod(-1) - intersection
    iou, hull = intersection / union, (torch.maximum(*ends) - torch.minimum(*starts)).clamp(min=0)
    if mode in ("iou", "iof"):
        return iou if mode == "iou" else intersection / sides[0].prod(-1)
    if mode == "giou":
        return iou - 1 + union / hull.prod(-1)
    diou = iou - ((starts[0] + ends[0] - starts[1] - ends[1]) / 2).square().sum(-1) / (hull.square().sum(-1) + 1e-7)
    if mode == "diou":
        return diou
    aspects = [torch.atan(each[..., 0] / each[..., 1]) for each in sides]
    v = 4 / math.pi**2 * (aspects[0] - aspects[1]) ** 2
    return diou - (v / (1 - iou + v + 1e-7)).detach() * v


def box_iou(boxes1, boxes2, grad_output=None, aligned=False, **options):
    """The result, and with a `grad_output` both gradients. Pairs that have no finite result pass none."""
    boxes = [torch.tensor(np.asarray(each, np.float64), requires_grad=True) for each in (boxes1, boxes2)]
    pairs = torch.broadcast_tensors(*(boxes if aligned else (boxes[0].unsqueeze(-2), boxes[1].unsqueeze(-3))))
    is_finite = pairs[0].isfinite().all(-1) & pairs[1].isfinite().all(-1)
    output = torch.where(is_finite, upright(*pairs, **options), math.nan).detach()
    if grad_output is None:
        return [output.numpy()]
    valid = output.isfinite()
    results = upright(pairs[0][valid], pairs[1][valid], **options)
    gradients = torch.autograd.grad(results, boxes, torch.tensor(grad_output).double()[valid])
    return [output.numpy(), *(each.numpy() for each in gradients)]


def _corners(box, degrees, clockwise):
    x, y, width, height, angle = box
    angle = angle * (exact.pi / 180 if degrees else 1) * (1 if clockwise else -1)
    cos, sin = exact.cos(angle), exact.sin(angle)
    points = [(u * width / 2, v * height / 2) for u, v in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in points]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _common_area(polygon, window):
    """Sutherland and Hodgman's clipping, and then the shoelace formula."""
    for (ax, ay), (bx, by) in _edges(window):
        sided = [(x, y, (bx - ax) * (y - ay) - (by - ay) * (x - ax)) for x, y in polygon]
        polygon = []
        for (x, y, side), (next_x, next_y, next_side) in _edges(sided):
            if side >= 0:
                polygon.append((x, y))
            if side * next_side < 0:
                part = side / (side - next_side)
                polygon.append((x + part * (next_x - x), y + part * (next_y - y)))
    return sum(x * next_y - next_x * y for (x, y), (next_x, next_y) in _edges(polygon)) / 2


def _exact_overlap(first, second, mode="iou", degrees=False, clockwise=True):
    if not all(map(exact.isfinite, (*first, *second))):
        return math.nan
    areas = [box[2] * box[3] if box[2] > 0 else 0 for box in (first, second)]
    reach = sum(math.hypot(box[2], box[3]) for box in (first, second))
    if min(areas) < 1e-14 or math.dist(first[:2], second[:2]) > reach:
        return 0
    area = _common_area(_corners(first, degrees, clockwise), _corners(second, degrees, clockwise))
    return area / (areas[0] if mode == "iof" else sum(areas) - area)


def rotated(first, second, **options):
    return float(_exact_overlap(*([exact.mpf(float(value)) for value in box] for box in (first, second)), **options))


def rotated_gradient(first, second, **options):
    """By the ten numbers of a pair. At a kink, central differences give the mean of both sides."""
    values, step = [exact.mpf(float(value)) for value in (*first, *second)], exact.mpf("1e-25")

    def moved(place, by):
        boxes = [value + by * (index == place) for index, value in enumerate(values)]
        return _exact_overlap(boxes[:5], boxes[5:], **options)

    return np.array([float((moved(place, step) - moved(place, -step)) / (2 * step)) for place in range(10)])


def box_iou_rotated(boxes1, boxes2, grad_output=None, aligned=False, **options):
    """As `box_iou`, for arguments with the same leading axes."""
    output = np.zeros(boxes1.shape[:-1] if aligned else (*boxes1.shape[:-1], boxes2.shape[-2]))
    gradients = np.zeros(boxes1.shape), np.zeros(boxes2.shape)
    for pair in np.ndindex(output.shape):
        one, other = (pair, pair) if aligned else (pair[:-1], (*pair[:-2], pair[-1]))
        output[pair] = rotated(boxes1[one], boxes2[other], **options)
        if grad_output is not None and output[pair] >= 0 and min(*boxes1[one][2:4], *boxes2[other][2:4]) > 0:
            terms = float(grad_output[pair]) * rotated_gradient(boxes1[one], boxes2[other], **options)
            gradients[0][one] += terms[:5]
            gradients[1][other] += terms[5:]
    return [output] if grad_output is None else [output, *gradients]
