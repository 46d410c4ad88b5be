"""Which split a file or a sheet belongs to, told from its name. Where names leave a doubt, the user is asked."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nibbletune.data.bookkeeping import plain_name
from nibbletune.io import console
from nibbletune.io.errors import UsageError

EVERY_SPLIT = "all"
_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "dev": "dev",
}
_MAY_BE_TOPICS = {"training", "testing", "dev"}
_HINTS_AT_HELD_OUT = {*_SPLIT_OF, "evaluation", "holdout", "heldout", "held"} - {"train", "training"}
_FILLERS = {"of", "part", "shard", "data", "dataset", "set", "split"}
_MOST_LISTED = 3
_TAKE_ALL = f"To train on all, pass --dataset_split {EVERY_SPLIT}, or give a list's entry `split: {EVERY_SPLIT}`"


class Member(NamedTuple):
    """A file, or one sheet of a workbook."""

    file: Path
    sheet: str | None = None

    def __str__(self) -> str:
        return f"{self.file} ({self.sheet})" if self.sheet else str(self.file)


class _SplitName(NamedTuple):
    """The word for a split in a member's name."""

    word: str
    stands_alone: bool  # As in test.csv, and not in bank_test.csv.
    context: tuple[str, ...]  # What is above the word, or around it. Splits of one data set have the same.


def by_split(members: list[Member], is_chosen: bool) -> dict[str, list[Member]]:
    """The members of each split. `is_chosen` says that the user has named a split, and so wants nothing else."""
    root = Path(os.path.commonpath([member.file.absolute().parent for member in members]))
    certain = _certain_splits(members, root)
    has_train = "train" in certain.values()
    others = [member for member in members if member not in certain]
    if has_train and others and not is_chosen:
        train = [member for member, split in certain.items() if split == "train"]
        raise UsageError(
            f"there is a train split, {listed(train)}, and beside it {listed(others)}. {_TAKE_ALL}. "
            "To leave that out, name the split `train` in the same way, or name the files one by one."
        )
    doubtful = [member for member in others if _hints_at_held_out(member, root)]
    if doubtful and not has_train:
        raise UsageError(
            f"cannot tell whether to train on {listed(doubtful)} or to hold that out. {_TAKE_ALL}. "
            "Otherwise name the files one by one in --data_path and --valid_path, or name the sheets train and test."
        )
    return _grouped(members, certain)


def by_last_word(members: list[Member]) -> dict[str, list[Member]]:
    """The members of each split, without asking: the last word that names a split decides."""
    guessed = {}
    for member in members:
        folder = member.file.parent.name.lower()
        words = re.findall("[a-z]+", f"{member.file.name} {member.sheet}".lower())
        split_words = [word for word in (folder, *words) if word in _SPLIT_OF]
        if split_words:
            guessed[member] = _SPLIT_OF[split_words[-1]]
    return _grouped(members, guessed)


def may_name_a_split(name: str) -> bool:
    return any(word in _SPLIT_OF or word in _HINTS_AT_HELD_OUT for word in _words(name))


def listed(members: Sequence[Member | Path]) -> str:
    """The first few of them, for a message."""
    names = ", ".join(map(str, members[:_MOST_LISTED]))
    if len(members) > _MOST_LISTED:
        return f"{names} and {len(members) - _MOST_LISTED} more"
    return names


def _grouped(members: list[Member], split_of: dict[Member, str]) -> dict[str, list[Member]]:
    """The members of each split. Those with no split are trained, unless others are named for that."""
    splits = defaultdict(list)
    for member, split in split_of.items():
        splits[split].append(member)
    others = [member for member in members if member not in split_of]
    if others and "train" in splits:
        console.notice(f"left out, as their names say no split: {listed(others)}.")
    elif others:
        splits["train"] = others
    return splits


def _certain_splits(members: list[Member], root: Path) -> dict[Member, str]:
    """The split of each member whose name leaves no doubt.

    `datasets` takes any such word in a name for a split, and merges MMLU's dev split with its validation split.
    """
    split_names = {member: name for member in members if (name := _split_name(member, root))}
    words_by_context = defaultdict(set)
    for name in split_names.values():
        words_by_context[name.context].add(name.word)

    def is_certain(name: _SplitName) -> bool:
        sibling_words = words_by_context[name.context]
        if not name.stands_alone:
            return "train" in sibling_words and len(sibling_words) > 1
        if sibling_words - _MAY_BE_TOPICS:
            return True
        return "training" in sibling_words and len(split_names) == len(members)

    return {member: _SPLIT_OF[name.word] for member, name in split_names.items() if is_certain(name)}


def _split_name(member: Member, root: Path) -> _SplitName | None:
    names = _names(member, root)
    file_index = len(names) - 2 if member.sheet else len(names) - 1
    # A sheet's name counts most, then a folder's from the innermost out, and then the file's.
    others = [index for index in reversed(range(len(names))) if index != file_index]
    for index in (*others, file_index):
        words = _words(names[index])
        if words and all(word in _SPLIT_OF for word in words):
            return _SplitName(words[-1], stands_alone=True, context=(*names[:index], "/"))

    words = _words(" ".join(names[file_index:]))
    split_words = [word for word in words if word in _SPLIT_OF]
    other_words = tuple(word for word in words if word not in _SPLIT_OF)
    if split_words:
        return _SplitName(split_words[-1], stands_alone=False, context=other_words)
    return None


def _hints_at_held_out(member: Member, root: Path) -> bool:
    words = _words(" ".join(_names(member, root)))
    return any(word in _HINTS_AT_HELD_OUT for word in words)


def _names(member: Member, root: Path) -> list[str]:
    """Its folders below the root, its file's stem without a shard's hash, and its sheet."""
    folders = member.file.absolute().parent.relative_to(root).parts
    stem = Path(re.sub(r"(?i)\.gz$", "", member.file.name)).stem
    names = [*folders, re.sub(r"-[0-9a-f]{16}$", "", stem)]
    if member.sheet:
        names.append(member.sheet)
    return names


def _words(name: str) -> list[str]:
    """A name's words, without digits and fillers."""
    return [word for word in re.findall(r"[^\W\d_]+", plain_name(name)) if word not in _FILLERS]
