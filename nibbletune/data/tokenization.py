"""From a source's rows to the tokens that are trained. Each row goes through these stages:

1. Parse. `readers/` read it, `schema.py` tells what its columns mean, and `rows.py` makes it a `Conversation`: a list
   of turns, or a text that is trained whole. `pictures.py` finds its pictures, which stand in the turns as marks.
2. Settle its stop tokens. `chat/verbatim.py` takes off those that rendering will add, or finds that the row has the
   template applied already.
3. Choose its answers. Turns after the last answer are dropped. If the objective compares answers, `preferences.py`
   makes a chosen and a rejected side of the row, and each goes through the next two stages. If it samples its own,
   `prompts.py` sets the row's answer aside, and the group is only the prompt.
4. Render and encode. `chat/format.py` applies the chat template and the tokenizer, and gives `Span`s of token ids.
   A span is either prompt, which the model only reads, or an answer with its stop token, which is trained.
5. Fit. `truncation.py` cuts the spans to the length limits and joins them into `TokenSequence`s. A row's sequences
   make one `Group`. A long text is split, and makes several groups.
6. Check. `coverage.py` refuses the row if any of its text was lost on the way.

The stages leave `Note`s about the row, which `row_stats.py` counts. `data/loading.py` is the caller: it has `cache.py`
store the groups on disk, once for each node, and splits them into the two `Dataset`s that steps and evaluations read.

For a plain row, the way is `examples`, `_groups`, `_supervised_groups` and `_sequences`. With a ChatML template,
{"question": "2 + 2?", "answer": "4"} ends as one group of one sequence:

    ids       <|im_start|>user  2 + 2?<|im_end|>  <|im_start|>assistant   4     <|im_end|>
    trained   False ...                                                   True  True
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from nibbletune.config.options import PromptOptions
from nibbletune.data import coverage, json_text, pictures, preferences, prompts, splitting, truncation, vendors
from nibbletune.data.chat import reasoning
from nibbletune.data.chat.format import ChatFormat, Span
from nibbletune.data.columns import COLUMNS_FLAG
from nibbletune.data.groups import CHOSEN, REJECTED, Group, RowKind, TokenSequence
from nibbletune.data.messages import Conversation, Message, is_context_only, is_empty
from nibbletune.data.notes import Note
from nibbletune.data.origin import Origin, RowContent
from nibbletune.data.readers.sources import Source
from nibbletune.data.readers.text import RowWithPlace
from nibbletune.data.row_stats import RowStats
from nibbletune.data.rows import RowParser
from nibbletune.data.schema import Schema
from nibbletune.data.verdicts import LabelSurvey
from nibbletune.io import bars, console, files
from nibbletune.io.errors import BadRow, UnclearColumn, UsageError, WrongColumns

_SECONDS_BETWEEN_REPORTS = 15


class Example(NamedTuple):
    """A group, with what the cache keeps about its row."""

    origin: Origin
    prompt_hash: int  # Rows that share it are held out together.
    thinking: int  # The template's switch: 1, -1, or 0 for none.
    group: Group
    read_by_rewards: object  # Of a row that is kept as a prompt: its reference, or all of its content.


@dataclass
class _Trace:
    """What became of one row. The stages fill it in, and the check for lost text reads it."""

    notes: set[str] = field(default_factory=set)
    texts: list[str] = field(default_factory=list)  # What was rendered, and what was left out with a note.
    reference: Message | None = None  # The answer that was set aside.

    def recording(self, spans: Iterable[Span]) -> Iterator[Span]:
        """The same spans. Only text that leads to a trained answer is kept, so only that is recorded as rendered."""
        pending: list[str] = []
        for span in spans:
            if span.opens_sequence:
                pending.clear()
            pending.append(span.text)
            if span.is_answer:
                self.texts += pending
                pending.clear()
            yield span

    def excuse(self, note: Note, left_out: Any) -> None:
        """Record text that is left out for a reason which the user is told, so that it does not count as lost."""
        self.notes.add(note)
        self.texts.append(json_text.write(left_out))


@dataclass(frozen=True)
class Tokenization:
    """All that decides a source's tokens. `examples` makes them."""

    chat: ChatFormat
    columns: tuple[str, ...]
    encoding: str | None
    options: PromptOptions
    skip_bad_rows: bool
    row_kind: RowKind
    objective: str  # Its name, for messages.
    asks_about_rows: bool = True  # Whether a text that is lost, or an unclear label, stops the run.
    columns_flag: str = COLUMNS_FLAG  # The flag that gave `columns`, for messages.
    keeps_rows: bool = False  # Whether each origin has its row's content, for a user's function.
    metric_columns: tuple[str, ...] = ()  # Those that such a function reads. Their text is not lost.

    def examples(self, source: Source, stats: RowStats, finder: pictures.PictureFinder) -> Iterator[Example]:
        """The examples of all the source's rows, in order. `stats` counts what happens to the rows."""
        chat = self.chat
        compares = self.row_kind.compares
        parser = RowParser(self.columns, self.encoding, self.row_kind, self.asks_about_rows, self.columns_flag)
        stats.notices = parser.reading.notices
        # Some doubts about a column take many rows to settle.
        unused_columns = coverage.UnusedSurvey()
        labels = LabelSurvey()

        for number, (place, raw) in enumerate(_with_progress(parser.read(source), source.name)):
            stats.counts[Note.READ] += 1
            trace = _Trace()
            try:
                schema, parsed = parser.parse(raw)
                if chat.gallery or parsed.has_pictures:
                    parsed = self._with_pictures(parsed, raw, schema, finder, source.folder_of(place))
                row, groups = self._groups(parsed, trace)
                prompt_hash = splitting.prompt_hash(row, chat.framing.cue)
                if groups and self.asks_about_rows and isinstance(raw, dict):
                    passed_over = self._check_nothing_is_lost(raw, schema, trace)
                    unused_columns.add(place, prompt_hash, passed_over, schema)
            except BadRow as fault:
                self._skip_or_stop(place, fault, stats)
                continue

            labels.add(place, parsed, schema)
            stats.count_row(row, schema, trace.notes, chat)
            if groups:
                stats.sample_request(parsed if compares else row, number, groups[0], trace.notes, chat)
            origin = Origin.of(number, place, row, chat.paths_of_pictures(parsed))
            if row.awaits_answer:
                origin = origin._replace(content=RowContent.of(row, row.messages, raw, trace.reference))
            elif self.keeps_rows:
                origin = origin._replace(content=RowContent.of(parsed, _before_last_answer(parsed.messages), raw))
            stats.count_columns(origin.content.columns, schema)
            thinking = self._thinking_switch(row)
            read_by_rewards = origin.content if self.row_kind is RowKind.PROMPT_AND_COLUMNS else trace.reference
            for group in groups:
                yield Example(origin, prompt_hash, thinking, group, read_by_rewards)

        stats.notices += finder.notices
        unused_columns.ask_if_unclear()
        if self.asks_about_rows and self.row_kind is RowKind.ANSWER:
            labels.ask_if_unclear()

    def _with_pictures(
        self, parsed: Conversation, raw: object, schema: Schema, finder: pictures.PictureFinder, folder: Path
    ) -> Conversation:
        if self.asks_about_rows and isinstance(raw, dict) and self.chat.gallery:
            pictures.ask_about_unused(raw, schema, parsed.has_pictures)
        return finder.resolved(parsed, folder)

    def _groups(self, parsed: Conversation, trace: _Trace) -> tuple[Conversation, list[Group]]:
        """Stages 2 to 5. Returns the row as it was rendered, and its groups: none if it is dropped."""
        if self.row_kind.is_prompt:
            return self._prompt_groups(parsed, trace)
        row = self.chat.framing.settled(parsed)
        if row.messages != parsed.messages:
            trace.notes.add(Note.ENDS_IN_STOP)
        if not self.row_kind.compares:
            return row, self._supervised_groups(row, trace)
        if row.rejected:
            row.rejected = self.chat.framing.settled(row.rejected)
        return self._preference_groups(row, trace)

    def _supervised_groups(self, row: Conversation, trace: _Trace) -> list[Group]:
        """One group for a conversation, or one for each part of a text."""
        notes = trace.notes
        if row.is_bad_answer:
            notes.add(Note.BAD_ANSWER)
            return []
        if any(is_context_only(turn) for turn in row.messages):
            notes.add(Note.UNTRAINED_TURNS)
        if not _trim_to_last_answer(row, trace):
            notes.add(Note.NO_ANSWER)
            return []

        if row.text is not None:
            trace.texts += [row.context, row.text]
            spans = self.chat.document(row, notes)
            return [Group(sequence) for sequence in truncation.split(spans, self.options, notes)]
        sequences = self._sequences(row, trace)
        return [Group(*sequences)] if sequences else []

    def _preference_groups(self, row: Conversation, trace: _Trace) -> tuple[Conversation, list[Group]]:
        """A row with the turns of all its sides, and one group: the chosen side's sequences, then the rejected's."""
        notes = trace.notes
        sides = preferences.sides_of(row, self.row_kind, self.objective, self.columns_flag)
        is_pair = len(sides) == 2  # A labelled answer has one side.
        for conversation in sides.values():
            if not _trim_to_last_answer(conversation, trace):
                notes.add(Note.NO_ANSWER)
                return row, []

        # Both sides need the same prompt, so the template's thinking switch is on if either of them reasons.
        conversations = list(sides.values())
        all_turns = [turn for conversation in conversations for turn in conversation.messages]
        merged = replace(conversations[0], messages=all_turns)
        merged.variables = self.chat.renderer_of(merged).variables_of(merged)
        if is_pair and sides[CHOSEN].messages == sides[REJECTED].messages:
            notes.add(Note.EQUAL)
            return merged, []

        encoded = {
            side: self._sequences(replace(conversation, variables=merged.variables), trace)
            for side, conversation in sides.items()
        }
        if not all(encoded.values()) or (is_pair and _have_equal_ids(encoded[CHOSEN], encoded[REJECTED])):
            # What told them apart was cut off, or the template leaves it out.
            notes.add(Note.TOO_LONG if notes & {Note.CUT, Note.TOO_LONG} else Note.EQUAL)
            notes.discard(Note.CUT)
            return merged, []

        chosen = encoded.get(CHOSEN, [])
        rejected = encoded.get(REJECTED, [])
        if len(chosen) + len(rejected) == len(sides):
            notes.discard(Note.REWRITTEN)  # Each side is one sequence, so only turns that are not scored were.
        return merged, [Group(*chosen, *rejected, rejected=len(rejected))]

    def _prompt_groups(self, parsed: Conversation, trace: _Trace) -> tuple[Conversation, list[Group]]:
        """The row without its answer, and one group with no label."""
        row, answer = prompts.apart_from_answer(parsed, self.chat.framing)
        row = replace(row, awaits_answer=True)
        if all(is_empty(turn) for turn in row.messages if turn["role"] != "system"):
            raise BadRow("its prompt is empty")
        if row.messages[-1]["role"] == "assistant":
            raise BadRow("it ends in two answers, so the last has no prompt")
        if answer and not is_empty(answer) and not row.is_bad_answer:
            trace.reference = answer
            trace.notes.add(Note.REFERENCE)

        spans = self.chat.prompt_spans(row, truncation.most_kept(self.options), trace.notes)
        trace.texts += [span.text for span in spans]
        trace.texts.append(json_text.write([answer, _reasoning_of(row.messages)]))  # A server's prompt lacks both too.
        ids = truncation.cut_prompt([token for span in spans for token in span.ids], self.options, trace.notes)
        return row, [Group(TokenSequence.answering(ids, []))] if ids else []

    def _sequences(self, row: Conversation, trace: _Trace) -> list[TokenSequence]:
        """Stages 4 and 5, for a conversation. It is one sequence, or several if the template rewrites earlier turns."""
        spans = self.chat.example(row, trace.notes, keep=truncation.most_kept(self.options))
        spans = trace.recording(spans)
        if self.row_kind.compares:
            spans = preferences.with_context_joined(spans)
        sequences = truncation.cut(spans, self.options, trace.notes)
        self._excuse_expected_losses(row, trace)
        return sequences

    def _excuse_expected_losses(self, row: Conversation, trace: _Trace) -> None:
        if Note.CUT in trace.notes:  # The turns past the cut were never rendered.
            trace.excuse(Note.CUT, row.messages)

        is_thinking_off = self.chat.renderer_of(row).switch_of(row) < 0
        if Note.LOSES_TEXT in trace.notes and is_thinking_off:  # The user has asked for that.
            trace.excuse(Note.LOSES_TEXT, _reasoning_of(row.messages))

        context_reasoning = _reasoning_of([turn for turn in row.messages if is_context_only(turn)])
        if Note.REWRITTEN in trace.notes and context_reasoning:  # A server's prompt will lack it too.
            trace.excuse(Note.CONTEXT_REASONING, context_reasoning)

    def _check_nothing_is_lost(self, raw: dict[str, Any], schema: Schema, trace: _Trace) -> list[coverage.Text]:
        """Stage 6. Returns the cells that were passed over as bookkeeping."""
        if Note.LOSES_CALLS in trace.notes and not schema.may_leave_out("tool_calls"):
            raise BadRow(
                "the chat template writes only some of a turn's calls. Give each call a turn of its own, or choose "
                "another --chat_template"
            )
        if schema.unused_rejected:  # In a vendor's layout, it lies inside a column that is used.
            trace.excuse(Note.UNUSED_REJECTED, vendors.flattened(raw)[schema.unused_rejected])
        are_all_read = self.row_kind is RowKind.PROMPT_AND_COLUMNS
        for_metrics = {column for column in schema.unused if are_all_read or column in self.metric_columns}
        cells = {column: cell for column, cell in raw.items() if column not in for_metrics}
        return coverage.check(cells, schema, coverage.Rendered(trace.texts, self.chat.stop_tokens))

    def _skip_or_stop(self, place: str, fault: BadRow, stats: RowStats) -> None:
        """A bad row ends the run, unless --skip_bad_rows is on and skipping it settles the matter."""
        if isinstance(fault, UnclearColumn):
            raise UsageError(f"{place}: {fault}.") from None
        if not self.skip_bad_rows:
            is_about_the_file = isinstance(fault, WrongColumns) and not stats.schemas
            fix = "" if is_about_the_file else " Mend the row, or pass --skip_bad_rows."
            raise UsageError(f"{place}: {fault}.{fix}") from None
        stats.count_bad_row(f"{place}: {fault}")

    def _thinking_switch(self, row: Conversation) -> int:
        if row.text is not None or row.is_verbatim:  # No template is applied to these.
            return 0
        return self.chat.renderer_of(row).switch_of(row)

    def fingerprint(self) -> str:
        """A digest of the settings, the tokenizer and this package's code. With the source's, it names the cache."""
        tokenizer = self.chat.tokenizer
        settings = self.chat.settings
        backend = getattr(tokenizer, "backend_tokenizer", None)
        day = settings.day if "strftime_now" in str(tokenizer.chat_template) else None
        gallery = self.chat.gallery
        package = Path(__file__).parents[1]
        code = sorted([*package.glob("data/**/*.py"), *package.glob("pictures/*.py")])
        return files.digest(
            [self.columns, self.encoding, vars(self.options), self.skip_bad_rows, self.row_kind, self.asks_about_rows],
            [self.columns_flag, self.objective],  # The cache keeps messages about skipped rows, which may name these.
            [settings.prompt_type, settings.system_prompt, settings.variables, day, tokenizer.chat_template],
            [settings.added_tokens, self.keeps_rows, self.metric_columns],
            [backend.to_str() if backend else tokenizer.get_vocab(), tokenizer.special_tokens_map],
            [gallery.processor.fingerprint(), gallery.may_fetch and self.skip_bad_rows] if gallery else None,
            [transformers.__version__, *map(files.checksum, code)],
        )


def _trim_to_last_answer(row: Conversation, trace: _Trace) -> bool:
    """Stage 3. Drop the turns after the last answer, which nothing could learn from. False if no answer is left.

    An empty answer before it becomes context: trained, it would teach the model to stop at once.
    """
    if row.text is not None:
        return bool(row.text.strip())
    messages = row.messages
    answers = [
        index for index, turn in enumerate(messages) if turn["role"] == "assistant" and not is_context_only(turn)
    ]
    last = max((index for index in answers if not is_empty(messages[index])), default=0)
    if last == 0:  # An answer in the first turn has no prompt.
        return False
    for index in answers:
        if index < last and is_empty(messages[index]):
            messages[index] = messages[index] | {"weight": 0}
            trace.notes.add(Note.EMPTY_TURNS)
    if last + 1 < len(messages):
        trace.excuse(Note.UNANSWERED_END, messages[last + 1 :])
        del messages[last + 1 :]
    return True


def _before_last_answer(turns: list[Message]) -> list[Message]:
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and not is_empty(turn)]
    return turns[: max(answers, default=0)]


def _reasoning_of(turns: list[Message]) -> list[str]:
    texts = [reasoning.apart(turn).get("reasoning_content") for turn in turns]
    return [text for text in texts if text]


def _have_equal_ids(first: list[TokenSequence], second: list[TokenSequence]) -> bool:
    return len(first) == len(second) and all(np.array_equal(a.ids, b.ids) for a, b in zip(first, second, strict=True))


def _with_progress(rows: Iterable[RowWithPlace], name: str) -> Iterator[RowWithPlace]:
    """The same rows. Where no progress bar is shown, a line is printed now and then."""
    reported_at = time.monotonic()
    for count, row in enumerate(rows):
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS and not bars.are_shown():
            console.say(f"Tokenizing {name}: {count:,} rows so far")
            reported_at = time.monotonic()
        yield row
