"""What the tables of other tools' flags are made of."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nibbletune.config import data_list
from nibbletune.config.flags import boolean
from nibbletune.io import console
from nibbletune.io.errors import UsageError

Words = dict[str, list[str]]  # Of each flag, or of each option.
Rule = Callable[[str, list[str]], Words]

# Reasons that several tools' flags share.
ALWAYS_PACKED = "passes are always packed, and a step counts examples, not packs"
CACHED = "data is tokenized once into a memory-mapped cache"
OWN_KERNELS = "the fast path chooses its kernels"
NO_TOKEN_ROLES = "the template says where an answer ends, and nothing is padded"
LORA_ONLY = "nibbletune trains LoRA adapters only"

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
    meaning: str  # For docs/other-tools.md.
    rule: Rule = lambda flag, words: {}  # The default is for flags that are read together.
    option: str | None = None  # If it is just another name for one.


@dataclass(frozen=True)
class Tool:
    """One whose files mean more than their keys say."""

    name: str
    telltales: tuple[set[str], ...]  # Keys that only it has together.
    respell: Callable[[Words, Words], Words]  # Some flags, and all of them. Returns those flags in shared spellings.
    defaults: Callable[[Words], dict[str, str]]  # Of our options, from all the flags.


def same_as(option: str) -> Alias:
    return Alias(f"`--{option}`", lambda flag, words: {option: words}, option)


def renamed(table: Mapping[str, str]) -> dict[str, Alias]:
    """From each option to its other names."""
    return {flag: same_as(option) for option, flags in table.items() for flag in flags.split()}


def sets(option: str, value: str, when: bool = True) -> Alias:
    return Alias(
        f"{when}: `--{option} {value}`", lambda flag, words: {option: [value]} if boolean(words, flag) == when else {}
    )


def no_effect(reason: str) -> Alias:
    def rule(flag: str, words: list[str]) -> Words:
        console.notice(f"--{flag} has no effect here: {reason}.")
        return {}

    return Alias(f"No effect: {reason}", rule)


def noted(table: Mapping[str, str]) -> dict[str, Alias]:
    """From some flags to the reason why they have no effect."""
    return {flag: no_effect(reason) for flags, reason in table.items() for flag in flags.split()}


def only(accepted: str | bool, reason: str) -> Alias:
    """A flag with values that describe what we do anyway. Several are written `a or b`."""

    def rule(flag: str, words: list[str]) -> Words:
        if " ".join(words).lower() not in spellings(accepted):
            fix = "Leave the flag out" if accepted is False else f"Set it to {accepted}"
            raise UsageError(f"--{flag} is not supported like this: {reason}. {fix}.")
        return no_effect(reason).rule(flag, words)

    return Alias(f"Refused unless {accepted}: {reason}", rule)


def lacking(table: Mapping[str, str]) -> dict[str, Alias]:
    """From flags that must be off to the reason."""
    return {flag: only(False, reason) for flags, reason in table.items() for flag in flags.split()}


def in_environment(variable: str, **options: list[str]) -> Alias:
    def rule(flag: str, words: list[str]) -> Words:
        os.environ[variable] = " ".join(words)
        return options

    return Alias(
        f"Sets `{variable}`" + "".join(f", and `--{name} {words[0]}`" for name, words in options.items()), rule
    )


def spellings(value: str | bool) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.split(" or "))
    return ("", "true", "1", "yes") if value else ("false", "0", "0.0", "no", "none")


def is_on(flags: Words, flag: str) -> bool:
    return flag in flags and " ".join(flags[flag]).lower() not in spellings(False)


def nested(flag: str, words: list[str], kind: type) -> Any:
    """A mapping, or a list of them, which a YAML file gives as JSON."""
    try:
        value = json.loads(" ".join(words))
    except ValueError:
        value = None
    if not isinstance(value, kind) or (isinstance(value, list) and not all(isinstance(item, dict) for item in value)):
        raise UsageError(f"{flag} takes {'a mapping' if kind is dict else 'a list of mappings'}, in a --config file.")
    return value


def data_options(entries: list[data_list.Entry], has_test_set: bool = False) -> Words:
    """One data set gets the plain options, so that --data_path can replace it. But a test set would get them too."""
    if has_test_set:
        return {"data_path": [data_list.spell(entries)]}
    if len(entries) > 1:
        types = {entry.prompt_type for entry in entries}
        shared = types.pop() if len(types) == 1 else None
        listed = [entry._replace(prompt_type=None) for entry in entries] if shared else entries
        return {"data_path": [data_list.spell(listed)]} | ({"prompt_type": [shared]} if shared else {})
    (entry,) = entries
    names = "data_path", "dataset_config", "dataset_split", "columns", "prompt_type"
    return {
        name: [value] if isinstance(value, str) else list(value)
        for name, value in zip(names, entry, strict=True)
        if value
    }


def role_columns(names: Iterable[tuple[str, Any]]) -> tuple[str, ...]:
    """Pairs for --columns, from settings such as user_role and a data set's name for each. The usual ones need none."""
    return tuple(f"{setting}={name}" for setting, name in names if name and name not in _USUAL_NAMES[setting])


def own_template(flag: str, name: str) -> None:
    console.notice(
        f"--{flag} {name} has no effect here: the tokenizer's own template is used, or alpaca if it has none."
    )
