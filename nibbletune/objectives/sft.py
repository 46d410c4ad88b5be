"""--objective sft, the default: supervised fine-tuning."""

import math

from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.engine.policy import Policy
from nibbletune.objectives.objective import Objective, Scores

_LARGEST_EXPONENT = 700  # Beyond it, exp overflows.


class Supervised(Objective):
    """Cross-entropy, with the same weight for every trained token of a step."""

    metrics = ("token_accuracy",)

    def counts(self, groups: list[Group]) -> dict[str, int]:
        trained_tokens = sum(group.label_count for group in groups)
        return {"loss": trained_tokens, "token_accuracy": trained_tokens}

    def score(self, policy: Policy, batch: Batch) -> Scores:
        logprobs = policy.logprobs(batch)
        return Scores(
            losses=-logprobs.values,
            group_of_loss=batch.group_indices(),
            metrics={"token_accuracy": logprobs.is_likeliest.sum()},
        )

    def eval_metrics(self, mean_loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(mean_loss, _LARGEST_EXPONENT))}


OBJECTIVE = Supervised
