"""Command lines and YAML files, turned into a script's config by a parser that is generated from its fields."""

import argparse
import difflib
import math
import operator
import re
import shlex
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from nibbletune.config import config_file
from nibbletune.config.options import EXCLUSIVE, NUMBERED_PROMPT_TYPES, Config, alternatives_to
from nibbletune.io import console
from nibbletune.io.errors import Problems, UsageError

ScriptConfig = TypeVar("ScriptConfig", bound=Config)
Flag = tuple[str, list[str]]  # A name and the words after it.
Setting = tuple[str, list[str], str]  # An option, its words, and the flag that the user typed for it.

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)
_LIMITS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TYPO_SIMILARITY = 0.85  # Below this, the nearest name is mostly of something else.
_GATHERED_LISTS = ("report_to", "special_tokens")  # Several keys of other tools add to each.
_VERBATIM_LISTS = ("stop", "special_tokens", "sweep")  # Their items may hold commas, brackets and spaces.


class FlagTranslator:
    """Other tools' flags, and how they become our options. This one knows none."""

    names: Collection[str] = ()
    combined: Collection[str] = ()  # These make one option together, so some may be in a file and some on the line.

    def command(self, argv: list[str]) -> list[str]:
        return argv

    def translate(self, flags: list[Flag], everything: dict[str, list[str]], problems: Problems) -> list[Setting]:
        """`flags` are a file's or a line's, and `everything` is both."""
        return [(name, words, name) for name, words in flags]

    def defaults(self, everything: dict[str, list[str]], given: dict[str, Any]) -> list[Setting]:
        return []


def parse(
    kind: type[ScriptConfig],
    argv: Sequence[str],
    description: str | None,
    translator: FlagTranslator | None = None,
    keywords: Mapping[str, Any] | None = None,
    find_conflicts: Callable[[ScriptConfig], Iterable[str]] = lambda config: (),
) -> ScriptConfig:
    """Keywords count as flags, which win over a file. All that is wrong with them is said at once."""
    declared, translator = kind.declared(), translator or FlagTranslator()
    typed = _Parser(kind, description, translator.names).flags(translator.command(list(argv)))
    typed += config_file.from_keywords(keywords or {})
    with Problems() as problems:
        path = _settle(declared, [(*flag, "config") for flag in typed if flag[0] == "config"], problems).get("config")
        in_file = config_file.read(Path(path).expanduser(), declared, problems) if path else []
        if any(name in translator.combined for name, _ in typed):
            typed = [flag for flag in in_file if flag[0] in translator.combined] + typed
            in_file = [flag for flag in in_file if flag[0] not in translator.combined]
        everything, names = dict(in_file + typed), [*declared, *translator.names]
        from_file, from_line = (
            _settle(declared, translator.translate(_known(flags, names, problems), everything, problems), problems)
            for flags in (in_file, typed)
        )
        overruled = alternatives_to([name for name, value in from_line.items() if value], EXCLUSIVE)
        given = {name: value for name, value in from_file.items() if name not in overruled} | from_line
        config = kind.of(**given)
        with problems.collecting():
            config = config.implying(**_settle(declared, translator.defaults(everything, given), problems))
        problems.messages += find_conflicts(config)
    return config


def _known(flags: list[Flag], names: list[str], problems: Problems) -> list[Flag]:
    for name in (name for name, _ in flags if name not in names):
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=_TYPO_SIMILARITY)
        hint = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
        problems.messages.append(f"unknown flag --{name}. {hint}")
    return [flag for flag in flags if flag[0] in names]


def boolean(words: list[str], flag: str) -> bool:
    value = BOOLEANS.get(" ".join(words).lower()) if words else True
    if value is None:
        raise UsageError(f"--{flag} takes True or False, not {' '.join(words)!r}.")
    return value


def items(words: list[str]) -> list[str]:
    """A list written as `a b`, `a,b`, `[a,b]` or `"['a','b']"`."""
    parts = (part.strip().strip("'\"") for word in words for part in word.strip().strip("[]").split(","))
    return [part for part in parts if part]


def spell(config: Config, names: Collection[str]) -> str:
    """The flags that set these options to their values."""
    words: list[str] = []
    for name, value in config.as_dict().items():
        if name in names and value not in (None, ()):
            words += [f"--{name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return shlex.join(words)


def describe(item: Field[Any]) -> tuple[str, str]:
    """What a flag takes, and its default."""
    hint = _plain(item.type)
    if typing.get_origin(hint) is tuple:
        hint = typing.get_args(hint)[0]
    takes = "|".join(map(str, typing.get_args(hint))) or {bool: "", int: "N", float: "X", str: "TEXT"}[hint]
    return takes + (" ..." if item.default == () else ""), "" if item.default in (None, ()) else str(item.default)


class _Parser(argparse.ArgumentParser):
    """It leaves values as words, so that a file's and an alias's are converted like any other."""

    def __init__(self, kind: type[Config], description: str | None, aliases: Collection[str]) -> None:
        super().__init__(
            usage="%(prog)s [flags]", description=description, formatter_class=_Help, add_help=False, allow_abbrev=False
        )
        # With -h declared too, argparse would take any value that begins so for that flag.
        self.add_argument("--help", action="help", help="Show this and exit.")
        for section in kind.sections().values():
            group = self.add_argument_group(section.__doc__)
            for item in fields(section):
                takes, default = describe(item)
                text = item.metadata["help"] + (f" Default: {default}." if default else "")
                text = text.replace("%", "%%")  # argparse formats it.
                group.add_argument(f"--{item.name}", nargs="*", action=_Collect, metavar=takes, help=text)
        for alias in aliases:
            self.add_argument(f"--{alias}", nargs="*", action=_Collect, help=argparse.SUPPRESS)

    def flags(self, argv: Sequence[str]) -> list[Flag]:
        words = [re.sub(r"(?<=^--)\w[\w-]*(?==|$)", lambda name: name[0].replace("-", "_"), word) for word in argv]
        words = ["--help" if word == "-h" else word for word in words]
        known, rest = self.parse_known_args(words, argparse.Namespace(flags=[]))
        if rest and not rest[0].startswith("-"):
            raise UsageError("every value needs its flag before it, as in --name value. --help lists the flags.")
        # Only the name of an unknown flag goes on to the error message: its value might be a token.
        unknown = [*rest[:1], *(word for word in rest[1:] if word.startswith("--"))]
        return [*known.flags, *((word.lstrip("-").partition("=")[0], []) for word in unknown)]

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.flags.append((self.dest, values))


class _Help(argparse.RawDescriptionHelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        return str(action.metavar)


def _settle(declared: dict[str, Field[Any]], settings: list[Setting], problems: Problems) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for name, words, flag in settings:
        with problems.collecting():
            value = convert(declared[name], words, flag)
            if spelling.get(name) == flag or (name in chosen and name in _GATHERED_LISTS):
                value = _repeated(name, flag, chosen[name], value)
            elif chosen.get(name, value) != value:
                both = f"they set {name} to {chosen[name]} and to {value}"
                raise UsageError(f"--{spelling[name]} and --{flag} conflict: {both}. Keep one.")
            chosen[name], spelling[name] = value, flag
    return chosen


def _repeated(name: str, flag: str, earlier: Any, value: Any) -> Any:
    """A repeated flag adds to a list, and replaces anything else."""
    if isinstance(value, tuple):
        return tuple(dict.fromkeys(earlier + value))
    if value != earlier:
        both = " To train on both, give a folder, a glob or a list." * (name == "data_path")
        console.notice(f"--{flag} is given twice, so {earlier} is not used, only {value}.{both}")
    return value


def _plain(hint: Any) -> Any:
    return typing.get_args(hint)[0] if typing.get_origin(hint) in (typing.Union, types.UnionType) else hint


def convert(item: Field[Any], words: list[str], flag: str) -> Any:
    hint = _plain(item.type)
    if hint is bool:
        return None if item.default is None and words == ["None"] else boolean(words, flag)
    if typing.get_origin(hint) is tuple:
        words = words if item.name in _VERBATIM_LISTS else items(words)
        words = [] if (item.name, words) == ("gguf", ["None"]) else words
        return tuple(_scalar(typing.get_args(hint)[0], word, flag) for word in words if word)
    if not words:
        raise UsageError(f"--{flag} has no value. Give it one, or leave it out.")
    if len(words) > 1:
        raise UsageError(f"--{flag} takes one value and got {len(words)}. Quote a value that holds spaces.")
    if item.default is None and words[0] == "None" and item.name != "prompt":
        return None
    if not words[0] and item.name not in ("prompt", "system_prompt"):
        raise UsageError(f"--{flag} is empty. Give it a value, or leave it out.")
    word = NUMBERED_PROMPT_TYPES.get(words[0], words[0]) if item.name.endswith("prompt_type") else words[0]
    value = _scalar(hint, word, flag)
    for limit, (holds, wording) in _LIMITS.items():
        if limit in item.metadata and not holds(value, item.metadata[limit]):
            raise UsageError(f"--{flag} must be {wording} {item.metadata[limit]}, not {word}.")
    return value


def _scalar(hint: Any, word: str, flag: str) -> Any:
    if typing.get_origin(hint) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(hint)}
        if word.lower() not in choices:  # llama.cpp's types go by Q4_K_M too.
            raise UsageError(f"--{flag} cannot be {word!r}. Choose from {', '.join(choices)}.")
        return choices[word.lower()]
    try:
        value = hint(word)
    except ValueError:
        value = math.nan
    if hint is not str and not abs(value) < 2**63:
        raise UsageError(f"--{flag} takes a {'whole ' if hint is int else ''}number, not {word!r}.")
    return value
