"""Conversations in, answers out, with a count of what they cost."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nibbletune import console
from nibbletune.data.messages import Conversation
from nibbletune.errors import BadRow, UsageError
from nibbletune.model.policy import Policy
from nibbletune.model.sampler import Answer, Sampling


class Assistant:
    def __init__(self, policy: Policy, settings: Sampling, compares: bool) -> None:
        self.policy, self.settings, self.compares = policy, settings, compares
        self._tokens, self._seconds, self._cut = 0, 0.0, 0
        if settings.options.seed is None:
            torch.seed()
        else:
            torch.manual_seed(settings.options.seed)

    def answer(self, rows: list[Conversation], show: Callable[[str], None] | None = None) -> list[dict[str, Any]]:
        """For each row: `answer`, `finished`, and with --compare `base_answer`."""
        try:
            prompts = [self.settings.chat.prompt(row) for row in rows]
        except BadRow as fault:
            raise UsageError(f"this prompt cannot be used: {fault}.") from None
        answers = self._sample(prompts, replace(self.settings, show=show))
        results = [{"answer": answer.text, "finished": answer.stopped} for answer in answers]
        if self.compares:
            with self.policy.adapter_off():
                answers = self._sample(prompts, self.settings)
            for result, answer in zip(results, answers, strict=True):
                result["base_answer"] = answer.text
        return results

    def report_speed(self) -> None:
        if self._cut:
            console.notice(f"{console.counted(self._cut, 'answer')} hit the length limit; see --max_new_tokens.")
        console.say(f"{console.counted(self._tokens, 'token')} at {self._tokens / self._seconds:.1f} tokens/s")
        self._tokens, self._seconds, self._cut = 0, 0.0, 0

    def _sample(self, prompts: list[list[int]], settings: Sampling) -> list[Answer]:
        started = time.perf_counter()
        answers = self.policy.sample(prompts, settings)
        self._seconds += time.perf_counter() - started
        self._tokens += sum(answer.tokens for answer in answers)
        self._cut += sum(not answer.stopped for answer in answers)
        return answers
