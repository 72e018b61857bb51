"""The chart of speed-ups, drawn from the saved tables of either device or both."""

import csv
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DEVICES = ("cuda", "cpu")
COLOURS = {"forward": "#2a7ab0", "backward": "#e08a2c"}
# Each label's operator, workload and input. The CPU has a smaller convolution.
CHARTED = {
    "RoI align": [("roi_align", "box", "float32")],
    "Multi-scale RoI align": [("multiscale_roi_align", "pyramid", "float32")],
    "RoI pool": [("roi_pool", "vgg", "float32")],
    "Rotated RoI align": [("roi_align_rotated", "rotated", "float32")],
    "Deformable convolution": [
        ("deform_conv2d", "res3", "float32, channels-last"),
        ("deform_conv2d", "small", "float32"),
    ],
    "Deformable attention": [("ms_deform_attn", "encoder", "float32")],
    "Box IoU": [("box_iou", "scattered", "200,000 × 100")],
    "Rotated box IoU": [("box_iou_rotated", "scattered", "2,000 × 2,000")],
    "NMS": [("nms", "clusters", "12,000 boxes")],
    "Region proposals": [("proposal", "fpn", "2 images")],
}
_BAR_HEIGHT = 0.4


def draw(folder: Path) -> None:
    devices = [folder / device for device in DEVICES if (folder / device / "operators.csv").exists()]
    figure = Figure((2 + 4.5 * len(devices), 5.4), layout="constrained")
    panels = figure.subplots(1, len(devices), sharey=True, squeeze=False)[0]
    for axes, results in zip(panels, devices, strict=True):
        _draw_panel(axes, results)
    panels[0].set_yticks(range(len(CHARTED)), CHARTED)
    panels[0].set_ylim(len(CHARTED) - 0.4, -0.6)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False)
    figure.supxlabel("Speed-up in float32 over the fastest alternative measured", fontsize="medium")
    figure.savefig(folder / "speed.png", dpi=100)


def _draw_panel(axes: Axes, results: Path) -> None:
    with (results / "operators.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["Pass"] in COLOURS]
    bars: dict[str, list[tuple[float, float]]] = {passes: [] for passes in COLOURS}
    for line, cases in enumerate(CHARTED.values()):
        found = [row for row in rows if (row["Operator"], row["Workload"], row["Input"]) in cases]
        for index, row in enumerate(found):
            position, speed_up = line + (index - (len(found) - 1) / 2) * _BAR_HEIGHT, float(row["Speed-up"] or 1)
            bars[row["Pass"]].append((position, speed_up - 1))
            label = (
                f"{speed_up:.{int(speed_up < 10)}f}× {row['Fastest peer']}"
                if row["Speed-up"]
                else "nothing to compare with"
            )
            axes.text(1.08 * max(speed_up, 1), position, label, va="center", fontsize="small")
    for passes, colour in COLOURS.items():
        if bars[passes]:  # they start at the peer's speed, so that a loss points the other way
            axes.barh(*zip(*bars[passes], strict=True), _BAR_HEIGHT, left=1, color=colour, label=passes)
    axes.set_title((results / "machine.txt").read_text("utf-8").splitlines()[0])
    axes.set_xscale("log")
    axes.set_xlim(0.8, 1500)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
