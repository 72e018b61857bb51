"""Draw the manual's picture of a rotated box's angle. The shading is the real gradient of one output."""

import itertools
import math
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Polygon

import regionops

ROWS, COLUMNS = 10, 12
CX, CY, WIDTH, HEIGHT, DEGREES = 6, 5, 8, 4, 30
BIN_ROWS, BIN_COLUMNS = 2, 3
INK, MARK, GRID = "#1c2430", "#e8590c", "#c9d2dc"

Point = tuple[float, float]


def main() -> None:
    figure = Figure((10.5, 3.5), layout="constrained")
    first, second, third = figure.subplots(1, 3)
    angle(first, f"clockwise=True, the default\n({CX}, {CY}, {WIDTH}, {HEIGHT}, {DEGREES}°)", DEGREES)
    angle(second, "clockwise=False\nthe same numbers", -DEGREES)
    bins(third, f"roi_align_rotated\nthe first box in {BIN_ROWS}×{BIN_COLUMNS} bins")
    figure.savefig(Path(__file__).with_name("rotated-angle.png"), dpi=90)


def angle(axes: Axes, title: str, turn: float) -> None:
    _frame(axes, title)
    axes.add_patch(Polygon(_corners(1, 1, turn), facecolor="#deebf7", edgecolor=INK, linewidth=1.2))
    axes.plot((CX, COLUMNS - 0.4), (CY, CY), "--", color=INK, linewidth=0.8)
    axes.plot(*zip((CX, CY), _point(1.18, 0.5, turn), strict=True), color=INK, linewidth=0.8)
    axes.plot(CX, CY, "o", color=INK)
    axes.text(CX - 0.3, CY, "(cx, cy)", ha="right", va="center", color=INK)
    axes.text(*_point(0.5, -0.13, turn), "w", ha="center", va="center", color=INK, size=12)
    axes.text(*_point(-0.06, 0.5, turn), "h", ha="center", va="center", color=INK, size=12)

    radius, arrow = 4.9, {"arrowstyle": "-|>", "color": MARK, "shrinkA": 0, "shrinkB": 0, "mutation_scale": 16}
    start, end = sorted((0, 0.9 * turn))
    axes.add_patch(Arc((CX, CY), 2 * radius, 2 * radius, theta1=start, theta2=end, color=MARK, linewidth=2))
    axes.annotate("", *(_point(0.5 + radius / WIDTH, 0.5, share * turn) for share in (1, 0.85)), arrowprops=arrow)
    axes.text(*_point(0.84, 0.5, turn / 2), "angle", ha="center", va="center", color=MARK)


def bins(axes: Axes, title: str) -> None:
    maps = torch.zeros(1, 1, ROWS, COLUMNS, requires_grad=True)
    boxes = torch.tensor([[0.0, CX, CY, WIDTH, HEIGHT, DEGREES]])
    output = regionops.roi_align_rotated(maps, boxes, (BIN_ROWS, BIN_COLUMNS), sampling_ratio=2, degrees=True)
    (weights,) = torch.autograd.grad(output[0, 0, 0, 0], maps)
    axes.imshow(weights[0, 0], cmap="Blues", vmin=0, vmax=1.7 * weights.max(), extent=(0, COLUMNS, ROWS, 0))
    _frame(axes, title)
    axes.vlines(range(COLUMNS), 0, ROWS, GRID, linewidth=0.6)
    axes.hlines(range(ROWS), 0, COLUMNS, GRID, linewidth=0.6)

    for row, column in itertools.product(range(BIN_ROWS), range(BIN_COLUMNS)):
        corners = _corners((column + 1) / BIN_COLUMNS, (row + 1) / BIN_ROWS, DEGREES)
        axes.add_patch(Polygon(corners, fill=False, color=INK, linewidth=1.2, zorder=3))
        style = {"color": MARK} if row == column == 0 else {"color": INK, "markersize": 2}
        for across, down in itertools.product((0.25, 0.75), repeat=2):
            axes.plot(*_point((column + across) / BIN_COLUMNS, (row + down) / BIN_ROWS, DEGREES), "o", **style)
    first = _corners(1 / BIN_COLUMNS, 1 / BIN_ROWS, DEGREES)
    axes.add_patch(Polygon(first, fill=False, color=MARK, linewidth=2, zorder=4))
    axes.text(*_point(0.17, -0.14, DEGREES), "output[0, 0]", color=MARK)
    axes.text(*_point(1.02, 0.17, DEGREES), f"[0, {BIN_COLUMNS - 1}]", va="top", color=INK)
    axes.text(*_point(0.15, 1.06, DEGREES), f"[{BIN_ROWS - 1}, 0]", ha="right", va="top", color=INK)


def _frame(axes: Axes, title: str) -> None:
    axes.set(xlim=(0, COLUMNS), ylim=(ROWS, 0), aspect="equal", title=title)
    axes.tick_params(length=0, labelsize=8)
    for name, end in ("x", (1.8, 0.4)), ("y", (0.4, 1.8)):
        arrow = {"arrowstyle": "<-", "color": INK, "shrinkB": 0}
        axes.annotate(name, (0.4, 0.4), end, ha="center", va="center", color=INK, arrowprops=arrow)


def _point(across: float, down: float, turn: float) -> Point:
    """The point at these fractions of the box's width and height, once it is turned clockwise by `turn` degrees."""
    u, v = (across - 0.5) * WIDTH, (down - 0.5) * HEIGHT
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
    return CX + u * cos - v * sin, CY + u * sin + v * cos


def _corners(across: float, down: float, turn: float) -> list[Point]:
    return [_point(*fractions, turn) for fractions in ((0, 0), (across, 0), (across, down), (0, down))]


if __name__ == "__main__":
    main()
