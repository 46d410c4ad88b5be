"""A source, tokenized once into a memory-mapped cache."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_128

from nibbletune.data.groups import REJECTED, TokenSequence
from nibbletune.data.packing import common_prefix
from nibbletune.data.readers.sources import Source
from nibbletune.data.tokenization import Origin, RowStats, Tokenization
from nibbletune.io import bars, console, files
from nibbletune.io.errors import UsageError

# One record a group. A long document gives several with one row number.
INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("end", "<i8"),
        ("longest", "<i4"),  # Of its sequences.
        ("tokens", "<i4"),  # What its sequences begin with alike is counted once.
        ("answer_tokens", "<i4"),
        ("sequences", "<i4"),
        ("rejected", "<i4"),  # How many of them, at the end, hold an answer to be avoided.
        ("row", "<i8"),
        ("origin", "<i8"),  # Where its line of the file `origins` begins.
        ("thinking", "i1"),  # The template's switch: 1, -1, or 0 for none.
        ("hash", "<u8"),
        ("prompt", "<u8"),  # A hash of its row's prompt.
    ]
)
_ANSWER, _NEXT_SEQUENCE = 1, 2  # The bits of a token's mark.


class TokenCache:
    def __init__(self, source: Source, folder: Path) -> None:
        self.source, self.name = source, source.name
        self.index = np.memmap(folder / "index", INDEX, "r")
        self.ids = np.memmap(folder / "ids", np.int32, "r")
        self.marks = np.memmap(folder / "marks", np.uint8, "r")
        self._origins = np.memmap(folder / "origins", np.uint8, "r")
        self.stats = RowStats.of(json.loads((folder / "stats.json").read_bytes()))

    def sequences(self, index: int) -> list[TokenSequence]:
        """A group's, with the answers marked."""
        window = slice(self.index[index]["start"], self.index[index]["end"])
        ids, marks = np.array(self.ids[window]), np.array(self.marks[window])
        starts = np.flatnonzero(marks & _NEXT_SEQUENCE)
        return list(map(TokenSequence, np.split(ids, starts), np.split(marks & _ANSWER > 0, starts)))

    def origin(self, index: int) -> Origin:
        end = self.index[index + 1]["origin"] if index + 1 < len(self.index) else None
        return Origin(*json.loads(self._origins[self.index[index]["origin"] : end].tobytes()))


def tokenize(source: Source, how: Tokenization, cache_dir: str | None) -> TokenCache:
    """The ranks of a node share the cache: one of them fills it while the others wait on its lock."""
    folder = files.cache_folder(cache_dir) / files.digest(source.fingerprint(), how.fingerprint())
    with FileLock(folder.with_suffix(".lock")):
        if _is_whole(folder):
            cache = TokenCache(source, folder)
            for notice in cache.stats.notices:
                console.notice(notice)
            return cache
        if folder.exists():
            console.notice(f"the cached tokens of {source.name} are damaged, so it is tokenized again.")
            files.remove(folder)
        with files.staged(folder) as staging:
            staging.mkdir()
            _write(staging, source, how)
            (staging / "checksum").write_text(_checksum(staging))
    return TokenCache(source, folder)


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


def _checksum(folder: Path) -> str:
    """Every launch reads the whole cache for this, so the hash is a fast one."""
    return files.digest(
        [files.checksum(folder / name, xxh3_128) for name in ("index", "ids", "marks", "origins", "stats.json")]
    )


def _write(folder: Path, source: Source, how: Tokenization) -> None:
    stats, start = RowStats(), 0
    with (
        (folder / "index").open("wb") as index_file,
        (folder / "ids").open("wb") as ids_file,
        (folder / "marks").open("wb") as marks_file,
        (folder / "origins").open("wb") as origins_file,
        bars.phase("Tokenizing") as update,
    ):
        for origin, prompt_hash, thinking, group in how.examples(source, stats):
            sequences, rejected = group.sequences, group.sides.count(REJECTED)
            lengths = [len(sequence.ids) for sequence in sequences]
            ids = np.concatenate([sequence.ids for sequence in sequences])
            marks = np.concatenate([sequence.trained for sequence in sequences]).astype(np.uint8)
            for boundary in itertools.accumulate(lengths[:-1]):
                marks[boundary] |= _NEXT_SEQUENCE
            shared = sum(common_prefix(first.ids, second.ids) for first, second in itertools.pairwise(sequences))
            identity = hashlib.blake2b(ids.tobytes() + marks.tobytes() + b"rejected" * rejected, digest_size=8).digest()
            sizes = max(lengths), len(ids) - shared, group.label_count, len(sequences), rejected
            record = (
                start,
                start + len(ids),
                *sizes,
                origin.row,
                origins_file.tell(),
                thinking,
                int.from_bytes(identity, "little"),
                prompt_hash,
            )
            index_file.write(np.array(record, INDEX).tobytes())
            ids_file.write(ids.tobytes())
            marks_file.write(marks.tobytes())
            origins_file.write(json.dumps(origin).encode() + b"\n")
            update(detail=f"{origin.row + 1:,} rows")
            start += len(ids)
            stats.largest_id = max(stats.largest_id, int(ids.max()))
    if not start:
        raise UsageError(f"{source.name} has nothing to train on: {stats.why_empty(how.options.cutoff_len)}.")
    (folder / "stats.json").write_text(json.dumps(vars(stats)))
