"""Photographs as `(H, W, 3)` float32 from 0 to 1. The built-in ones come inside scikit-image's wheel."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps, UnidentifiedImageError
from skimage import data

from regionops.cli.errors import CommandError, one_line
from regionops.cli.pooling import Floats

LONGEST_SIDE = 768
"""Larger photographs are reduced to this, which is more than the picture can show."""


def portrait() -> Floats:
    return _from_bytes(data.astronaut())


def stereo_pair() -> tuple[Floats, Floats, Floats]:
    """Left, right, and how far left each left pixel lies in the right photograph: infinite where unknown."""
    left, right, disparity = data.stereo_motorcycle()
    return _from_bytes(left), _from_bytes(right), disparity


def read(path: Path) -> Floats:
    """A photograph in any format and mode that Pillow reads, turned upright."""
    # The limit protects servers from strangers' files. It would refuse a modern phone's photographs.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        # Pillow warns of flaws in metadata, which are no concern here.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path) as image:
                image.draft(None, (LONGEST_SIDE, LONGEST_SIDE))  # lets a JPEG decode at a fraction of its size
                ImageOps.exif_transpose(image, in_place=True)
                return _deep_grey(image) if image.mode.startswith(("I", "F")) else _colour(image)
    except UnidentifiedImageError:
        raise CommandError(f"cannot read {path}: not an image in a known format, such as PNG or JPEG") from None
    except Exception as error:  # each decoder has its own way to refuse a damaged file
        raise CommandError(f"cannot read {path}: {one_line(error)}") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _colour(image: Image.Image) -> Floats:
    reduced = _reduced(image.convert("RGBA"))
    on_white = Image.alpha_composite(Image.new("RGBA", reduced.size, "white"), reduced)
    return _from_bytes(on_white.convert("RGB"))


def _deep_grey(image: Image.Image) -> Floats:
    """Sixteen bits and more seldom fill their range, so the values are stretched from black to white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    grey = np.asarray(_reduced(Image.fromarray(values)))
    stretched = (grey - grey.min()) / (np.ptp(grey) or 1)
    return np.stack([stretched] * 3, axis=-1)


def _reduced(image: Image.Image) -> Image.Image:
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return image


def _from_bytes(pixels: ArrayLike | Image.Image) -> Floats:
    return np.asarray(pixels, np.float32) / np.float32(255)
