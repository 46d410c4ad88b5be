"""What a row's columns mean, told from their names or from --columns."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nibbletune.data import bookkeeping, columns
from nibbletune.data.columns import COLUMNS_FLAG, Columns
from nibbletune.data.groups import RowKind
from nibbletune.data.messages import TRAINED_MARKS, TURN_MARKS
from nibbletune.data.parts import PICTURES, SOUND_OR_VIDEO
from nibbletune.io.errors import WrongColumns

_WHOLE = ["text", "input", "response"]  # Alone in a row, any of these is a text to train whole.
_MODIFIERS = ("system", "history", "tools", "context", "prompt_type", "chat_template_kwargs")
_BESIDE_A_PROMPT = {name for part in _MODIFIERS if part != "context" for name in columns.NAMES[part]}
_SETTINGS = ("prompt_type", "chat_template_kwargs", "label", "answer_index", "answer_number")  # Read, but not rendered.
_VERDICTS = ("kto_tag", "desirable", "is_desirable", "thumbs_up")
_POSSIBLE_VERDICTS = ("label", *TRAINED_MARKS)
_CLASSES = ("category", "label", "intent", "class", "sentiment")
_MEDIA = re.compile(f"{PICTURES.pattern}|{SOUND_OR_VIDEO.pattern}")
_PART_PATTERNS = {  # The parts whose columns are known by a pattern.
    "media": _MEDIA,
    "choices": columns.CHOICES,
    "reasoning": columns.REASONING,
    "rejected": columns.REJECTED,
}
_SHOWN_COLUMNS = 20
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Schema:
    """The meaning of one set of columns, which it spells as the rows do."""

    asked: Columns  # What --columns says.
    columns: dict[str, str]  # From a part to its column.
    inputs: tuple[str, ...]  # Further texts that go with the prompt, such as a passage.
    choices: tuple[str, ...]
    pictures: tuple[str, ...]
    sound_or_video: tuple[str, ...]  # These must be empty.
    unused: tuple[str, ...]
    exempt: frozenset[str]  # Their text is not meant to be in the example.
    label_is_verdict: bool  # Otherwise it may as well number classes.
    unused_rejected: str  # The column of a rejected answer that this objective has no use for.

    @cached_property
    def description(self) -> str:
        pairs = list(self.columns.items())
        pairs += [("input", name) for name in self.inputs]
        pairs += [("choices", name) for name in self.choices]
        pairs += [("image", name) for name in self.pictures]
        used = ", ".join(f"{part}={column}" for part, column in pairs)
        return f"{used} (unused: {', '.join(self.unused)})" if self.unused else used

    @property
    def has_prompt(self) -> bool:
        return _has_prompt(self.columns)

    @property
    def is_like_kto(self) -> bool:
        """Whether it is one of TRL's and LLaMA-Factory's layouts for labelled answers."""
        return "messages" in self.columns or self.columns.get("response", "").strip().lower() == "completion"

    @property
    def lists_answers(self) -> bool:
        """Whether the response's column is named as SQuAD's, which has several right answers."""
        return self.columns.get("response", "").strip().lower() == "answers"

    def may_leave_out(self, key: str) -> bool:
        """Whether a column, or a field inside one, may be missing from the example."""
        name = key.strip().lower()
        return name in TURN_MARKS or self.asked.allows_unused(name) or self.asked.roles.keys.get(name) == "role"


class SchemaFinder:
    """Finds the schema of each set of columns, once.

    `kind` is as `RowParser` has it. Its methods take column names in lower case. The `free` ones are those that
    --columns says nothing about.
    """

    def __init__(self, pairs: Sequence[str], kind: RowKind | None, flag: str = COLUMNS_FLAG) -> None:
        self.asked = Columns(pairs, flag)
        self.kind = kind
        self.answered = kind is not None and not kind.is_prompt
        self.compares = kind is not None and kind.compares
        self.known_columns = {*columns.KNOWN, *self.asked.required}
        self._schemas: dict[tuple[str, ...], Schema] = {}

    def of(self, row: dict[str, Any]) -> Schema:
        names = tuple(row)
        if names not in self._schemas:
            self._schemas[names] = self._detect(row)
        return self._schemas[names]

    def _detect(self, row: dict[str, Any]) -> Schema:
        asked = self.asked
        named = asked.named
        spelling = {column.strip().lower(): column for column in row}
        for name in asked.required:
            if name not in spelling:
                raise WrongColumns(f"{asked.flag} names {name!r}, which is missing. The columns are: {_samples(row)}")

        free = [name for name in spelling if name not in (*asked.required, *asked.lists["unused"])]
        held_back = self._held_back(free)
        free = [name for name in free if name not in held_back]
        candidates = self._candidates(free)
        media = [named["media"]] if "media" in named else list(filter(_MEDIA.fullmatch, free))
        sound_or_video = list(filter(SOUND_OR_VIDEO.fullmatch, media))
        pictures = asked.lists["image"] or _picture_columns(
            [name for name in media if name not in ("", *sound_or_video)]
        )
        if pictures and not _has_prompt(candidates) and "text" not in named:
            candidates = self._beside_a_picture(candidates, [name for name in free if name not in media])
            main_parts = ["prompt", "response"] if "response" in candidates or not self.answered else []
        else:
            main_parts = self._main_parts(candidates, [*free, *asked.required])
        if not main_parts:
            advice = _advice(free, asked.flag, has_pictures=bool(pictures))
            raise WrongColumns(f"cannot tell what to train on. The columns are: {_samples(row)}. {advice}")
        parts = {part: candidates[part] for part in (*main_parts, *_MODIFIERS) if part in candidates}
        rejected = named.get("rejected", _rejected_column(free, candidates.get("response", "")))
        unused_rejected = "" if self.compares else rejected
        verdict = self._verdict_column(free, parts)

        free = [name for name in free if name not in parts.values()]
        parts |= self._further_parts_of_answer(parts, free, has_pairs=bool(rejected))
        if rejected and self.compares:
            parts["rejected"] = rejected
        if verdict:
            parts["label"] = verdict
        inputs = self._inputs(parts, free)
        choices = self._choices(parts, free)

        used = {spelling[name] for name in (*parts.values(), *inputs, *choices, *pictures)}
        exempt = self._turned_off(free) | held_back | {parts[part] for part in _SETTINGS if part in parts}
        exempt.update(pictures)
        if unused_rejected:
            exempt.add(unused_rejected)
        return Schema(
            asked,
            columns={part: spelling[name] for part, name in parts.items()},
            inputs=tuple(spelling[name] for name in inputs),
            choices=tuple(spelling[name] for name in choices),
            pictures=tuple(spelling[name] for name in pictures),
            sound_or_video=tuple(spelling[name] for name in sound_or_video),
            unused=tuple(column for column in row if column not in used),
            exempt=frozenset(spelling[name] for name in exempt),
            label_is_verdict="label" in named or verdict in _VERDICTS,
            unused_rejected=spelling[unused_rejected] if unused_rejected else "",
        )

    def _held_back(self, free: list[str]) -> set[str]:
        """Of a row that is kept as a prompt, the columns that must reach neither that nor its reference unasked."""
        if not self.kind or not self.kind.is_prompt:
            return set()
        answers = {name for name in free if name in columns.NAMES["response"] or columns.REASONING.fullmatch(name)}
        # A short answer is a better reference than a worked one, or than a list of several.
        reference = _first_present(columns.NAMES["response"], answers - {"answers"})
        is_called_prompt = self.asked.named.get("prompt", _first_present(["prompt"], free)) == "prompt"
        if self.kind is RowKind.PROMPT_AND_COLUMNS and is_called_prompt:
            # As in TRL, that is all the model sees. An `input` beside it may well be a test's.
            seen = {"prompt", *_BESIDE_A_PROMPT, reference}
            return {name for name in free if name not in seen and not _MEDIA.fullmatch(name)}
        return answers - {reference}

    def _candidates(self, free: list[str]) -> dict[str, str]:
        """A column for each part that has one, by its name or by --columns."""
        named = self.asked.named
        by_name = {part: _first_present(names, free) for part, names in columns.NAMES.items()}
        if named.keys() & {"prompt", "response", "text"} and "messages" not in named:
            del by_name["messages"]
        pointer = named.get("answer_index") or named.get("answer_number")
        if pointer:
            by_name["response"] = pointer
        candidates = {part: name for part, name in (by_name | named).items() if name}
        # In h2ogpt's rows, `context` is earlier text before an `output` that is trained whole.
        if "context" in candidates and not _has_prompt(candidates) and candidates.get("response", "output") != "output":
            candidates["prompt"] = candidates.pop("context")
        return candidates

    def _beside_a_picture(self, candidates: dict[str, str], free: list[str]) -> dict[str, str]:
        """The candidates of a row whose picture has no question. A lone text is its caption, or else what is asked."""
        if "response" in self.asked.named:
            return candidates
        others = {part: name for part, name in candidates.items() if part not in ("text", "response")}
        texts = [name for name in free if name not in others.values() and not _is_beside_the_point(name)]
        answer = candidates.get("response") or _first_present(["caption"], free)
        if not self.answered:
            asked_and_answered = {"prompt": candidates.get("text"), "response": answer}
            return others | {part: name for part, name in asked_and_answered.items() if name}
        is_alone = texts == [answer or candidates.get("text")]
        return others | {"response": texts[0]} if is_alone else others

    def _main_parts(self, candidates: dict[str, str], names: list[str]) -> list[str]:
        """The parts that make up the example's prompt and answer, or its text. Empty if the columns are ambiguous."""
        named = self.asked.named
        if "messages" in candidates:
            parts = ["messages", "prompt", "response"]
            return [*parts, "input"] if "input" in named else parts
        if "text" in named:
            return ["text"]
        if _has_prompt(candidates) and ("response" in candidates or not self.answered):
            return ["prompt", "input", "response"]

        # What is left is one column to train whole, provided that no other might be its prompt or its answer.
        whole = _first_present(_WHOLE, candidates)
        if not whole:
            return []
        explained = [candidates.get(part) for part in (whole, *_MODIFIERS, "rejected")]
        has_others = any(name not in explained and not _is_beside_the_point(name) for name in names)
        if whole == "response" and (has_others or candidates["response"] not in ("output", *columns.CHOSEN)):
            return []  # An answer that lacks its prompt.
        if has_others and self.answered:
            return []
        return [whole]

    def _further_parts_of_answer(self, parts: dict[str, str], free: list[str], has_pairs: bool) -> dict[str, str]:
        """What leads up to the answer. Beside a pair it is of neither side, and one who names the answer means that."""
        named = self.asked.named
        further = {}
        if _has_prompt(parts) and not has_pairs and "response" not in named:
            further["reasoning"] = next(filter(columns.REASONING.fullmatch, free), "")
            further["solution"] = "solution" if "solution" in free and "messages" not in parts else ""
        for part in ("reasoning", "solution", "answer_index", "answer_number"):
            if part in named:
                further[part] = named[part]
        return {part: name for part, name in further.items() if name}

    def _inputs(self, parts: dict[str, str], free: list[str]) -> list[str]:
        if not _has_prompt(parts):
            return []
        questions = [name for name in free if name in columns.QUESTIONS and "messages" not in parts]
        passages = [name for name in free if columns.PASSAGES.fullmatch(name)]
        return [*questions[:1], *passages, *self.asked.lists["input"]]

    def _choices(self, parts: dict[str, str], free: list[str]) -> list[str]:
        """The columns of a question's choices: one that lists them all, or one for each."""
        if self.asked.lists["choices"] or "choices" in self.asked.named or not _has_prompt(parts):
            return self.asked.lists["choices"]
        names = sorted(filter(columns.CHOICES.fullmatch, free))
        list_column = _first_present(("choices", "options"), names)
        if list_column:
            return [list_column]
        # answer_1 and answer_2 may be two right answers. With letters, they are choices.
        names = [name for name in names if not (name.startswith("answer") and name[-1].isdigit())]
        return names if len(names) > 1 else []

    def _verdict_column(self, free: list[str], parts: dict[str, str]) -> str:
        """The column that may say whether the answer is good, or an empty name."""
        if "label" in self.asked.named:
            return self.asked.named["label"]
        if "text" in parts:
            return ""
        return _first_present((*_VERDICTS, *_POSSIBLE_VERDICTS), free)

    def _turned_off(self, free: list[str]) -> set[str]:
        """The columns that the user has left out: as with `system=`, or by naming one text to train whole."""
        named = self.asked.named
        if named.get("text"):
            return set(free)
        names = columns.NAMES | {"label": (*_VERDICTS, *_POSSIBLE_VERDICTS)}
        left_out: set[str] = set()
        for part, column in named.items():
            if column:
                continue
            left_out.update(name for name in free if name in names.get(part, (part,)))
            if part in _PART_PATTERNS:
                left_out.update(filter(_PART_PATTERNS[part].fullmatch, free))
        return left_out


def _first_present(wanted: Sequence[str], present: Collection[str]) -> str:
    """The first of the wanted names that is present, or an empty one."""
    return next((name for name in wanted if name in present), "")


def _picture_columns(names: list[str]) -> list[str]:
    """Beside a column of pictures, one of their paths or URLs only says where those came from."""
    matches = {name: PICTURES.fullmatch(name) for name in names}
    return [name for name, match in matches.items() if not (match and match["location"])] or names


def _has_prompt(parts: dict[str, str]) -> bool:
    return bool(parts.keys() & {"messages", "prompt", "input"})


def _is_beside_the_point(name: str) -> bool:
    """Whether a column can be neither the prompt nor the answer: it is a rejected answer, or an identifier."""
    return bool(columns.REJECTED.fullmatch(name) or bookkeeping.IDENTIFIERS.fullmatch(bookkeeping.plain_name(name)))


def _rejected_column(names: list[str], chosen: str) -> str:
    """The rejected answer's column, or an empty name. Of several, the one that is named like the chosen answer's."""
    rejected = [name for name in names if columns.REJECTED.fullmatch(name)]
    twin = chosen.replace("chosen", "rejected")
    if twin in rejected:
        return twin
    return rejected[0] if rejected else ""


def _samples(row: dict[str, Any]) -> str:
    """The row's columns and the beginning of each one's value, for a message."""
    if not row:
        return "none"

    def sample(value: Any) -> str:
        text = repr(value[:_SHOWN_CHARACTERS] if isinstance(value, str) else value)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."

    shown = list(row)[:_SHOWN_COLUMNS]
    samples = "; ".join(f"{name}: {sample(row[name])}" for name in shown)
    return f"{', '.join(shown)} ({samples})"


def _advice(names: list[str], flag: str, has_pictures: bool) -> str:
    """How to name the columns.

    A guess would be copied, and a wrong one trains the wrong thing. Only a text beside its class is sure enough.
    """
    classes = [name for name in names if name in _CLASSES]
    is_classified = "text" in names and len(classes) == 1
    pair = shlex.quote(f"prompt=text,response={classes[0]}") if is_classified else "prompt=COLUMN,response=COLUMN"
    alone = f"train on one column whole with {flag} text=COLUMN"
    if has_pictures:
        alone = f"let the picture be the whole prompt with {flag} response=COLUMN"
    return f"Say which is which, as in {flag} {pair}, or {alone}"
