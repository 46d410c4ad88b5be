"""--objective simpo: simple preference optimization, which needs no reference."""

from torch import Tensor

from nibbletune.engine.policy import PairLogprobs
from nibbletune.objectives.preference import Preference, margins, ranking_loss


class SimPO(Preference):
    """An answer's reward is its mean log-probability, and the chosen one should lead by --simpo_gamma."""

    flags = (*Preference.flags, "label_smoothing", "simpo_gamma")
    default_beta = 2.0

    def rewards(self, pairs: PairLogprobs) -> Tensor:
        return self.beta * pairs.per_token()

    def losses(self, pairs: PairLogprobs, rewards: Tensor) -> Tensor:
        return ranking_loss(margins(rewards) - self.options.simpo_gamma, self.options.label_smoothing)


OBJECTIVE = SimPO
