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
from nibbletune.data import truncation
from nibbletune.data.chat_format import ChatFormat
from nibbletune.data.messages import Conversation
from nibbletune.data.schema import RowParser
from nibbletune.data.sources import Source
from nibbletune.errors import BadRow, UsageError
from nibbletune.options import PromptOptions

# One record a sequence. A long document gives several with one row number.
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("answer_tokens", "<i4"), ("row", "<i8"), ("hash", "<u8")])
_RECORD = struct.Struct("<qiiq8s")


@dataclass
class RowStats:
    """What happened to a source's rows."""

    counts: Counter[str] = field(default_factory=Counter)
    schemas: Counter[str] = field(default_factory=Counter)
    prompt_types: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # The first few.
    largest_id: int = 0


class TokenCache:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.index = np.memmap(folder / "index", INDEX, "r")
        self.ids = np.memmap(folder / "ids", np.int32, "r")
        self.is_answer = np.memmap(folder / "is_answer", np.bool_, "r")
        saved = json.loads((folder / "stats.json").read_bytes())
        self.stats = RowStats(**saved | {name: Counter(saved[name]) for name in ("counts", "schemas", "prompt_types")})


@dataclass(frozen=True)
class Tokenization:
    """All that decides a source's tokens."""

    chat: ChatFormat
    columns: tuple[str, ...]
    options: PromptOptions
    skip_bad_rows: bool

    def fingerprint(self) -> str:
        tokenizer = self.chat.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        return files.digest(
            [self.columns, vars(self.options), self.skip_bad_rows],
            [self.chat.prompt_type, self.chat.system_prompt, tokenizer.chat_template],
            [backend.to_str() if backend else tokenizer.get_vocab(), tokenizer.special_tokens_map],
            [transformers.__version__, *map(files.checksum, sorted(Path(__file__).parent.glob("*.py")))],
        )


def tokenize(source: Source, how: Tokenization, cache_dir: str | None) -> TokenCache:
    """The ranks of a node share the cache: one of them fills it while the others wait on its lock."""
    home = cache_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(home, "nibbletune", files.digest(source.fingerprint(), how.fingerprint())).expanduser()
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            with files.staged(folder) as staging:
                staging.mkdir()
                _write(staging, source, how)
    return TokenCache(source.name, folder)


def _is_whole(folder: Path) -> bool:
    try:
        cache = TokenCache("", folder)
    except (OSError, ValueError):
        return False
    return len(cache.ids) == len(cache.is_answer) == cache.index["start"][-1] + cache.index["length"][-1]


def _write(folder: Path, source: Source, how: Tokenization) -> None:
    stats, start = RowStats(), 0
    with (
        (folder / "index").open("wb") as index_file,
        (folder / "ids").open("wb") as ids_file,
        (folder / "is_answer").open("wb") as answer_file,
    ):
        for ids, is_answer in _sequences(source, how, stats):
            packed, mask = struct.pack(f"<{len(ids)}i", *ids), bytes(is_answer)
            identity = hashlib.blake2b(packed + mask, digest_size=8).digest()
            index_file.write(_RECORD.pack(start, len(ids), sum(is_answer[1:]), stats.counts["read"], identity))
            ids_file.write(packed)
            answer_file.write(mask)
            start += len(ids)
            stats.largest_id = max(stats.largest_id, *ids)
    if not start:
        raise UsageError(f"{source.name} has nothing to train on: {_why_empty(stats, how.options.cutoff_len)}.")
    (folder / "stats.json").write_text(json.dumps(vars(stats)))


def _why_empty(stats: RowStats, cutoff_len: int | None) -> str:
    if stats.counts["too_long"]:
        return f"no row's answer fits into {cutoff_len} tokens. Raise --cutoff_len and any other length limit"
    if stats.bad_rows:
        return f"no row could be used. The first: {stats.bad_rows[0]}"
    return "no row has an answer. Check --columns" if stats.counts["read"] else "it has no rows. Check the file"


def _sequences(source: Source, how: Tokenization, stats: RowStats) -> Iterator[truncation.Tokens]:
    chat, parser, reported = how.chat, RowParser(how.columns), time.monotonic()
    for where, raw in source.rows(parser.known_columns):
        stats.counts["read"] += 1
        if time.monotonic() - reported > 15:
            console.say(f"Tokenizing {source.name}: {stats.counts['read']:,} rows so far")
            reported = time.monotonic()
        try:
            schema, row = parser.parse(raw)
            if not _trim_to_last_answer(row, stats):
                stats.counts["no_answer"] += 1
                continue
            spans = chat.example(row)
        except BadRow as fault:
            if not how.skip_bad_rows:
                fix = (
                    " Mend the row, or pass --skip_bad_rows." if stats.schemas or "--columns" not in str(fault) else ""
                )
                raise UsageError(f"{where}: {fault}.{fix}") from None
            stats.counts["bad"] += 1
            stats.bad_rows = [*stats.bad_rows, f"{where}: {fault}"][:3]
            continue
        stats.schemas[f"{schema}{', trained whole' if row.text is not None else ''}"] += 1
        stats.prompt_types["raw" if row.text is not None else row.prompt_type or chat.prompt_type] += 1
        stats.counts["control_tokens"] += chat.has_control_tokens(row)
        stats.counts["whole"] += row.text is not None
        stats.counts["tools"] += row.uses_tools
        stats.counts["system"] += any(turn["role"] == "system" for turn in row.messages)
        shorten = truncation.cut if row.text is None else truncation.split
        yield from shorten(spans, how.options, stats.counts)


def _trim_to_last_answer(row: Conversation, stats: RowStats) -> bool:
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
        stats.counts["unanswered_end"] += 1
        del row.messages[answers[-1] + 1 :]
    return bool(answers)
