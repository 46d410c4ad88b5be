"""How much better each completion is than its group. Rewards are (prompts, completions), and NaN if none applies."""

import numpy as np

_LEAST_DEVIATION = 1e-4  # Added to it, as TRL does.


def are_tied(rewards: np.ndarray) -> np.ndarray:
    """For each group, whether no completion beats another."""
    scored = np.ma.masked_invalid(rewards)
    return (scored.max(1) == scored.min(1)).filled(True)


def within_groups(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Each reward less its group's mean, over the standard deviation of the `group` or the `batch`, or over `none`."""
    scored = np.ma.masked_invalid(rewards)
    advantages = scored - scored.mean(1, keepdims=True)
    if scale != "none":
        among = scored if scale == "group" else scored.reshape(1, -1)
        advantages /= among.std(1, ddof=1, keepdims=True) + _LEAST_DEVIATION
    advantages[are_tied(rewards)] = 0  # The mean of equal numbers may differ from them by a rounding error.
    return advantages.filled(0)
