"""Groups laid out for one forward pass: packed into one row, or padded as the stock path has them.

A pack is a prefix tree, written depth first. The sequences are sorted, and each lays down only the tokens after those
that it shares with the one before. Token j is then visible to token i exactly when j <= i < reach[j].
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nibbletune.data.groups import Group

_MIN_SHARED_TOKENS = 8
_SHORT_SEQUENCE = 512
_FREE_PADDING = 64  # Recurrent layers work in chunks of about this size anyway.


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

    def per_label(self, name: str) -> np.ndarray:
        """One of the sequences' `extras`, with a value for each label. It is a number, or has one for each token."""
        values = [np.empty(0)]
        for (group, place), _ in itertools.groupby(zip(self.group_of_label, self.sequence_of_label, strict=True)):
            sequence = self.groups[group].sequences[place]
            per_token = np.broadcast_to(sequence.extras[name], sequence.ids.shape)
            values.append(per_token[1:][sequence.trained[1:]])
        return np.concatenate(values, dtype=np.float32)


class Rows(NamedTuple):
    """Some of a pack's sequences as a padded batch."""

    tokens: np.ndarray  # Where their tokens are in the pack.
    grid: np.ndarray  # (rows, width): each cell's index into `tokens`.
    cells: np.ndarray  # For each of `tokens`, a cell that holds it, counted row by row.
    own_cells: np.ndarray  # The cells of the tokens that these sequences laid down themselves.
    after: int | None = None  # The index of the batch whose one row they all go on from.


class _Member(NamedTuple):
    group: int
    sequence: int
    ids: np.ndarray
    trained: np.ndarray
    shared: int = 0  # Tokens in common with the member before it.


def pack(groups: list[Group], budget: int, at_most: int | None = None, share: bool = True) -> list[Batch]:
    """Packs of about equal size, none over `budget` tokens unless one group is."""

    def size(members: list[_Member]) -> int:
        shared = (_worth_sharing(first.ids, second.ids) for first, second in itertools.pairwise(members) if share)
        return sum(len(member.ids) for member in members) - sum(shared)

    ordered = _members(groups, lambda members: size(members) <= budget)
    ordered.sort(key=lambda members: _spelling(members[0]))
    if share:
        _mark_shared(ordered)
    # A small last pack would waste a pass over the weights, so take the lowest limit that needs no more packs.
    choices = [_fill(ordered, budget * eighths // 8, at_most) for eighths in range(4, 9)]
    return [_lay_out(groups, members) for members in next(packs for packs in choices if len(packs) == len(choices[-1]))]


def pad(groups: list[Group], budget: int, at_most: int | None = None) -> list[Batch]:
    def longest(members: list[_Member]) -> int:
        return max(len(member.ids) for member in members)

    waiting, batches = _members(groups, lambda members: len(members) * longest(members) <= budget), []
    waiting.sort(key=longest, reverse=True)
    while waiting:
        rows, count = waiting.pop(0), 1
        width = longest(rows)
        while waiting and count != at_most and (len(rows) + len(waiting[0])) * width <= budget:
            rows, count = rows + waiting.pop(0), count + 1
        input_ids, mask = np.zeros((2, len(rows), width), np.int64)
        for row, member in enumerate(rows):
            input_ids[row, : len(member.ids)], mask[row, : len(member.ids)] = member.ids, 1
        paths = [row * width + np.arange(width) for row in range(len(rows))]
        batches.append(Batch(groups, input_ids, *_labels(rows, paths), attention_mask=mask))
    return batches


def unpack(batch: Batch, pads: bool = True, carries: bool = False) -> tuple[list[Rows], np.ndarray]:
    """Padded batches, and the order that puts all their own cells back into the pack.

    With `carries`, what a tree's sequences all begin with is a batch of its own, and theirs leave it out.
    """
    assert batch.reach is not None
    reach, spans = batch.reach, itertools.pairwise((*batch.starts, len(batch.reach)))
    paths = [(np.flatnonzero(reach[:end] > start), start) for start, end in spans]
    batches: list[Rows] = []
    whole = []
    for root, members in itertools.groupby(paths, key=lambda member: member[0][0]):
        tree = list(members)
        if not carries or len(tree) == 1:
            whole += tree
            continue
        trunk = tree[0][0][reach[tree[0][0]] == reach[root]]
        branches = [(path[len(trunk) :], start) for path, start in tree if len(path) > len(trunk)]
        batches += _padded([(trunk, root)], pads)
        batches += _padded(branches, pads, after=len(batches) - 1)
    batches += _padded(whole, pads)
    return batches, np.concatenate([rows.tokens[rows.grid.flat[rows.own_cells]] for rows in batches]).argsort()


def _padded(paths: list[tuple[np.ndarray, int]], pads: bool, after: int | None = None) -> list[Rows]:
    """Paths of about equal length go together. Each comes with the start of its own tokens."""
    waiting, batches = sorted(paths, key=lambda member: -len(member[0])), []
    while waiting:
        width = len(waiting[0][0])
        shortest = min(width * 3 // 4, width - _FREE_PADDING) if pads else width
        count = sum(len(path) >= shortest for path, _ in waiting)
        taken, waiting = waiting[:count], waiting[count:]
        width = max(width, 2)  # A single token would be taken for a step of generation.
        places = np.stack([np.pad(path, (0, width - len(path)), "edge") for path, _ in taken])
        tokens, cells, grid = np.unique(places, return_index=True, return_inverse=True)
        own = [row * width + np.flatnonzero(path >= start) for row, (path, start) in enumerate(taken)]
        batches.append(Rows(tokens, grid.reshape(places.shape), cells, np.concatenate(own), after))
    return batches


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _members(groups: list[Group], fits: Callable[[list[_Member]], bool]) -> list[list[_Member]]:
    """The sequences that stay together."""
    units = []
    for index, group in enumerate(groups):
        members = [
            _Member(index, place, sequence.ids, sequence.trained) for place, sequence in enumerate(group.sequences)
        ]
        members.sort(key=_spelling)
        units += [[member] for member in members] if group.is_separable and not fits(members) else [members]
    return units


def _spelling(member: _Member) -> bytes:
    """In this order, sequences with a prefix in common are neighbours."""
    return member.ids.astype(">u4").tobytes()


def _mark_shared(ordered: list[list[_Member]]) -> None:
    previous = np.empty(0, np.int32)
    for members in ordered:
        for place, member in enumerate(members):
            members[place] = member._replace(shared=_worth_sharing(previous, member.ids))
            previous = member.ids


def _worth_sharing(before: np.ndarray, ids: np.ndarray) -> int:
    """Sharing needs an explicit mask, which on a long sequence costs more than a short prefix saves."""
    common = min(common_prefix(before, ids), len(ids) - 1)
    rest = len(ids) - common
    return common if common >= _MIN_SHARED_TOKENS and (rest <= _SHORT_SEQUENCE or common * 4 >= rest) else 0


def _fill(ordered: list[list[_Member]], limit: int, at_most: int | None) -> list[list[_Member]]:
    packs: list[list[_Member]] = []
    size = count = 0
    for first, *others in ordered:
        own = sum(len(member.ids) - member.shared for member in (first, *others))
        if packs and size + own <= limit and count != at_most:
            packs[-1] += [first, *others]
            size, count = size + own, count + 1
        else:
            packs.append([first._replace(shared=0), *others])
            size, count = own + first.shared, 1
    return packs


def _lay_out(groups: list[Group], members: list[_Member]) -> Batch:
    size = sum(len(member.ids) - member.shared for member in members)
    input_ids, positions, reach = np.empty((3, size), np.int64)
    path, paths, starts, start = np.empty(0, np.int64), [], [], 0
    for _, _, ids, _, shared in members:
        end = start + len(ids) - shared
        path = np.concatenate([path[:shared], np.arange(start, end)])
        input_ids[start:end], positions[start:end], reach[path] = ids[shared:], np.arange(shared, len(ids)), end
        paths.append(path)
        starts.append(start)
        start = end
    labels = _labels(members, paths)
    return Batch(groups, input_ids[None], *labels, positions=positions, reach=reach, starts=tuple(starts))


def _labels(members: list[_Member], paths: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`paths` say where in the batch each member's tokens lie."""
    counts = [member.trained[1:].sum() for member in members]
    return (
        np.concatenate([path[np.flatnonzero(member.trained[1:])] for member, path in zip(members, paths, strict=True)]),
        np.concatenate([member.ids[1:][member.trained[1:]] for member in members]).astype(np.int64),
        np.repeat([member.group for member in members], counts),
        np.repeat([member.sequence for member in members], counts),
    )
