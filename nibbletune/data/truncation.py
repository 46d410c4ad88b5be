"""What becomes of a row that is too long. Each such row is counted, and none keeps a part of a picture."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nibbletune.config.options import PromptOptions
from nibbletune.data.chat.format import UNLIMITED, Span
from nibbletune.data.groups import TokenSequence
from nibbletune.data.notes import Note
from nibbletune.pictures import tokens


class _Kept(NamedTuple):
    """The ids that are kept of one span."""

    ids: list[int] | np.ndarray
    is_answer: bool


def most_kept(options: PromptOptions) -> int:
    """How many tokens at either end of a span can matter."""
    return max(options.cutoff_len or UNLIMITED, options.source_max_len or 0)


def split(spans: Iterable[Span], options: PromptOptions, notes: set[str]) -> list[TokenSequence]:
    """A whole text in equal parts, so that the last is never too short to learn from."""
    kept = []
    length = 0
    for span in spans:
        kept.append(_Kept(np.array(span.ids, np.int32), span.is_answer))
        length += len(span.ids)
        if options.drop_truncations and options.cutoff_len and length > options.cutoff_len:
            notes.add(Note.TOO_LONG)
            return []
    whole = _joined(kept)
    count = math.ceil(length / (options.cutoff_len or length))
    if count > 1:
        notes.add(Note.SPLIT)
    windows = [slice(length * index // count, length * (index + 1) // count) for index in range(count)]
    sequences = [TokenSequence(whole.ids[window], whole.trained[window]) for window in windows]
    return [sequence for sequence in sequences if sequence.trained[1:].any()]


def cut(spans: Iterable[Span], options: PromptOptions, notes: set[str]) -> list[TokenSequence]:
    """A conversation's sequences, within the length limits: none if no answer is left."""
    sequences = []
    for kept in _shortened(spans, options, notes):
        sequence = _joined(kept)
        if options.train_on_inputs and len(sequence.ids):
            sequences.append(sequence)
        elif sequence.trained[1:].any():
            end = np.flatnonzero(sequence.trained)[-1] + 1  # Nothing learns from what follows the last answer.
            sequences.append(TokenSequence(sequence.ids[:end], sequence.trained[:end]))
    if not sequences or (Note.CUT in notes and options.drop_truncations):
        notes.discard(Note.CUT)
        notes.add(Note.TOO_LONG)
        return []
    return sequences


def cut_prompt(ids: list[int], options: PromptOptions, notes: set[str]) -> list[int]:
    """A prompt within --source_max_len. Empty if it leaves no room for an answer."""
    kept = _within_span_limit(Span(ids, is_answer=False), options)
    is_cut = len(kept) < len(ids)
    may_be_cut = not options.drop_truncations and not _loses_a_picture(ids, kept)
    if len(kept) >= (options.cutoff_len or UNLIMITED) or (is_cut and not may_be_cut):
        notes.add(Note.TOO_LONG)
        return []
    if is_cut:
        notes.add(Note.CUT)
    return kept


def _shortened(spans: Iterable[Span], options: PromptOptions, notes: set[str]) -> Iterator[list[_Kept]]:
    """For each sequence, what fits into --cutoff_len. A cut answer has no stop token, so nothing may follow it."""
    kept: list[_Kept] = []
    room = 0
    is_cut = False
    has_ended = False
    for span in spans:
        if span.opens_sequence:
            if any(earlier.is_answer for earlier in kept) or (kept and options.train_on_inputs):
                yield kept
                if is_cut:
                    notes.add(Note.CUT)
            kept = []
            room = options.cutoff_len or UNLIMITED
            is_cut = False
            has_ended = False
        elif has_ended:
            break
        ids = _within_span_limit(span, options)
        fitting = ids[:room]
        if len(fitting) < len(span.ids):
            is_cut = True
            has_ended = span.is_answer or len(ids) > room
            if _loses_a_picture(span.ids, fitting):
                fitting = []
                has_ended = True
        kept.append(_Kept(fitting, span.is_answer))
        room -= len(fitting)
    yield kept
    if is_cut:
        notes.add(Note.CUT)


def _loses_a_picture(ids: list[int], kept: list[int]) -> bool:
    return tokens.count_in(kept) < tokens.count_in(ids)


def _within_span_limit(span: Span, options: PromptOptions) -> list[int]:
    """An answer keeps its beginning. A prompt keeps its first token (the BOS) and its end (the cue)."""
    if span.is_answer:
        return span.ids[: options.target_max_len]
    if options.source_max_len and len(span.ids) > options.source_max_len:
        return span.ids[:1] + span.ids[1 - options.source_max_len :]
    return span.ids


def _joined(spans: list[_Kept]) -> TokenSequence:
    ids = np.concatenate([np.asarray(span.ids, np.int64) for span in spans])
    trained = np.repeat([span.is_answer for span in spans], [len(span.ids) for span in spans])
    return TokenSequence(ids, trained)
