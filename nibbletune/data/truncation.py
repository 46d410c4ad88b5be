"""What becomes of a row that is too long. Each such row is counted."""

from collections.abc import Iterable, Iterator

import numpy as np

from nibbletune.config.options import PromptOptions
from nibbletune.data.chat.format import Span
from nibbletune.data.groups import TokenSequence


def most_kept(options: PromptOptions) -> int:
    """How many tokens at either end of a span can matter."""
    return max(options.cutoff_len or 2**31, options.source_max_len or 0)


def split(spans: Iterable[Span], options: PromptOptions, notes: set[str]) -> list[TokenSequence]:
    """A whole text in equal parts, so that the last is never too short to learn from."""
    kept, length = [], 0
    for span in spans:
        kept.append((np.array(span.ids, np.int32), span.is_answer))
        length += len(span.ids)
        if options.drop_truncations and length > (options.cutoff_len or length):
            notes.add("too_long")
            return []
    ids, is_answer, _ = _joined(kept)
    if (parts := -(-length // (options.cutoff_len or length))) > 1:
        notes.add("split")
    windows = (slice(length * part // parts, length * (part + 1) // parts) for part in range(parts))
    return [TokenSequence(ids[window], is_answer[window]) for window in windows if is_answer[window][1:].any()]


def cut(spans: Iterable[Span], options: PromptOptions, notes: set[str]) -> list[TokenSequence]:
    """A conversation's sequences: none if no answer is left."""
    sequences = []
    for ids, is_answer, _ in map(_joined, _shortened(spans, options, notes)):
        if options.train_on_inputs:
            sequences.append(TokenSequence(ids, is_answer))
        elif is_answer[1:].any():
            end = np.flatnonzero(is_answer)[-1] + 1
            sequences.append(TokenSequence(ids[:end], is_answer[:end]))
    if sequences and not ("cut" in notes and options.drop_truncations):
        return sequences
    notes.discard("cut")
    notes.add("too_long")
    return []


def _shortened(
    spans: Iterable[Span], options: PromptOptions, notes: set[str]
) -> Iterator[list[tuple[list[int], bool]]]:
    """A prompt keeps its first token (the BOS) and its end (the cue). A cut answer has no stop token, and is last."""
    kept: list[tuple[list[int], bool]] = []
    room, has_ended, is_cut = 0, False, False
    for whole, is_answer, opens_sequence, _ in spans:
        if opens_sequence:
            if any(is_trained for _, is_trained in kept) or (kept and options.train_on_inputs):
                yield kept
                if is_cut:
                    notes.add("cut")
            kept, room, has_ended, is_cut = [], options.cutoff_len or 2**31, False, False
        elif has_ended:
            break
        ids = whole[: options.target_max_len] if is_answer else whole
        if not is_answer and options.source_max_len and len(ids) > options.source_max_len:
            ids = ids[:1] + ids[1 - options.source_max_len :]
        kept.append((ids[:room], is_answer))
        if len(kept[-1][0]) < len(whole):
            is_cut, has_ended = True, is_answer or len(ids) > room
        room -= len(kept[-1][0])
    yield kept
    if is_cut:
        notes.add("cut")


def _joined(spans: list[tuple[list[int], bool]] | list[tuple[np.ndarray, bool]]) -> TokenSequence:
    ids, is_answer = zip(*spans, strict=True)
    return TokenSequence(
        np.concatenate([np.asarray(part, np.int32) for part in ids]), np.repeat(is_answer, [len(part) for part in ids])
    )
