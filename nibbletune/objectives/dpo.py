"""--objective dpo: direct preference optimization."""

from torch import Tensor

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.groups import Group
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import PairLogprobs
from nibbletune.objectives.preference import Preference, margins, ranking_loss
from nibbletune.objectives.reference import ReferenceLogprobs
from nibbletune.sampling.text import Detokenizer


class DPO(Preference):
    """An answer's reward is how much likelier the policy finds it than the reference does."""

    flags = (*Preference.flags, "label_smoothing")
    has_reference = True

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        super().__init__(config, data, detokenizer)
        self.reference = ReferenceLogprobs(len(data))
        self.checkpointed_arrays = {"answers": self.reference.table}

    def prepare(self, groups: list[Group], engine: Engine) -> None:
        self.reference.compute_missing(groups, engine)

    def rewards(self, pairs: PairLogprobs) -> Tensor:
        return self.beta * self.reference.log_ratios(pairs)

    def losses(self, pairs: PairLogprobs, rewards: Tensor) -> Tensor:
        return ranking_loss(margins(rewards), self.options.label_smoothing)


OBJECTIVE = DPO
