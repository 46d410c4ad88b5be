"""Groups laid out as micro-batches: packed into one row, or padded as transformers' own code has them.

A pack is a prefix tree, written depth first. The sequences are sorted, and each lays down only the tokens after those
that it shares with the one before. Token j is then visible to token i exactly when j <= i < reach[j].
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nibbletune.data.groups import Group

MIN_SHARED_TOKENS = 8
_SHORT_SEQUENCE = 512
_MOST_TOKENS_PER_SHARED = 4  # A longer sequence shares its prefix only if the rest is at most this many times as long.
_FREE_PADDING = 64  # Recurrent layers work in chunks of about this size anyway.

SequenceKey = tuple[int, int]  # A group's `index`, and a sequence's place in that group.


@dataclass
class Batch:
    """A micro-batch: the tokens of one forward pass, and the labels that they predict."""

    groups: list[Group]  # All that this batch and its fellows were made from.
    input_ids: np.ndarray  # (rows, tokens)
    label_at: np.ndarray  # For each label, the flat index of the token that predicts it. Indices may repeat.
    labels: np.ndarray
    group_of_label: np.ndarray  # An index into `groups`,
    sequence_of_label: np.ndarray  # and one into that group's sequences.
    attention_mask: np.ndarray | None = None  # Padded batches only.
    positions: np.ndarray | None = None  # Packs only, like the next two.
    reach: np.ndarray | None = None
    starts: tuple[int, ...] = ()  # Where each sequence's own tokens begin.

    def group_indices(self) -> np.ndarray:
        """For each label, its group's `index`, which numbers all the groups of the run."""
        return np.array([group.index for group in self.groups])[self.group_of_label]

    def label_counts(self) -> dict[SequenceKey, int]:
        """Of each sequence that has labels here, in their order. The groups must have different indices."""
        return Counter(zip(self.group_indices().tolist(), self.sequence_of_label.tolist(), strict=True))

    def sums_before(self, values: np.ndarray) -> np.ndarray:
        """Given a value for each token, the sum of those that come before it in its own sequence."""
        if self.reach is None:
            return values.cumsum(1) - values
        (own,) = values
        changes = np.concatenate([[0], own])
        np.subtract.at(changes, self.reach, own)
        return changes.cumsum()[None, :-1]

    def per_label(self, name: str) -> np.ndarray:
        """One of the sequences' `extras`, with a value for each label. It is a number, or has one for each label."""
        groups = {group.index: group for group in self.groups}
        values = [
            np.broadcast_to(groups[index].sequences[place].extras[name], count)
            for (index, place), count in self.label_counts().items()
        ]
        return np.concatenate([np.empty(0), *values], dtype=np.float32)


class PaddedRows(NamedTuple):
    """Some of a pack's sequences as a padded batch."""

    tokens: np.ndarray  # Where their tokens are in the pack.
    grid: np.ndarray  # (rows, width): each cell's index into `tokens`.
    cells: np.ndarray  # For each of `tokens`, a cell that holds it, counted row by row.
    own_cells: np.ndarray  # The cells of the tokens that these sequences laid down themselves.
    after: int | None = None  # The index of the batch whose one row they all go on from.


class _Member(NamedTuple):
    """One sequence of one group."""

    group: int
    sequence: int
    ids: np.ndarray
    trained: np.ndarray
    shared: int = 0  # Tokens in common with the member before it.


_Unit = list[_Member]  # Sequences that stay in one micro-batch.


class _Path(NamedTuple):
    """One sequence's way through a pack."""

    tokens: np.ndarray  # Where its tokens are in the pack, the shared ones too.
    own_start: int  # Where those begin that it laid down itself.


def pack(groups: list[Group], budget: int, at_most: int | None = None, share: bool = True) -> list[Batch]:
    """Packs of about equal size, none over `budget` tokens unless one group is, and none of over `at_most` groups."""

    def fits(unit: _Unit) -> bool:
        size = sum(len(member.ids) for member in unit)
        if share:
            size -= sum(_worth_sharing(first.ids, second.ids) for first, second in itertools.pairwise(unit))
        return size <= budget

    units = _units(groups, fits)
    units.sort(key=lambda unit: _prefix_order(unit[0]))
    if share:
        _mark_shared(units)
    # A small last pack would waste a pass over the weights, so take the lowest limit that needs no more packs.
    fillings = [_fill(units, budget * eighths // 8, at_most) for eighths in range(4, 9)]
    at_full_budget = fillings[-1]
    packs = next(filling for filling in fillings if len(filling) == len(at_full_budget))
    return [_lay_out(groups, members) for members in packs]


def pad(groups: list[Group], budget: int, at_most: int | None = None) -> list[Batch]:
    """Batches with a row for each sequence, the longest first. The limits are `pack`'s, and padding counts."""

    def longest(unit: _Unit) -> int:
        return max(len(member.ids) for member in unit)

    waiting = _units(groups, fits=lambda unit: len(unit) * longest(unit) <= budget)
    waiting.sort(key=longest, reverse=True)
    batches = []
    while waiting:
        rows = waiting.pop(0)
        width = longest(rows)
        unit_count = 1
        while waiting and unit_count != at_most and (len(rows) + len(waiting[0])) * width <= budget:
            rows = rows + waiting.pop(0)
            unit_count += 1
        input_ids, mask = np.zeros((2, len(rows), width), np.int64)
        for row, member in enumerate(rows):
            input_ids[row, : len(member.ids)] = member.ids
            mask[row, : len(member.ids)] = 1
        paths = [row * width + np.arange(width) for row in range(len(rows))]
        batches.append(Batch(groups, input_ids, *_labels(rows, paths), attention_mask=mask))
    return batches


def unpack(batch: Batch, pads: bool = True, carries: bool = False) -> tuple[list[PaddedRows], np.ndarray]:
    """A pack as padded batches, and the order that puts all their own cells back into the pack.

    With `carries`, what a tree's sequences all begin with is a batch of its own, and theirs leave it out.
    """
    assert batch.reach is not None
    reach = batch.reach
    bounds = itertools.pairwise((*batch.starts, len(reach)))
    paths = [_Path(np.flatnonzero(reach[:end] > start), start) for start, end in bounds]

    batches: list[PaddedRows] = []
    whole_paths = []
    for root, paths_from_root in itertools.groupby(paths, key=lambda path: path.tokens[0]):
        tree = list(paths_from_root)
        if not carries or len(tree) == 1:
            whole_paths += tree
            continue
        first = tree[0].tokens
        trunk = first[reach[first] == reach[root]]
        branches = [_Path(tokens[len(trunk) :], own_start) for tokens, own_start in tree if len(tokens) > len(trunk)]
        batches += _padded([_Path(trunk, root)], pads)
        batches += _padded(branches, pads, after=len(batches) - 1)
    batches += _padded(whole_paths, pads)

    places_in_pack = np.concatenate([rows.tokens[rows.grid.flat[rows.own_cells]] for rows in batches])
    return batches, places_in_pack.argsort()


def _padded(paths: list[_Path], pads: bool, after: int | None = None) -> list[PaddedRows]:
    """The paths as batches. Those of about equal length go together, or with `pads` off, those of equal length."""
    waiting = sorted(paths, key=lambda path: -len(path.tokens))
    batches = []
    while waiting:
        width = len(waiting[0].tokens)
        shortest = min(width * 3 // 4, width - _FREE_PADDING) if pads else width
        count = sum(len(path.tokens) >= shortest for path in waiting)
        taken, waiting = waiting[:count], waiting[count:]
        width = max(width, 2)  # A single token would be taken for a step of generation.
        places = np.stack([np.pad(path.tokens, (0, width - len(path.tokens)), "edge") for path in taken])
        tokens, cells, grid = np.unique(places, return_index=True, return_inverse=True)
        own_cells = [row * width + np.flatnonzero(path.tokens >= path.own_start) for row, path in enumerate(taken)]
        batches.append(PaddedRows(tokens, grid.reshape(places.shape), cells, np.concatenate(own_cells), after))
    return batches


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens the two begin with alike."""
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _units(groups: list[Group], fits: Callable[[_Unit], bool]) -> list[_Unit]:
    """A unit for each group, or one for each sequence of a group that does not fit and may be separated."""
    units: list[_Unit] = []
    for index, group in enumerate(groups):
        members = [
            _Member(index, place, sequence.ids, sequence.trained) for place, sequence in enumerate(group.sequences)
        ]
        members.sort(key=_prefix_order)
        if group.is_separable and not fits(members):
            units += [[member] for member in members]
        else:
            units.append(members)
    return units


def _prefix_order(member: _Member) -> bytes:
    """A sort key under which sequences with a prefix in common are neighbours."""
    return member.ids.astype(">i8").tobytes()


def _mark_shared(units: list[_Unit]) -> None:
    previous = np.empty(0, np.int32)
    for unit in units:
        for place, member in enumerate(unit):
            unit[place] = member._replace(shared=_worth_sharing(previous, member.ids))
            previous = member.ids


def _worth_sharing(previous: np.ndarray, ids: np.ndarray) -> int:
    """How many tokens to share with the previous sequence.

    Sharing needs an explicit mask, which on a long sequence costs more than a short prefix saves.
    """
    common = min(common_prefix(previous, ids), len(ids) - 1)
    rest = len(ids) - common
    pays_for_the_mask = rest <= _SHORT_SEQUENCE or rest <= common * _MOST_TOKENS_PER_SHARED
    return common if common >= MIN_SHARED_TOKENS and pays_for_the_mask else 0


def _fill(units: list[_Unit], limit: int, at_most: int | None) -> list[list[_Member]]:
    """Each pack's members. The units go in in order, and one that does not fit begins the next pack."""
    packs: list[list[_Member]] = []
    size = 0
    unit_count = 0
    for unit in units:
        new_tokens = sum(len(member.ids) - member.shared for member in unit)
        if packs and size + new_tokens <= limit and unit_count != at_most:
            packs[-1] += unit
            size += new_tokens
            unit_count += 1
        else:
            first, *others = unit
            packs.append([first._replace(shared=0), *others])  # A pack's first sequence has none to share with.
            size = new_tokens + first.shared
            unit_count = 1
    return packs


def _lay_out(groups: list[Group], members: list[_Member]) -> Batch:
    size = sum(len(member.ids) - member.shared for member in members)
    input_ids, positions, reach = np.empty((3, size), np.int64)
    paths = []
    starts = []
    path = np.empty(0, np.int64)
    start = 0
    for member in members:
        end = start + len(member.ids) - member.shared
        path = np.concatenate([path[: member.shared], np.arange(start, end)])
        input_ids[start:end] = member.ids[member.shared :]
        positions[start:end] = np.arange(member.shared, len(member.ids))
        reach[path] = end
        paths.append(path)
        starts.append(start)
        start = end
    labels = _labels(members, paths)
    return Batch(groups, input_ids[None], *labels, positions=positions, reach=reach, starts=tuple(starts))


def _labels(members: list[_Member], paths: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The four fields of a `Batch` that describe its labels. `paths` say where in it each member's tokens lie."""
    counts = [member.trained[1:].sum() for member in members]
    label_at = [path[np.flatnonzero(member.trained[1:])] for member, path in zip(members, paths, strict=True)]
    labels = [member.ids[1:][member.trained[1:]] for member in members]
    group_of_label = np.repeat([member.group for member in members], counts)
    sequence_of_label = np.repeat([member.sequence for member in members], counts)
    return np.concatenate(label_at), np.concatenate(labels).astype(np.int64), group_of_label, sequence_of_label
