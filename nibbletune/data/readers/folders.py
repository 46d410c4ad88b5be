"""Which files of a folder or a glob hold data, and the split of each. Where names leave a doubt, the user is asked."""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path

from nibbletune import console
from nibbletune.data.readers import file_rows
from nibbletune.data.readers.text import Reading
from nibbletune.errors import UsageError

EVERY_SPLIT = "all"
SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "dev": "dev",
}
# They are listed, so that the user hears that we cannot read them.
_OTHER_DATA = (".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".xml", ".zst", ".bz2", ".xz")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.txt|\.md)?|dataset_infos?\.json|~\$.*", re.IGNORECASE)
_FILLERS = {"of", "part", "shard", "data", "dataset", "set", "split"}


def data_files(path: Path, reading: Reading) -> list[Path]:
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))))
    found = [file for file in found if not _ABOUT_THE_DATA.fullmatch(file.name)]
    if not any(file_rows.suffix_of(file) in file_rows.FORMATS for file in found):
        return []
    data = [file for file in found if file_rows.suffix_of(file) in (*file_rows.FORMATS, *_OTHER_DATA)]
    if others := [file for file in found if file not in set(data)]:
        console.notice(f"left out, as they are in no format for data: {listed(others)}.")
    plain = {file for file in data if file_rows.is_plain_text(file, reading)}
    if 0 < len(plain) < len(data):
        console.notice(f"left out, as plain text beside tables or JSON: {listed(sorted(plain))}.")
        return [file for file in data if file not in plain]
    return data


def by_split(files: list[Path], is_chosen: bool) -> dict[str, list[Path]]:
    """`is_chosen` says that the user has named a split, and so wants no other files."""
    certain = _certain_splits(files)
    splits = defaultdict(list)
    for file, split in certain.items():
        splits[split].append(file)
    others = [file for file in files if file not in certain]
    if "train" in splits and others and is_chosen:
        console.notice(f"left out, as their names say no split: {listed(others)}.")
    elif "train" in splits and others:
        raise UsageError(
            f"there is a train split, {listed(splits['train'])}, and beside it {listed(others)}. Pass --dataset_split "
            f"train to leave that out, or --dataset_split {EVERY_SPLIT} to train on every file, or list the files."
        )
    elif others:
        doubtful = [file for file in others if any(SPLIT_OF.get(word, "train") != "train" for word in _words(file))]
        if doubtful:
            raise UsageError(
                f"cannot tell whether to train on {listed(doubtful)} or to hold that out. Pass --dataset_split "
                f"{EVERY_SPLIT} to train on every file, or name the files in --data_path and --valid_path."
            )
        splits["train"] = others
    return splits


def listed(files: list[Path]) -> str:
    return ", ".join(map(str, files[:3])) + (f" and {len(files) - 3} more" if len(files) > 3 else "")


def _certain_splits(files: list[Path]) -> dict[Path, str]:
    """A file is in a folder that is named for a split, or is named so itself, or differs from a `train` file only so.

    `datasets` takes any such word in a name for a split, and merges MMLU's dev split with its validation split.
    """
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    certain = {}
    alike: dict[tuple[str, ...], dict[Path, str]] = defaultdict(dict)  # By the rest of their names.
    for file in files:
        folders = [name.lower() for name in file.absolute().parent.relative_to(root).parts if name.lower() in SPLIT_OF]
        split_words = [word for word in _words(file) if word in SPLIT_OF]
        rest = tuple(word for word in _words(file) if word not in SPLIT_OF)
        if folders or (split_words and not rest):
            certain[file] = SPLIT_OF[(folders or split_words)[-1]]
        elif split_words:
            alike[rest][file] = split_words[-1]
    for words in alike.values():
        if "train" in words.values() and len(set(words.values())) > 1:
            certain |= {file: SPLIT_OF[word] for file, word in words.items()}
    return {file: certain[file] for file in files if file in certain}


def _words(file: Path) -> list[str]:
    """Of its name, without the numbers and hashes of shards."""
    stem = Path(file.name.lower().removesuffix(".gz")).stem
    return [word for word in re.findall(r"[^\W\d_]+", re.sub(r"-[0-9a-f]{16}$", "", stem)) if word not in _FILLERS]
