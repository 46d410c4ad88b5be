"""What the sampler is asked, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length"]


class Request(NamedTuple):
    """A prompt to complete."""

    ids: list[int]  # Fewer than the model's context.
    max_new_tokens: int
    seed: int = 0
    top_logprobs: int = 0  # How many tokens each place of `Completion.likeliest` has.

    @property
    def has_pictures(self) -> bool:
        return min(self.ids) < 0

    def within(self, context_length: int | None) -> "Request":
        """With no more new tokens than the model's context has room for."""
        if not context_length:
            return self
        return self._replace(max_new_tokens=min(self.max_new_tokens, context_length - len(self.ids)))


def shares_of(requests: list[Request], ranks: int) -> list[list[int]]:
    """The indices of each rank's requests. Those that begin alike go to one rank, and are neighbours there."""
    in_order = sorted(range(len(requests)), key=lambda index: requests[index].ids)
    return [share.tolist() for share in np.array_split(np.array(in_order, int), ranks)]


class Likeliest(NamedTuple):
    """The likeliest tokens at each place of a completion, and their log-probabilities. Both are (places, tokens)."""

    ids: np.ndarray
    logprobs: np.ndarray


class Completion(NamedTuple):
    """What the model wrote, with its stop token if it wrote one."""

    ids: list[int]
    logprobs: list[float]  # At the settings' temperature, or at 1 if greedy. No penalty, top-k or top-p enters them.
    finish_reason: FinishReason
    likeliest: Likeliest
    entropies: list[float]  # Of the distributions that `logprobs` are from. Empty unless the settings ask.


# Called after each token with a request and its new ids so far. True ends that completion.
StopCheck = Callable[[Request, list[int]], bool]
# Called as each completion ends, with its request's index.
OnCompletion = Callable[[int, Completion], None]


@dataclass(frozen=True)
class SamplingSettings:
    """How tokens are chosen, and where a completion ends. The default is greedy."""

    stop_ids: Sequence[int]
    stop_check: StopCheck | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 is all.
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    measures_entropy: bool = False


# For each kind of device. On a CPU, longer pieces are no faster, and their tensors need fresh pages.
PROMPT_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 5120}


class Capacity(NamedTuple):
    """What one call of the sampler may use."""

    rows: int  # Completions at once.
    prompt_tokens: int  # Read at once, at most.
    spare_bytes: float  # On the device, for reading prompts and for keys and values.
    copy_bytes: float  # Of what those leave, the most that dequantized copies of weights may take.
