"""The names that a row's parts go by, and --columns, which gives others."""

import re
import shlex
from collections.abc import Sequence

from nibbletune.data.roles import RoleNames
from nibbletune.io.errors import UsageError

COLUMNS_FLAG = "--columns"

CHOSEN = ("chosen", "preferred_output", "chosen_response", "chosen_messages")
ANSWER_TURNS = ("output_messages", "response_messages", "completion_messages")
QUESTIONS = ("question", "query", "problem")
_ANSWERS = ("output", "response", "completion", "answer", "correct_answer", "answerkey", "answer_key", "solution")
# Each part of an example, and the column names that hold it, in order of preference.
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", *QUESTIONS, "prompt_messages", "input_messages"),
    "input": ("input",),
    "response": (*CHOSEN, *_ANSWERS, *ANSWER_TURNS, "answers"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "context": ("context",),
    "prompt_type": ("prompt_type",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
PASSAGES = re.compile(r"(passage|paragraph|article|document)s?|story|contexts|background")
CHOICES = re.compile(r"choices|options|(choice|option|answer)[_ ]?[a-j\d]|[a-e]")
REASONING = re.compile(r"reasoning(_content)?|thinking|thoughts?|rationale|explanation|(complex_)?cot|chain_of_thought")
REJECTED = re.compile(r"rejected(_messages|_response)?|non_preferred_output")

_PART_OF = {name: part for part, names in NAMES.items() for name in names}
# These tell a header from a title, and a row from what is around it. A list of rows may well be called "answers".
KNOWN_ONLY_IN_HEADERS = frozenset({"answers"})  # In JSON, a list of rows may well be called so.
KNOWN = frozenset(_PART_OF) - KNOWN_ONLY_IN_HEADERS
_SINGLE_PARTS = (*NAMES, "reasoning", "solution", "answer_index", "answer_number", "rejected", "label", "media")
_REPEATABLE_PARTS = ("input", "choices", "image", "unused")
_ALL_PARTS = tuple(dict.fromkeys((*_SINGLE_PARTS, *_REPEATABLE_PARTS, *RoleNames.SETTINGS)))
_ALL_OTHERS = "*"


class Columns:
    """What --columns says. All names are in lower case."""

    def __init__(self, pairs: Sequence[str], flag: str = COLUMNS_FLAG) -> None:
        """`flag` is the one that gave the pairs, for messages. A second data set has another."""
        self.pairs = tuple(pairs)
        self.flag = flag
        self.named: dict[str, str] = {}  # From a part to its column, or to "" if it is turned off.
        self.lists: dict[str, list[str]] = {part: [] for part in _REPEATABLE_PARTS}
        self.roles = RoleNames()
        for pair in pairs:
            self._add(pair)
        listed = (*self.lists["input"], *self.lists["choices"], *self.lists["image"])
        self.required = [name for name in (*self.named.values(), *listed) if name]

    def _add(self, pair: str) -> None:
        part, equals, name = (word.strip().lower() for word in pair.partition("="))
        if part not in _SINGLE_PARTS:
            part = _PART_OF.get(part, part)  # A part also goes by its columns' names, as in `instruction=`.
        if part in ("image", "images"):
            part = "image" if name else "media"
        if not equals or part not in _ALL_PARTS:
            raise UsageError(f"{self.flag} takes PART=COLUMN pairs, not {pair!r}. The parts: {', '.join(_ALL_PARTS)}.")

        is_further_input = part == "input" and "input" in self.named
        if part in RoleNames.SETTINGS:
            self.roles.set(part, name)
        elif part == "unused" or (name and (part in ("choices", "image") or is_further_input)):
            self.lists[part].append(name)
        else:
            self.named[part] = name

    def allows_unused(self, name: str) -> bool:
        """Whether the user has said that a column, or a field inside one, may be left out."""
        return name in self.lists["unused"] or _ALL_OTHERS in self.lists["unused"]

    def flag_with(self, *pairs: str) -> str:
        """The flag to type, with these pairs added. It is given whole, since a second one would not add to a file's."""
        return f"{self.flag} {shlex.quote(','.join((*self.pairs, *pairs)))}"
