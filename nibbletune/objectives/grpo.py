"""--objective grpo: group relative policy optimization. docs/rewards.md has the formulas.

A step samples a group of completions for each prompt, rewards them, and makes those likelier that beat their group.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from nibbletune.config.options import GROUP_SIZE, TrainConfig
from nibbletune.data.dataset import Data, Dataset
from nibbletune.data.groups import Group, RowKind, with_extra
from nibbletune.data.packing import Batch
from nibbletune.data.prompts import kind_rewarded_by
from nibbletune.data.steps import DatasetSteps
from nibbletune.devices.copies import on_device_of
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import Policy
from nibbletune.io import console
from nibbletune.io.errors import RESUMING, UsageError
from nibbletune.memory.workload import Workload
from nibbletune.objectives import advantages, reward_log
from nibbletune.objectives.objective import BatchLoss, DefaultRate, Metric, Objective, Step
from nibbletune.objectives.rollouts import (
    SAMPLING_FLAGS,
    Rollouts,
    RolloutSampler,
    Sample,
    sampling_of,
    with_sampling_defaults,
)
from nibbletune.runs.state import LogLine
from nibbletune.sampling.text import Detokenizer
from nibbletune.scoring.rewards import Judgement, Rewards
from nibbletune.scoring.user_metric import MetricFault

_SHARE_OF_SUPERVISED_RATE = 0.2  # docs/rewards.md has the measurements.
_CLIPPING_FLAGS = ("epsilon", "epsilon_high", "importance_sampling_level")
_OLD_LOGPROBS = "old_logprobs"


class GRPO(Objective):
    """TRL's loss, with its defaults."""

    metrics = (Metric("sampler_gap"), Metric("clipped_share"), Metric("kl"))
    flags = (
        *("reward_funcs", "reward_weights", "temperature", "beta", "loss_type", "scale_rewards"),
        *("mask_truncated_completions", "num_iterations", *_CLIPPING_FLAGS, *SAMPLING_FLAGS),
    )
    judged_by = Rewards.name
    allows_dropout = False  # The gradient is that of the policy which has sampled.

    def __init__(self, config: TrainConfig, data: Data, detokenizer: Detokenizer) -> None:
        super().__init__(config, data, detokenizer)
        self.sampler = RolloutSampler(config, data, detokenizer)
        self.rewards = Rewards(self.options.reward_funcs, self.options.reward_weights, detokenizer.last_answer)
        self.judge = self.rewards
        self._has_noticed_unscored = False

    def step(self, number: int, steps: DatasetSteps, engine: Engine) -> Step:
        rows = steps[number]
        options = self.options
        is_repeat = steps.repeats_batch(number)

        # 1. Sample and reward, unless this step trains on the last one's completions again.
        if is_repeat:
            rollouts = Rollouts(*(self.checkpointed_arrays[name] for name in Rollouts._fields))
            by_function = self.checkpointed_arrays["rewards"]
            samples: list[Sample] = []
            logged: dict[str, float] = {}
        else:
            rollouts = self.sampler.sample(rows, number, engine)
            samples = self.sampler.samples(rows, rollouts, steps.state_after(number - 1))
            judgement = engine.world.from_main(lambda: self._judge(samples, number))
            by_function = judgement.by_function.reshape(*rollouts.lengths.shape, -1)
            samples = reward_log.with_rewards(samples, judgement, self.rewards)
            logged = {f"logged/{name}": value for name, value in judgement.logged_figures.items()}

        # 2. Compare each completion with its group. Without a KL term, one that is no better or worse has no gradient.
        rewards = self.rewards.total(by_function)
        advantage = advantages.within_groups(rewards, options.scale_rewards)
        is_counted = ~(rollouts.is_cut & options.mask_truncated_completions)
        is_trained = is_counted if options.beta else is_counted & (advantage != 0)
        weight, divisor = self._weights_and_divisor(rollouts.lengths, is_counted)
        groups = rollouts.groups(rows, is_trained, advantage=advantage, weight=weight)

        # 3. Add the log-probabilities that the loss compares with.
        if steps.repeats > 1:
            if not is_repeat:
                old_logprobs = engine.label_logprobs(groups, options.temperature)
                self.checkpointed_arrays = rollouts._asdict() | {"rewards": by_function, _OLD_LOGPROBS: old_logprobs}
            groups = with_extra(groups, _OLD_LOGPROBS, self.checkpointed_arrays[_OLD_LOGPROBS])
        if options.beta:
            with engine.policy.as_reference():
                groups = with_extra(groups, "reference_logprobs", engine.label_logprobs(groups, options.temperature))

        figures = reward_log.figures(rewards, by_function, self.rewards.log_keys) | rollouts.figures() | logged
        why_idle = None if advantage[is_counted].any() else reward_log.why_idle(rewards, rollouts.is_cut)
        return Step(groups, self.counts(groups) | {"loss": divisor}, figures, samples, why_idle)

    def _judge(self, samples: list[Sample], number: int) -> Judgement:
        try:
            judgement = self.rewards.judge([sample.answer for sample in samples])
        except MetricFault as fault:
            saved = f" Step {number - 1} is saved; {RESUMING}" if number > 1 else ""
            raise MetricFault(f"{fault}{saved}") from fault
        unscored = np.flatnonzero(np.isnan(judgement.by_function).all(1))
        if len(unscored) and not self._has_noticed_unscored:
            place = samples[unscored[0]].answer.case.origin.place
            console.notice(f"no reward applies to a completion of {place}. Such completions teach nothing.")
            self._has_noticed_unscored = True
        return judgement

    def _weights_and_divisor(self, lengths: np.ndarray, is_counted: np.ndarray) -> tuple[np.ndarray, int]:
        """The weight of each completion's tokens, and what the step's sum is divided by. Tied groups count too."""
        if self.options.loss_type == "grpo":
            return 1 / lengths, lengths.size
        if self.options.loss_type == "dr_grpo":
            return np.ones(lengths.shape), lengths.size * self.sampler.sampling.max_tokens
        return np.ones(lengths.shape), int(lengths[is_counted].sum())

    def count(self, groups: list[Group]) -> int:
        return sum(group.label_count for group in groups)

    def counts(self, groups: list[Group]) -> dict[str, int]:
        """A metric that has a count of 0 is not logged."""
        tokens = self.count(groups)
        return {
            "loss": tokens,
            "sampler_gap": tokens,
            "clipped_share": tokens if self.options.num_iterations > 1 else 0,
            "kl": tokens if self.options.beta else 0,
        }

    def batch_loss(self, policy: Policy, batch: Batch) -> BatchLoss:
        options = self.options
        logprobs = policy.logprobs(batch, options.temperature).values

        def extra(name: str) -> Tensor:
            return on_device_of(logprobs, batch.per_label(name))

        old_logprobs = extra(_OLD_LOGPROBS) if options.num_iterations > 1 else logprobs.detach()
        log_ratios = logprobs - old_logprobs
        if options.importance_sampling_level == "sequence":
            ratios = _mean_of_each_sequence(log_ratios, batch).exp()
        else:
            ratios = log_ratios.exp()
        clipped = ratios.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
        advantage = extra("advantage")
        losses = -torch.minimum(ratios * advantage, clipped * advantage)

        kl = torch.zeros_like(logprobs)
        if options.beta:  # Schulman's estimate, weighted by the ratio so that its gradient is that of the divergence.
            towards_reference = extra("reference_logprobs") - logprobs
            kl = (towards_reference.expm1() - towards_reference) * log_ratios.exp()
            losses = losses + options.beta * kl

        metric_sums = {
            "sampler_gap": (old_logprobs - extra("sampled_logprobs")).abs().sum(),
            "clipped_share": (clipped * advantage < ratios * advantage).sum(),
            "kl": kl.sum(),
        }
        return BatchLoss(losses * extra("weight"), batch.group_indices(), metric_sums)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.checkpointed_arrays = {
            name: arrays[name] for name in (*Rollouts._fields, "rewards", _OLD_LOGPROBS) if name in arrays
        }

    @classmethod
    def row_kind_for(cls, config: TrainConfig) -> RowKind:
        return kind_rewarded_by(config.objective.reward_funcs)

    @classmethod
    def workload(cls, config: TrainConfig) -> Workload:
        return Workload(has_reference=bool(config.objective.beta), sampling=sampling_of(config))

    @classmethod
    def steps_over(cls, train_set: Dataset, config: TrainConfig) -> DatasetSteps:
        return DatasetSteps(train_set, config.training, repeats=config.objective.num_iterations)

    @classmethod
    def with_defaults(cls, config: TrainConfig) -> TrainConfig:
        _check(config)
        config = with_sampling_defaults(config, GROUP_SIZE).updated(beta=config.objective.beta or 0.0)
        if "metric_for_best_model" not in config.settled:
            return config.updated(metric_for_best_model=cls.judged_by)
        return config

    @classmethod
    def default_learning_rate(cls, config: TrainConfig, width: int) -> DefaultRate:
        rate, suits = super().default_learning_rate(config, width)
        return DefaultRate(float(f"{rate * _SHARE_OF_SUPERVISED_RATE:.2g}"), f"grpo and {suits}")

    def describe(self) -> str:
        options = self.options
        sampling = self.sampler.sampling
        weighted = zip(self.rewards.functions, self.rewards.weights, strict=True)
        terms = [function.name if weight == 1 else f"{weight:g} x {function.name}" for function, weight in weighted]
        text = f"grpo on {' + '.join(terms)}; groups of {sampling.group_size}, with up to {sampling.max_tokens} tokens"
        return f"{text}; beta {options.beta:g}" if options.beta else text

    def charts(self) -> dict[str, str]:
        return reward_log.charts(self.rewards.log_keys, has_kl=bool(self.options.beta))

    def progress_text(self, line: LogLine) -> str:
        return reward_log.progress_text(line, self.rewards.log_keys)

    def warnings(self, history: list[LogLine]) -> list[str]:
        return reward_log.warnings(history)


def _mean_of_each_sequence(values: Tensor, batch: Batch) -> Tensor:
    """For each label, the mean over the labels of its sequence."""
    pieces = values.split(list(batch.label_counts().values()) or [0])
    return torch.cat([piece.mean().expand_as(piece) for piece in pieces])


def _check(config: TrainConfig) -> None:
    options = config.objective
    functions = len(options.reward_funcs)
    if not functions:
        raise UsageError(
            "--objective grpo needs --reward_funcs: a function as FILE.py:NAME, or a built-in one such as final_number."
        )
    if len(options.reward_weights) not in (0, functions):
        raise UsageError(
            f"--reward_weights has {console.counted(len(options.reward_weights), 'weight')} for "
            f"{console.counted(functions, 'function')}. Give one for each."
        )
    if options.num_generations == 1:
        raise UsageError(
            "grpo compares a prompt's completions with each other, so --num_generations must be 2 or more."
        )
    if config.evaluation.score_rows:
        raise UsageError("grpo has no held-out loss for --score_rows. --dump_rollouts writes each completion's reward.")
    if options.num_iterations == 1:
        for name in sorted(config.given.intersection(_CLIPPING_FLAGS)):
            console.notice(f"--{name} has no effect with --num_iterations 1, where every ratio is 1.")


OBJECTIVE = GRPO
