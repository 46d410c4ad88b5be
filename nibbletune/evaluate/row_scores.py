"""Each evaluated row's loss, for --score_rows and the report. A wrong label usually has one of the highest."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nibbletune.data.dataset import Dataset
from nibbletune.io import console, files


class RowScore(NamedTuple):
    """The mean loss of one row of the data."""

    row: int
    loss: float
    group: int  # The index of the row's first group in the held-out set.


def worst_first(eval_set: Dataset, totals: np.ndarray, counts: np.ndarray) -> list[RowScore]:
    """The rows' scores, from each group's sum of losses and what that is divided by. A long text is several groups."""
    rows, first_group, row_of_group = np.unique(eval_set.column("row"), return_index=True, return_inverse=True)
    losses = np.bincount(row_of_group, totals) / np.bincount(row_of_group, counts).clip(min=1)
    order = np.argsort(-np.nan_to_num(losses, nan=np.inf), kind="stable")
    return [RowScore(int(rows[index]), float(losses[index]), int(first_group[index])) for index in order]


def write_row_scores(path: str | None, scores: list[RowScore], eval_set: Dataset) -> None:
    if not path or not console.is_first_rank():
        return
    with files.written_whole(Path(path).expanduser()) as file:
        for row, loss, group in scores:
            finite_loss = loss if math.isfinite(loss) else None
            line = {"row": row, "place": eval_set.origin(group).place, "loss": finite_loss}
            print(json.dumps(line), file=file)
    console.say(f"The losses of {console.counted(len(scores), 'row')} are in {path}, the worst first.")
