"""--objective sft, the default: supervised fine-tuning."""

import math

from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.engine.policy import Policy
from nibbletune.objectives.objective import BatchLoss, Metric, Objective

_LARGEST_EXPONENT = 700  # Beyond it, exp overflows.


class Supervised(Objective):
    """Cross-entropy, with the same weight for every trained token of a step."""

    metrics = (Metric("token_accuracy"),)

    def count(self, groups: list[Group]) -> int:
        """The trained tokens. The loop gets this through `counts`, and divides the loss and the metric by it."""
        return sum(group.label_count for group in groups)

    def batch_loss(self, policy: Policy, batch: Batch) -> BatchLoss:
        # This runs the model: each linear layer is a frozen, quantized weight plus LoRA (see kernels/fused_lora.py),
        # and only LoRA gets a gradient.
        # A label is a trained token. Its log-probability comes from the model's output at the token before it.
        logprobs = policy.logprobs(batch)
        return BatchLoss(
            losses=-logprobs.values,
            group_of_loss=batch.group_indices(),  # So that an evaluation can tell each row's own loss.
            metric_sums={"token_accuracy": logprobs.is_likeliest.sum()},
        )

    def eval_metrics(self, mean_loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(mean_loss, _LARGEST_EXPONENT))}


OBJECTIVE = Supervised
