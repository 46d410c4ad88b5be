"""Command lines and YAML files, turned into a script's config by a parser that is generated from its fields."""

import argparse
import difflib
import operator
import re
import shlex
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from nibbletune import __version__
from nibbletune.config import config_file
from nibbletune.config.options import EXCLUSIVE, NUMBERED_PROMPT_TYPES, Config, alternatives_to
from nibbletune.io import console
from nibbletune.io.errors import Problems, UsageError

ScriptConfig = TypeVar("ScriptConfig", bound=Config)
Flag = tuple[str, list[str]]  # A name and the words after it.

BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_METAVARS = {bool: "", int: "N", float: "X", str: "TEXT"}
_NUMBER_LIMIT = 2**63
_FLAG_NAME = re.compile(r"(?<=^--)\w[\w-]*(?==|$)")
_LIMITS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TYPO_SIMILARITY = 0.85  # Below this, the nearest name is mostly of something else.
_GATHERED_LISTS = ("report_to", "special_tokens")  # Several keys of other tools add to each.
_VERBATIM_LISTS = ("stop", "special_tokens", "sweep", "compare")  # Their items may hold commas, brackets and spaces.


class Setting(NamedTuple):
    """A value for one of our options, still in words."""

    option: str
    words: list[str]
    flag: str  # What the user typed for the option.


class FlagTranslator:
    """Other tools' flags, and how they become our options. This one knows none."""

    names: Collection[str] = ()
    combined: Collection[str] = ()  # These make one option together, so some may be in a file and some on the line.

    def command(self, argv: list[str]) -> list[str]:
        """The command line, with any subcommand turned into a flag."""
        return argv

    def unnested(self, flags: list[Flag]) -> list[Flag]:
        """A file's flags, with any mapping of further flags unpacked."""
        return flags

    def translate(self, flags: list[Flag], all_flags: dict[str, list[str]], problems: Problems) -> list[Setting]:
        """The settings that a file's or a line's `flags` make. `all_flags` are those of both."""
        return [Setting(name, words, name) for name, words in flags]

    def defaults(self, all_flags: dict[str, list[str]], given: dict[str, Any]) -> list[Setting]:
        """Another tool's defaults, for the options that are not given."""
        return []


def parse(
    kind: type[ScriptConfig],
    argv: Sequence[str],
    description: str | None,
    translator: FlagTranslator | None = None,
    keywords: Mapping[str, Any] | None = None,
    find_conflicts: Callable[[ScriptConfig], Iterable[str]] = lambda config: (),
) -> ScriptConfig:
    """A script's config. Keywords count as flags, which win over a file. All that is wrong is said at once."""
    declared = kind.declared()
    translator = translator or FlagTranslator()
    parser = _Parser(kind, description, translator.names)
    line_flags = parser.flags(translator.command(list(argv)))
    line_flags += config_file.from_keywords(keywords or {})

    with Problems() as problems:
        file_flags = translator.unnested(_config_file_flags(line_flags, declared, problems))
        if any(name in translator.combined for name, _ in line_flags):  # Then they are all read as the line's.
            line_flags = [(name, words) for name, words in file_flags if name in translator.combined] + line_flags
            file_flags = [(name, words) for name, words in file_flags if name not in translator.combined]
        all_flags = dict(file_flags + line_flags)

        def values_of(flags: list[Flag]) -> dict[str, Any]:
            known = _known_flags(flags, [*declared, *translator.names], problems)
            return _values(translator.translate(known, all_flags, problems), declared, problems)

        from_file = values_of(file_flags)
        from_line = values_of(line_flags)
        overruled = alternatives_to([name for name, value in from_line.items() if value], EXCLUSIVE)
        given = {name: value for name, value in from_file.items() if name not in overruled} | from_line

        config = kind.of(**given)
        with problems.collecting():
            defaults = _values(translator.defaults(all_flags, given), declared, problems)
            config = config.implying(**defaults)
        problems.messages += find_conflicts(config)
    return config


def _config_file_flags(line_flags: list[Flag], declared: dict[str, Field[Any]], problems: Problems) -> list[Flag]:
    """The flags in the file that --config names, if it names one."""
    settings = [Setting(name, words, name) for name, words in line_flags if name == "config"]
    path = _values(settings, declared, problems).get("config")
    if not path:
        return []
    return config_file.read(Path(path).expanduser(), declared, problems)


def _known_flags(flags: list[Flag], names: list[str], problems: Problems) -> list[Flag]:
    """The flags that have one of these names. Each of the others is a problem."""
    known = []
    for name, words in flags:
        if name in names:
            known.append((name, words))
            continue
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=_TYPO_SIMILARITY)
        hint = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
        problems.messages.append(f"unknown flag --{name}. {hint}")
    return known


def boolean(words: list[str], flag: str) -> bool:
    """The value of a boolean flag. With no words, it is True."""
    if not words:
        return True
    text = " ".join(words)
    if text.lower() not in BOOLEANS:
        raise UsageError(f"--{flag} takes True or False, not {text!r}.")
    return BOOLEANS[text.lower()]


def items(words: list[str]) -> list[str]:
    """The items of a list written as `a b`, `a,b`, `[a,b]` or `"['a','b']"`."""
    pieces = [piece for word in words for piece in word.strip().strip("[]").split(",")]
    unquoted = [piece.strip().strip("'\"") for piece in pieces]
    return [item for item in unquoted if item]


def spell(config: Config, names: Collection[str]) -> str:
    """The flags that set these options to their values."""
    words = []
    for name, value in config.as_dict().items():
        if name in names and value is not None:
            values = value if isinstance(value, tuple) else (value,)
            words += [f"--{name}={item}" for item in values]
    return shlex.join(words)


def describe(option: Field[Any]) -> tuple[str, str]:
    """What a flag takes, and its default."""
    hint = _without_none(option.type)
    if typing.get_origin(hint) is tuple:
        hint = typing.get_args(hint)[0]
    choices = typing.get_args(hint)
    takes = "|".join(map(str, choices)) if choices else _METAVARS[hint]
    if option.default == ():
        takes += " ..."
    default = "" if option.default in (None, ()) else str(option.default)
    return takes, default


class _Parser(argparse.ArgumentParser):
    """Splits a command line into flags, and writes --help.

    It leaves values as words, without argparse's `type=`, so that a file's and an alias's are converted like any other.
    """

    def __init__(self, kind: type[Config], description: str | None, aliases: Collection[str]) -> None:
        super().__init__(
            usage="%(prog)s [flags]", description=description, formatter_class=_Help, add_help=False, allow_abbrev=False
        )
        # With -h declared too, argparse would take any value that begins so for that flag.
        self.add_argument("--help", action="help", help="Show this and exit.")
        self.add_argument("--version", action="version", version=f"nibbletune {__version__}", help="Show the version.")
        for section in kind.sections().values():
            group = self.add_argument_group(section.__doc__)
            for option in fields(section):
                takes, default = describe(option)
                text = option.metadata["help"]
                if default:
                    text += f" Default: {default}."
                text = text.replace("%", "%%")  # argparse formats it.
                group.add_argument(f"--{option.name}", nargs="*", action=_Collect, metavar=takes, help=text)
        for alias in aliases:
            self.add_argument(f"--{alias}", nargs="*", action=_Collect, help=argparse.SUPPRESS)

    def flags(self, argv: Sequence[str]) -> list[Flag]:
        """The line's flags in order, and then the unknown ones."""
        words = [_in_our_spelling(word) for word in argv]
        namespace, rest = self.parse_known_args(words, argparse.Namespace(flags=[]))
        if rest and not rest[0].startswith("-"):
            raise UsageError("every value needs its flag before it, as in --name value. --help lists the flags.")
        # Only the name of an unknown flag goes on to the error message: its value might be a token.
        unknown = rest[:1] + [word for word in rest[1:] if word.startswith("--")]
        unknown_names = [word.lstrip("-").partition("=")[0] for word in unknown]
        return namespace.flags + [(name, []) for name in unknown_names]

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Collect(argparse.Action):
    """Keeps every use of a flag, in the order of the line."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.flags.append((self.dest, values))


class _Help(argparse.RawDescriptionHelpFormatter):
    """Shows what a flag takes just once, where argparse would write `[X ...]`."""

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        return str(action.metavar)


def _in_our_spelling(word: str) -> str:
    """The word, with underscores for the hyphens in a flag's name, and with -h written out."""
    if word == "-h":
        return "--help"
    return _FLAG_NAME.sub(lambda name: name[0].replace("-", "_"), word)


def _values(settings: list[Setting], declared: dict[str, Field[Any]], problems: Problems) -> dict[str, Any]:
    """Each option's value. Two flags that give one option different values are a problem."""
    values: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for name, words, flag in settings:
        with problems.collecting():
            value = convert(declared[name], words, flag)
            if name in values:
                earlier = values[name]
                if set_by[name] == flag or name in _GATHERED_LISTS:
                    value = _repeated(name, flag, earlier, value)
                elif earlier != value:
                    clash = f"they set {name} to {earlier} and to {value}"
                    raise UsageError(f"--{set_by[name]} and --{flag} conflict: {clash}. Keep one.")
            values[name] = value
            set_by[name] = flag
    return values


def _repeated(name: str, flag: str, earlier: Any, value: Any) -> Any:
    """The value of a repeated flag, which adds to a list and replaces anything else."""
    if isinstance(value, tuple):
        are_names = all(isinstance(item, str) for item in value)  # Two numbers may well be the same.
        return tuple(dict.fromkeys(earlier + value)) if are_names else earlier + value
    if value != earlier:
        advice = " To train on both, give a folder, a glob or a list." if name == "data_path" else ""
        console.notice(f"--{flag} is given twice, so {earlier} is not used, only {value}.{advice}")
    return value


def _without_none(hint: Any) -> Any:
    """The X of `X | None`, or else the type itself."""
    is_optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint)[0] if is_optional else hint


def convert(option: Field[Any], words: list[str], flag: str) -> Any:
    """An option's value, from the words after its flag. msgspec would know neither `yes` nor `a,b`."""
    hint = _without_none(option.type)
    if option.default is None and words == ["None"] and option.name != "prompt":
        return None
    if hint is bool:
        return boolean(words, flag)
    if typing.get_origin(hint) is tuple:
        return _list(option.name, typing.get_args(hint)[0], words, flag)

    word = _one_word(option.name, words, flag)
    if option.name.endswith("prompt_type"):
        word = NUMBERED_PROMPT_TYPES.get(word, word)
    value = _scalar(hint, word, flag)
    for limit, (holds, wording) in _LIMITS.items():
        if limit in option.metadata and not holds(value, option.metadata[limit]):
            raise UsageError(f"--{flag} must be {wording} {option.metadata[limit]}, not {word}.")
    return value


def _list(name: str, item_hint: Any, words: list[str], flag: str) -> tuple[Any, ...]:
    if name not in _VERBATIM_LISTS:
        words = items(words)
    if name == "gguf" and words == ["None"]:
        return ()
    return tuple(_scalar(item_hint, word, flag) for word in words if word)


def _one_word(name: str, words: list[str], flag: str) -> str:
    if not words:
        raise UsageError(f"--{flag} has no value. Give it one, or leave it out.")
    if len(words) > 1:
        raise UsageError(f"--{flag} takes one value and got {len(words)}. Quote a value that holds spaces.")
    if not words[0] and name not in ("prompt", "system_prompt"):
        raise UsageError(f"--{flag} is empty. Give it a value, or leave it out.")
    return words[0]


def _scalar(hint: Any, word: str, flag: str) -> Any:
    if hint is str:
        return str(word)
    if typing.get_origin(hint) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(hint)}
        if word.lower() not in choices:  # llama.cpp's types go by Q4_K_M too.
            raise UsageError(f"--{flag} cannot be {word!r}. Choose from {', '.join(choices)}.")
        return choices[word.lower()]
    with suppress(ValueError):
        number = hint(word)
        if abs(number) < _NUMBER_LIMIT:  # Neither infinity nor NaN is.
            return number
    expected = "a whole number" if hint is int else "a number"
    raise UsageError(f"--{flag} takes {expected}, not {word!r}.")
