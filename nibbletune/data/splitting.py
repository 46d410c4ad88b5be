"""Which rows are held out, and which are kept under a limit. The seed decides both."""

import numpy as np

from nibbletune import console


def hold_out(prompts: np.ndarray, count: int, most: int, random: np.random.Generator) -> np.ndarray:
    """The places of about `count` rows, and never over `most`. `prompts` has a number for each row's prompt.

    Rows with one prompt stay on one side: a model that has seen a prompt scores well on it for the wrong reason.
    """
    order = random.permutation(len(prompts))
    _, group_of, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    held, room = set(), count
    for group in group_of[order]:
        if not room:
            break
        if group not in held and sizes[group] <= room:
            held.add(group)
            room -= sizes[group]
    if count and not held:
        if sizes.min() > most:
            console.notice("the rows share too few prompts to keep any apart, so held-out prompts are trained too.")
            return order[:count]
        held.add(next(group for group in group_of[order] if sizes[group] == sizes.min()))
    return np.flatnonzero(np.isin(group_of, list(held)))


def sample(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Files are often sorted, so their first rows would be all of a kind."""
    return np.random.default_rng([seed, len(rows)]).permutation(rows)[:count]
