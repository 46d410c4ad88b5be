"""A source, tokenized once into a memory-mapped cache."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from filelock import FileLock
from xxhash import xxh3_128

from nibbletune.data.groups import REJECTED, Group, TokenSequence
from nibbletune.data.origin import Origin, RowContent
from nibbletune.data.packing import common_prefix
from nibbletune.data.pictures import PictureFinder, stamp_of
from nibbletune.data.readers.sources import Source
from nibbletune.data.row_stats import RowStats
from nibbletune.data.tokenization import Example, Tokenization
from nibbletune.io import bars, console, files
from nibbletune.io.errors import UsageError
from nibbletune.pictures.gallery import Picture

# One record a group. A long document gives several with one row number.
INDEX = np.dtype(
    [
        ("start", "<i8"),  # Where its tokens lie in the files `ids` and `marks`.
        ("end", "<i8"),
        ("picture_start", "<i8"),  # Where its pictures' tokens lie in the file `picture_ids`,
        ("picture_tokens", "<i4"),  # and how many they are.
        ("longest", "<i4"),  # Of its sequences.
        ("tokens", "<i4"),  # What its sequences begin with alike is counted once.
        ("answer_tokens", "<i4"),
        ("sequences", "<i4"),
        ("rejected", "<i4"),  # How many of them, at the end, hold an answer to be avoided.
        ("row", "<i8"),
        ("origin", "<i8"),  # Where its line of the file `origins` begins.
        ("thinking", "i1"),  # The template's switch: 1, -1, or 0 for none.
        ("hash", "<u8"),  # Of its ids, its marks and its sides.
        ("prompt", "<u8"),  # A hash of its row's prompt.
    ]
)
# The bits of a token's mark.
_ANSWER = 1
_NEXT_SEQUENCE = 2
_OF_A_PICTURE = -1  # In the file `ids`. Such a token's own id needs twice the bits.
_PICTURE_ID = np.dtype("<i8")


class _Pictures(NamedTuple):
    """The file `pictures.json`."""

    pictures: list[Picture]
    stamps: dict[str, list[int] | None]  # Of every file that was looked at, or looked for.
    has_failed_to_fetch: bool  # The next try may succeed.

    @classmethod
    def read(cls, folder: Path) -> "_Pictures":
        return msgspec.json.decode((folder / "pictures.json").read_bytes(), type=cls)

    def are_unchanged(self) -> bool:
        return not self.has_failed_to_fetch and all(stamp_of(path) == stamp for path, stamp in self.stamps.items())


class TokenCache:
    """One source's examples on disk: their tokens end to end, a mark for each token, and an index of the groups."""

    def __init__(self, source: Source, folder: Path) -> None:
        self.source = source
        self.name = source.name
        self.index = np.memmap(folder / "index", INDEX, "r")
        self.ids = np.memmap(folder / "ids", np.int32, "r")
        self.marks = np.memmap(folder / "marks", np.uint8, "r")
        self.pictures = _Pictures.read(folder).pictures
        has_pictures = self.index["picture_tokens"].any()
        self._picture_ids = np.memmap(folder / "picture_ids", _PICTURE_ID, "r") if has_pictures else np.empty(0)
        self._origins = np.memmap(folder / "origins", np.uint8, "r")
        self.stats = RowStats.from_json(json.loads((folder / "stats.json").read_bytes()))

    def sequences(self, index: int) -> list[TokenSequence]:
        """A group's sequences, with the answers marked as trained."""
        record = self.index[index]
        window = slice(record["start"], record["end"])
        ids = np.array(self.ids[window], np.int64)
        ids[ids == _OF_A_PICTURE] = self._picture_ids[record["picture_start"] :][: record["picture_tokens"]]
        marks = np.array(self.marks[window])
        is_answer = (marks & _ANSWER) > 0
        starts = np.flatnonzero(marks & _NEXT_SEQUENCE)
        return list(map(TokenSequence, np.split(ids, starts), np.split(is_answer, starts)))

    def origin(self, index: int) -> Origin:
        start = self.index[index]["origin"]
        end = self.index[index + 1]["origin"] if index + 1 < len(self.index) else None
        row, place, question, content, pictures = json.loads(self._origins[start:end].tobytes())
        return Origin(row, place, question, RowContent(*content), pictures)


def tokenize(source: Source, tokenization: Tokenization, cache_dir: str | None) -> TokenCache:
    """The source's cache, which is filled first if it is missing or damaged.

    The ranks of a node share it: one of them fills it while the others wait on its lock.
    """
    gallery = tokenization.chat.gallery
    homes = [Path.cwd(), *(path.absolute() for path in source.paths)] if gallery else []  # Of relative paths.
    folder = files.cache_folder(cache_dir) / files.digest(source.fingerprint(), tokenization.fingerprint(), homes)
    with FileLock(folder.with_suffix(".lock")):
        is_whole = _is_whole(folder)
        is_reused = is_whole and _Pictures.read(folder).are_unchanged()
        if folder.exists() and not is_whole:
            console.notice(f"the cached tokens of {source.name} are damaged, so it is tokenized again.")
        if not is_reused:
            files.remove(folder)
            with files.staged(folder) as staging:
                staging.mkdir()
                _write(staging, source, tokenization)
                (staging / "checksum").write_text(_checksum(staging))
        cache = TokenCache(source, folder)
    for notice in cache.stats.notices if is_reused else ():
        console.notice(notice)
    if gallery:
        gallery.include(cache.pictures)
    return cache


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


def _checksum(folder: Path) -> str:
    """A digest of the cache's files. Every launch reads them whole for this, so the hash is a fast one."""
    names = ("index", "ids", "marks", "origins", "stats.json", "picture_ids", "pictures.json")
    return files.digest([files.checksum(folder / name, xxh3_128) for name in names])


def _write(folder: Path, source: Source, tokenization: Tokenization) -> None:
    stats = RowStats()
    finder = PictureFinder(tokenization.chat.gallery)
    tokens_written = 0
    with (
        (folder / "index").open("wb") as index_file,
        (folder / "ids").open("wb") as ids_file,
        (folder / "marks").open("wb") as marks_file,
        (folder / "origins").open("wb") as origins_file,
        (folder / "picture_ids").open("wb") as picture_ids_file,
        bars.phase("Tokenizing") as update,
    ):
        for example in tokenization.examples(source, stats, finder):
            ids, marks = _ids_and_marks(example.group)
            record = _index_record(example, ids, marks, start=tokens_written, origin_start=origins_file.tell())
            record["picture_start"] = picture_ids_file.tell() // _PICTURE_ID.itemsize
            index_file.write(record.tobytes())
            ids_file.write(_narrowed(ids).tobytes())
            picture_ids_file.write(ids[ids < 0].astype(_PICTURE_ID).tobytes())
            marks_file.write(marks.tobytes())
            origins_file.write(json.dumps(example.origin, default=str).encode() + b"\n")
            update(detail=f"{example.origin.row + 1:,} rows")
            tokens_written += len(ids)
            stats.largest_id = max(stats.largest_id, int(ids.max()))
    if not tokens_written:
        reason = stats.why_empty(tokenization.options.cutoff_len, tokenization.columns_flag)
        raise UsageError(f"{source.name} has nothing to train on: {reason}.")
    (folder / "stats.json").write_text(json.dumps(vars(stats)))
    (folder / "pictures.json").write_bytes(
        msgspec.json.encode(_Pictures(list(finder.pictures.values()), finder.stamps, finder.has_failed_to_fetch))
    )


def _narrowed(ids: np.ndarray) -> np.ndarray:
    return ids.clip(min=_OF_A_PICTURE).astype(np.int32)


def _ids_and_marks(group: Group) -> tuple[np.ndarray, np.ndarray]:
    """The group's sequences end to end."""
    ids = np.concatenate([sequence.ids for sequence in group.sequences])
    marks = np.concatenate([sequence.trained for sequence in group.sequences]).astype(np.uint8)  # True is _ANSWER.
    for boundary in itertools.accumulate(len(sequence.ids) for sequence in group.sequences[:-1]):
        marks[boundary] |= _NEXT_SEQUENCE
    return ids, marks


def _index_record(example: Example, ids: np.ndarray, marks: np.ndarray, start: int, origin_start: int) -> np.ndarray:
    sequences = example.group.sequences
    rejected = example.group.sides.count(REJECTED)
    shared = sum(common_prefix(first.ids, second.ids) for first, second in itertools.pairwise(sequences))
    learnt = _narrowed(ids).tobytes() + ids[ids < 0].tobytes() + marks.tobytes() + b"rejected" * rejected
    if example.read_by_rewards:  # What a prompt teaches depends on that too.
        learnt += json.dumps(example.read_by_rewards, default=str, sort_keys=True).encode()
    digest = hashlib.blake2b(learnt, digest_size=8).digest()

    record = np.zeros((), INDEX)
    record["start"] = start
    record["end"] = start + len(ids)
    record["picture_tokens"] = np.count_nonzero(ids < 0)
    record["longest"] = max(len(sequence.ids) for sequence in sequences)
    record["tokens"] = len(ids) - shared
    record["answer_tokens"] = example.group.label_count
    record["sequences"] = len(sequences)
    record["rejected"] = rejected
    record["row"] = example.origin.row
    record["origin"] = origin_start
    record["thinking"] = example.thinking
    record["hash"] = int.from_bytes(digest, "little")
    record["prompt"] = example.prompt_hash
    return record
