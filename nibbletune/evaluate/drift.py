"""Forgetting, as the KL divergence from the starting model to the trained one on general prompts.

Before training, the model answers them greedily, and at each token we keep its likeliest candidates. Later, one forward
pass over those answers gives the divergence, with no second model. All other tokens count as one candidate, so the
figure is a lower bound; docs/evaluation.md says how close.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibbletune.data.groups import Group, TokenSequence
from nibbletune.data.packing import Batch
from nibbletune.devices.copies import on_device_of
from nibbletune.engine.engine import Engine
from nibbletune.engine.policy import Policy
from nibbletune.evaluate.answerer import Answerer
from nibbletune.evaluate.benchmarks import Benchmarks
from nibbletune.evaluate.general_prompts import GeneralPrompt, requests_for
from nibbletune.io import console
from nibbletune.runs.state import LogLine

_LEAST_REST = 1e-6  # Of probability. Below it, float32 cannot tell what the candidates leave.
_NO_TOKEN = -1
_LABEL = "Answering general prompts"


class GeneralAnswer(NamedTuple):
    """How the starting model begins its answer to a general prompt, and how the model does now."""

    prompt: str
    before: str
    after: str


class StartingAnswers:
    """The starting model's answers to some prompts, and its distribution at each of their tokens."""

    def __init__(self, prompts: Sequence[GeneralPrompt], arrays: Mapping[str, np.ndarray]) -> None:
        """Each of the `arrays` has a row for each prompt. A checkpoint can hold them."""
        self.arrays = arrays
        self.answers = [answer[answer != _NO_TOKEN].tolist() for answer in arrays["answers"]]
        self.groups = [
            Group(TokenSequence.answering(prompt.ids, answer), index=index)
            for index, (prompt, answer) in enumerate(zip(prompts, self.answers, strict=True))
        ]

    @classmethod
    def ask(cls, answerer: Answerer, prompts: Sequence[GeneralPrompt]) -> "StartingAnswers | None":
        """Those of the model as it is now. None if the memory cannot hold one."""
        completions = answerer.complete(requests_for(prompts), _LABEL)
        if completions is None:
            return None
        arrays = {
            "answers": _stacked([np.array(completion.ids) for completion in completions]),
            "candidates": _stacked([completion.likeliest.ids for completion in completions]),
            "logprobs": _stacked([completion.likeliest.logprobs for completion in completions]),
        }
        return cls(prompts, arrays)

    def divergence(self, policy: Policy, batch: Batch) -> Tensor:
        """The sum of KL(start, policy) over the labels of a batch of `groups`."""
        rows = batch.group_indices()
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        places = np.arange(len(rows)) - np.repeat(starts, np.diff(starts, append=len(rows)))
        now = policy.candidate_logprobs(batch, self.arrays["candidates"][rows, places])
        start = _with_rest(on_device_of(now, self.arrays["logprobs"][rows, places]))
        return (start.exp() * (start - now)).sum()


class Drift:
    """Measures `general_kl`. Making one asks the model that the engine holds, which is taken as the start."""

    def __init__(self, answerer: Answerer, benchmarks: Benchmarks) -> None:
        self.answerer = answerer
        self.engine = answerer.engine
        self.prompts = prompts_to_ask(self.engine, benchmarks)
        self.detokenizer = benchmarks.detokenizer
        self.start = StartingAnswers.ask(answerer, self.prompts) if self.prompts else None
        if benchmarks.general_prompts.measured and not self.start:
            console.notice("general_kl is not measured: one rank lacks the memory to answer the general prompts.")

    def measure(self) -> LogLine:
        """The mean divergence for each token, in nats."""
        start = self.start
        if not start:
            return {}
        engine = self.engine
        own = engine.score(start.groups, lambda batch: start.divergence(engine.policy, batch).item())
        total = sum(engine.world.all_gather(sum(divergence for _, divergence in own)))
        mean = total / sum(group.label_count for group in start.groups)
        return {"general_kl": max(0.0, mean) if np.isfinite(mean) else None}

    def answers(self) -> list[GeneralAnswer]:
        """The model is asked again for these."""
        completions = self.answerer.complete(requests_for(self.prompts), _LABEL) if self.start else None
        if not self.start or not completions:
            return []
        prompts = [prompt.text for prompt in self.prompts]
        now = self._as_text([completion.ids for completion in completions])
        return list(map(GeneralAnswer, prompts, self._as_text(self.start.answers), now))

    def _as_text(self, answers: list[list[int]]) -> list[str]:
        texts = []
        for prompt, ids in zip(self.prompts, answers, strict=True):
            ending = "" if ids[-1] in self.detokenizer.stop_ids else " (...)"
            texts.append(self.detokenizer.answer(prompt.ids, ids) + ending)
        return texts


def prompts_to_ask(engine: Engine, benchmarks: Benchmarks) -> Sequence[GeneralPrompt]:
    """None of them if each token would need the layers gathered from all ranks."""
    return benchmarks.general_prompts.measured if engine.sharding.can_hold_model else ()


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    """With the shorter ones padded at their ends."""
    tensors = [torch.from_numpy(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=_NO_TOKEN).numpy()


def _with_rest(logprobs: Tensor) -> Tensor:
    """With a further column, for all other tokens together."""
    rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST)
    return torch.cat([logprobs, rest.log()], dim=1)
