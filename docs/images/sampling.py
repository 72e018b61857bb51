"""Draw the manual's pictures of how the operators sample. Each shading is the real gradient of one output."""

import itertools
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

import regionops

ROWS, COLUMNS = 8, 10
BOX = 1.3, 1.2, 8.1, 6.4
INK, MARK = "#1c2430", "#e8590c"

Corners = tuple[float, float, float, float]


def main() -> None:
    for draw in pooling, position_sensitive, convolution, attention:
        figure = Figure((10.5, 3.5), layout="constrained")
        draw(*figure.subplots(1, 3))
        figure.savefig(Path(__file__).with_name(f"sampling-{draw.__name__.replace('_', '-')}.png"), dpi=90)


def pooling(first: Axes, second: Axes, third: Axes) -> None:
    boxes = torch.tensor([[0, *BOX]])
    _shade(first, "roi_pool\nthe largest of whole cells", lambda maps: regionops.roi_pool(maps, boxes, 2))
    first.add_patch(Rectangle((0.5, 0.5), 4, 3, fill=False, color=MARK, linewidth=2))
    _shade(second, "roi_align\nthe mean of bilinear samples", lambda maps: regionops.roi_align(maps, boxes, 2, 1, 2))
    _samples(second, _first_bin(BOX), (0.25, 0.75))
    _shade(third, "prroi_pool\nthe integral over the bin", lambda maps: regionops.prroi_pool(maps, boxes, 2))
    _outline(third, _first_bin(BOX))
    for axes in first, second, third:
        _bins(axes, BOX)


def position_sensitive(first: Axes, second: Axes, third: Axes) -> None:
    boxes, offset = torch.tensor([[0, *BOX]]), torch.zeros(1, 2, 2, 2)
    offset[0, :, 0, 0] = torch.tensor([2.4, 1.9])
    title = "ps_roi_pool\nthe mean of whole cells"
    _shade(first, title, lambda maps: regionops.ps_roi_pool(maps.expand(1, 4, -1, -1), boxes, 2))
    first.add_patch(Rectangle((0.5, 0.5), 4, 3, fill=False, color=MARK, linewidth=2))
    _bins(first, BOX)

    title, aligned = (
        "ps_roi_align\nthe mean of bilinear samples",
        (BOX[0] - 0.5, BOX[1] - 0.5, BOX[2] - 0.5, BOX[3] - 0.5),
    )
    _shade(second, title, lambda maps: regionops.ps_roi_align(maps.expand(1, 4, -1, -1), boxes, 2, 1, 2))
    _bins(second, aligned)
    _samples(second, _first_bin(aligned), (0.25, 0.75))

    title, rounded = "deform_ps_roi_pool\nsamples of a shifted bin", (0.5, 0.5, 8.5, 6.5)
    _shade(third, title, lambda maps: regionops.deform_ps_roi_pool(maps, boxes, offset, 2, sample_per_part=3))
    right, down = (0.1 * offset[0, :, 0, 0] * torch.tensor([8, 6])).tolist()
    shifted = 0.5 + right, 0.5 + down, 4.5 + right, 3.5 + down
    _bins(third, rounded)
    _arrow(third, (0.5, 0.5), shifted[:2])
    _samples(third, shifted, (0, 1 / 3, 2 / 3))


def convolution(*panels: Axes) -> None:
    generator = torch.Generator().manual_seed(3)
    taps = torch.tensor(list(itertools.product((2.0, 3.0, 4.0), (3.0, 4.0, 5.0))))
    shifts = 0.9 * (taps - taps.mean(0)) + 0.45 * torch.randn(9, 2, generator=generator)
    masks = torch.ones(9), torch.ones(9), torch.tensor([1, 0.2, 0.9, 0.1, 1, 0.4, 0.1, 0.8, 0.2])
    titles = "zero offsets\nan ordinary convolution", "offsets\neach tap moves", "offsets and mask\nand is weighed"
    for axes, title, moves, mask in zip(panels, titles, (0 * shifts, shifts, shifts), masks, strict=True):
        offset, scale = (each.view(1, -1, 1, 1).expand(1, -1, ROWS - 2, COLUMNS - 2) for each in (moves, mask))

        def convolve(maps: Tensor, offset: Tensor = offset, scale: Tensor = scale) -> Tensor:
            return regionops.deform_conv2d(maps, offset, torch.ones(1, 1, 3, 3), mask=scale)[..., 2:, 3:]

        _shade(axes, title, convolve)
        for start, end in zip(taps.flip(1).tolist(), (taps + moves).flip(1).tolist(), strict=True):
            _arrow(axes, start, end)
        axes.scatter(*(taps + moves).flip(1).T, s=45 * mask, color=MARK, zorder=4)


def attention(*panels: Axes) -> None:
    shapes, reference = [(16, 20), (8, 10), (4, 5)], torch.tensor([0.42, 0.5])
    sides = torch.tensor(shapes).flip(1)[:, None]
    offsets = torch.tensor(
        [
            [(2.3, -3.4), (4.6, 0.7), (1.4, 3.2), (-3.7, 1.8)],
            [(1.6, -1.9), (3.1, 1.2), (-0.8, 2.1), (-2.2, -1.4)],
            [(1.1, -0.9), (1.9, 0.7), (-0.3, 1.1), (-1.2, -0.7)],
        ]
    )
    locations = reference + offsets / sides
    weights = torch.tensor([[12, 6, 10, 4], [5, 14, 4, 9], [8, 12, 10, 6]]) / 100
    sizes = [rows * columns for rows, columns in shapes]
    value = torch.zeros(1, sum(sizes), 1, 1, requires_grad=True)
    output = regionops.ms_deform_attn(value, shapes, locations[None, None, None], weights[None, None, None])
    (shares,) = torch.autograd.grad(output, value)
    for level, (axes, own) in enumerate(zip(panels, shares.flatten().split(sizes), strict=True)):
        rows, columns = shapes[level]
        _pixels(axes, f"level {level}\n{rows}×{columns} pixels", own.view(rows, columns), shares.max())
        start, ends = (reference * sides[level, 0] - 0.5).tolist(), locations[level] * sides[level] - 0.5
        for end in ends.tolist():
            _arrow(axes, start, end)
        axes.plot(*start, "X", color=INK, markersize=8)
        axes.scatter(*ends.T, s=500 * weights[level], color=MARK, zorder=4)


def _shade(axes: Axes, title: str, operator: Callable[[Tensor], Tensor]) -> None:
    maps = torch.rand(1, 1, ROWS, COLUMNS, generator=torch.Generator().manual_seed(0)).requires_grad_()
    (weights,) = torch.autograd.grad(operator(maps)[0, 0, 0, 0], maps)
    _pixels(axes, title, weights[0, 0], weights.max())


def _pixels(axes: Axes, title: str, weights: Tensor, largest: Tensor) -> None:
    rows, columns = weights.shape
    axes.imshow(weights, cmap="Blues", vmin=0, vmax=1.7 * largest)
    axes.set_xticks(torch.arange(columns) + 0.5, minor=True)
    axes.set_yticks(torch.arange(rows) + 0.5, minor=True)
    axes.grid(which="minor", color="#c9d2dc", linewidth=0.6)
    axes.tick_params(which="both", length=0, labelsize=8)
    axes.set(xticks=range(columns), yticks=range(rows), title=title)


def _first_bin(box: Corners) -> Corners:
    return box[0], box[1], (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def _bins(axes: Axes, box: Corners) -> None:
    left, top, right, bottom = box
    axes.vlines([left, (left + right) / 2, right], top, bottom, INK, linewidth=1.2)
    axes.hlines([top, (top + bottom) / 2, bottom], left, right, INK, linewidth=1.2)


def _outline(axes: Axes, box: Corners) -> None:
    axes.add_patch(Rectangle(box[:2], box[2] - box[0], box[3] - box[1], fill=False, color=MARK, linewidth=2, zorder=3))


def _samples(axes: Axes, box: Corners, fractions: tuple[float, ...]) -> None:
    _outline(axes, box)
    for across, down in itertools.product(fractions, repeat=2):
        axes.plot(box[0] + across * (box[2] - box[0]), box[1] + down * (box[3] - box[1]), "o", color=MARK, zorder=4)


def _arrow(axes: Axes, start: tuple[float, ...], end: tuple[float, ...]) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": INK, "shrinkA": 0, "shrinkB": 3})


if __name__ == "__main__":
    main()
