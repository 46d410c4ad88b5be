"""Examples laid out for one forward pass: packed into one row, or padded as the stock path has them.

A pack is a prefix tree, written depth first. The examples are sorted, and each lays down only the tokens after those
that it shares with the one before. Token j is then visible to token i exactly when j <= i < reach[j].
"""

from dataclasses import dataclass

import numpy as np

from nibbletune.data.examples import Example

_MIN_SHARED_TOKENS = 8
_SHORT_EXAMPLE = 512


@dataclass
class Batch:
    input_ids: np.ndarray  # (rows, tokens)
    label_at: np.ndarray  # For each label, the flat index of the token that predicts it. Indices may repeat.
    labels: np.ndarray
    example_of_label: np.ndarray  # An index into the list that the batches were made from.
    attention_mask: np.ndarray | None = None  # Padded batches only.
    positions: np.ndarray | None = None  # Packs only, like the next two.
    reach: np.ndarray | None = None
    starts: tuple[int, ...] = ()  # Where each example's own tokens begin.


def pack(examples: list[Example], budget: int, at_most: int | None = None, share: bool = True) -> list[Batch]:
    """Packs of about equal size, none over `budget` tokens unless one example is."""
    order = sorted(range(len(examples)), key=lambda index: examples[index].ids.astype(">u4").tobytes())
    shared = [
        _worth_sharing(examples[before].ids, examples[index].ids) if share and before >= 0 else 0
        for before, index in zip([-1, *order], order, strict=False)
    ]

    def grouped(limit: int) -> list[list[tuple[int, int]]]:
        groups: list[list[tuple[int, int]]] = []
        size = 0
        for index, common in zip(order, shared, strict=True):
            length = len(examples[index].ids)
            if not groups or size + length - common > limit or len(groups[-1]) == at_most:
                groups.append([])
                size = common = 0
            groups[-1].append((index, common))
            size += length - common
        return groups

    # A small last pack would waste a pass over the weights, so take the lowest limit that needs no more packs.
    count = len(grouped(budget))
    limit = next(budget * part // 8 for part in range(4, 9) if len(grouped(budget * part // 8)) == count)
    return [_lay_out(examples, group) for group in grouped(limit)]


def pad(examples: list[Example], budget: int, at_most: int | None = None) -> list[Batch]:
    order = sorted(range(len(examples)), key=lambda index: -len(examples[index].ids))
    batches = []
    while order:
        width = len(examples[order[0]].ids)
        count = min(max(1, budget // width), at_most or len(order))
        group, order = order[:count], order[count:]
        input_ids, mask = np.zeros((2, len(group), width), np.int64)
        for row, index in enumerate(group):
            input_ids[row, : len(examples[index].ids)] = examples[index].ids
            mask[row, : len(examples[index].ids)] = 1
        paths = {index: row * width + np.arange(width) for row, index in enumerate(group)}
        batches.append(Batch(input_ids, *_labels(examples, paths), attention_mask=mask))
    return batches


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _worth_sharing(before: np.ndarray, ids: np.ndarray) -> int:
    """Sharing needs an explicit mask, which on a long example costs more than a short prefix saves."""
    common = min(common_prefix(before, ids), len(ids) - 1)
    rest = len(ids) - common
    return common if common >= _MIN_SHARED_TOKENS and (rest <= _SHORT_EXAMPLE or common * 4 >= rest) else 0


def _lay_out(examples: list[Example], group: list[tuple[int, int]]) -> Batch:
    size = sum(len(examples[index].ids) - common for index, common in group)
    input_ids, positions, reach = np.empty((3, size), np.int64)
    path, paths, starts, start = np.empty(0, np.int64), {}, [], 0
    for index, common in group:
        ids = examples[index].ids
        end = start + len(ids) - common
        path = paths[index] = np.concatenate([path[:common], np.arange(start, end)])
        input_ids[start:end], positions[start:end], reach[path] = ids[common:], np.arange(common, len(ids)), end
        starts.append(start)
        start = end
    return Batch(input_ids[None], *_labels(examples, paths), positions=positions, reach=reach, starts=tuple(starts))


def _labels(examples: list[Example], paths: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    before = {index: np.flatnonzero(examples[index].trained[1:]) for index in paths}
    return (
        np.concatenate([paths[index][places] for index, places in before.items()]),
        np.concatenate([examples[index].ids[places + 1] for index, places in before.items()]).astype(np.int64),
        np.concatenate([np.full(len(places), index) for index, places in before.items()]),
    )
