"""A user's functions, which flags name as FILE.py:NAME or by a dotted path. From Python, they may be given as such."""

import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from nibbletune.io import files
from nibbletune.io.errors import UsageError, brief

_given: dict[str, Callable[..., Any]] = {}  # The functions that came as keywords, by the locations that stand for them.


def location_of(function: Callable[..., Any]) -> str:
    """A word that `load` takes for this function, in this process."""
    named = getattr(function, "func", function)  # That of a partial.
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    location = f"{named.__module__}.{name}"
    _given[location] = function
    return location


def is_location(word: str) -> bool:
    return "." in word


def name_of(location: str) -> str:
    return location.replace(":", ".").rpartition(".")[2]


def check(location: str, flag: str) -> None:
    """What can be found wrong without running any of its code."""
    file, _, name = location.rpartition(":")
    if location.endswith(".py") or not name_of(location).isidentifier():
        raise UsageError(f"{flag} {location} names no function. Write it as FILE.py:NAME.")
    if file.endswith(".py") and not Path(file).expanduser().is_file():
        raise UsageError(f"{flag} {location}: there is no file {file} to take {name} from. Check the path.")


def load(location: str, flag: str) -> Callable[..., Any]:
    if location in _given:
        return _given[location]
    file, _, name = location.rpartition(":")
    try:
        if file.endswith(".py"):
            path = Path(file).expanduser().resolve()
            function = getattr(_module_in(path, files.checksum(path)), name)
        else:
            _search(os.getcwd())
            function = pkgutil.resolve_name(location)
    except Exception as error:  # Their code may raise anything.
        raise UsageError(f"cannot import {flag} {location}: {type(error).__name__}: {brief(error)}") from error
    if not callable(function):
        raise UsageError(f"{flag} {location} is a {type(function).__name__}. Name a function.")
    return function


@cache
def _module_in(path: Path, checksum: str) -> ModuleType:
    """The file is run once for each content, and can import its neighbours."""
    _search(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{checksum[:8]}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # Last, so that none of its files hides a library.
