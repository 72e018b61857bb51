"""The table and the chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import Result

UNITS = {"cpu": ("ms", 1e3), "cuda": ("µs", 1e6)}
HEADLINE_WORKLOADS = {"box", "pyramid", "vgg", "res3", "small", "encoder", "clusters", "fpn"}
CHARTED = HEADLINE_WORKLOADS | {"c4", "rfcn", "res4", "centernet", "decoder", "realtime", "rpn"}
HEADLINE_INPUTS = {"float32", "float16, channels-last", "12,000 boxes", "2 images"}


def table(results: Sequence[Result], device: str) -> str:
    unit, scale = UNITS[device]
    peers = list(dict.fromkeys(name for result in results for name in result.peer_seconds))

    def time(seconds: float | None) -> str:
        if seconds is None:
            return ""
        return f"{seconds * scale:.0f}" if seconds * scale >= 100 else f"{seconds * scale:.3g}"

    header = [
        "Operator",
        "Workload",
        "Input",
        "Pass",
        f"regionops ({unit})",
        *peers,
        "Speed-up",
        "Floor",
        "Scratch (MB)",
        *(["Peak (MB), ours / theirs"] if device == "cuda" else []),
        "Error",
    ]
    lines = []
    for result in results:
        lines.append(
            [
                *(f"`{result.operator}`", f"`{result.workload}`", result.variant, result.passes),
                time(result.seconds),
                *(time(result.peer_seconds.get(name)) for name in peers),
                f"{speed_up(result):.1f}×" if result.peer_seconds else "",
                time(result.floor_seconds or None),
                f"{result.scratch_bytes / 1e6:.1f}",
                *([" / ".join(f"{peak / 1e6:.0f}" for peak in result.peak_bytes or ())] if device == "cuda" else []),
                "" if result.error is None else f"{result.error:.0e}" if result.error else "0",
            ]
        )
    return markdown(header, lines, labels=4)


def markdown(header: list[str], rows: list[list[str]], labels: int) -> str:
    """The first `labels` columns are text, and the others figures."""
    lines = [header, ["---"] * labels + ["--:"] * (len(header) - labels), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def speed_up(result: Result) -> float:
    return min(result.peer_seconds.values()) / result.seconds


def is_headline(result: Result) -> bool:
    return result.workload in HEADLINE_WORKLOADS and result.variant in HEADLINE_INPUTS


def chart(results: Sequence[Result], title: str, path: Path) -> None:
    """Single passes that have a peer. `video`'s many types and layouts, and NMS's corners, are left to the table."""
    compared = [result for result in results if result.peer_seconds and result.passes in ("forward", "backward")]
    compared = [result for result in compared if result.workload in CHARTED and result.operator != "padded_nms"]
    figure = Figure((9, 1.3 + 0.32 * len(compared)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result.operator}, {result.workload}, {result.passes} ({result.variant})" for result in compared]
    # Bars start at the peer's speed, so that a loss points the other way.
    axes.barh(labels, [speed_up(result) - 1 for result in compared], left=1, color="#2a7ab0")
    for row, result in enumerate(compared):
        rival = min(result.peer_seconds, key=result.peer_seconds.__getitem__)
        axes.text(1.08 * max(speed_up(result), 1), row, f"{speed_up(result):.1f}× {rival}", va="center")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(which="minor", labelbottom=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed, as a multiple of the fastest peer's")
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
