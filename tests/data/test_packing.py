"""Groups shared out over ranks, and laid out for a pass."""

import numpy as np
import pytest
from policies import random_groups, random_sequences

from nibbletune.data import packing
from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.steps import split_over_ranks


def test_a_shared_prefix_is_laid_down_once_and_no_pack_is_padded_or_too_large():
    groups = random_groups(8, prefix=500)
    own = sum(group.token_count - 500 for group in groups)
    assert [batch.input_ids.size for batch in packing.pack(groups, 1024)] == [500 + own]
    apart = packing.pack(groups, 1100, share=False)
    assert sum(batch.input_ids.size for batch in apart) == 8 * 500 + own
    assert max(batch.input_ids.size for batch in apart) <= 1100


@pytest.mark.parametrize("lay_out", [packing.pack, packing.pad])
@pytest.mark.parametrize(("budget", "at_most"), [(10, None), (150, None), (10**4, 2)])
def test_a_group_is_never_split_over_passes(lay_out, budget, at_most):
    sequences = random_sequences(14, prefix=9)
    groups = [Group(*pair) for pair in zip(sequences[:7], sequences[7:], strict=True)]
    batches = lay_out(groups, budget, at_most)
    assert len(batches) > 1
    assert sorted(index for batch in batches for index in set(batch.group_of_label)) == list(range(7))
    assert sum(len(batch.labels) for batch in batches) == sum(group.label_count for group in groups)


def test_ranks_are_balanced_by_tokens():
    groups = [Group(TokenSequence(np.zeros(length), np.ones(length, bool))) for length in (10, 90, 10, 40, 30, 10)]
    assert sorted(sum(group.token_count for group in share) for share in split_over_ranks(groups, 2)) == [90, 100]


@pytest.mark.parametrize("carries", [False, True])
def test_unpacked_rows_are_the_sequences_and_give_the_pack_back(carries):
    start = np.arange(100, 110)
    tails = [[], [1], [1, 2, 3], [*range(20, 30), 4], [*range(20, 30), *range(200, 290)]]
    sequences = [*(np.r_[start, tail].astype(np.int32) for tail in tails), np.arange(5, dtype=np.int32)]
    (batch,) = packing.pack([Group(TokenSequence(ids, ids >= 0)) for ids in sequences], 4096)
    batches, order = packing.unpack(batch, carries=carries)
    grids = [batch.input_ids[0][rows.tokens[rows.grid]] for rows in batches]
    spelt = [
        [*([] if rows.after is None else grids[rows.after][0]), *row]
        for rows, grid in zip(batches, grids, strict=True)
        for row in grid
    ]
    assert all(any(row[: len(ids)] == ids.tolist() for row in spelt) for ids in sequences)
    own = np.concatenate([grid.flat[rows.own_cells] for rows, grid in zip(batches, grids, strict=True)])
    assert own[order].tolist() == batch.input_ids[0].tolist()
    assert any(rows.after is not None for rows in batches) == carries
