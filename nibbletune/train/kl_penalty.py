"""--general_kl_weight: a term of the loss that holds the model near its start on general prompts."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from nibbletune.data.packing import Batch
from nibbletune.engine.engine import Engine, LossTerm
from nibbletune.evaluate.answerer import Answerer
from nibbletune.evaluate.drift import StartingAnswers
from nibbletune.io.errors import Failure
from nibbletune.train.job import Job

_PREFIX = "general_"  # Of its arrays in a checkpoint.
_FEWEST_PROMPTS = 2
_EXAMPLES_PER_PROMPT = 8


class KLPenalty:
    """Adds a few of the prompts to each step. It must be made while the engine holds the starting model."""

    metric = "general_kl_in_training"

    def __init__(self, job: Job, engine: Engine, checkpointed: Mapping[str, np.ndarray]) -> None:
        """A run that resumes takes the starting model's answers from `checkpointed`, as they were to the last bit."""
        options = job.config.training
        self.policy = engine.policy
        self.weight = options.general_kl_weight
        self.seed = options.order_seed
        self.prompts_per_step = max(_FEWEST_PROMPTS, options.batch_size // _EXAMPLES_PER_PROMPT)

        prompts = job.benchmarks.general_prompts.trained
        saved = {name.removeprefix(_PREFIX): array for name, array in checkpointed.items() if name.startswith(_PREFIX)}
        answerer = Answerer(engine, job.benchmarks.detokenizer)
        start = StartingAnswers(prompts, saved) if saved else StartingAnswers.ask(answerer, prompts)
        if not start:
            raise Failure("there is no memory to answer the general prompts. Leave out --general_kl_weight.")
        self.start = start

    @property
    def checkpointed_arrays(self) -> dict[str, np.ndarray]:
        return {_PREFIX + name: array for name, array in self.start.arrays.items()}

    def term(self, step: int) -> LossTerm:
        """The weight times the mean divergence over the tokens of this step's prompts, which take turns."""
        every = self.start.groups
        order = np.random.default_rng(self.seed).permutation(len(every))
        count = min(self.prompts_per_step, len(every))
        groups = [every[index] for index in order.take(range((step - 1) * count, step * count), mode="wrap")]
        tokens = sum(group.label_count for group in groups)

        def loss_and_metrics(batch: Batch) -> dict[str, Tensor]:
            divergence = self.start.divergence(self.policy, batch) / tokens
            return {"loss": self.weight * divergence, self.metric: divergence}

        return LossTerm(groups, loss_and_metrics)
