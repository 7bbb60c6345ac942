"""Decoding of images in any common format, mode and orientation to uniform 8-bit pixels."""

import io
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# Includes formats that Pillow cannot open, so that such files are reported as skipped, not ignored.
IMAGE_SUFFIX_PATTERN = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgp]m|avif|hei[cf]|cr2|nef|dng)$", re.I
)
MAX_PIXELS = 80_000_000
INFERENCE_SAMPLE_COUNT = 500
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` also rewrites other tags, and fails on malformed ones."""

Pixels = NDArray[np.uint8]


def is_image(name: str) -> bool:
    return bool(IMAGE_SUFFIX_PATTERN.search(name))


def infer_image_format(raw_images: Iterable[Any]) -> tuple[int, int] | None:
    """Return the channel count and median shorter side of the first `INFERENCE_SAMPLE_COUNT` images."""
    has_color, shorter_sides = False, []
    for raw_image in raw_images:
        with suppress(Exception):
            side = min(_open_image(raw_image).size)
            # Test the pixels, because a grayscale image may be stored in a color mode.
            has_color = has_color or bool(np.ptp(_decode_image(raw_image, 3, 16), axis=0).max() > 2)
            shorter_sides.append(side)
        if len(shorter_sides) == INFERENCE_SAMPLE_COUNT:
            break
    return (3 if has_color else 1, int(np.median(shorter_sides))) if shorter_sides else None


def decode_images(raw_images: list[Any], channels: int, size: int) -> list[Pixels | None]:
    """An unreadable image decodes to None."""
    decoded: list[Pixels | None] = []
    for raw_image in raw_images:
        try:
            decoded.append(_decode_image(raw_image, channels, size))
        except MemoryError:
            raise
        except Exception:  # a corrupt file can make Pillow raise almost anything
            decoded.append(None)
    return decoded


def _open_image(raw_image: Any) -> Image.Image:
    if isinstance(raw_image, Image.Image):
        return raw_image
    if isinstance(raw_image, np.ndarray):
        return Image.fromarray(raw_image)
    return Image.open(io.BytesIO(raw_image or b""), formats=FORMATS)


def _decode_image(raw_image: Any, channels: int, size: int) -> Pixels:
    """Return the center crop, with shape (channels, size, size)."""
    if isinstance(raw_image, np.ndarray) and (1, *raw_image.shape) == (channels, size, size):
        return raw_image[None]
    image = _open_image(raw_image)
    if image.width * image.height > MAX_PIXELS or image.mode == "F":
        raise ValueError("the image exceeds MAX_PIXELS, or has float pixels of unknown range")
    if isinstance(raw_image, bytes):  # `draft` would permanently shrink an image that a Dataset owns
        image.draft(None, (2 * size, 2 * size))  # a JPEG decodes much faster at a fraction of its size
    image.load()  # applies a TIFF's orientation, and reads EXIF data at the end of a PNG
    if (
        transpose := ORIENTATION_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    ) is not None:
        image = image.transpose(transpose)
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode, side = "L" if channels == 1 else "RGB", min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    image = (image if image.mode == mode else image.convert(mode)).resize(
        (size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side), reducing_gap=1.25
    )
    planes = b"".join(image.tobytes("raw", band) for band in mode)
    return np.frombuffer(planes, np.uint8).reshape(channels, size, size)
