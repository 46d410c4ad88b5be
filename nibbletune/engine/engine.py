"""The engine runs the model on all ranks: for a gradient, for scores, or for samples.

Each rank takes a share of the work, in micro-batches that the memory plan allows. When memory runs out all the same,
the engine makes the pieces smaller and repeats the work. No other code recovers from that.

Every rank has the whole adapter. All start it from one seed and apply the same summed gradient, so its weights are
never sent. The frozen weights are on every rank too, unless --fsdp shards them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nibbletune.data.groups import Group
from nibbletune.data.packing import Batch, SequenceKey
from nibbletune.data.steps import split_over_ranks
from nibbletune.devices import allocator
from nibbletune.distributed.sharding import Sharding
from nibbletune.engine.optimizer import Optimizer, Reduction
from nibbletune.engine.policy import Policy
from nibbletune.io import bars, console
from nibbletune.io.errors import Failure
from nibbletune.memory import advice
from nibbletune.memory.kv_cache import SAMPLED_ROWS_AT_ONCE
from nibbletune.memory.plan import MemoryPlan
from nibbletune.memory.planner import Planner
from nibbletune.sampling.requests import (
    PROMPT_TOKENS_AT_ONCE,
    Capacity,
    Completion,
    Request,
    SamplingSettings,
    shares_of,
)

_SMALLEST_SCORING_BUDGET = 16

Score = TypeVar("Score")


class LossTerm(NamedTuple):
    """A part of a step's loss, with the groups that it is taken on."""

    groups: list[Group]
    forward: Callable[[Batch], dict[str, Tensor]]  # Runs one micro-batch. Gives its share of `loss` and of the metrics.


class Engine:
    """A loaded, sharded and planned model. All ranks call its methods together, with the same arguments."""

    def __init__(
        self, policy: Policy, sharding: Sharding, planner: Planner, plan: MemoryPlan, teacher: "Engine | None" = None
    ) -> None:
        """`engine/loading.py` makes these parts. A `teacher` only scores, and gives each rank the same groups."""
        self.teacher = teacher
        self.policy = policy
        self.sharding = sharding
        self.planner = planner
        self.world = planner.world
        self.plan = plan
        self._scoring_limit = 2**31  # Lowered when scoring runs out of memory, which leaves training's plan alone.
        # Likewise for sampling. 0 is the last resort.
        self._sampling_limit = SAMPLED_ROWS_AT_ONCE[self.world.device.type]
        self._is_evaluating = False
        self._heap_limit = allocator.HeapLimit(planner.needed(plan)) if self.world.device.type == "cpu" else None
        policy.apply_plan(plan)

    def backward(self, terms: Sequence[LossTerm], optimizer: Optimizer, seed: int, step: int) -> Reduction:
        """Leave the gradient of one step in the optimizer, summed over all terms, micro-batches and ranks."""

        def add_gradient_of(term: LossTerm) -> bool:
            def forward_and_backward(batch: Batch) -> None:
                metrics = term.forward(batch)
                optimizer.backward(metrics.pop("loss"))  # It also adds the loss to the totals.
                optimizer.buffer.add_to_totals(metrics)

            micro_batches = self._batches(self._share_of(term.groups), self.planner.token_budget(self.plan))
            return self._for_each_batch(forward_and_backward, micro_batches)

        dropout_seed = np.random.SeedSequence([seed, step, self.world.rank]).generate_state(1)[0]
        self.policy.module.train()
        while True:  # Usually once.
            torch.manual_seed(int(dropout_seed))
            optimizer.buffer.zero()
            fitted = [add_gradient_of(term) for term in terms]  # Even after one has failed: FSDP's other ranks go on.
            reduction = optimizer.all_reduce_gradient(not all(fitted), self.world.watchdog.stop_signal)
            if reduction.out_of_memory:  # On any rank. All repeat the step with less memory.
                if not self._free_dequantized(f"step {step}"):
                    self._lower_plan(step)
                continue
            if reduction.needs_lower_loss_scale:  # float16 overflowed. The optimizer has lowered its scale.
                continue
            if self._heap_limit:
                self._heap_limit.after_step()
            return reduction

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A block whose scores training never reads, so that their batches may shrink to fit the free memory.

        Outside it they follow the plan alone, or a resumed run would round otherwise.
        """
        was_evaluating = self._is_evaluating
        self._is_evaluating = True
        try:
            with self.teacher.evaluating() if self.teacher else nullcontext():
                yield
        finally:
            self._is_evaluating = was_evaluating

    def score(self, groups: list[Group], score_of: Callable[[Batch], Score]) -> list[tuple[Batch, Score]]:
        """Run `score_of` with no gradient and no dropout. Returns this rank's batches, each with its result."""
        with self.evaluating():
            results = self._score(groups, score_of, "evaluation")
        if self._heap_limit:
            allocator.trim_heap()  # Its holes would pass for a need of the next step.
        return results

    def pair_logprobs(self, groups: list[Group]) -> np.ndarray:
        """The log-probabilities of each group's chosen and rejected answer, with no gradient, on every rank."""
        own: dict[int, list[float]] = {}
        for _, pairs in self._score(groups, self.policy.pair_logprobs, "scoring answers"):
            own.update(zip((group.index for group in pairs.groups), pairs.logprobs.tolist(), strict=True))
        by_index = self.world.merge(own)
        return np.array([by_index[group.index] for group in groups], np.float32)

    def label_logprobs(self, groups: list[Group], temperature: float) -> np.ndarray:
        """The log-probabilities of all labels, in the order of the groups, with no gradient, on every rank."""
        own = self.by_sequence(groups, lambda batch: self.policy.logprobs(batch, temperature).values, "scoring answers")
        merged = self.world.merge({key: logprobs.cpu().numpy() for key, logprobs in own.items()})
        in_order = [merged[group.index, place] for group in groups for place in range(len(group.sequences))]
        return np.concatenate([np.empty(0, np.float32), *in_order])

    def by_sequence(
        self, groups: list[Group], per_label: Callable[[Batch], Tensor], purpose: str
    ) -> dict[SequenceKey, Tensor]:
        """`score` for a function that gives a row for each label. Returns the rows of each of this rank's sequences."""
        own: dict[SequenceKey, Tensor] = {}
        for batch, values in self._score(groups, per_label, purpose):
            label_counts = batch.label_counts()
            own.update(zip(label_counts, values.split(list(label_counts.values())), strict=False))  # Filler has none.
        return own

    def sample(self, requests: list[Request], settings: SamplingSettings, label: str) -> list[Completion] | None:
        """Complete the prompts, under a progress bar with that label. None if even one alone runs out of memory."""
        waiting = shares_of(requests, self.world.size)[self.world.rank]
        own: dict[int, Completion] = {}

        def complete() -> None:
            indices = list(waiting)

            def keep(place: int, completion: Completion) -> None:
                own[indices[place]] = completion
                waiting.remove(indices[place])
                count(self.world.size)

            self.policy.sample([requests[index] for index in indices], settings, self._sampling_capacity(), keep)

        # Where every step samples, the next one has a use for the freed pages.
        keeps_pages = self.planner.workload.sampling and self.world.device.type == "cpu"
        with bars.counting(label, len(requests), at_once=max(1, self._sampling_limit) * self.world.size) as count:
            while True:  # Usually once.
                fitted = self.sharding.run_alone(complete, self._run_filler)
                if not fitted or not keeps_pages:
                    allocator.return_freed_memory()
                if not fitted:  # Memory may also have been too short to turn the fast path on again.
                    self.policy.fast_path.reset()
                is_stuck = not fitted and not self._lower_sampling_limit(len(waiting))
                if self.world.any(is_stuck):
                    return None
                if not self.world.any(bool(waiting)):
                    break
        by_index = self.world.merge(own)
        return [by_index[index] for index in range(len(requests))]

    @torch.no_grad()
    def _score(
        self, groups: list[Group], score_of: Callable[[Batch], Score], purpose: str
    ) -> list[tuple[Batch, Score]]:
        budget = self.planner.evaluation_budget(self.plan) if self._is_evaluating else self._scoring_budget
        own_groups = self._share_of(groups)
        results: list[tuple[Batch, Score]] = []
        self.policy.module.eval()
        while True:
            batches = self._batches(own_groups, min(budget, self._scoring_limit))
            fitted = self._for_each_batch(lambda batch: results.append((batch, score_of(batch))), batches)
            largest = max((batch.input_ids.size for batch in batches), default=1)
            failed_at = max(self.world.all_gather(0 if fitted else largest))
            if not failed_at:
                return results
            results.clear()
            if not self._free_dequantized(purpose):
                self._lower_scoring_budget(failed_at, purpose)

    def _sampling_capacity(self) -> Capacity:
        """Keys and values may take all that is free. Copies of weights take only what a step's activations would."""
        device_type = self.world.device.type
        prompt_tokens = min(PROMPT_TOKENS_AT_ONCE[device_type], self._scoring_budget)
        if not self._sampling_limit:
            return Capacity(1, prompt_tokens, spare_bytes=0, copy_bytes=0)
        share = self._sampling_limit / SAMPLED_ROWS_AT_ONCE[device_type]
        spare, for_copies = self.planner.room_for_sampling(self.plan)
        return Capacity(self._sampling_limit, math.ceil(prompt_tokens * share), spare, for_copies * share)

    def _lower_sampling_limit(self, waiting: int) -> bool:
        """False if it was the lowest already."""
        rows = min(self._sampling_limit, waiting)
        if rows:
            console.notice(f"out of memory with {console.counted(rows, 'prompt')} at once; answering fewer at a time.")
            self._sampling_limit = rows // 2
        return rows > 0

    @torch.no_grad()
    def _run_filler(self) -> None:
        self.policy.logprobs(self.policy.filler())

    def _share_of(self, groups: list[Group]) -> list[Group]:
        """This rank's groups. All ranks get about as many tokens."""
        return split_over_ranks(groups, self.world.size)[self.world.rank]

    def _batches(self, groups: list[Group], token_budget: int) -> list[Batch]:
        return self.policy.batches(groups, token_budget, self.planner.options.micro_batch_size)

    def _for_each_batch(self, run: Callable[[Batch], None], batches: list[Batch]) -> bool:
        """Call `run` on each batch. False if memory ran out on this rank.

        Under FSDP, ranks must run equally many batches, so one that has fewer runs empty filler too.
        """
        return self.sharding.run_batches(run, batches, self.policy.filler)

    @property
    def _scoring_budget(self) -> int:
        return min(self.planner.token_budget(self.plan), self._scoring_limit)

    def _free_dequantized(self, purpose: str) -> bool:
        """The first remedy when memory has run out. False if no weights are kept dequantized."""
        if not self.policy.dequantized_layers:
            return False
        console.notice(f"out of memory in {purpose}; repeating it with no weights kept dequantized.")
        self.policy.keep_dequantized(0)
        self.policy.fast_path.reset()
        allocator.return_freed_memory()
        return True

    def _lower_plan(self, step: int) -> None:
        lower = self.planner.lower(self.plan)
        if lower is None:
            remedies = advice.remedies(self.planner, self.plan)
            raise Failure(f"out of memory in step {step}, even with the smallest plan. {remedies}")
        console.notice(
            f"out of memory in step {step}; repeating it with {advice.describe(self.planner, lower)['plan']}."
        )
        self.plan = lower
        self.policy.fast_path.reset()
        self.policy.apply_plan(lower)
        allocator.return_freed_memory()

    def _lower_scoring_budget(self, failed_at: int, purpose: str) -> None:
        if self._scoring_budget <= _SMALLEST_SCORING_BUDGET:
            raise Failure(
                f"out of memory in {purpose}, even on one example at a time. The steps so far are saved. "
                "Free some memory and resume, or start again with a smaller --cutoff_len."
            )
        self._scoring_limit = min(self._scoring_budget, failed_at) // 2
        console.notice(
            f"out of memory in {purpose}; repeating it with micro-batches of up to {self._scoring_limit:,} tokens."
        )
        allocator.return_freed_memory()
