"""The ids of a picture's tokens. Each is negative, and says which picture it is of and its place in that.

A model has one placeholder id for all. With ids of their own, whatever compares tokens also compares pictures, so a
picture is a prefix like any other.
"""

import numpy as np

_KEY_DIGITS = 12  # Hexadecimal. With the place, that fills 63 bits.
_PLACE_BITS = 15
MOST_TOKENS = 1 << _PLACE_BITS  # Of one picture.


def key_of(digest: str) -> int:
    return int(digest[:_KEY_DIGITS], 16)


def of_picture(key: int, count: int) -> np.ndarray:
    return ~((key << _PLACE_BITS) + np.arange(count))


def keys(ids: np.ndarray) -> np.ndarray:
    """For each of these picture tokens, its picture's key."""
    return ~ids >> _PLACE_BITS


def places(ids: np.ndarray) -> np.ndarray:
    return ~ids % MOST_TOKENS


def pictures_in(ids: np.ndarray) -> list[int]:
    """The keys of the pictures that any of these ids are of, each once, in their order."""
    return list(dict.fromkeys(keys(ids[ids < 0].astype(np.int64)).tolist()))


def count_in(ids: np.ndarray | list[int]) -> int:
    return int(np.count_nonzero(np.less(ids, 0)))
