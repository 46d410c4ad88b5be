"""--objective distill: the KL divergence between a teacher's and the student's next tokens, over the vocabulary.

Before each step the teacher reads the groups, and leaves the input of its head at each label. Its logits are made from
that a tile at a time, beside the student's.
"""

import numpy as np
import torch
from torch import Tensor

from nibbletune.config.options import TrainConfig
from nibbletune.data.dataset import Data
from nibbletune.data.groups import Group, RowKind
from nibbletune.data.packing import Batch, SequenceKey
from nibbletune.data.steps import DatasetSteps
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import Policy
from nibbletune.io import console
from nibbletune.io.errors import UsageError
from nibbletune.memory.workload import Workload
from nibbletune.objectives.objective import BatchLoss, Objective, Step
from nibbletune.objectives.rollouts import SAMPLING_FLAGS, Rollouts, RolloutSampler, sampling_of, with_sampling_defaults
from nibbletune.runs.state import LogLine
from nibbletune.sampling.text import Detokenizer

_HELD_OUT_STEP = 0  # Seeds the samples of every evaluation alike.


class Distill(Objective):
    """The mean divergence over a step's tokens: those of the data's answers, or those that the student has sampled."""

    flags = ("teacher", "teacher_bits", "distill_on", "distill_kl", "temperature", *SAMPLING_FLAGS)
    has_teacher = True

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        super().__init__(config, data, detokenizer)
        self.sampler = RolloutSampler(config, data, detokenizer) if _is_on_samples(config) else None
        self.rows_evaluated_at_once = config.training.batch_size  # The plan has room for a step's hidden states.
        self._teacher: Policy | None = None
        self._hidden_states: dict[SequenceKey, Tensor] = {}  # The teacher's, for this rank's sequences.

    def step(self, number: int, steps: DatasetSteps, engine: Engine) -> Step:
        if not self.sampler:
            return super().step(number, steps, engine)
        rows = steps[number]
        rollouts = self.sampler.sample(rows, number, engine)
        groups = _all_of(rollouts, rows)
        self.prepare(groups, engine)
        samples = self.sampler.samples(rows, rollouts, steps.state_after(number - 1))
        return Step(groups, self.counts(groups), rollouts.figures(), samples)

    def held_out(self, rows: list[Group], engine: Engine) -> list[Group]:
        if self.sampler:
            rows = _all_of(self.sampler.sample(rows, _HELD_OUT_STEP, engine), rows)
        return super().held_out(rows, engine)

    def prepare(self, groups: list[Group], engine: Engine) -> None:
        assert engine.teacher
        self._teacher = engine.teacher.policy
        self._hidden_states.clear()
        self._hidden_states = engine.teacher.by_sequence(groups, self._teacher.hidden_states, "the teacher's pass")

    def count(self, groups: list[Group]) -> int:
        return sum(group.label_count for group in groups)

    def batch_loss(self, policy: Policy, batch: Batch) -> BatchLoss:
        teacher = self._teacher
        assert teacher, "`prepare` comes first"
        options = self.options
        if not len(batch.labels):
            return BatchLoss(policy.logprobs(batch).values, batch.group_indices(), {})
        hidden = torch.cat([self._hidden_states[key] for key in batch.label_counts()])
        # Heads are padded beyond the tokenizer's tokens, and not all to the same size.
        vocabulary = min(policy.model.anatomy.vocab_size, teacher.model.source.anatomy.vocab_size)
        divergences = policy.divergence(
            batch,
            teacher.logit_tiles(hidden, options.temperature),
            vocabulary,
            is_reverse=options.distill_kl == "reverse",
            temperature=options.temperature,
        )
        return BatchLoss(divergences, batch.group_indices(), {})

    @classmethod
    def row_kind_for(cls, config: TrainConfig) -> RowKind:
        return RowKind.PROMPT if _is_on_samples(config) else RowKind.ANSWER

    @classmethod
    def workload(cls, config: TrainConfig) -> Workload:
        return Workload(sampling=sampling_of(config) if _is_on_samples(config) else None)

    @classmethod
    def with_defaults(cls, config: TrainConfig) -> TrainConfig:
        options = config.objective
        if not options.teacher:
            raise UsageError("--objective distill needs --teacher: a larger model with the same vocabulary.")
        if _is_on_samples(config):
            return with_sampling_defaults(config, num_generations=1).updated(distill_kl=options.distill_kl or "reverse")
        for name in sorted(config.given.intersection(SAMPLING_FLAGS)):
            console.notice(f"--{name} has no effect without --distill_on samples.")
        return config.updated(distill_kl=options.distill_kl or "forward")

    def describe(self) -> str:
        options = self.options
        text = f"distill, by {options.distill_kl} KL"
        if not self.sampler:
            return f"{text} on the data's answers"
        count, max_tokens, _ = self.sampler.sampling
        return f"{text} on {console.counted(count, 'sample')} a prompt, of up to {max_tokens} tokens"

    def charts(self) -> dict[str, str]:
        return {"Completions' length": "completion_length", "Entropy": "entropy"} if self.sampler else {}

    def progress_text(self, line: LogLine) -> str:
        return f"length {line['completion_length']:.0f}  cut {line['cut_share']:.0%}" if self.sampler else ""


def _is_on_samples(config: TrainConfig) -> bool:
    return config.objective.distill_on == "samples"


def _all_of(rollouts: Rollouts, rows: list[Group]) -> list[Group]:
    return rollouts.groups(rows, is_trained=np.ones(rollouts.lengths.shape, bool))


OBJECTIVE = Distill
