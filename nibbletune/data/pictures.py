"""A row's pictures: where in its turns they stand, and which files they are."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibbletune.data import bookkeeping, vendors
from nibbletune.data.messages import Conversation, Message
from nibbletune.data.schema import Schema
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UnclearColumn
from nibbletune.pictures import marks, references
from nibbletune.pictures.gallery import Gallery, Picture

Stamp = list[int] | None  # A file's size and the time of its last change. None if it is missing.


def placed(row: Conversation, listed: Sequence[str]) -> Conversation:
    """The row with a mark for each of the pictures that its columns list.

    They fill its parts that name no picture, or else its <image> tags, or else they open its first question.
    """
    if row.text is not None and listed:
        raise BadRow("it has a picture and no question")
    in_parts = marks.in_turns(row.messages)
    if listed and not in_parts:
        row = replace(row, messages=_with_places(row.messages, len(listed)))
    places = marks.in_turns(row.messages).count("")
    if places != len(listed) and in_parts != list(listed):  # Some files name each picture in both ways.
        raise BadRow(f"it has places for {console.counted(places, 'picture')}, and its columns list {len(listed)}")

    remaining = iter(listed)
    filled = [
        turn | {"content": marks.replaced(turn["content"], lambda own: marks.mark(own or next(remaining)))}
        for turn in row.messages
    ]
    if any(turn["role"] != "user" and marks.are_in(turn["content"]) for turn in filled):
        raise BadRow("only a user's turn may have a picture")
    return replace(row, messages=filled)


def _with_places(turns: list[Message], count: int) -> list[Message]:
    place = marks.mark("")
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    turns = list(turns)
    for index in questions:
        turns[index] = turns[index] | {"content": turns[index]["content"].replace(marks.TAG, place)}
    if questions and not marks.in_turns(turns):
        turns[questions[0]] = turns[questions[0]] | {"content": place * count + turns[questions[0]]["content"]}
    return turns


class PictureFinder:
    """Finds the pictures of one source's rows, and remembers the files that it looked at."""

    def __init__(self, gallery: Gallery | None) -> None:
        """Without a gallery, the model cannot see."""
        self.gallery = gallery
        self.notices: list[str] = []
        self.pictures: dict[int, Picture] = {}
        self.stamps: dict[str, Stamp] = {}
        self.has_failed_to_fetch = False
        self._found: dict[tuple[int, Path], Picture] = {}

    def resolved(self, row: Conversation, folder: Path) -> Conversation:
        """The row with keys in its marks, where it had references. `folder` is that of its file."""
        if not row.has_pictures:
            return row

        def with_key(reference: str) -> str:
            return marks.mark(str(self._find(reference, folder).key))

        turns = [turn | {"content": marks.replaced(turn["content"], with_key)} for turn in row.messages]
        return replace(row, messages=turns, rejected=row.rejected and self.resolved(row.rejected, folder))

    def _find(self, reference: str, folder: Path) -> Picture:
        if not self.gallery:
            raise BadRow(
                "it has a picture, and this model cannot see. Choose one that can, or if the text stands alone, "
                "leave a column of pictures out with --columns image="
            )
        asked = (hash(reference), folder)  # A reference may be a whole picture.
        if asked not in self._found:
            self._found[asked] = self._read(self.gallery, reference, folder)
        picture = self._found[asked]
        self.pictures[picture.key] = picture
        self.gallery.include([picture])  # Under this row's name for it, where several files have the same content.
        return picture

    def _read(self, gallery: Gallery, reference: str, folder: Path) -> Picture:
        try:
            picture = gallery.find(reference, self._home_of(reference, folder))
        except BadRow:
            self.has_failed_to_fetch |= gallery.may_fetch and references.is_url(reference)
            raise
        self.stamps.setdefault(picture.path, stamp_of(picture.path))
        return picture

    def _home_of(self, reference: str, folder: Path) -> Path:
        """The folder that a path is relative to."""
        path = references.path_of(reference)
        if not path:
            return folder
        beside_data = str((folder / path).absolute())
        self.stamps[beside_data] = stamp_of(beside_data)
        if self.stamps[beside_data] or not stamp_of(str(path)):
            return folder
        if not self.notices:
            self.notices.append("pictures that are not beside the data file are taken from the current folder.")
            console.notice(self.notices[0])
        return Path()


def ask_about_unused(row: dict[str, Any], schema: Schema, has_pictures: bool) -> None:
    """A column of paths passes for bookkeeping, and the model would learn to answer without looking.

    Beside a row's pictures, such a column may well say only where they came from.
    """
    cells = vendors.flattened(row)
    for column in schema.unused:
        is_provenance = has_pictures and (bookkeeping.is_record(column) or bookkeeping.is_tag(column, ""))
        is_settled = is_provenance or column in schema.exempt or schema.may_leave_out(column)
        if not is_settled and references.names_a_picture(cells[column]):
            flag_with = schema.asked.flag_with
            raise UnclearColumn(
                f"the column {column!r} names a picture. Pass {flag_with(f'image={column}')} to show it to the model, "
                f"or {flag_with(f'unused={column}')} to leave it out"
            )


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]
