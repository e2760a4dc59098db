"""Turns an image file of any usual kind into upright 8-bit RGB."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from litflock.common.errors import UsageError
from litflock.datamodules.folders.tree import Listing

log = logging.getLogger("lightning.pytorch.litflock")
MAX_PIXELS = 80_000_000
#: Told apart by content, not by suffix. Pillow's other formats include some that start a program.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
#: A deep image whose brightest pixel is below this share of white was most likely saved on another scale.
MIN_BRIGHTNESS = 1 / 32
#: The values of a 16-bit or 32-bit image that stand for black and for white.
PixelRange = tuple[float, float]
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PixelRangeError(UsageError):
    """An image of over 8 bits would lose its picture. The fault is the setting's, so the image is never skipped."""


def read_image(
    path: Path, max_pixels: int = MAX_PIXELS, *, thumbnail: bool = False, pixel_range: PixelRange | None = None
) -> Image.Image:
    """Decode the file, or raise a `UsageError` that names it. `thumbnail` lets a JPEG decode smaller and sooner."""
    Image.init()
    try:
        with path.open("rb") as file:
            image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
            if image.width * image.height > max_pixels:
                raise ValueError(f"at {image.width} by {image.height} it is over the limit of {max_pixels:,} pixels")
            if thumbnail:
                image.draft(None, (1, 1))
            image.load()
            upright = _upright(image)
    except UnidentifiedImageError:
        cause = "it is not an image that Pillow reads" if path.stat().st_size else "the file is empty"
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
    else:
        return _rgb(_eight_bits(upright, pixel_range, path) if upright.mode.startswith(("I", "F")) else upright)
    raise UsageError(f"Cannot use the image {path}: {cause}. Replace or remove it, or set on_bad_image='skip'.")


def usual_white(values: np.ndarray) -> int | None:
    """The value for white in an image of over 8 bits, or None if its pixels are on no usual scale."""
    darkest, brightest = float(values.min()), float(values.max())
    white = 2**16 if values.dtype.kind != "f" else 1 if brightest <= 1 else 256
    return white if darkest >= 0 and (brightest == 0 or white * MIN_BRIGHTNESS <= brightest <= white) else None


def without_bad_images(listing: Listing, max_pixels: int, pixel_range: PixelRange | None = None) -> Listing:
    """Try every image now, so that lengths, shards and accuracies count the same images throughout the run."""

    def bad_among(indices: np.ndarray) -> list[int]:
        return [index for index in indices if not _is_readable(listing.path(index), max_pixels, pixel_range)]

    count = len(listing.files)
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        chunks = np.array_split(np.arange(count), 1 + count // 256)
        bad = [index for found in pool.map(bad_among, chunks) for index in found]
    if len(bad) == count:
        raise UsageError(f"None of the {count} images in {listing.root} can be read. Get them again.")
    if bad:
        examples = ", ".join(os.fsdecode(name) for name in listing.files[bad[:10]])
        log.warning(
            f"Skipped {len(bad)} bad of {count} images in {listing.root}: {examples}{', ...' * (len(bad) > 10)}"
        )
    return listing[np.delete(np.arange(count), bad)]


def _is_readable(path: Path, max_pixels: int, pixel_range: PixelRange | None) -> bool:
    try:
        read_image(path, max_pixels, thumbnail=True, pixel_range=pixel_range)
    except PixelRangeError:
        raise
    except UsageError:
        return False
    return True


def _upright(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose: it also writes the EXIF data back, and fails on the damaged ones that photos carry.
    try:
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return image
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image, pixel_range: PixelRange | None, path: Path) -> Image.Image:
    """Pillow would clip the values at 255. Stretching each image to its own range would lose how bright it is."""
    values = np.asarray(image)
    if pixel_range is None:
        if (white := usual_white(values)) is None:
            raise PixelRangeError(
                f"The image {path} has {8 * values.itemsize}-bit pixels from {values.min():g} to {values.max():g}, and "
                "would lose its picture in 8 bits. Set pixel_range to the values for black and white, "
                "such as [0, 4095]."
            )
        pixel_range = 0, white
    low, high = pixel_range
    levels = np.nan_to_num((values.astype(np.float64) - low) * (256 / (high - low)))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
