"""So many of so many right, and how far chance may have moved that."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)


class Tally(NamedTuple):
    """A count of right answers."""

    right: int
    total: int

    @property
    def share(self) -> float:
        return self.right / self.total

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the share, which also holds for few answers and near 0 or 1."""
        centre = (self.right + _Z**2 / 2) / (self.total + _Z**2)
        radius = _Z * math.sqrt(self.right * (1 - self.share) + _Z**2 / 4) / (self.total + _Z**2)
        return max(0.0, centre - radius), min(1.0, centre + radius)

    def in_percent(self) -> str:
        low, high = self.interval()
        return f"{self.share:.1%} (95% interval {low:.0%} to {high:.0%})"

    def as_results(self, score_name: str) -> dict[str, int]:
        return {f"eval_{score_name}_right": self.right, f"eval_{score_name}_total": self.total}

    def __str__(self) -> str:
        return f"{self.right:,} of {self.total:,} right, {self.total - self.right:,} wrong: {self.in_percent()}"


def tallies_in(results: Mapping[str, Any]) -> dict[str, Tally]:
    """Those that an evaluation has recorded, by their scores' names. The first is its headline."""
    counts = [key for key, value in results.items() if isinstance(value, int) and key.endswith("_right")]
    names = [key.removeprefix("eval_").removesuffix("_right") for key in counts]
    return {name: Tally(results[f"eval_{name}_right"], results[f"eval_{name}_total"]) for name in names}


def sign_test(wins: int, losses: int) -> float:
    """The chance that two equally good models split the rows where only one is right at least this unevenly."""
    rows = wins + losses
    as_uneven = sum(math.comb(rows, count) for count in range(min(wins, losses) + 1))
    return min(1.0, 2 * as_uneven / 2**rows)
