"""The training loop.

A step trains on `--batch_size` groups. A `Group` is usually one tokenized example; for a preference, it is a pair.
`data/steps.py` picks them from the shuffled training set, by the seed and the step's number alone, so all ranks agree.
An objective that samples makes its groups from those, which are then only prompts.

A step's loss is the objective's sum over its groups, divided by the objective's count for the whole step. So neither
packing, nor the size of a micro-batch, nor the number of ranks changes the gradient.
"""

import math
import threading
import time
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from nibbletune.data.packing import Batch
from nibbletune.devices import allocator
from nibbletune.engine.engine import Engine, LossTerm
from nibbletune.engine.optimizer import Optimizer, Reduction
from nibbletune.evaluate.evaluator import Evaluator
from nibbletune.io import console
from nibbletune.io.errors import Diverged, Failure, Stopped
from nibbletune.model import adapter_files, adapters
from nibbletune.objectives.objective import Step
from nibbletune.objectives.rollouts import Sample
from nibbletune.runs import checkpoints
from nibbletune.runs.checkpoints import Checkpoint
from nibbletune.runs.state import LogLine, TrainState
from nibbletune.train.job import Job
from nibbletune.train.kl_penalty import KLPenalty
from nibbletune.train.run_dir import RunDir
from nibbletune.train.schedule import EvalAndSaveSchedule, LearningRateSchedule

_MOST_SKIPS_IN_A_ROW = 3
_FITTED_LOSS = 1e-3  # Below this, a gradient may round to zero because there is nothing left to learn.
_MOST_IDLE_EXAMPLES = 256  # If so many give an untrained model no gradient, more are unlikely to.


class _Outcome(Enum):
    """What became of a step's gradient."""

    APPLIED = auto()
    IDLE = auto()  # There was none, which its objective allows for.
    SKIPPED = auto()  # It was faulty.


class Callback:
    """Watches a run. It changes nothing."""

    def on_samples(self, step: int, samples: Sequence[Sample]) -> None:
        """Before a step trains on the model's own completions."""

    def on_step(self, step: int, line: LogLine, seconds: float) -> None:
        """After every step, with its figures."""

    def on_log(self, line: LogLine) -> None:
        """For every line of metrics.jsonl."""

    def on_evaluation(self, state: TrainState) -> None:
        """After every evaluation, and before the first step even if nothing is held out."""


class Trained(NamedTuple):
    """The end of training. The model holds the adapter that the run keeps: the last step's, or the best one."""

    state: TrainState
    adapter_step: int
    scores: LogLine  # That adapter's held-out loss and metrics.


class Trainer:
    """Takes a run from its first step, or from its checkpoint, to its last."""

    def __init__(
        self, job: Job, engine: Engine, run_dir: RunDir, evaluator: Evaluator, callbacks: Sequence[Callback] = ()
    ) -> None:
        config = job.config
        self.options = config.training
        self.world = job.world
        self.objective = job.objective
        self.engine = engine
        self.run_dir = run_dir
        self.evaluator = evaluator
        self.callbacks = callbacks

        self.state = run_dir.resumed.state if run_dir.resumed else TrainState(job.warmup_steps)
        self.steps = job.steps
        self.schedule = EvalAndSaveSchedule(config.evaluation, config.output, job.steps)
        self.learning_rate = LearningRateSchedule(self.options, job.steps.total, self.state.warmup_steps)
        checkpointed = run_dir.resumed.references if run_dir.resumed else {}
        self.penalty = KLPenalty(job, engine, checkpointed) if self.options.general_kl_weight else None

        parameters = adapters.parameters(engine.policy.module)
        fp16 = job.model.precision.dtype == torch.float16
        metrics = self.objective.metric_names + ([self.penalty.metric] if self.penalty else [])
        self.optimizer = Optimizer(parameters, self.options, self.world, fp16, metrics)
        if not self.objective.allows_dropout:
            engine.policy.remove_base_dropout()
        if run_dir.resumed:
            self._restore(run_dir.resumed)
            self._explain_new_length(run_dir.resumed, job)

        self._between_steps = threading.RLock()  # Whoever holds it sees a whole step. The watchdog saves under it.
        self._saved_at = time.monotonic()
        is_from_elsewhere = run_dir.resumed and run_dir.resumed.path.parent != run_dir.path
        # A step that is on disk already, or whose save has failed, or at which the run has diverged.
        self._step_not_to_save = None if is_from_elsewhere else self.state.step

    def train(self) -> Trained:
        state = self.state
        if state.step == 0:
            self._evaluate()
        allocator.return_freed_memory()
        with self.world.watchdog.guarding(rescue=self._save):
            if self.schedule.is_evaluation_due(state):  # A run may have been saved between a step and its evaluation.
                self._evaluate()
            while not self.schedule.is_over(state):
                stop_signal = self._step(state.step + 1)
                if stop_signal:
                    raise Stopped(stop_signal, self.world.from_main(self._save))
                if self.schedule.is_evaluation_due(state):
                    self._evaluate()
                if self.schedule.is_save_due(state, time.monotonic() - self._saved_at):
                    self._save()
        self.optimizer.release()
        allocator.return_freed_memory()
        return self._choose_adapter()

    def _step(self, number: int) -> int:
        """Compute one gradient and apply it. Returns the signal that asks the job to stop, if any rank has had one."""
        started = time.perf_counter()
        step = self.objective.step(number, self.steps, self.engine)
        for callback in self.callbacks if step.samples else ():
            callback.on_samples(number, step.samples)
        if step.why_idle and not self.state.updates:
            self._explain_idle_start(number, step.why_idle)
            # The model is still its own reference, so any KL term's gradient would be only rounding.
            step = step._replace(groups=[], counts=self.objective.counts([]))
        reduction = self._gradient(number, step)
        figures = reduction.figures
        is_finite = math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"])
        outcome = self._judge_gradient(number, figures, is_finite, bool(step.why_idle))

        with self._between_steps:
            if outcome is _Outcome.APPLIED:
                self.optimizer.update(self.learning_rate(number), figures["grad_norm"])
            seconds = time.perf_counter() - started
            self._count_step(number, step, outcome, seconds)
            line: LogLine = dict(figures) if is_finite else dict.fromkeys(figures)
            line |= step.figures
            line["learning_rate"] = self.learning_rate(number)
            line["tokens_per_second"] = step.tokens / seconds
            if step.samples:
                line["sampled_tokens_per_second"] = step.sampled_tokens / seconds
            if self.schedule.is_logged(number):
                self._log(line)
        for callback in self.callbacks:
            callback.on_step(number, line, seconds)
        return reduction.stop_signal

    def _gradient(self, number: int, step: Step) -> Reduction:
        """Leave the gradient of the step's mean loss in the optimizer."""
        counts = step.counts

        def loss_and_metrics(batch: Batch) -> dict[str, Tensor]:
            """The forward pass of one micro-batch. Over all of them, the results add up to the step's means."""
            batch_loss = self.objective.batch_loss(self.engine.policy, batch)
            sums = self.objective.checked(batch_loss).sums()
            return {name: total / max(1, counts[name]) for name, total in sums.items()}

        terms = [LossTerm(step.groups, loss_and_metrics)]
        if self.penalty and (step.groups or self.state.updates):
            terms.append(self.penalty.term(number))
        reduction = self.engine.backward(terms, self.optimizer, self.options.seed, number)
        # A metric may be a mean of nothing, such as that of the rejected answers in a step that has none.
        empty = [name for name in self.objective.metric_names if not counts[name]]
        return reduction._replace(figures={name: mean for name, mean in reduction.figures.items() if name not in empty})

    def _judge_gradient(self, step: int, figures: dict[str, float], is_finite: bool, is_idle: bool) -> _Outcome:
        """What to do with it. A run that cannot learn, or that has diverged, ends here."""
        may_be_all_clipped = self.steps.repeats_batch(step)
        if figures["grad_norm"] == 0 and (is_idle or may_be_all_clipped):
            return _Outcome.IDLE
        if is_finite and not self.state.updates:
            self._check_gradient_reaches_adapter()
        has_vanished = figures["grad_norm"] == 0 and figures["loss"] > _FITTED_LOSS
        if is_finite and not has_vanished:
            return _Outcome.APPLIED
        reason = "it has a loss but no gradient" if is_finite else "its loss or its gradient is not finite"
        console.notice(f"step {step} is skipped: {reason}.")
        if self.state.skipped_in_a_row + 1 >= _MOST_SKIPS_IN_A_ROW:
            self._step_not_to_save = self.state.step  # What diverged must not displace the last good checkpoint.
            raise Diverged(
                f"training diverged: {_MOST_SKIPS_IN_A_ROW} steps in a row were skipped. "
                "Earlier checkpoints are intact. Lower --learning_rate, or use --bf16 in place of --fp16."
            )
        return _Outcome.SKIPPED

    def _explain_idle_start(self, step: int, why_idle: str) -> None:
        """No step has had a gradient yet. By chance, a few may have none."""
        examples = step // self.steps.repeats * self.steps.batch_size
        if step == self.steps.total or examples >= _MOST_IDLE_EXAMPLES:
            raise Diverged(f"nothing was learnt in {console.counted(step, 'step')}, as {why_idle}")
        if step == self.run_dir.first_step:
            console.notice(f"step {step} teaches nothing, as {why_idle}")

    def _check_gradient_reaches_adapter(self) -> None:
        gradients = {key: factor.grad for key, factor in self._lora_b().items()}
        missed = [key for key, gradient in gradients.items() if gradient is None or not gradient.any()]
        if len(missed) == len(gradients):
            raise Failure("no gradient reaches the adapter, so it would learn nothing. Check --lora_target_modules.")
        if missed:
            console.notice(f"{console.counted(len(missed), 'adapted layer')} got no gradient, such as {missed[0]}.")

    def _lora_b(self) -> dict[str, Tensor]:
        """LoRA's second factors. They start at zero, so they alone have a gradient in the first step."""
        return {key: parameter for key, parameter in self.optimizer.parameters.items() if "lora_B" in key}

    def _count_step(self, number: int, step: Step, outcome: _Outcome, seconds: float) -> None:
        state = self.state
        state.step = number
        state.updates += outcome is _Outcome.APPLIED
        state.idle_steps += outcome is _Outcome.IDLE
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if outcome is _Outcome.SKIPPED else 0
        state.scaler = self.optimizer.scaler.state_dict()
        if number != self.run_dir.first_step or self.schedule.total == 1:  # The first step also warms up.
            state.timed_tokens += step.tokens
            state.timed_sampled_tokens += step.sampled_tokens
            state.timed_examples += len(step.groups)
            state.timed_seconds += seconds

    def _evaluate(self) -> None:
        scores = self.evaluator.held_out_loss(self.state.step)
        if self.state.step == 0:
            scores |= self.evaluator.run_benchmarks(step=0)
            self.schedule.require_ranked_score(scores)
        elif self.schedule.scores_every_evaluation or self.objective.judge:
            scores |= self.evaluator.examiner.results(self.state.step)
        if scores:
            with self._between_steps:
                self.state.eval_history.append({"step": self.state.step} | scores)
                self._log(scores)
        for callback in self.callbacks:
            callback.on_evaluation(self.state)

    def _log(self, figures: LogLine) -> None:
        line = {"step": self.state.step} | figures
        self.run_dir.log(line)
        for callback in self.callbacks:
            callback.on_log(line)

    def _save(self) -> int:
        """Save the last whole step, and return its number. It makes no collective call: peers may be gone."""
        with self._between_steps:
            state = self.state
            if self.world.is_main and state.step != self._step_not_to_save:
                self._step_not_to_save = state.step  # A full disk is not tried twice.
                arrays = self.objective.checkpointed_arrays | (self.penalty.checkpointed_arrays if self.penalty else {})
                with self.optimizer.readable():
                    self.run_dir.save_checkpoint(state, self.optimizer.state(), arrays)
                if self.schedule.checkpoints_kept:
                    best_step = self.schedule.kept_best(state).get("step")
                    checkpoints.prune(self.run_dir.folder(), state.step, self.schedule.checkpoints_kept, best_step)
                self._saved_at = time.monotonic()
            return state.step

    def _restore(self, checkpoint: Checkpoint) -> None:
        adapter_files.assign(self.engine.policy.module, checkpoint.adapter)
        self.optimizer.restore(checkpoint.optimizer)
        self.optimizer.scaler.load_state_dict(checkpoint.state.scaler)
        self.objective.restore(checkpoint.references)
        checkpoint.release_tensors()

    def _explain_new_length(self, checkpoint: Checkpoint, job: Job) -> None:
        before = checkpoint.record.config.training
        earlier_total = before.max_steps or job.steps.in_epochs(before.num_epochs)
        total = job.steps.total
        step = self.state.step
        if earlier_total == total or step == total:
            return
        last_rate = LearningRateSchedule(self.options, earlier_total, self.state.warmup_steps)(step)
        console.notice(
            f"the run now ends at step {total:,}, not {earlier_total:,}, and its {self.options.lr_scheduler_type} "
            f"schedule with it. The learning rate was {last_rate:.2g} at step {step:,}, goes on at "
            f"{self.learning_rate(step + 1):.2g}, and ends at {self.learning_rate(total):.2g}."
        )

    def _choose_adapter(self) -> Trained:
        state = self.state
        if state.idle_steps == state.step:
            raise Diverged(f"no step had anything to teach, for the reason given at step {self.run_dir.first_step}.")
        if not state.updates:
            raise Diverged("no step had a finite loss and gradient. Lower --learning_rate, or try --bf16.")
        if self.schedule.is_out_of_patience(state):
            console.notice(f"stopping early at step {state.step}: the {self.schedule.ranking} has stopped improving.")
        last_scores = next((line for line in state.evaluations if line["step"] == state.step), {})
        trained = self._go_back_to_best() or Trained(state, state.step, last_scores)
        if not any(factor.any() for factor in self._lora_b().values()):
            raise Failure("training left the adapter at zero, so it changes nothing. Raise --learning_rate.")
        return trained

    def _go_back_to_best(self) -> Trained | None:
        """For --load_best_model_at_end. None without that flag, or if the best checkpoint is lost."""
        best = self.schedule.kept_best(self.state)
        if not best:
            return None
        step = best["step"]
        if step != self.state.step:
            tensors = self.run_dir.adapter_at(step)
            if not tensors:
                console.notice(f"the best checkpoint, of step {step}, is lost. The adapter is the last step's.")
                return None
            adapter_files.assign(self.engine.policy.module, tensors)
        ranking = self.schedule.ranking
        extreme = "highest" if ranking.greater_is_better else "lowest"
        console.notice(f"the adapter is that of step {step}, which had the {extreme} {ranking}.")
        unscored = sum(ranking.key not in line for line in self.state.evaluations)
        if unscored:
            console.notice(f"{console.counted(unscored, 'evaluation')} had no {ranking}, and may have been better.")
        return Trained(self.state, step, best | {"best_step": step})
