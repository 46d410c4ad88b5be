"""The training loop.

A step is a set of groups. Its loss is the objective's sum over them, divided by its count for the whole step, so
neither packing, nor the token budget, nor the number of ranks changes the gradient.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nibbletune import console
from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch
from nibbletune.data.steps import Steps, share_out
from nibbletune.distributed.sharding import Replicas
from nibbletune.distributed.watchdog import SIGNALS
from nibbletune.distributed.world import World
from nibbletune.errors import Diverged, Failure, Stopped
from nibbletune.model import adapter_files, adapters, memory
from nibbletune.model.policy import Policy
from nibbletune.options import TrainingOptions
from nibbletune.train import advice, checkpoints
from nibbletune.train.cadence import Cadence
from nibbletune.train.checkpoints import TrainState
from nibbletune.train.objectives import Objective
from nibbletune.train.optimizer import Optimizer, Schedule
from nibbletune.train.plan import Planner
from nibbletune.train.progress import Progress
from nibbletune.train.run_dir import RunDir
from nibbletune.train.scorer import Scorer

_MOST_SKIPS_IN_A_ROW = 3
_FITTED_LOSS = 1e-3  # Below this, a gradient may round to zero because there is nothing left to learn.
_OUT_OF_MEMORY = "out of memory"


@dataclass
class Trainer:
    options: TrainingOptions
    policy: Policy
    objective: Objective
    scorer: Scorer
    steps: Steps
    cadence: Cadence
    state: TrainState
    planner: Planner
    sharding: Replicas
    run: RunDir
    progress: Progress
    world: World

    def __post_init__(self) -> None:
        options, total, resumed = self.options, self.steps.total, self.run.resumed
        sums = [*self.objective.metrics, _OUT_OF_MEMORY, *(signal.name for signal in SIGNALS)]
        fp16 = self.policy.model.precision.dtype == torch.float16
        self.optimizer = Optimizer(adapters.parameters(self.policy.module), options, self.world, fp16, sums)
        self.schedule = Schedule(options, total, self.state.warmup_steps)
        if not self.objective.has_base_dropout:
            self.policy.remove_base_dropout()
        if resumed:
            adapter_files.assign(self.policy.module, resumed.adapter)
            self.optimizer.restore(resumed.optimizer)
            self.optimizer.scaler.load_state_dict(self.state.scaler)
            for name, table in resumed.references.items():
                self.objective.references[name][:] = table
            resumed.release_tensors()
            self._explain_new_length(resumed.record["options"])
        self._between_steps = threading.RLock()  # Whoever holds it sees a whole step. The watchdog saves under it.
        self._first_step, self._saved_at = self.state.step + 1, time.monotonic()
        self._saved_step = self.state.step if not resumed or resumed.path.parent == self.run.path else -1

    def train(self, evaluate: Callable[[], dict[str, Any]], report: Callable[[TrainState], None]) -> None:
        state, cadence = self.state, self.cadence

        def evaluate_now() -> None:
            self._log(evaluate())
            report(state)

        if state.step == 0:
            evaluate_now()
        memory.return_freed_memory()
        with self.world.watchdog.guarding(rescue=self._save):
            if cadence.is_evaluation_due(state):  # A resumed run may have been saved between a step and its evaluation.
                evaluate_now()
            while not cadence.is_over(state):
                if stop_signal := self._step(state.step + 1):
                    raise Stopped(stop_signal, self.world.from_main(self._save))
                if cadence.is_evaluation_due(state):
                    evaluate_now()
                if cadence.is_save_due(state, time.monotonic() - self._saved_at):
                    self._save()
        self.optimizer.release()
        memory.return_freed_memory()

    def choose_adapter(self) -> dict[str, Any]:
        """Leaves the last or the best adapter in the policy, and returns its evaluation."""
        state = self.state
        if not state.updates:
            raise Diverged("no step had a finite loss and gradient. Lower --learning_rate, or try --bf16.")
        if self.cadence.is_out_of_patience(state):
            console.notice(f"stopping early at step {state.step}: the held-out loss has stopped improving.")
        if (best := self.cadence.kept_best(state)) and best["step"] != state.step:
            if tensors := self.run.adapter_at(best["step"]):
                adapter_files.assign(self.policy.module, tensors)
            else:
                console.notice(f"the best checkpoint, of step {best['step']}, is lost. The adapter is the last step's.")
                best = {}
        if best:
            console.notice(f"the adapter is that of step {best['step']}, which had the lowest held-out loss.")
        if not any(parameter.any() for key, parameter in self.optimizer.parameters.items() if "lora_B" in key):
            raise Failure("training left the adapter at zero, so it changes nothing. Raise --learning_rate.")
        if best:
            return best | {"best_step": best["step"]}
        return state.evaluations[-1] if state.evaluations else {}

    def _explain_new_length(self, before: dict[str, Any]) -> None:
        step, total = self.state.step, self.steps.total
        earlier_total = before.get("max_steps") or self.steps.in_epochs(before.get("num_epochs", 0))
        if earlier_total != total > step:
            last = Schedule(self.options, earlier_total, self.state.warmup_steps)(step)
            console.notice(
                f"the run now ends at step {total:,}, not {earlier_total:,}, and its {self.options.lr_scheduler_type} "
                f"schedule with it. The learning rate was {last:.2g} at step {step:,}, goes on at "
                f"{self.schedule(step + 1):.2g}, and ends at {self.schedule(total):.2g}."
            )

    def _step(self, step: int) -> int:
        """Returns the signal that asks the job to stop, if any rank has had one."""
        started, groups, state = time.perf_counter(), self.steps[step], self.state
        self.objective.prepare(groups, self.scorer)
        sums = self._gradient(step, groups)
        finite = math.isfinite(sums["loss"]) and math.isfinite(sums["grad_norm"])
        if finite and not state.updates:
            self._check_gradient_reaches_adapter()
        has_collapsed = sums["grad_norm"] == 0 and sums["loss"] > _FITTED_LOSS
        is_sound = finite and not has_collapsed
        if not is_sound:
            self._skip(step, "it has a loss but no gradient" if finite else "its loss or its gradient is not finite")
        with self._between_steps:
            if is_sound:
                self.optimizer.update(self.schedule(step), sums["grad_norm"])
            tokens, seconds = sum(group.token_count for group in groups), time.perf_counter() - started
            state.step, state.updates = step, state.updates + is_sound
            state.skipped_in_a_row = 0 if is_sound else state.skipped_in_a_row + 1
            state.scaler = self.optimizer.scaler.state_dict()
            if step != self._first_step or self.steps.total == 1:  # The first step also warms up.
                state.timed_tokens, state.timed_seconds = state.timed_tokens + tokens, state.timed_seconds + seconds
                state.timed_examples += len(groups)
            names = "loss", "grad_norm", *(name for name in self.objective.metrics if name in sums)
            line = {name: sums[name] if finite else None for name in names}
            line |= {"learning_rate": self.schedule(step), "tokens_per_second": tokens / seconds}
            if self.cadence.is_logged(step):
                self._log(line)
        self.progress.step(step, line, seconds)
        return next((signal for signal in SIGNALS if sums[signal.name]), 0)

    def _skip(self, step: int, reason: str) -> None:
        console.notice(f"step {step} is skipped: {reason}.")
        if self.state.skipped_in_a_row + 1 >= _MOST_SKIPS_IN_A_ROW:
            self._saved_step = self.state.step  # What diverged must not displace the last good checkpoint.
            raise Diverged(
                f"training diverged: {_MOST_SKIPS_IN_A_ROW} steps in a row were skipped. "
                "Earlier checkpoints are intact. Lower --learning_rate, or use --bf16 in place of --fp16."
            )

    def _gradient(self, step: int, groups: list[Group]) -> dict[str, float]:
        """Repeats the step with a lower plan if any rank ran out of memory, or a lower scale if float16 overflowed."""
        policy, optimizer, world = self.policy, self.optimizer, self.world
        counts, mine = self.objective.counts(groups), share_out(groups, world.size)[world.rank]

        def add_gradient(batch: Batch) -> None:
            sums = self.objective.score(policy, batch).sums()
            shares = {name: total / max(1, counts[name]) for name, total in sums.items()}
            optimizer.backward(shares.pop("loss"))
            optimizer.add(shares)

        policy.module.train()
        seed = np.random.SeedSequence([self.options.seed, step, world.rank]).generate_state(1)
        while True:
            torch.manual_seed(int(seed[0]))
            optimizer.zero()
            batches = policy.batches(mine, self.state.plan.token_budget, self.planner.options.micro_batch_size)
            if not self.sharding.run_passes(policy, batches, add_gradient):
                optimizer.add({_OUT_OF_MEMORY: 1})
            optimizer.add({signal.name: 1 for signal in SIGNALS if signal == world.watchdog.stop_signal})
            sums = optimizer.reduce()
            overflowed = math.isfinite(sums["loss"]) and not math.isfinite(sums["grad_norm"])
            if sums[_OUT_OF_MEMORY]:
                self._lower_plan(step)
            elif not (overflowed and optimizer.can_scale_down()):
                return {name: value for name, value in sums.items() if counts.get(name) != 0}  # A mean of nothing.

    def _lower_plan(self, step: int) -> None:
        if not (lower := self.planner.lower(self.state.plan)):
            remedies = advice.remedies(self.planner, self.state.plan)
            raise Failure(f"out of memory in step {step}, even with the smallest plan. {remedies}")
        console.notice(
            f"out of memory in step {step}; repeating it with {advice.describe(self.planner, lower)['plan']}."
        )
        self.state.plan = lower
        self.policy.fast_path.reset()
        self.policy.follow(lower)
        memory.return_freed_memory()

    def _check_gradient_reaches_adapter(self) -> None:
        gradients = {key: p.grad for key, p in self.optimizer.parameters.items() if "lora_B" in key}
        missed = [key for key, gradient in gradients.items() if gradient is None or not gradient.any()]
        if len(missed) == len(gradients):
            raise Failure("no gradient reaches the adapter, so it would learn nothing. Check --lora_target_modules.")
        if missed:
            console.notice(f"{console.counted(len(missed), 'adapted layer')} got no gradient, such as {missed[0]}.")

    def _log(self, figures: dict[str, Any]) -> None:
        if figures:
            with self._between_steps:
                line = {"step": self.state.step} | figures
                if "loss" not in line:
                    self.state.scores.append(line)
                self.run.log(line)
            self.progress.log(line)

    def _save(self) -> int:
        """Returns the step that is safe on disk. It makes no collective call, so it works when peers are gone."""
        with self._between_steps:
            if self.world.is_main and self.state.step != self._saved_step:
                self._saved_step = self.state.step  # A full disk is not tried twice.
                with self.optimizer.readable():
                    self.run.save_checkpoint(
                        self.state, self.policy.model, self.optimizer.state(), self.objective.references
                    )
                if keep := self.cadence.checkpoints_kept:
                    best = self.cadence.kept_best(self.state).get("step")
                    checkpoints.prune(self.run.folder(), self.state.step, keep, best)
                self._saved_at = time.monotonic()
            return self.state.step
