"""The reference model's log-probabilities, for objectives whose reward is how far the policy has moved from it."""

import numpy as np
from torch import Tensor

from nibbletune.data.groups import Group
from nibbletune.devices.copies import on_device_of
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import PairLogprobs


class ReferenceLogprobs:
    """Of each group's chosen and rejected answer. Each is computed once, when it is first needed."""

    def __init__(self, group_count: int) -> None:
        self.table = np.full((group_count, 2), np.nan, np.float32)

    def compute_missing(self, groups: list[Group], engine: Engine) -> None:
        missing = [group for group in groups if np.isnan(self.table[group.index]).any()]
        if missing:
            with engine.policy.as_reference():
                self.table[[group.index for group in missing]] = engine.pair_logprobs(missing)

    def of(self, groups: list[Group]) -> np.ndarray:
        return self.table[[group.index for group in groups]]

    def log_ratios(self, pairs: PairLogprobs) -> Tensor:
        """The policy's log-probabilities less the reference's."""
        return pairs.logprobs - on_device_of(pairs.logprobs, self.of(pairs.groups))
