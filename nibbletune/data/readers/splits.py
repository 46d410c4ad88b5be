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
_TAKE_ALL = f"To train on all, pass --dataset_split {EVERY_SPLIT}, or give a list's entry `split: {EVERY_SPLIT}`"


class Member(NamedTuple):
    """A file, or one sheet of a workbook."""

    file: Path
    sheet: str | None = None

    def __str__(self) -> str:
        return f"{self.file} ({self.sheet})" if self.sheet else str(self.file)


class _SplitName(NamedTuple):
    word: str
    stands_alone: bool  # As in test.csv, and not in bank_test.csv.
    setting: tuple[str, ...]  # What is above the word, or around it. Splits of one data set have the same.


def by_split(members: list[Member], is_chosen: bool) -> dict[str, list[Member]]:
    """`is_chosen` says that the user has named a split, and so wants nothing else."""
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
    doubtful = [member for member in others if _HINTS_AT_HELD_OUT & set(_words(" ".join(_names(member, root))))]
    if doubtful and not has_train:
        raise UsageError(
            f"cannot tell whether to train on {listed(doubtful)} or to hold that out. {_TAKE_ALL}. "
            "Otherwise name the files one by one in --data_path and --valid_path, or name the sheets train and test."
        )
    return _grouped(members, certain)


def by_last_word(members: list[Member]) -> dict[str, list[Member]]:
    """Without asking: the last word that names a split decides."""
    guessed = {}
    for member in members:
        words = [member.file.parent.name.lower(), *re.findall("[a-z]+", f"{member.file.name} {member.sheet}".lower())]
        if named := [word for word in words if word in _SPLIT_OF]:
            guessed[member] = _SPLIT_OF[named[-1]]
    return _grouped(members, guessed)


def may_name_a_split(name: str) -> bool:
    return any(word in _SPLIT_OF or word in _HINTS_AT_HELD_OUT for word in _words(name))


def listed(members: Sequence[Member | Path]) -> str:
    return ", ".join(map(str, members[:3])) + (f" and {len(members) - 3} more" if len(members) > 3 else "")


def _grouped(members: list[Member], split_of: dict[Member, str]) -> dict[str, list[Member]]:
    """Those with no split are trained, unless others are named for that."""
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
    """`datasets` takes any such word in a name for a split, and merges MMLU's dev split with its validation split."""
    named = {member: name for member in members if (name := _split_name(member, root))}
    siblings = defaultdict(set)
    for name in named.values():
        siblings[name.setting].add(name.word)

    def is_certain(name: _SplitName) -> bool:
        words = siblings[name.setting]
        if not name.stands_alone:
            return "train" in words and len(words) > 1
        if words - _MAY_BE_TOPICS:
            return True
        return "training" in words and len(named) == len(members)

    return {member: _SPLIT_OF[name.word] for member, name in named.items() if is_certain(name)}


def _split_name(member: Member, root: Path) -> _SplitName | None:
    names = _names(member, root)
    own = len(names) - 1 - bool(member.sheet)  # The file's place among them.
    # A sheet's name counts most, then a folder's, and then the file's.
    for place in sorted(range(len(names)), key=lambda place: (place != own, place), reverse=True):
        words = _words(names[place])
        if words and set(words) <= _SPLIT_OF.keys():
            return _SplitName(words[-1], stands_alone=True, setting=(*names[:place], "/"))
    words = _words(" ".join(names[own:]))
    if named := [word for word in words if word in _SPLIT_OF]:
        return _SplitName(named[-1], stands_alone=False, setting=tuple(word for word in words if word not in named))
    return None


def _names(member: Member, root: Path) -> list[str]:
    """Its folders below the root, its file's stem without a shard's hash, and its sheet."""
    stem = Path(re.sub(r"(?i)\.gz$", "", member.file.name)).stem
    folders = member.file.absolute().parent.relative_to(root).parts
    return [*folders, re.sub(r"-[0-9a-f]{16}$", "", stem), *filter(None, [member.sheet])]


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W\d_]+", plain_name(name)) if word not in _FILLERS]
