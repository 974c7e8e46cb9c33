"""Images as a viewer shows them. Those of more than 8 bits keep their range."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ...progress import Tell
from .media import Media

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
FAULTS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)

_PEAKS = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
_OUTLIERS = 0.001  # the share of an image's pixels, at each end, that may lie outside its range
_LEAST_CONTRAST = 0.03  # of the range, in the image that has most
_DEEP_COLOUR = re.compile("RGB;16[BLN]")


class Span(NamedTuple):
    """The values that stand for black and for white."""

    black: float
    white: float


def span_of(files: Sequence[Media], tell: Tell) -> Span | None:
    """One for all the deep images, so that a dark one stays dark. A file does not say how many of its bits are used."""
    quantiles = np.array(list(_quantiles(files)))
    if not len(quantiles):
        return None
    low, high = float(quantiles[:, 0].min()), float(quantiles[:, -1].max())
    peak = next((each for each in _PEAKS if high <= each), high)
    span = Span(0, peak if high <= 1 or 5 * high > peak else high) if low >= 0 else Span(low, max(high, 0))
    tell(
        f"The images have values from {low:g} to {high:g}. Black was taken as {span.black:g}, white as {span.white:g}."
    )
    if (quantiles[:, 2] - quantiles[:, 1]).max() < _LEAST_CONTRAST * (span.white - span.black):
        warnings.warn(
            f"From {span.black:g} to {span.white:g}, the images are nearly of one shade. If some values stand for "
            "missing data, scale the images yourself, and give them by file.py:factory.",
            stacklevel=2,
        )
    return span


def pixels_of(file: Media, span: Span | None) -> np.ndarray:
    """Upright and in RGB, with white behind what is transparent: as bytes, or if deep, as floats from 0 to 255."""
    with file.open() as stream:
        if (values := _deep_values(stream)) is not None:
            black, white = span or Span(0, values.max() or 1)
            scaled = (255 * (values - black) / (white - black)).clip(0, 255)
            return scaled if scaled.ndim == 3 else np.stack([scaled] * 3, 2)
        image = ImageOps.exif_transpose(Image.open(stream))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.round().astype(np.uint8))


def _quantiles(files: Sequence[Media]) -> Iterator[np.ndarray]:
    """Each deep image's lowest value, its quartiles and its highest, without outliers."""
    for file in files:
        try:
            with file.open() as stream:
                values = _deep_values(stream)
        except FAULTS:  # it fails again, and is named, when it is read
            continue
        if values is not None:
            yield np.quantile(values, [_OUTLIERS, 0.25, 0.75, 1 - _OUTLIERS], method="nearest")


def _deep_values(stream: BinaryIO) -> np.ndarray | None:
    try:
        image = Image.open(stream)
    except UnidentifiedImageError:
        raise ValueError("it is no image, or of a kind that Pillow does not read, such as colour in floats") from None
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(ImageOps.exif_transpose(image), np.float32), posinf=0, neginf=0)
    if not _DEEP_COLOUR.search(str([tile[3] for tile in image.tile])):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Told the other order of bytes, it gives the low one.
    high = np.asarray(ImageOps.exif_transpose(image), np.float32)
    image = Image.open(stream)
    image.tile = [type(tile)(*tile[:3], _other_byte_order(tile[3])) for tile in image.tile]
    return 256 * high + np.asarray(ImageOps.exif_transpose(image), np.float32)


def _other_byte_order(settings: Any) -> Any:
    if isinstance(settings, tuple):
        return (_other_byte_order(settings[0]), *settings[1:])
    return "RGB;16L" if settings == "RGB;16B" else "RGB;16B"
