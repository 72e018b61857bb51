"""Pool boxes from a photograph with each operator, pool a rotated box upright, move misplaced boxes onto their
targets by precise pooling's box gradient, and draw all three. Needs the 'demo' extra, and no network or GPU."""

from pathlib import Path

import numpy as np

from regionops.cli import packages, pooling, refine
from regionops.cli.errors import CommandError, one_line
from regionops.cli.progress import showing_compilations

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")


def run(image: Path | None, out: Path) -> int:
    if unavailable_reason := packages.demo_obstacle():
        raise CommandError(unavailable_reason)
    _check_destination(out, image)
    # These need the extra, which the other commands must do without.
    from regionops.cli import photographs

    photograph = photographs.portrait() if image is None else photographs.read(image)
    boxes = pooling.place_boxes(photograph, pooling.PORTRAIT_SPOTS if image is None else pooling.ANY_SPOTS)
    rotated_spot = pooling.PORTRAIT_ROTATED_SPOT if image is None else pooling.ANY_ROTATED_SPOT
    rotated_box = pooling.place_rotated_box(photograph, rotated_spot)
    left, right, disparity = photographs.stereo_pair()

    with showing_compilations():
        source = "a portrait of Eileen Collins" if image is None else image
        print(f"Pooling {len(boxes)} boxes from {source} with roi_pool, roi_align and prroi_pool", flush=True)
        pooled = pooling.pool_with_each_operator(photograph, boxes)
        print(f"Pooling a box that is turned by {rotated_box.degrees:g} degrees with roi_align_rotated", flush=True)
        rotated = pooling.pool_rotated_box(photograph, rotated_box)
        print("Moving misplaced boxes in a stereo pair by prroi_pool's box gradient", flush=True)
        refinement = refine.refine_stereo_boxes(left, right, disparity)
    _print_errors(refinement)

    from regionops.cli import picture

    try:
        picture.draw(photograph, boxes, pooled, rotated, right, refinement).savefig(out)
    except OSError as error:
        raise CommandError(f"cannot write {out}: {one_line(error)}") from None
    print(f"Wrote {out}")
    return 0


def _check_destination(out: Path, image: Path | None) -> None:
    """Refuse now what would otherwise fail after all the work."""
    if out.suffix.lower().removeprefix(".") not in FORMATS:
        raise CommandError(f"cannot write {out}: the name must end in one of .{', .'.join(FORMATS)}")
    try:
        existed = out.exists()
        if existed and image is not None and image.exists() and out.samefile(image):
            raise CommandError(f"cannot write {out}: that would overwrite the photograph given as --image")
        out.open("ab").close()
        if not existed:
            out.resolve().unlink()
    except OSError as error:
        raise CommandError(f"cannot write {out}: {one_line(error)}") from None


def _print_errors(refinement: refine.Refinement) -> None:
    before, after = refinement.errors[[0, -1]]
    print(f"\n  {'Distance from the true position':<34}median before   median after   mean after   within 1 px")
    for label, chosen in refinement.groups().items():
        print(
            f"  {label:<34}{np.median(before[chosen]):>10.2f} px{np.median(after[chosen]):>12.2f} px"
            f"{after[chosen].mean():>10.2f} px{np.mean(after[chosen] < 1):>14.0%}"
        )
    print(f"\n  {np.sum(after > before)} boxes ended further off than they began.")
    print("  A box that spans several depths has no one true position; its median disparity stands in.\n")
