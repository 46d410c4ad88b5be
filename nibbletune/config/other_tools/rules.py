"""What the tables of other tools' flags are made of."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from nibbletune.config import data_list
from nibbletune.config.flags import boolean
from nibbletune.io import console
from nibbletune.io.errors import UsageError

Words = dict[str, list[str]]  # The words of each flag, or of each option.
Rule = Callable[[str, list[str]], Words]  # From a flag and its words to the options that it sets.

# Reasons that several tools' flags share.
ALWAYS_PACKED = "micro-batches are always packed, and a step counts examples, not packs"
CACHED = "data is tokenized once into a memory-mapped cache"
OWN_KERNELS = "the fast path chooses its kernels"
NO_TOKEN_ROLES = "the template says where an answer ends, and nothing is padded"
LORA_ONLY = "nibbletune trains LoRA adapters only"

# The names in a conversation that are understood without --columns.
_USUAL_NAMES = {
    "role_key": ("role", "from"),
    "content_key": ("content", "value"),
    "system_role": ("system",),
    "user_role": ("user", "human"),
    "assistant_role": ("assistant", "gpt", "model"),
    "call_role": ("function_call",),
    "tool_role": ("tool", "observation"),
}


@dataclass(frozen=True)
class Alias:
    """What another tool's flag means here."""

    meaning: str  # For docs/other-tools.md.
    rule: Rule = lambda flag, words: {}  # The default is for flags that are read together.
    option: str | None = None  # If it is just another name for one.


@dataclass(frozen=True)
class Tool:
    """A tool whose jobs mean more than their keys say: it has defaults of its own, or other meanings for our flags."""

    name: str
    telltales: tuple[set[str], ...]  # Keys that only it has together.
    respell: Callable[[Words, Words], Words]  # Some flags, and all of them. Returns those flags in shared spellings.
    defaults: Callable[[Words], dict[str, str]]  # Its defaults for our options, from all the flags.


def same_as(option: str) -> Alias:
    return Alias(f"`--{option}`", lambda flag, words: {option: words}, option)


def renamed(table: Mapping[str, str]) -> dict[str, Alias]:
    """Aliases that are other names for options. The table maps each option to those names, with spaces between."""
    return {flag: same_as(option) for option, flags in table.items() for flag in flags.split()}


def sets(option: str, value: str, when: bool = True) -> Alias:
    """A boolean flag that gives an option a value if it is `when`."""

    def rule(flag: str, words: list[str]) -> Words:
        return {option: [value]} if boolean(words, flag) == when else {}

    return Alias(f"{when}: `--{option} {value}`", rule)


def notice_no_effect(flag: str, reason: str) -> None:
    console.notice(f"--{flag} has no effect here: {reason}.")


def no_effect(reason: str) -> Alias:
    """A flag that is accepted with a notice."""

    def rule(flag: str, words: list[str]) -> Words:
        notice_no_effect(flag, reason)
        return {}

    return Alias(f"No effect: {reason}", rule)


def without_effect(table: Mapping[str, str]) -> dict[str, Alias]:
    """Aliases that have no effect. The table maps some flags, with spaces between, to the reason."""
    return {flag: no_effect(reason) for flags, reason in table.items() for flag in flags.split()}


def only(accepted: str | bool, reason: str, is_required: bool = False) -> Alias:
    """A flag that is refused unless its value describes what we do anyway. Several values are written `a or b`.

    One that `is_required` in its tool's jobs gets no notice, which would invite leaving it out.
    """

    def rule(flag: str, words: list[str]) -> Words:
        if " ".join(words).lower() not in spellings(accepted):
            fix = "Leave the flag out" if accepted is False else f"Set it to {accepted}"
            raise UsageError(f"--{flag} is not supported like this: {reason}. {fix}.")
        if not is_required:
            notice_no_effect(flag, reason)
        return {}

    return Alias(f"Refused unless {accepted}: {reason}", rule)


def only_off(table: Mapping[str, str]) -> dict[str, Alias]:
    """Aliases that are refused unless they are off. The table maps some flags, with spaces between, to the reason."""
    return {flag: only(False, reason) for flags, reason in table.items() for flag in flags.split()}


def in_environment(variable: str, **options: list[str]) -> Alias:
    """A flag whose value goes into an environment variable, and which also sets these options."""

    def rule(flag: str, words: list[str]) -> Words:
        os.environ[variable] = " ".join(words)
        return options

    meaning = f"Sets `{variable}`"
    for name, words in options.items():
        meaning += f", and `--{name} {words[0]}`"
    return Alias(meaning, rule)


def spellings(value: str | bool) -> tuple[str, ...]:
    """The ways to write a boolean, or each value of `a or b`."""
    if isinstance(value, str):
        return tuple(value.split(" or "))
    return ("", "true", "1", "yes") if value else ("false", "0", "0.0", "no", "none")


def is_switch(words: list[str]) -> bool:
    """Whether the words only turn something on or off."""
    return " ".join(words).lower() in (*spellings(True), *spellings(False))


def text_of(flags: Words, flag: str, default: str = "") -> str:
    """A flag's words as one text."""
    return " ".join(flags[flag]) if flag in flags else default


def is_on(flags: Words, flag: str) -> bool:
    return flag in flags and text_of(flags, flag).lower() not in spellings(False)


def is_mapping(words: list[str]) -> bool:
    """Whether the words are a mapping from a YAML file, which comes as JSON."""
    return " ".join(words).startswith('{"')


def mapping(flag: str, words: list[str]) -> dict[str, Any]:
    return _nested(flag, words, dict[str, Any], "a mapping")


def mappings(flag: str, words: list[str]) -> list[dict[str, Any]]:
    return _nested(flag, words, list[dict[str, Any]], "a list of mappings")


def _nested(flag: str, words: list[str], shape: Any, wording: str) -> Any:
    """A nested value, which a YAML file gives as JSON."""
    try:
        return msgspec.convert(json.loads(" ".join(words)), shape)
    except (ValueError, msgspec.ValidationError):
        raise UsageError(f"{flag} takes {wording}, in a --config file.") from None


def data_options(entries: list[data_list.Entry], has_test_set: bool = False) -> Words:
    """The options that name these data sets.

    One data set gets the plain options, so that --data_path can replace it. But a test set would get them too.
    """
    if has_test_set:
        return {"data_path": [data_list.spell(entries)]}
    if len(entries) > 1:
        return _list_options(entries)
    (entry,) = entries
    values = {
        "data_path": entry.path,
        "dataset_config": entry.config,
        "dataset_split": entry.split,
        "columns": entry.columns,
        "prompt_type": entry.prompt_type,
    }
    return {name: [value] if isinstance(value, str) else list(value) for name, value in values.items() if value}


def _list_options(entries: list[data_list.Entry]) -> Words:
    """The options for several data sets. A prompt type that they all have becomes the run's."""
    prompt_type = entries[0].prompt_type
    if prompt_type and all(entry.prompt_type == prompt_type for entry in entries):
        entries = [msgspec.structs.replace(entry, prompt_type=None) for entry in entries]
        return {"data_path": [data_list.spell(entries)], "prompt_type": [prompt_type]}
    return {"data_path": [data_list.spell(entries)]}


def role_columns(names: Iterable[tuple[str, Any]]) -> tuple[str, ...]:
    """Pairs for --columns, from settings such as user_role and a data set's name for each. The usual ones need none."""
    return tuple(f"{setting}={name}" for setting, name in names if name and name not in _USUAL_NAMES[setting])


def notice_template_unused(flag: str, name: str) -> None:
    notice_no_effect(f"{flag} {name}", "the tokenizer's own template is used, or alpaca if it has none")
