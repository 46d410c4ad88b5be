"""--objective kto: learning from single answers that are labelled as good or bad."""

import torch
from torch import Tensor

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.groups import CHOSEN, REJECTED, Group, RowKind
from nibbletune.data.preferences import mismatched
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import PairLogprobs
from nibbletune.io import console
from nibbletune.objectives.preference import Preference
from nibbletune.objectives.reference import ReferenceLogprobs
from nibbletune.sampling.text import Detokenizer


class KTO(Preference):
    """DPO's rewards, each less a baseline: the step's mean reward for answers to other prompts, if that is above 0."""

    row_kind = RowKind.PAIR_OR_LABEL
    flags = (*Preference.flags, "desirable_weight", "undesirable_weight")
    has_reference = True

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        super().__init__(config, data, detokenizer)
        self.data = data
        self.cutoff_len = config.prompts.cutoff_len or 2**31
        self.baseline = 0.0
        self.reference = ReferenceLogprobs(len(data))
        self.mismatched_reference = ReferenceLogprobs(len(data))
        self.checkpointed_arrays = {
            "answers": self.reference.table,
            "mismatched_answers": self.mismatched_reference.table,
        }
        self._warn_of_uneven_labels()

    def prepare(self, groups: list[Group], engine: Engine) -> None:
        self.reference.compute_missing(groups, engine)
        others = [mismatched(group, self.data.unrelated_to(group), self.cutoff_len) for group in groups]
        self.mismatched_reference.compute_missing(others, engine)
        log_ratios = engine.pair_logprobs(others) - self.mismatched_reference.of(others)
        answers = sum(len(group.sides) for group in others)
        self.baseline = self.beta * max(0.0, float(log_ratios.sum()) / answers)

    def count(self, groups: list[Group]) -> int:
        """The answers: a pair has two."""
        return sum(len(set(group.sides)) for group in groups)

    def rewards(self, pairs: PairLogprobs) -> Tensor:
        return (self.beta * self.reference.log_ratios(pairs) - self.baseline) * (pairs.lengths > 0)

    def losses(self, pairs: PairLogprobs, rewards: Tensor) -> Tensor:
        is_good, is_bad = (pairs.lengths > 0).T
        good = self.options.desirable_weight * is_good * torch.sigmoid(-rewards[:, CHOSEN])
        bad = self.options.undesirable_weight * is_bad * torch.sigmoid(rewards[:, REJECTED])
        return good + bad

    def _warn_of_uneven_labels(self) -> None:
        good = len(self.data.train_set.with_side(CHOSEN))
        bad = len(self.data.train_set.with_side(REJECTED))
        good_weight = good * self.options.desirable_weight
        bad_weight = bad * self.options.undesirable_weight
        if not good or not bad:
            only = "good" if good else "bad"
            console.notice(f"every answer is labelled as {only}, and KTO works best with both kinds.")
        elif not bad_weight / 2 <= good_weight <= 2 * bad_weight:
            console.notice(
                f"{good:,} good and {bad:,} bad answers weigh unevenly. "
                f"--desirable_weight {bad / good:.2g} --undesirable_weight 1 would balance them."
            )


OBJECTIVE = KTO
