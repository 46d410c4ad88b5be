"""What becomes of a row that is too long. Each such row is counted."""

from collections import Counter
from collections.abc import Iterator

from nibbletune.data.chat_format import Span
from nibbletune.options import PromptOptions

Tokens = tuple[list[int], list[bool]]  # Ids, and which of them belong to an answer.


def _flatten(spans: list[Span]) -> Tokens:
    return [token for ids, _ in spans for token in ids], [is_answer for ids, is_answer in spans for _ in ids]


def split(spans: list[Span], options: PromptOptions, counts: Counter[str]) -> Iterator[Tokens]:
    """A whole text in equal parts, so that the last is never too short to learn from."""
    ids, is_answer = _flatten(spans)
    parts = -(-len(ids) // (options.cutoff_len or len(ids)))
    if parts > 1 and options.drop_truncations:
        counts["too_long"] += 1
        return
    counts["split"] += parts > 1
    for part in range(parts):
        window = slice(len(ids) * part // parts, len(ids) * (part + 1) // parts)
        if any(is_answer[window][1:]):
            yield ids[window], is_answer[window]


def cut(spans: list[Span], options: PromptOptions, counts: Counter[str]) -> Iterator[Tokens]:
    """A prompt keeps its first token (the BOS) and its end (the cue). A cut answer has no stop token, and is last."""
    kept: list[Span] = []
    for ids, answer in spans:
        if not answer and options.source_max_len and len(ids) > options.source_max_len:
            ids = ids[:1] + ids[1 - options.source_max_len :]
        kept.append((ids[: options.target_max_len] if answer else ids, answer))
        if len(kept[-1][0]) < len(ids):
            break
    ids, is_answer = _flatten(kept)
    del ids[options.cutoff_len or len(ids) :], is_answer[len(ids) :]
    was_cut = len(ids) < sum(len(tokens) for tokens, _ in spans)
    if (was_cut and options.drop_truncations) or not (options.train_on_inputs or any(is_answer[1:])):
        counts["too_long"] += 1
        return
    counts["cut"] += was_cut
    end = len(ids) if options.train_on_inputs else len(ids) - is_answer[::-1].index(True)
    yield ids[:end], is_answer[:end]
