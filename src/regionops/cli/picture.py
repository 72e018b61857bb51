"""Drawing the demo's results. A bare `Figure` needs no display."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon, Rectangle

from regionops.cli import pooling, refine
from regionops.cli.pooling import Floats

_INK, _MUTED = "#1c2430", "#5b6675"
_BOX_COLOURS = ("#00b4e6", "#ffc21a", "#f0409c")
_ROTATED_COLOUR, _ENCLOSING_COLOUR = "#3df03d", "#00b4e6"
_CURVE_COLOURS = (_INK, "#0089b3")
_NEAR, _CLOSE, _FAR = "#2ee6a0", "#ffd84d", "#ff5c4d"
_CLOSE_PIXELS = 3
_MARGIN = 0.018
_ARROW_LENGTH = 0.08  # as a share of the rotated box's height

_CAPTIONS = {
    "roi_pool": "maximum over pixels",
    "roi_align": "mean of 2 × 2 samples",
    "prroi_pool": "exact mean of the bin",
}


def draw(
    photograph: Floats,
    boxes: Floats,
    pooled: Mapping[str, Floats],
    rotated: pooling.RotatedPooling,
    right: Floats,
    refinement: refine.Refinement,
) -> Figure:
    figure = Figure(figsize=(13, 15.2), dpi=100)
    grid = figure.add_gridspec(3, 1, height_ratios=(6.4, 4.2, 4.6))
    _draw_pooling(figure.add_subfigure(grid[0]), photograph, boxes, pooled)
    _draw_rotated(figure.add_subfigure(grid[1]), photograph, rotated)
    _draw_refinement(figure.add_subfigure(grid[2]), right, refinement)
    return figure


def _draw_pooling(section: SubFigure, photograph: Floats, boxes: Floats, pooled: Mapping[str, Floats]) -> None:
    _heading(section, f"Three operators pool each box into {pooling.BINS} × {pooling.BINS} bins")
    grid = section.add_gridspec(len(boxes), 2 + len(pooled), width_ratios=[3.16] + [1] * (1 + len(pooled)))
    grid.update(left=_MARGIN, right=1 - _MARGIN, top=0.835, bottom=0.01, wspace=0.06, hspace=0.08)
    whole = section.add_subplot(grid[:, 0])
    _show(whole, photograph)
    whole.set_anchor("N")
    _title(whole, "Photograph", f"{photograph.shape[1]} × {photograph.shape[0]} pixels")
    for row, (box, colour) in enumerate(zip(boxes, _BOX_COLOURS, strict=True)):
        _draw_box(whole, box, edgecolor=colour, linewidth=2)
        crop, *tiles = [section.add_subplot(grid[row, 1 + column]) for column in range(1 + len(pooled))]
        _show(crop, photograph, interpolation="nearest")
        crop.set(xlim=(box[1], box[3]), ylim=(box[4], box[2]))
        _draw_box(crop, box, edgecolor=colour, linewidth=4, clip_on=False)
        for tile, bins in zip(tiles, pooled.values(), strict=True):
            _show(tile, bins[row], interpolation="nearest")
        if row == 0:
            _title(crop, "Box", "its pixels, enlarged")
            for tile, operator in zip(tiles, pooled, strict=True):
                _title(tile, operator, _CAPTIONS[operator])


def _draw_rotated(section: SubFigure, photograph: Floats, rotated: pooling.RotatedPooling) -> None:
    _heading(section, "roi_align_rotated turns the contents of a rotated box upright")
    box, (rows, columns) = rotated.box, pooling.ROTATED_BINS
    grid = section.add_gridspec(1, 4, width_ratios=(1, 1, columns / rows, 1))
    grid.update(left=_MARGIN, right=1 - _MARGIN, top=0.77, bottom=0.025, wspace=0.08)
    whole, enlarged, upright, enclosing = panels = [section.add_subplot(grid[column]) for column in range(4)]
    for axes in panels:
        axes.set_anchor("NW")

    _title(whole, "Photograph", f"with a box turned {box.degrees:g}° clockwise")
    _show(whole, photograph)
    _draw_rotated_box(whole, box, linewidth=2)

    _title(enlarged, "Rotated box", "enlarged; the arrow marks the box's top")
    _show(enlarged, photograph, interpolation="nearest")
    reach = 0.72 * box.height
    enlarged.set(xlim=(box.x - reach, box.x + reach), ylim=(box.y + reach, box.y - reach))
    _draw_box(enlarged, box.enclosing(), edgecolor=_ENCLOSING_COLOUR, linewidth=2, linestyle="--")
    _draw_rotated_box(enlarged, box, linewidth=3)

    _title(upright, "roi_align_rotated", f"{rows} × {columns} bins inside the box")
    _show(upright, rotated.bins, interpolation="nearest")
    upright.set_ylim(rows, -_ARROW_LENGTH * rows)
    _draw_rotated_box(upright, pooling.RotatedBox(columns / 2, rows / 2, columns, rows, 0), linewidth=4)

    _title(enclosing, "roi_align, for comparison", "the upright box around it: nothing is turned")
    _show(enclosing, rotated.enclosing_bins, interpolation="nearest")
    frame = np.array([0, 0, 0, *rotated.enclosing_bins.shape[1::-1]], np.float32)
    _draw_box(enclosing, frame, edgecolor=_ENCLOSING_COLOUR, linewidth=3, linestyle="--", clip_on=False)


def _draw_refinement(section: SubFigure, right: Floats, refinement: refine.Refinement) -> None:
    _heading(section, "The box gradient of prroi_pool alone moves misplaced boxes onto their targets")
    grid = section.add_gridspec(1, 4, width_ratios=(1, 1, 0.03, 0.58))  # the third is room for tick labels
    grid.update(left=_MARGIN, right=1 - _MARGIN, top=0.78, bottom=0.105, wspace=0.04)
    before, after, curves = [section.add_subplot(grid[column]) for column in (0, 1, 3)]
    for axes, name, step in ((before, "Before", 0), (after, "After", -1)):
        errors = refinement.errors[step]
        _show(axes, 0.62 * right)  # dimmed, so that thin outlines stand out
        _title(
            axes, name, f"median error {np.median(errors):.2f} px over {len(errors)} boxes; every third one is drawn"
        )
        for target, box, error in [*zip(refinement.targets, refinement.path[step], errors, strict=True)][::3]:
            colour = _NEAR if error < 1 else _CLOSE if error < _CLOSE_PIXELS else _FAR
            _draw_box(axes, target, linewidth=0, facecolor="white", fill=True, alpha=0.3)
            _draw_box(axes, box, edgecolor=colour, linewidth=1.4, zorder=2)
    _key(before, {"true position (Middlebury 2014 stereo benchmark)": "#aab1bb"})
    _key(after, {"within 1 px": _NEAR, f"within {_CLOSE_PIXELS} px": _CLOSE, "further off": _FAR})
    _draw_errors(curves, refinement)


def _draw_errors(axes: Axes, refinement: refine.Refinement) -> None:
    _title(axes, "Median error", "in pixels, as the bins grow finer")
    for (label, chosen), colour in zip(refinement.groups().items(), _CURVE_COLOURS, strict=True):
        medians = np.median(refinement.errors[:, chosen], axis=1)
        axes.plot(medians, color=colour, linewidth=1.8, label=f"{label}: {medians[-1]:.2f}")
    borders = refine.STEPS_PER_STAGE * np.arange(len(refine.BIN_COUNTS) + 1)
    axes.set(xlim=(0, borders[-1]), ylim=(0, refine.MISPLACEMENT))
    axes.set_xticks(borders[1:] - refine.STEPS_PER_STAGE / 2, [f"{bins} × {bins}" for bins in refine.BIN_COUNTS])
    axes.set_xlabel(f"bins, for {refine.STEPS_PER_STAGE} steps each", color=_MUTED)
    for start, end in zip(borders[::2], borders[1::2], strict=False):
        axes.axvspan(start, end, color="#f0f2f5", linewidth=0)
    axes.tick_params(colors=_MUTED, length=0, labelsize=9)
    axes.spines[:].set_visible(False)
    axes.legend(frameon=False, fontsize=9, handlelength=1.2, labelcolor=_INK)


def _heading(section: SubFigure, text: str) -> None:
    section.suptitle(text, x=_MARGIN, y=0.955, horizontalalignment="left", fontsize=15, fontweight="bold", color=_INK)


def _title(axes: Axes, name: str, caption: str) -> None:
    axes.set_title(name, loc="left", pad=19, fontsize=11.5, fontweight="bold", color=_INK)
    axes.annotate(
        caption, (0, 1), (0, 6), xycoords="axes fraction", textcoords="offset points", fontsize=9, color=_MUTED
    )


def _key(axes: Axes, colours: Mapping[str, str]) -> None:
    lines = [Line2D([], [], color=colour, linewidth=3, label=label) for label, colour in colours.items()]
    axes.legend(
        handles=lines, loc="upper left", bbox_to_anchor=(0, 0), ncols=len(lines), frameon=False, labelcolor=_MUTED
    )


def _show(axes: Axes, pixels: Floats, interpolation: str = "antialiased") -> None:
    height, width = pixels.shape[:2]
    axes.imshow(pixels.clip(0, 1), extent=(0, width, height, 0), interpolation=interpolation)
    axes.set_axis_off()


def _draw_box(axes: Axes, box: Floats, fill: bool = False, **style: Any) -> None:
    _, left, top, right, bottom = box
    axes.add_artist(Rectangle((left, top), right - left, bottom - top, fill=fill, **style))


def _draw_rotated_box(axes: Axes, box: pooling.RotatedBox, linewidth: float) -> None:
    """The outline, with an arrowhead on the side that becomes the first row of bins."""
    corners = box.corners()
    top_left, top_right, _, bottom_left = corners
    middle, across, down = (top_left + top_right) / 2, top_right - top_left, bottom_left - top_left
    arrowhead = [middle - 0.12 * across, middle - _ARROW_LENGTH * down, middle + 0.12 * across]
    axes.add_artist(Polygon(corners, fill=False, edgecolor=_ROTATED_COLOUR, linewidth=linewidth, clip_on=False))
    axes.add_artist(Polygon(arrowhead, facecolor=_ROTATED_COLOUR, clip_on=False))
