"""Preference rows: which of their turns are compared, and the mismatched answers that KTO's baseline needs."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from nibbletune.data.chat.format import Span
from nibbletune.data.groups import CHOSEN, REJECTED, Group, RowKind, TokenSequence
from nibbletune.data.messages import Conversation, after_last_question, is_false
from nibbletune.io.errors import BadRow, WrongColumns

_GOOD = re.compile(r"true|yes|good|1(\.0*)?")
_UP_TO_LAST_CUE = re.compile(r".*Assistant:", re.DOTALL)
_UP_TO_LAST_WORD = re.compile(r".*(\S(?=\s)|[\u2e80-\ud7ff])", re.DOTALL)  # East Asian scripts have no spaces.


def sides_of(row: Conversation, kind: RowKind, objective: str, columns_flag: str) -> dict[int, Conversation]:
    """Each side's conversation, in which the answers that are not compared are context only.

    `objective` and `columns_flag` are names, for messages.
    """
    if row.rejected:
        chosen, rejected = row, row.rejected
        if chosen.text is not None or rejected.text is not None:
            chosen, rejected = _with_prompt_apart(chosen, rejected)
        shared = _shared_turns(chosen, rejected)
        return {CHOSEN: _scored_from(shared, chosen), REJECTED: _scored_from(shared, rejected)}

    if row.label is None:
        wanted = "a label, or a rejected answer" if kind is RowKind.PAIR_OR_LABEL else "a rejected answer"
        raise WrongColumns(f"--objective {objective} needs {wanted}. If a column holds it, name that in {columns_flag}")
    if kind is not RowKind.PAIR_OR_LABEL:
        raise WrongColumns(f"--objective {objective} needs a rejected answer. Labelled rows are for --objective kto")
    if not is_false(row.label) and not _GOOD.fullmatch(row.label):
        raise BadRow(f"its label is {row.label!r:.40}, and --objective {objective} needs true or false")
    if row.text is not None:
        raise BadRow("its answer has no prompt")
    side = REJECTED if is_false(row.label) else CHOSEN
    answer_start = len(row.messages) - row.answer_turns if row.answer_turns else after_last_question(row.messages)
    return {side: _scored_from(answer_start, row)}


def with_context_joined(spans: Iterable[Span]) -> Iterator[Span]:
    """The spans, with all before a scored answer joined into one prompt, which --source_max_len then cuts once."""
    context = None
    for span in spans:
        if context and (span.is_answer or span.opens_sequence):
            yield context
            context = None
        if span.is_answer:
            yield span
        elif context:
            context = context._replace(ids=context.ids + span.ids)
        else:
            context = span
    if context:
        yield context


def mismatched(group: Group, other: Group, cutoff_len: int) -> Group:
    """One group's prompt with each answer of another."""
    prompt = group.prompt()
    sequences = []
    for side in dict.fromkeys(other.sides):
        answered = other.last_of(side)
        answer = answered.ids[answered.last_answer_start() :]
        ids = np.concatenate([prompt, answer])[:cutoff_len]
        sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(prompt)))
    return Group(*sequences, rejected=REJECTED in other.sides, index=group.index)


def _with_prompt_apart(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    """Two whole texts, as in Anthropic's HH-RLHF, as turns. Their prompt is what they begin with alike."""
    if chosen.text is None or rejected.text is None:
        raise BadRow("one side is a conversation and the other a text with no prompt")
    shared = os.path.commonprefix([chosen.text, rejected.text])  # noqa: RUF071 - these are texts, not paths.
    match = _UP_TO_LAST_CUE.match(shared) or _UP_TO_LAST_WORD.match(shared)
    if not match:
        raise BadRow("its two sides begin with no prompt in common")
    prompt = match[0]

    def as_turns(side: Conversation, text: str) -> Conversation:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text.removeprefix(prompt)}]
        return replace(side, messages=turns, text=None, prompt_type="raw")

    return as_turns(chosen, chosen.text), as_turns(rejected, rejected.text)


def _shared_turns(chosen: Conversation, rejected: Conversation) -> int:
    """How many turns come before the answers that differ."""
    if chosen.messages == rejected.messages:
        return after_last_question(chosen.messages)
    for index, (first, second) in enumerate(zip(chosen.messages, rejected.messages, strict=False)):
        if first != second and first["role"] == second["role"] == "assistant":
            return index
        if first != second:
            raise BadRow(f"its two sides differ in turn {index + 1}, which is no answer. They need the same prompt")
    raise BadRow("one side only goes on from the other, so it has no answer to compare")


def _scored_from(start: int, row: Conversation) -> Conversation:
    """The row, with the answers before this turn as context only."""
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row.messages[:start]]
    return replace(row, messages=context + row.messages[start:])
