"""A case's images, as upright RGB pictures."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mechdx.core.errors import CaseError, first_line
from mechdx.core.files import check_file

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
_MEASURED_SIDE = 64


def local_file(item: Any, what: str) -> Path:
    """Return the path of a media file that exists. `what` names the medium in the error."""
    if "://" in str(item):
        raise CaseError(f"Media are not fetched from addresses ({item!s:.100}). Download it and give its path.")
    path = Path(os.path.expanduser(item))
    if problem := check_file(path, "a file"):
        raise CaseError(f"The {what} is missing. {problem}")
    return path


def read_image(item: Any, least_side: int | None = None) -> Image:
    """Open a path, a PIL image or an array. A JPEG file may be decoded smaller, down to `least_side`."""
    from PIL import Image

    if isinstance(item, Image.Image):
        return _upright_rgb(item)
    if not isinstance(item, str | os.PathLike):
        return _upright_rgb(Image.fromarray(_pixels(item)))
    with _opened(item) as file:
        if least_side:
            file.draft(None, (least_side, least_side))
        return _upright_rgb(file)


@contextmanager
def _opened(item: str | os.PathLike[str]) -> Iterator[Image]:
    """Open an image file that is within the limit of pixels. What goes wrong in reading it is a `CaseError`."""
    from PIL import Image

    path = local_file(item, "image")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as file,
        ):
            if file.width * file.height > MAX_PIXELS:
                raise CaseError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
            yield file
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise CaseError(f"{path} cannot be read as an image ({first_line(error)}).") from error


class Appearance(NamedTuple):
    """How an image looks as a whole. The shares are in percent."""

    brightness: int
    """The mean of its gray values."""
    contrast: int
    """Their standard deviation."""
    saturation: int
    shorter_side: int
    """In pixels."""


def appearance(item: Any) -> Appearance:
    """Return how a path, a PIL image or an array looks, as measured on a small copy."""
    from PIL import ImageStat

    image = read_image(item, _MEASURED_SIDE)
    size = image.size
    if isinstance(item, str | os.PathLike):  # it may have been decoded smaller
        with _opened(item) as file:
            size = file.size
    image.thumbnail((_MEASURED_SIDE, _MEASURED_SIDE))
    gray, colour = (ImageStat.Stat(image.convert(mode)) for mode in ("L", "HSV"))
    brightness, contrast, saturation = (round(value / 2.55) for value in (gray.mean[0], gray.stddev[0], colour.mean[1]))
    return Appearance(brightness, contrast, saturation, min(size))


def _pixels(item: Any) -> np.ndarray:
    """Return an array or a tensor as uint8 pixels, with any channels last."""
    array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if not shaped or array.dtype.kind not in "buif":
        raise CaseError(f"An image is a path, a PIL image or an array of height × width (× 3); got {item!r:.60}.")
    if array.dtype.kind in "bf" and array.max() <= 1:
        array = np.round(array * 255.0)
    if not (array.min() >= 0 and array.max() <= 255):
        raise CaseError("An image array holds values from 0 to 255, or floats from 0 to 1. Undo any normalisation.")
    return array.astype(np.uint8)


def _upright_rgb(image: Image) -> Image:
    """Return an image turned as its EXIF data says, in 8-bit RGB, with white behind any transparency."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # PIL would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
