"""A picture's file as the pixels that a person sees in it."""

import base64
import io
import warnings
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from nibbletune.io.errors import BadRow, brief

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # For some others, Pillow would run a program.
_MOST_PIXELS = 80_000_000
_THUMBNAIL_SIZE = (256, 256)


def decode(content: bytes) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. An error's message goes on from the picture's name."""
    too_large = f"has more than the limit of {_MOST_PIXELS:,} pixels; scale it down"
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise BadRow(too_large)
            # A phone's JPEG may hold further pictures, such as a depth map, which nobody sees.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise BadRow("has several pages or frames; save each as a file of its own")
            return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise BadRow(too_large) from None
    except UnidentifiedImageError:
        raise BadRow(f"is in none of the formats {', '.join(_FORMATS)}; convert it") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadRow(f"is damaged ({brief(error)})") from None


def is_picture(content: bytes) -> bool:
    """By its first bytes."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS):
            return True
    except (OSError, Image.DecompressionBombError):
        return False


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Converted as it is, nearly all of it would be white.
        image = image.convert("I").point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def encode(image: Image.Image, file_format: str = "PNG") -> bytes:
    file = io.BytesIO()
    image.save(file, file_format)
    return file.getvalue()


def data_uri(content: bytes, media_type: str = "image/*") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def thumbnail(path: str) -> str | None:
    """A small copy as a data URI, or None if the file has gone."""
    try:
        image = decode(Path(path).read_bytes())
    except (OSError, BadRow):
        return None
    image.thumbnail(_THUMBNAIL_SIZE)
    return data_uri(encode(image, "JPEG"), "image/jpeg")
