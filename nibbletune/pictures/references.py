"""How a row names a picture: by a path, by a URL, or with the picture itself. A reference is always a text."""

import base64
import binascii
import http.client
import os
import re
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from nibbletune.io.errors import BadRow, brief
from nibbletune.pictures.decoding import data_uri

_MOST_BYTES = 256 << 20
_TIMEOUT_SECONDS = 30
_LONGEST_NAME = 2048
# How APIs and `datasets` nest a picture. One that has both its bytes and a path is its bytes.
_KEYS = ("bytes", "data", "base64", "source", "inlinedata", "imageurl", "image", "url", "path", "value")
_BARE_BASE64 = re.compile("/9j/|iVBORw0KGgo|UklGR|R0lGOD")  # How a JPEG, a PNG, a WebP and a GIF begin.
_URL = re.compile("https?://", re.IGNORECASE)
# Some of these cannot be decoded. They count, so that the user hears of it.
_NAME = re.compile(r".+\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|svg)(\?\S*)?\s*", re.IGNORECASE)


def names_a_picture(value: Any) -> bool:
    """Whether it looks like a picture's path, URL or data URI, or a list of them."""
    if isinstance(value, list):
        return any(map(names_a_picture, value))
    if not isinstance(value, str):
        return False
    return value.startswith("data:image/") or (
        len(value) < _LONGEST_NAME and bool(_NAME.fullmatch(value.rstrip("]'\"")))
    )


def is_url(reference: str) -> bool:
    return bool(_URL.match(reference))


def reference_in(value: Any) -> str:
    """The reference in a cell or a part. It is empty if that only says where a picture goes."""
    if isinstance(value, dict):
        fields = {str(key).replace("_", "").lower(): item for key, item in value.items()}
        return next((reference_in(fields[key]) for key in _KEYS if fields.get(key)), "")
    if isinstance(value, bytes):
        return data_uri(value)
    if not isinstance(value, str):
        raise BadRow(f"it has {value!r:.60} for a picture. Give a path")
    return f"data:;base64,{value}" if _BARE_BASE64.match(value) else value.strip()


def name_of(reference: str) -> str:
    """For a message. A URL's query and its user may hold a token."""
    if reference.startswith("data:"):
        return "in the row"
    if is_url(reference):
        return re.sub(r"(?<=//)[^/]*@|[?#].*", "", reference)
    return reference


def path_of(reference: str) -> Path | None:
    """None if it is no file."""
    if reference.startswith("data:") or is_url(reference):
        return None
    if reference.startswith("file://"):
        return Path(unquote(urlsplit(reference).path))
    return Path(os.path.expanduser(reference.replace("\\", "/")))  # Windows has backslashes.


def read_file(path: Path) -> bytes:
    """Like those of `read_other`, an error's message goes on from the picture's name."""
    try:
        if not path.is_file():
            raise BadRow(f"is missing: there is no file at {path}")
        with path.open("rb") as file:
            return _within_limit(file)
    except OSError as error:
        raise BadRow(f"cannot be read ({error.strerror})") from None


def read_other(reference: str, may_fetch: bool) -> bytes:
    """The bytes of a reference that is no file."""
    if reference.startswith("data:"):
        try:
            return base64.b64decode(reference.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise BadRow(f"is no valid base64 ({error})") from None
    if not may_fetch:
        raise BadRow("is a URL, and nothing is downloaded unless you pass --fetch_images")
    try:
        with urllib.request.urlopen(reference, timeout=_TIMEOUT_SECONDS) as response:
            return _within_limit(response)
    except (ValueError, http.client.InvalidURL):  # Their messages repeat the URL.
        raise BadRow("is no valid URL") from None
    except (OSError, http.client.HTTPException) as error:
        raise BadRow(f"could not be fetched ({brief(error)})") from None


def _within_limit(file: Any) -> bytes:
    content: bytes = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise BadRow(f"is larger than the limit of {_MOST_BYTES >> 20} MiB; scale it down")
    return content
