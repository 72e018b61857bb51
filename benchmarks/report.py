"""Tables of results, which are printed as Markdown and saved as CSV."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Result

UNITS = {"cpu": ("ms", 1e3), "cuda": ("µs", 1e6)}


class Table(NamedTuple):
    """Units are in the header, so that a figure's cell is a plain number or empty."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        return "\n".join(f"| {' | '.join(line)} |" for line in (self.header, ["---"] * len(self.header), *self.rows))

    def save(self, folder: Path) -> None:
        with (folder / f"{self.name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([self.header, *self.rows])


def figure(value: float | None, scale: float = 1) -> str:
    """Three digits, or all of those before the point."""
    if value is None:
        return ""
    return f"{value * scale:.0f}" if value * scale >= 100 else f"{value * scale:.3g}"


def operator_table(results: Sequence[Result], device: str) -> Table:
    unit, scale = UNITS[device]
    peers = list(dict.fromkeys(name for result in results for name in result.peer_seconds))
    peaks = ["Peak (MB)", "Peer's peak (MB)"] if device == "cuda" else []
    header = ["Operator", "Workload", "Input", "Pass", *(f"{name} ({unit})" for name in ("regionops", *peers))]
    header += ["Fastest peer", "Speed-up", f"Floor ({unit})", "Scratch (MB)", *peaks, "Error"]

    def row(result: Result) -> list[str]:
        fastest = min(result.peer_seconds, key=result.peer_seconds.__getitem__, default="")
        return [
            *(result.operator, result.workload, result.variant, result.passes),
            *(figure(seconds, scale) for seconds in (result.seconds, *map(result.peer_seconds.get, peers))),
            fastest,
            figure(result.peer_seconds[fastest] / result.seconds) if fastest else "",
            figure(result.floor_seconds or None, scale),
            f"{result.scratch_bytes / 1e6:.1f}",
            *([f"{peak / 1e6:.1f}" for peak in result.peak_bytes] if result.peak_bytes else [""] * len(peaks)),
            "" if result.error is None else f"{result.error:.0e}" if result.error else "0",
        ]

    return Table("operators", header, [*map(row, results)])
