"""The training loop.

A step is a set of examples. Its loss is the sum over their labels divided by the number of labels in the whole step,
so neither packing, nor the token budget, nor the number of ranks changes the gradient.
"""

import math
import threading
import time
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from nibbletune import console
from nibbletune.data.batches import Batch
from nibbletune.data.examples import Example
from nibbletune.data.steps import label_count, share_out
from nibbletune.errors import Failure, Stopped
from nibbletune.model import adapter_files, adapters
from nibbletune.model.scorer import Scorer
from nibbletune.train import checkpoints, memory
from nibbletune.train.checkpoints import State
from nibbletune.train.evaluation import Evaluator
from nibbletune.train.folder import RunFolder
from nibbletune.train.job import Job
from nibbletune.train.optimizer import Optimizer, Reduced, Schedule
from nibbletune.train.plan import Plan, Planner
from nibbletune.train.progress import Progress, figure, scores
from nibbletune.train.report import Report
from nibbletune.train.watchdog import SIGNALS

SECONDS_BETWEEN_SAVES = 300
_TIMED_CHECKPOINTS_KEPT = 2
_MOST_SKIPS_IN_A_ROW = 3


class Trainer:
    def __init__(
        self, job: Job, run: RunFolder, planner: Planner, state: State, evaluator: Evaluator, report: Report
    ) -> None:
        self.job, self.run, self.planner, self.state, self.evaluator, self.report = (
            job,
            run,
            planner,
            state,
            evaluator,
            report,
        )
        self.options, self.world, self.steps = job.options, job.world, job.steps
        self.scorer: Scorer = evaluator.scorer
        fp16 = job.precision.dtype == torch.float16
        self.optimizer = Optimizer(adapters.parameters(job.lazy.model), self.options, self.world, fp16)
        self.schedule = Schedule(self.options, self.steps.total, state.warmup_steps)
        if run.resumed:
            adapter_files.assign(job.lazy, run.resumed.adapter)
            self.optimizer.restore(run.resumed.optimizer)
            self.optimizer.scaler.load_state_dict(state.scaler)
            run.resumed.adapter = run.resumed.optimizer = {}
        self.eval_every = self._interval(self.options.eval_steps, self.options.eval_epochs)
        if self.eval_every is None:
            self.eval_every = max(math.ceil(self.steps.total / 4), min(10, self.steps.total // 2), 2)
        self.save_every = self._interval(self.options.save_steps, self.options.save_epochs)
        self._between_steps = threading.RLock()  # Whoever holds it sees a whole step. The watchdog saves under it.
        self._first_step, self._saved_at = state.step + 1, time.monotonic()
        self._saved_step = state.step if not run.resumed or run.resumed.path.parent == run.path else -1

    def train(self) -> None:
        state = self.state
        with Progress(self.run, self.steps.total) as self.progress:
            if not state.step:
                self._record_evaluation(self.evaluator.held_out_loss() | self.evaluator.benchmarks())
            memory.return_freed_memory()
            with self.world.watchdog.guarding(rescue=self._save):
                self._evaluate_if_due()  # A run may have been saved between a step and its evaluation.
                while state.step < self.steps.total and not self._out_of_patience():
                    if stop_signal := self._step(state.step + 1):
                        raise Stopped(stop_signal, self.world.from_main(self._save))
                    self._evaluate_if_due()
                    self._save_if_due()
            self.optimizer.release()
            memory.return_freed_memory()
            if not state.updates:
                raise Failure("no step had a finite loss and gradient. Lower --learning_rate, or try --bf16.")
            if self._out_of_patience():
                console.notice(f"stopping early at step {state.step}: the held-out loss has stopped improving.")

    def _step(self, step: int) -> int:
        """Returns the signal that asks the job to stop, if any rank has had one."""
        started, examples, state = time.perf_counter(), self.steps[step], self.state
        reduced = self._gradient(step, examples)
        finite = math.isfinite(reduced.loss) and math.isfinite(reduced.grad_norm)
        if finite and not state.updates:
            self._check_gradient_reaches_adapter()
        if not finite:
            console.notice(f"step {step} is skipped: its loss or its gradient is not finite.")
            if state.skipped_in_a_row + 1 >= _MOST_SKIPS_IN_A_ROW:
                self._saved_step = state.step  # What diverged must not displace the last good checkpoint.
                raise Failure(
                    f"training diverged: {_MOST_SKIPS_IN_A_ROW} steps in a row were not finite. "
                    "Earlier checkpoints are intact. Lower --learning_rate, or use --bf16 in place of --fp16."
                )
        with self._between_steps:
            if finite:
                self.optimizer.update(self.schedule(step), reduced.grad_norm)
            tokens, seconds = sum(len(example.ids) for example in examples), time.perf_counter() - started
            state.step, state.updates = step, state.updates + finite
            state.skipped_in_a_row = 0 if finite else state.skipped_in_a_row + 1
            state.scaler = self.optimizer.scaler.state_dict()
            if step != self._first_step or self.steps.total == 1:  # The first step also warms up.
                state.timed_tokens, state.timed_seconds = state.timed_tokens + tokens, state.timed_seconds + seconds
            line = {
                "step": step,
                "loss": reduced.loss if finite else None,
                "grad_norm": reduced.grad_norm if finite else None,
                "learning_rate": self.schedule(step),
                "tokens_per_second": tokens / seconds,
            }
            if step % self.options.logging_steps == 0 or step == self.steps.total:
                self._log(line)
        self.progress.step(line, seconds)
        return next((number for number, raised in zip(SIGNALS, reduced.flags[1:], strict=True) if raised), 0)

    def _gradient(self, step: int, examples: list[Example]) -> Reduced:
        """Repeats the step with a lower plan if any rank ran out of memory, or a lower scale if float16 overflowed."""
        labels, mine = label_count(examples), share_out(examples, self.world.size)[self.world.rank]

        def add_gradient(batch: Batch) -> None:
            self.optimizer.backward(self.scorer.losses(batch)[0].sum() / labels)

        self.scorer.model.train()
        while True:
            torch.manual_seed(
                int(np.random.SeedSequence([self.options.seed, step, self.world.rank]).generate_state(1)[0])
            )
            self.optimizer.zero()
            batches = self.scorer.batches(mine, self.state.plan["token_budget"], self.options.micro_batch_size)
            fitted = self.job.parallel.run_passes(batches, self.scorer.filler(), add_gradient)
            reduced = self.optimizer.reduce([not fitted, *(self.world.watchdog.stop_signal == n for n in SIGNALS)])
            overflowed = math.isfinite(reduced.loss) and not math.isfinite(reduced.grad_norm)
            if reduced.flags[0]:
                self._lower_plan(step)
            elif not (overflowed and self.optimizer.can_scale_down()):
                return reduced

    def _lower_plan(self, step: int) -> None:
        plan = Plan(**self.state.plan)
        if not (lower := self.planner.lower(plan)):
            raise Failure(f"out of memory in step {step}, even with the smallest plan. {self.planner.advice(plan)}")
        console.notice(f"out of memory in step {step}; repeating it with {self.planner.describe(lower)['plan']}.")
        self.state.plan = asdict(lower)
        self.evaluator.token_budget = min(self.evaluator.token_budget, lower.token_budget)
        self.scorer.use(self.scorer.parts)  # Fused layers may still hold tensors of the failed pass.
        self.scorer.checkpoint_layers(lower.checkpointed_layers)
        memory.return_freed_memory()

    def _check_gradient_reaches_adapter(self) -> None:
        reached = {
            key: bool(p.grad.any())
            for key, p in self.optimizer.parameters.items()
            if "lora_B" in key and p.grad is not None
        }
        if not any(reached.values()):
            raise Failure("no gradient reaches the adapter, so it would learn nothing. Check --lora_target_modules.")
        if missed := [key for key, has_gradient in reached.items() if not has_gradient]:
            console.notice(f"{console.counted(len(missed), 'adapted layer')} got no gradient, such as {missed[0]}.")

    def _interval(self, steps: int | None, epochs: float | None) -> int | None:
        return self.steps.in_epochs(epochs) if epochs else steps

    def _evaluate_if_due(self) -> None:
        state = self.state
        due = state.step == self.steps.total or (self.eval_every and state.step % self.eval_every == 0)
        if due and state.evaluations and state.evaluations[-1]["step"] != state.step:
            self._record_evaluation(self.evaluator.held_out_loss())

    def _record_evaluation(self, results: dict[str, Any]) -> None:
        if results:
            shown = "  ".join(f"{name} {figure(value)}" for name, value in scores(results).items())
            console.say(f"step {self.state.step}/{self.steps.total}  {shown}")
            with self._between_steps:
                self._log({"step": self.state.step} | results)
        if self.state.step < self.steps.total:
            self.report.write(self.state)

    def _out_of_patience(self) -> bool:
        best, patience = self.state.best(), self.options.early_stopping_patience
        return bool(
            best and patience and sum(line["step"] > best["step"] for line in self.state.evaluations) >= patience
        )

    def _log(self, line: dict[str, Any]) -> None:
        self.state.history.append(line)
        if self.world.is_main:
            self.run.log(line)
            self.progress.track(line)

    def _best_step(self) -> int | None:
        best = self.state.best()
        return best["step"] if best and self.options.load_best_model_at_end else None

    def _save_if_due(self) -> None:
        step = self.state.step
        if self.save_every is None:
            due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES
        else:
            due = self.save_every > 0 and step % self.save_every == 0
        is_last = step == self.steps.total or self._out_of_patience()
        # While steps are being skipped, a save would push out a checkpoint from before the trouble.
        if (due and not self.state.skipped_in_a_row) or is_last or step == self._best_step():
            self._save()

    def _save(self) -> int:
        """Returns the step that is safe on disk. It makes no collective call, so it works when peers are gone."""
        with self._between_steps:
            if self.world.is_main and self.state.step != self._saved_step:
                self._saved_step = self.state.step  # A full disk is not tried twice.
                with self.optimizer.readable():
                    checkpoints.save(self.run.path, self.run.record, self.state, self.job.lazy, self.optimizer.state())
                if keep := self.options.save_total_limit or (_TIMED_CHECKPOINTS_KEPT if self.save_every is None else 0):
                    checkpoints.prune(self.run.path, self.state.step, keep, self._best_step())
                self._saved_at = time.monotonic()
            return self.state.step
