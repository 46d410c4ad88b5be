"""A model's distance from the trained one on the run's held-out rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from nibbletune.data.dataset import Dataset
from nibbletune.engine.probe import TOP_TOKENS, divergences
from nibbletune.export.rows import Rows
from nibbletune.export.streaming import StreamedModel
from nibbletune.export.verify import Distance
from nibbletune.io import bars, console

Kept = TypeVar("Kept")

_MEASURED_TOKENS = 4096
_LOGITS_AT_ONCE = 2**24


class HeldOut:
    """Some of the held-out rows. The trained model reads them when the first distance is asked for."""

    def __init__(self, rows: Rows, eval_set: Dataset) -> None:
        self.job = rows.job
        self.optimizations = rows.optimizations
        self.groups = rows.sample(eval_set, _MEASURED_TOKENS)
        self.description = console.counted(
            len(self.groups), "held-out prompt" if eval_set.holds_prompts else "held-out answer"
        )

    def distance(self, streamed: StreamedModel) -> dict[str, Any]:
        """At the tokens of the rows' answers, or of the prompts of a run that samples its answers."""
        trained, top_ids = self._trained
        chunks = iter(top_ids)

        def at_top_ids_and_likeliest(logprobs: Tensor) -> tuple[Tensor, Tensor]:
            return logprobs.gather(1, next(chunks)), logprobs.argmax(1)

        logprobs, likeliest = map(torch.cat, zip(*self._from_logprobs(streamed, at_top_ids_and_likeliest), strict=True))
        agreement = float((likeliest == torch.cat(top_ids)[:, 0]).float().mean())
        distance = Distance(divergences(torch.cat(trained), logprobs).cpu(), agreement)
        return {"measured_on": self.description, "eval_kl": distance.kl, "eval_top1_agreement": agreement}

    @cached_property
    def _trained(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """The trained model's highest log-probabilities, and their tokens."""
        streamed = StreamedModel.unmerged(self.job)
        count = min(TOP_TOKENS, streamed.model.anatomy.vocab_size)
        logprobs, ids = zip(*self._from_logprobs(streamed, lambda logprobs: logprobs.topk(count)), strict=True)
        return logprobs, ids

    @bars.phase("Measuring on the held-out rows")
    def _from_logprobs(self, streamed: StreamedModel, keep: Callable[[Tensor], Kept]) -> list[Kept]:
        """What `keep` makes of the log-probabilities of the whole vocabulary, for a few labels at a time."""
        labels_at_once = max(1, _LOGITS_AT_ONCE // streamed.model.anatomy.vocab_size)
        with streamed.as_policy(self.optimizations, self.job.chat.gallery) as policy:

            def in_chunks(hidden: Tensor, head: Any) -> list[Kept]:
                logits = (type(head).forward(head, chunk) for chunk in hidden.split(labels_at_once))
                return [keep(policy.logit_transform(chunk).log_softmax(1)) for chunk in logits]

            batches = policy.batches(self.groups, budget=sum(group.token_count for group in self.groups))
            return [kept for batch in batches for kept in policy.replacing_head(batch, in_chunks)[0]]
