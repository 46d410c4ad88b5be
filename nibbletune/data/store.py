"""A source, tokenized once into a memory-mapped cache."""

import hashlib
import json
import os
import struct
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import transformers
from filelock import FileLock

from nibbletune import console, files
from nibbletune.data.encoder import Encoder, Span
from nibbletune.data.messages import Conversation
from nibbletune.data.shapes import Shapes
from nibbletune.data.sources import Source
from nibbletune.errors import BadRow, UsageError
from nibbletune.options import TrainOptions

# One record an example. A long document gives several examples with one row number.
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("answer_tokens", "<i4"), ("row", "<i8"), ("hash", "<u8")])
_RECORD = struct.Struct("<qiiq8s")
_SETTINGS = ("cutoff_len", "source_max_len", "target_max_len", "drop_truncations", "train_on_inputs", "skip_bad_rows")


@dataclass
class Tally:
    """What happened to a source's rows."""

    counts: Counter[str] = field(default_factory=Counter)
    shapes: Counter[str] = field(default_factory=Counter)
    prompt_types: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # The first few.
    largest_id: int = 0


class Store:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.index = np.memmap(folder / "index", INDEX, "r")
        self.ids = np.memmap(folder / "ids", np.int32, "r")
        self.is_answer = np.memmap(folder / "is_answer", np.bool_, "r")
        saved = json.loads((folder / "tally.json").read_bytes())
        self.tally = Tally(**saved | {name: Counter(saved[name]) for name in ("counts", "shapes", "prompt_types")})


def tokenize(source: Source, columns: tuple[str, ...], encoder: Encoder, options: TrainOptions) -> Store:
    """The ranks of a node share the cache: one of them fills it while the others wait on its lock."""
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    key = files.digest(
        source.fingerprint(),
        [columns, encoder.prompt_type, encoder.system_prompt, *(getattr(options, name) for name in _SETTINGS)],
        [backend.to_str() if backend else tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.special_tokens_map],
        [transformers.__version__, *map(files.checksum, sorted(Path(__file__).parent.glob("*.py")))],
    )
    home = options.cache_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(home, "nibbletune", key).expanduser()
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            with files.staged(folder) as staging:
                staging.mkdir()
                _write(staging, source, Shapes(columns), encoder, options)
    return Store(source.name, folder)


def _is_whole(folder: Path) -> bool:
    try:
        store = Store("", folder)
    except (OSError, ValueError):
        return False
    return len(store.ids) == len(store.is_answer) == store.index["start"][-1] + store.index["length"][-1]


def _write(folder: Path, source: Source, shapes: Shapes, encoder: Encoder, options: TrainOptions) -> None:
    tally, start = Tally(), 0
    with (
        (folder / "index").open("wb") as index_file,
        (folder / "ids").open("wb") as ids_file,
        (folder / "is_answer").open("wb") as answer_file,
    ):
        for ids, is_answer in _examples(source, shapes, encoder, options, tally):
            packed, mask = struct.pack(f"<{len(ids)}i", *ids), bytes(is_answer)
            identity = hashlib.blake2b(packed + mask, digest_size=8).digest()
            index_file.write(_RECORD.pack(start, len(ids), sum(is_answer[1:]), tally.counts["read"], identity))
            ids_file.write(packed)
            answer_file.write(mask)
            start += len(ids)
            tally.largest_id = max(tally.largest_id, *ids)
    if not start:
        raise UsageError(f"{source.name} has nothing to train on: {_why_empty(tally, options)}.")
    (folder / "tally.json").write_text(json.dumps(vars(tally)))


def _why_empty(tally: Tally, options: TrainOptions) -> str:
    if tally.counts["too_long"]:
        return f"no row's answer fits into {options.cutoff_len} tokens. Raise --cutoff_len and any other length limit"
    if tally.bad_rows:
        return f"no row could be used. The first: {tally.bad_rows[0]}"
    return "no row has an answer. Check --columns" if tally.counts["read"] else "it has no rows. Check the file"


def _examples(
    source: Source, shapes: Shapes, encoder: Encoder, options: TrainOptions, tally: Tally
) -> Iterator[tuple[list[int], list[bool]]]:
    reported = time.monotonic()
    for where, raw in source.rows(shapes.known_columns):
        tally.counts["read"] += 1
        if time.monotonic() - reported > 15:
            console.say(f"Tokenizing {source.name}: {tally.counts['read']:,} rows so far")
            reported = time.monotonic()
        try:
            if isinstance(raw, BadRow):
                raise raw
            shape, row = shapes.read(raw)
            if not _trim_to_last_answer(row, tally):
                tally.counts["no_answer"] += 1
                continue
            spans = encoder.example(row)
        except BadRow as fault:
            if not options.skip_bad_rows:
                fix = " Mend the row, or pass --skip_bad_rows." if tally.shapes or "--columns" not in str(fault) else ""
                raise UsageError(f"{where}: {fault}.{fix}") from None
            tally.counts["bad"] += 1
            tally.bad_rows = [*tally.bad_rows, f"{where}: {fault}"][:3]
            continue
        tally.shapes[f"{shape}{', trained whole' if row.text is not None else ''}"] += 1
        tally.prompt_types["raw" if row.text is not None else row.prompt_type or encoder.prompt_type] += 1
        tally.counts["control_tokens"] += encoder.has_control_tokens(row)
        tally.counts["whole"] += row.text is not None
        tally.counts["tools"] += row.uses_tools
        tally.counts["system"] += any(turn["role"] == "system" for turn in row.messages)
        yield from _split(spans, options, tally) if row.text is not None else _cut(spans, options, tally)


def _trim_to_last_answer(row: Conversation, tally: Tally) -> bool:
    """Drop the turns after the last answer, which nothing could learn from. False if no answer is left."""
    if row.text is not None:
        return bool(row.text.strip())
    answers = [
        index
        for index, turn in enumerate(row.messages)
        if index and turn["role"] == "assistant" and turn.get("weight") != 0
        if turn["content"].strip() or "tool_calls" in turn
    ]
    if answers and answers[-1] + 1 < len(row.messages):
        tally.counts["unanswered_end"] += 1
        del row.messages[answers[-1] + 1 :]
    return bool(answers)


def _flatten(spans: list[Span]) -> tuple[list[int], list[bool]]:
    return [token for ids, _ in spans for token in ids], [is_answer for ids, is_answer in spans for _ in ids]


def _split(spans: list[Span], options: TrainOptions, tally: Tally) -> Iterator[tuple[list[int], list[bool]]]:
    """Equal parts, so that the last is never too short to learn from."""
    ids, is_answer = _flatten(spans)
    parts = -(-len(ids) // (options.cutoff_len or len(ids)))
    if parts > 1 and options.drop_truncations:
        tally.counts["too_long"] += 1
        return
    tally.counts["split"] += parts > 1
    for part in range(parts):
        window = slice(len(ids) * part // parts, len(ids) * (part + 1) // parts)
        if any(is_answer[window][1:]):
            yield ids[window], is_answer[window]


def _cut(spans: list[Span], options: TrainOptions, tally: Tally) -> Iterator[tuple[list[int], list[bool]]]:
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
        tally.counts["too_long"] += 1
        return
    tally.counts["cut"] += was_cut
    end = len(ids) if options.train_on_inputs else len(ids) - is_answer[::-1].index(True)
    yield ids[:end], is_answer[:end]
