"""What a row's columns mean, told from their names or from --columns."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nibbletune.data import bookkeeping, columns
from nibbletune.data.columns import Columns
from nibbletune.data.messages import MEDIA, TRAINED_MARKS, TURN_MARKS
from nibbletune.io.errors import WrongColumns

_WHOLE = ["text", "input", "response"]  # Alone in a row, any of these is a text to train whole.
_MODIFIERS = ("system", "history", "tools", "context", "prompt_type", "chat_template_kwargs")
_SETTINGS = ("prompt_type", "chat_template_kwargs", "label", "answer_index", "answer_number")  # Read, but not rendered.
_VERDICTS = ("kto_tag", "desirable", "is_desirable", "thumbs_up")
_POSSIBLE_VERDICTS = ("label", *TRAINED_MARKS)
_CLASSES = ("category", "label", "intent", "class", "sentiment")
_SHOWN_COLUMNS, _SHOWN_CHARACTERS = 20, 60


@dataclass(frozen=True)
class Schema:
    """The meaning of one set of columns, which it spells as the rows do."""

    asked: Columns
    columns: dict[str, str]  # From a part to its column.
    inputs: tuple[str, ...]  # Further texts that go with the prompt, such as a passage.
    choices: tuple[str, ...]
    media: tuple[str, ...]  # These must be empty.
    unused: tuple[str, ...]
    exempt: frozenset[str]  # Their text is not meant to be in the example.
    label_is_verdict: bool  # Otherwise it may as well number classes.
    unused_rejected: str  # The column of a rejected answer that this objective has no use for.

    @cached_property
    def description(self) -> str:
        pairs = [*self.columns.items(), *(("input", name) for name in self.inputs)]
        pairs += [("choices", name) for name in self.choices]
        used = ", ".join(f"{part}={column}" for part, column in pairs)
        return used + (f" (unused: {', '.join(self.unused)})" if self.unused else "")

    @property
    def has_prompt(self) -> bool:
        return _has_prompt(self.columns)

    @property
    def is_like_kto(self) -> bool:
        """TRL's and LLaMA-Factory's layouts for labelled answers."""
        return "messages" in self.columns or self.columns.get("response", "").strip().lower() == "completion"

    def may_leave_out(self, key: str) -> bool:
        """Of a column, or a field inside one."""
        name = key.strip().lower()
        return name in TURN_MARKS or self.asked.allows_unused(name) or self.asked.roles.keys.get(name) == "role"


class SchemaFinder:
    """With `answered` off, a row needs only its prompt. With `compares` off, a rejected answer is unused."""

    def __init__(self, pairs: Sequence[str], answered: bool, compares: bool) -> None:
        self.asked, self.answered, self.compares = Columns(pairs), answered, compares
        self.known_columns = {*columns.KNOWN, *self.asked.required}
        self._found: dict[tuple[str, ...], Schema] = {}

    def of(self, row: dict[str, Any]) -> Schema:
        names = tuple(row)
        if names not in self._found:
            self._found[names] = self._detect(row)
        return self._found[names]

    def _detect(self, row: dict[str, Any]) -> Schema:
        asked, named = self.asked, self.asked.named
        spelling = {column.strip().lower(): column for column in row}
        if missing := [name for name in asked.required if name not in spelling]:
            raise WrongColumns(f"--columns names {missing[0]!r}, which is missing. The columns are: {_samples(row)}")
        free = [name for name in spelling if name not in (*asked.required, *asked.lists["unused"])]
        found = self._find_parts(free)
        if not (main_parts := self._main_parts(found, [*free, *asked.required])):
            raise WrongColumns(f"cannot tell what to train on. The columns are: {_samples(row)}. {_advice(free)}")

        parts = {part: found[part] for part in (*main_parts, *_MODIFIERS) if part in found}
        rejected = named.get("rejected", _rejected_column(free, found.get("response", "")))
        verdict = self._verdict_column(free, parts)
        free = [name for name in free if name not in parts.values()]
        further = self._answers_further_parts(parts, free, bool(rejected))
        further |= {"rejected": rejected if self.compares else "", "label": verdict}
        parts |= {part: name for part, name in further.items() if name}
        inputs = self._inputs(parts, free)
        choices = self._choices(parts, free)
        media = [named["media"]] if "media" in named else [name for name in free if MEDIA.fullmatch(name)]

        used = {spelling[name] for name in (*parts.values(), *inputs, *choices)}
        exempt = self._turned_off(free) | {parts[part] for part in _SETTINGS if part in parts}
        exempt |= {rejected} if rejected and not self.compares else set()
        return Schema(
            asked,
            columns={part: spelling[name] for part, name in parts.items()},
            inputs=tuple(spelling[name] for name in inputs),
            choices=tuple(spelling[name] for name in choices),
            media=tuple(spelling[name] for name in media if name),
            unused=tuple(column for column in row if column not in used),
            exempt=frozenset(spelling[name] for name in exempt),
            label_is_verdict="label" in named or verdict in _VERDICTS,
            unused_rejected=spelling[rejected] if rejected and not self.compares else "",
        )

    def _find_parts(self, free: list[str]) -> dict[str, str]:
        """A column for each part that has one. `free` are those that --columns says nothing about."""
        named = self.asked.named
        found = {part: name for part, names in columns.NAMES.items() for name in reversed(names) if name in free}
        if named.keys() & {"prompt", "response", "text"} and "messages" not in named:
            found.pop("messages", None)
        if pointer := named.get("answer_index") or named.get("answer_number"):
            found["response"] = pointer
        found = {part: name for part, name in (found | named).items() if name}
        # In h2ogpt's rows, `context` is earlier text before an `output` that is trained whole.
        if "context" in found and not _has_prompt(found) and found.get("response", "output") != "output":
            found["prompt"] = found.pop("context")
        return found

    def _main_parts(self, found: dict[str, str], names: list[str]) -> list[str]:
        """Empty if the columns are ambiguous."""
        if "messages" in found:
            return ["messages", "prompt", "response", *["input"] * ("input" in self.asked.named)]
        if "text" in self.asked.named:
            return ["text"]
        if _has_prompt(found) and ("response" in found or not self.answered):
            return ["prompt", "input", "response"]
        parts = [part for part in _WHOLE if part in found][:1]
        explained = [found.get(part) for part in (*parts, *_MODIFIERS, "rejected")]
        others = [name for name in names if name not in explained and not _is_beside_the_point(name)]
        is_lone_answer = parts == ["response"] and (others or found["response"] not in ("output", *columns.CHOSEN))
        return [] if is_lone_answer or (others and self.answered) else parts

    def _answers_further_parts(self, parts: dict[str, str], free: list[str], has_pairs: bool) -> dict[str, str]:
        """What leads up to the answer. Beside a pair it is of neither side, and one who names the answer means that."""
        named, found = self.asked.named, {}
        if _has_prompt(parts) and not has_pairs and "response" not in named:
            found["reasoning"] = next(filter(columns.REASONING.fullmatch, free), "")
            found["solution"] = "solution" if "solution" in free and "messages" not in parts else ""
        further = ("reasoning", "solution", "answer_index", "answer_number")
        return found | {part: named[part] for part in further if part in named}

    def _inputs(self, parts: dict[str, str], free: list[str]) -> list[str]:
        if not _has_prompt(parts):
            return []
        questions = [name for name in free if name in columns.QUESTIONS and "messages" not in parts]
        passages = [name for name in free if columns.PASSAGES.fullmatch(name)]
        return [*questions[:1], *passages, *self.asked.lists["input"]]

    def _choices(self, parts: dict[str, str], free: list[str]) -> list[str]:
        if self.asked.lists["choices"] or "choices" in self.asked.named or not _has_prompt(parts):
            return self.asked.lists["choices"]
        names = sorted(filter(columns.CHOICES.fullmatch, free))
        if lists := [name for name in names if name in ("choices", "options")]:
            return lists[:1]
        # answer_1 and answer_2 may be two right answers. With letters, they are choices.
        names = [name for name in names if not (name.startswith("answer") and name[-1].isdigit())]
        return names if len(names) > 1 else []

    def _verdict_column(self, free: list[str], parts: dict[str, str]) -> str:
        candidates = [name for name in (*_VERDICTS, *_POSSIBLE_VERDICTS) if name in free and "text" not in parts]
        return self.asked.named.get("label", candidates[0] if candidates else "")

    def _turned_off(self, free: list[str]) -> set[str]:
        """The columns that the user has left out: as with `system=`, or by naming one text to train whole."""
        named = self.asked.named
        if named.get("text"):
            return set(free)
        patterns = {"media": MEDIA, "choices": columns.CHOICES, "reasoning": columns.REASONING}
        patterns |= {"rejected": columns.REJECTED}
        names = columns.NAMES | {"label": (*_VERDICTS, *_POSSIBLE_VERDICTS)}
        left_out = set()
        for part in (part for part, column in named.items() if not column):
            left_out |= set(free) & set(names.get(part, (part,)))
            left_out |= set(filter(patterns[part].fullmatch, free)) if part in patterns else set()
        return left_out


def _has_prompt(parts: dict[str, str]) -> bool:
    return bool(parts.keys() & {"messages", "prompt", "input"})


def _is_beside_the_point(name: str) -> bool:
    return bool(columns.REJECTED.fullmatch(name) or bookkeeping.IDENTIFIERS.fullmatch(bookkeeping.plain_name(name)))


def _rejected_column(names: list[str], chosen: str) -> str:
    """Of several, the one that is named like the chosen answer's."""
    twin = chosen.replace("chosen", "rejected")
    return min(filter(columns.REJECTED.fullmatch, names), key=lambda name: name != twin, default="")


def _samples(row: dict[str, Any]) -> str:
    def sample(value: Any) -> str:
        text = repr(value[:_SHOWN_CHARACTERS] if isinstance(value, str) else value)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."

    shown = list(row)[:_SHOWN_COLUMNS]
    return f"{', '.join(shown)} ({'; '.join(f'{name}: {sample(row[name])}' for name in shown)})" if row else "none"


def _advice(names: list[str]) -> str:
    """A guess would be copied, and a wrong one trains the wrong thing. Only a text beside its class is sure enough."""
    classes = [name for name in names if name in _CLASSES]
    is_classified = "text" in names and len(classes) == 1
    pair = shlex.quote(f"prompt=text,response={classes[0]}") if is_classified else "prompt=COLUMN,response=COLUMN"
    return f"Say which is which, as in --columns {pair}, or train on one column whole with --columns text=COLUMN"
