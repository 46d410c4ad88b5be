"""What will be trained, in words: the short form for every run, and the long one for --dry_run."""

import itertools
from collections.abc import Iterator

import numpy as np

from nibbletune import console
from nibbletune.data.encoder import Encoder
from nibbletune.data.examples import Data, Example
from nibbletune.data.store import Store

_FATES = {
    "cut": "cut",
    "split": "split into several examples",
    "too_long": "dropped as too long",
    "no_answer": "dropped for having no answer",
    "bad": "skipped as broken",
    "unanswered_end": "ended at their last answer",
    "control_tokens": "hold the template's control tokens",
}
_SHOWN_CHARACTERS = 600


def short(data: Data) -> dict[str, str]:
    rows = {}
    names = {data.held_out.parts[0][0]: "held-out data"} | dict(
        zip((store for store, _ in data.train.parts), ("data", "mixed-in data"), strict=False)
    )
    for store in data.stores:
        rows[names[store]] = f"{store.name}: {_fates(store)}"
    rows["columns"] = "; ".join(
        shape + (f" ({console.counted(count, 'row')})" if len(store.tally.shapes) > 1 else "")
        for store, _ in data.train.parts
        for shape, count in store.tally.shapes.most_common(6)
    )
    hashes, tokens = data.train.column("hash"), int(data.train.lengths.sum())
    overlap = int(np.isin(data.held_out.column("hash"), hashes).sum())
    rows["examples"] = (
        f"{len(data.train):,} to train on ({len(hashes) - len(np.unique(hashes)):,} duplicated), "
        f"{len(data.held_out):,} held out ({overlap:,} of them also in training)"
    )
    rows["tokens"] = f"{tokens:,}, of which {data.train.trained_tokens() / tokens:.0%} are trained"
    return rows


def warn(data: Data, encoder: Encoder) -> None:
    for store in data.stores:
        for fault in store.tally.bad_rows:
            console.notice(f"skipped {fault}.")
        if own := [name for name in store.tally.prompt_types if name != encoder.prompt_type]:
            console.notice(f"rows of {store.name} are laid out as {' and '.join(own)}, not as {encoder.prompt_type}.")
    renderer = encoder.renderer(data.prompt_type)
    if data.rows_with("tools") and renderer.tools_as_text:
        console.notice("the template has no place for tools, so tools, calls and results are written as tagged text.")
    if renderer.folds_system and (data.rows_with("system") or data.rows_with("tools") or encoder.system_prompt):
        console.notice("the template has no system role, so system text opens the first user turn.")
    if renderer.closing:
        console.notice("the template ends a turn with no token to stop at, so the last answer also gets the EOS token.")


def long(data: Data, encoder: Encoder) -> str:
    count = len(data.train)
    lines = ["", "Lengths in tokens", *_histogram(data.train.lengths)]
    for index in sorted({0, count // 2, count - 1}):
        lines += [
            "",
            f"Example {index + 1:,}, with trained text between [[ and ]]",
            _marked(data.train[index], encoder),
        ]
    return "\n".join(lines)


def _fates(store: Store) -> str:
    counts = store.tally.counts
    fates = [f"{counts[key]:,} {wording}" for key, wording in _FATES.items() if counts[key]]
    return ", ".join([f"{console.counted(counts['read'], 'row')} read", *(fates or ["0 cut, 0 dropped"])])


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, 9).astype(int))
    counts, _ = np.histogram(lengths, edges)
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        yield f"{low:>6} to {high - 1:<6} {count:>9,} {'#' * int(np.ceil(40 * count / counts.max()))}"


def _marked(example: Example, encoder: Encoder) -> str:
    parts = []
    for trained, tokens in itertools.groupby(zip(*example, strict=True), key=lambda token: token[1]):
        text = encoder.tokenizer.decode([int(token) for token, _ in tokens])
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
        parts.append(f"[[{text}]]" if trained else text)
    return "".join(parts)
