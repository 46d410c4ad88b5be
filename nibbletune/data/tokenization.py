"""From a source's rows to examples, with a count of what happened to them."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from nibbletune.config.options import PromptOptions
from nibbletune.data import coverage, json_text, preferences, requests, splitting, truncation, vendors
from nibbletune.data.chat import reasoning
from nibbletune.data.chat.format import ChatFormat, Span
from nibbletune.data.groups import CHOSEN, REJECTED, Group, RowKind, TokenSequence
from nibbletune.data.messages import Conversation, Message, is_empty
from nibbletune.data.readers.sources import Source
from nibbletune.data.rows import RowParser
from nibbletune.data.schema import Schema
from nibbletune.data.verdicts import LabelSurvey
from nibbletune.io import bars, console, files
from nibbletune.io.errors import BadRow, UnclearColumn, UsageError, WrongColumns

_COUNTED_SETTINGS = 256
_KEPT_CHARACTERS = 300


class Origin(NamedTuple):
    """What people know a row by."""

    row: int  # From 0.
    place: str  # Its file and line.
    question: str  # The beginning of its last one, or of its text.

    @classmethod
    def of(cls, number: int, place: str, row: Conversation) -> "Origin":
        asked = [turn for turn in row.messages if turn["role"] == "user"][-1:]
        text = row.text or "\n\n".join(turn[key] for turn in asked for key in ("content", "input") if key in turn)
        return cls(number, place, text[:_KEPT_CHARACTERS] + " (...)" * (len(text) > _KEPT_CHARACTERS))


class Example(NamedTuple):
    origin: Origin
    prompt_hash: int
    thinking: int  # The template's switch: 1, -1, or 0 for none.
    group: Group


@dataclass
class _Trace:
    """What became of one row."""

    notes: set[str] = field(default_factory=set)
    texts: list[str] = field(default_factory=list)  # What was rendered, and what was left out with a note.

    def following(self, spans: Iterable[Span]) -> Iterator[Span]:
        """Only text that leads to a trained answer is kept, so only that counts as rendered."""
        context: list[str] = []
        for span in spans:
            if span.opens_sequence:
                context.clear()
            context.append(span.text)
            if span.is_answer:
                self.texts += context
                context.clear()
            yield span

    def excuse(self, note: str, left_out: Any) -> None:
        self.notes.add(note)
        self.texts.append(json_text.write(left_out))


@dataclass
class RowStats:
    """What happened to a source's rows."""

    counts: Counter[str] = field(default_factory=Counter)
    schemas: Counter[str] = field(default_factory=Counter)
    prompt_types: Counter[str] = field(default_factory=Counter)
    variables: Counter[str] = field(default_factory=Counter)  # The template's, as JSON of a name and a value.
    bad_rows: list[str] = field(default_factory=list)  # The first few.
    notices: list[str] = field(default_factory=list)  # From reading the files.
    largest_id: int = 0
    requests: list[dict[str, Any]] = field(default_factory=list)  # A few rows' prompts.

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "RowStats":
        counters: dict[str, Any] = {name: Counter(value) for name, value in saved.items() if isinstance(value, dict)}
        return cls(**saved | counters)

    def count_variables(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            setting = json.dumps([name, None if isinstance(value, list | dict) else value])
            if setting in self.variables or len(self.variables) < _COUNTED_SETTINGS:
                self.variables[setting] += 1

    def why_empty(self, cutoff_len: int | None) -> str:
        if self.counts["too_long"]:
            return f"no row's answer fits into {cutoff_len} tokens. Raise --cutoff_len and any other length limit"
        if self.bad_rows:
            return f"no row could be used. The first: {self.bad_rows[0]}"
        if self.counts["bad_answer"]:
            return "its answers are all labelled as bad. Add good ones"
        if self.counts["equal"]:
            return "each row's chosen and rejected answers are equal. Check --columns"
        return "no row has an answer. Check --columns" if self.counts["read"] else "it has no rows. Check the file"


@dataclass(frozen=True)
class Tokenization:
    """All that decides a source's tokens."""

    chat: ChatFormat
    columns: tuple[str, ...]
    encoding: str | None
    options: PromptOptions
    skip_bad_rows: bool
    row_kind: RowKind
    objective: str  # Its name, for messages.
    asks_about_rows: bool = True  # Whether a text that is lost, or an unclear label, stops the run.

    def fingerprint(self) -> str:
        tokenizer, settings = self.chat.tokenizer, self.chat.settings
        backend = getattr(tokenizer, "backend_tokenizer", None)
        day = settings.day if "strftime_now" in str(tokenizer.chat_template) else None
        return files.digest(
            [self.columns, self.encoding, vars(self.options), self.skip_bad_rows, self.row_kind, self.asks_about_rows],
            [settings.prompt_type, settings.system_prompt, settings.variables, day, tokenizer.chat_template],
            [settings.added_tokens],
            [backend.to_str() if backend else tokenizer.get_vocab(), tokenizer.special_tokens_map],
            [transformers.__version__, *map(files.checksum, sorted(Path(__file__).parent.rglob("*.py")))],
        )

    def examples(self, source: Source, stats: RowStats) -> Iterator[Example]:
        parser = RowParser(self.columns, self.encoding, compares=self.row_kind.compares, asks=self.asks_about_rows)
        labels, unused, reported = LabelSurvey(), coverage.UnusedSurvey(), time.monotonic()
        stats.notices = parser.reading.notices
        for number, (where, raw) in enumerate(parser.read(source)):
            stats.counts["read"] += 1
            if time.monotonic() - reported > 15 and not bars.are_shown():
                console.say(f"Tokenizing {source.name}: {number:,} rows so far")
                reported = time.monotonic()
            trace = _Trace()
            try:
                schema, parsed = parser.parse(raw)
                row, groups = self._groups(parsed, trace)
                prompt_hash = splitting.prompt_hash(row, self.chat.framing.cue)
                if groups and self.asks_about_rows and isinstance(raw, dict):
                    unused.add(where, prompt_hash, self._refuse_losses(raw, schema, trace), schema)
            except BadRow as fault:
                self._skip_or_stop(where, fault, stats)
                continue
            labels.add(where, parsed, schema)
            self._count(row, schema, trace.notes, stats)
            if groups:
                self._keep_request(parsed if self.row_kind.compares else row, number, groups[0], trace.notes, stats)
            origin = Origin.of(number, where, row)
            switch = self.chat.renderer_of(row).switch_of(row) if row.text is None and not row.is_verbatim else 0
            yield from (Example(origin, prompt_hash, switch, group) for group in groups)
        unused.ask_if_unclear()
        if not self.row_kind.compares and self.asks_about_rows:
            labels.ask_if_unclear()

    def _skip_or_stop(self, where: str, fault: BadRow, stats: RowStats) -> None:
        if isinstance(fault, UnclearColumn):
            raise UsageError(f"{where}: {fault}.") from None
        if not self.skip_bad_rows:
            is_about_the_file = isinstance(fault, WrongColumns) and not stats.schemas
            fix = "" if is_about_the_file else " Mend the row, or pass --skip_bad_rows."
            raise UsageError(f"{where}: {fault}.{fix}") from None
        stats.counts["bad"] += 1
        stats.bad_rows = [*stats.bad_rows, f"{where}: {fault}"][:3]

    def _groups(self, row: Conversation, trace: _Trace) -> tuple[Conversation, list[Group]]:
        """Also the row as it was rendered."""
        as_read, row = row, self.chat.framing.settled(row)
        if row.messages != as_read.messages:
            trace.notes.add("ends_in_stop")
        if not self.row_kind.compares:
            return row, self._supervised(row, trace)
        row.rejected = row.rejected and self.chat.framing.settled(row.rejected)
        return self._compared(row, trace)

    def _supervised(self, row: Conversation, trace: _Trace) -> list[Group]:
        notes = trace.notes
        if row.is_bad_answer:
            notes.add("bad_answer")
            return []
        if any(turn.get("weight") == 0 for turn in row.messages):
            notes.add("untrained_turns")
        if not _trim_to_last_answer(row, trace):
            notes.add("no_answer")
            return []
        if row.text is not None:
            trace.texts += [row.context, row.text]
            return [Group(part) for part in truncation.split(self.chat.document(row, notes), self.options, notes)]
        return [Group(*sequences)] if (sequences := self._sequences(row, trace)) else []

    def _compared(self, row: Conversation, trace: _Trace) -> tuple[Conversation, list[Group]]:
        sides, notes = preferences.sides_of(row, self.row_kind, self.objective), trace.notes
        if not all(_trim_to_last_answer(side, trace) for side in sides.values()):
            notes.add("no_answer")
            return row, []
        # Both sides need the same prompt, so the template's thinking switch is on if either of them reasons.
        both = replace(next(iter(sides.values())), messages=[turn for own in sides.values() for turn in own.messages])
        both.variables = self.chat.renderer_of(both).variables_of(both)
        if len(sides) == 2 and sides[CHOSEN].messages == sides[REJECTED].messages:
            notes.add("equal")
            return both, []
        encoded = {side: self._sequences(replace(own, variables=both.variables), trace) for side, own in sides.items()}
        if not all(encoded.values()) or (len(sides) == 2 and _are_equal(*encoded.values())):
            # What told them apart was cut off, or the template leaves it out.
            notes.add("too_long" if notes & {"cut", "too_long"} else "equal")
            notes.discard("cut")
            return both, []
        sequences = [sequence for own in encoded.values() for sequence in own]
        if len(sequences) == len(sides):
            notes.discard("rewritten")  # Only turns that are not scored were.
        return both, [Group(*sequences, rejected=len(encoded.get(REJECTED, ())))]

    def _sequences(self, row: Conversation, trace: _Trace) -> list[TokenSequence]:
        spans = trace.following(self.chat.example(row, trace.notes, truncation.most_kept(self.options)))
        if self.row_kind.compares:
            spans = preferences.with_context_joined(spans)
        sequences = truncation.cut(spans, self.options, trace.notes)
        if "cut" in trace.notes:  # The turns past the cut were never rendered.
            trace.excuse("cut", row.messages)
        is_thinking_off = self.chat.renderer_of(row).switch_of(row) < 0
        if "loses_text" in trace.notes and is_thinking_off:  # The user has asked for that.
            trace.excuse("loses_text", _reasoning_of(row.messages))
        in_context = _reasoning_of([turn for turn in row.messages if turn.get("weight") == 0])
        if "rewritten" in trace.notes and in_context:  # A server's prompt will lack it too.
            trace.excuse("context_reasoning", in_context)
        return sequences

    def _refuse_losses(self, raw: dict[str, Any], schema: Schema, trace: _Trace) -> list[coverage.Text]:
        """Returns what was passed over as bookkeeping."""
        if "loses_calls" in trace.notes and not schema.may_leave_out("tool_calls"):
            raise BadRow(
                "the chat template writes only some of a turn's calls. Give each call a turn of its own, or choose "
                "another --chat_template"
            )
        if schema.unused_rejected:  # In a vendor's layout, it lies inside a column that is used.
            trace.excuse("unused_rejected", vendors.flattened(raw)[schema.unused_rejected])
        return coverage.check(raw, schema, coverage.Rendered(trace.texts, self.chat.stop_tokens))

    def _count(self, row: Conversation, schema: Schema, notes: set[str], stats: RowStats) -> None:
        stats.counts.update(notes)
        if not notes.isdisjoint(("no_answer", "bad_answer")):
            return
        chat, is_whole = self.chat, row.text is not None
        stats.schemas[schema.description + ", trained whole" * is_whole] += 1
        stats.prompt_types[self._prompt_type(row)] += 1
        stats.counts["whole"] += is_whole or row.is_verbatim
        stats.counts["verbatim"] += row.is_verbatim
        stats.counts["further_columns"] += bool(schema.inputs or schema.choices or "solution" in schema.columns)
        stats.counts["tools"] += row.uses_tools
        stats.counts["unusual_tools"] += requests.has_unusual_tools(row)
        stats.counts["reasoning"] += reasoning.is_in(row.messages)
        stats.counts["system"] += any(turn["role"] == "system" for turn in row.messages)
        if not is_whole and not row.is_verbatim:
            stats.count_variables(chat.renderer_of(row).variables_of(row))

    def _keep_request(self, row: Conversation, number: int, group: Group, notes: set[str], stats: RowStats) -> None:
        is_short = "cut" not in notes and group.token_count <= requests.MOST_TOKENS
        if is_short and requests.is_wanted(row, stats.requests):
            variables = self.chat.renderer_of(row).variables_of(row)
            stats.requests.append(asdict(requests.Request.of(row, variables, f"row {number + 1}")))

    def _prompt_type(self, row: Conversation) -> str:
        """How a model that has learnt this row is to be prompted."""
        text = row.text or "".join(turn["content"] for turn in row.messages[:2])
        if row.is_verbatim and self.chat.framing.is_chat(text):
            return self.chat.settings.prompt_type
        return "raw" if row.text is not None else row.prompt_type or self.chat.settings.prompt_type


def _reasoning_of(turns: list[Message]) -> list[str]:
    return [text for turn in turns if (text := reasoning.apart(turn).get("reasoning_content"))]


def _are_equal(first: list[TokenSequence], second: list[TokenSequence]) -> bool:
    return len(first) == len(second) and all(np.array_equal(a.ids, b.ids) for a, b in zip(first, second, strict=True))


def _trim_to_last_answer(row: Conversation, trace: _Trace) -> bool:
    """Drop the turns after the last answer, which nothing could learn from. False if no answer is left.

    An empty answer before it becomes context: trained, it would teach the model to stop at once.
    """
    if row.text is not None:
        return bool(row.text.strip())
    trained = [
        index for index, turn in enumerate(row.messages) if turn["role"] == "assistant" and turn.get("weight") != 0
    ]
    last = max((index for index in trained if not is_empty(row.messages[index])), default=0)
    if not last:
        return False
    for index in trained:
        if index < last and is_empty(row.messages[index]):
            row.messages[index] = row.messages[index] | {"weight": 0}
            trace.notes.add("empty_turns")
    if last + 1 < len(row.messages):
        trace.excuse("unanswered_end", row.messages[last + 1 :])
        del row.messages[last + 1 :]
    return True
