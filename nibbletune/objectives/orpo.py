"""--objective orpo: supervised training, plus a term on the ratio of the two answers' odds."""

import torch.nn.functional as F
from torch import Tensor

from nibbletune.config.options import TrainConfig
from nibbletune.engine.policy import PairLogprobs
from nibbletune.io import console
from nibbletune.objectives.preference import Preference, margins


class ORPO(Preference):
    """The odds-ratio term. The paper's supervised term is that of --sft_weight."""

    default_sft_weight = 1.0

    def rewards(self, pairs: PairLogprobs) -> Tensor:
        return self.beta * pairs.per_token()

    def losses(self, pairs: PairLogprobs, rewards: Tensor) -> Tensor:
        logprobs = pairs.per_token().clamp(max=-1e-9)  # A certain answer would have infinite odds.
        log_odds = logprobs - (-logprobs.expm1()).log()
        return -self.beta * F.logsigmoid(margins(log_odds))

    @classmethod
    def with_defaults(cls, config: TrainConfig) -> TrainConfig:
        if config.objective.sft_weight == 0:
            console.notice("with --sft_weight 0, orpo loses its supervised term, which is most of what it learns from.")
        return super().with_defaults(config)


OBJECTIVE = ORPO
