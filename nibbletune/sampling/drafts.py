"""Completions while they are being written, and the choice of each one's next token."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from nibbletune.devices.copies import on_device_of
from nibbletune.sampling.requests import Completion, FinishReason, Likeliest, Request, SamplingSettings

_BLOCK = 256  # Tokens of the vocabulary.


class Draft:
    """One request's completion so far."""

    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self.random = np.random.default_rng(request.seed)
        self.ids: list[int] = []
        self.shift = 0  # By which its prompt's pictures move the rotary positions of its tokens.
        self.completion: Completion | None = None  # Once it has ended.
        self.entropies: list[float] = []
        self._logprobs: list[float] = []
        self._likeliest: list[Likeliest] = []

    @property
    def last_token(self) -> int:
        return (self.ids or self.request.ids)[-1]

    @property
    def length(self) -> int:
        """With the prompt."""
        return len(self.request.ids) + len(self.ids)

    def add(self, token: int, logprob: float, likeliest: Likeliest, settings: SamplingSettings) -> None:
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._likeliest.append(likeliest)
        if token in settings.stop_ids or (settings.stop_check and settings.stop_check(self.request, self.ids)):
            self._finish("stop")
        elif len(self.ids) == self.request.max_new_tokens:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        likeliest = Likeliest(*map(np.stack, zip(*self._likeliest, strict=True)))
        self.completion = Completion(self.ids, self._logprobs, reason, likeliest, self.entropies)


def extend(drafts: list[Draft], logits: Tensor, settings: SamplingSettings) -> Tensor:
    """Give each draft its next token, from its row of `logits`. Returns the tokens."""
    logits = logits.float() / (settings.temperature or 1)
    scores = _penalized(logits, drafts, settings.repetition_penalty)
    tokens = _draw(_truncated(scores, settings), drafts) if settings.temperature else scores.argmax(1)

    logprobs = logits.log_softmax(1)
    if settings.measures_entropy:
        for draft, entropy in zip(drafts, _entropies(logprobs).tolist(), strict=True):
            draft.entropies.append(entropy)
    most_listed = max(draft.request.top_logprobs for draft in drafts)
    top = logprobs.topk(min(most_listed, logprobs.shape[1]))
    all_ids = torch.cat([tokens[:, None], top.indices], dim=1)
    all_logprobs = logprobs.gather(1, all_ids)
    for draft, ids, values in zip(drafts, all_ids.cpu().numpy(), all_logprobs.cpu().numpy(), strict=True):
        listed = slice(1, 1 + draft.request.top_logprobs)
        draft.add(int(ids[0]), float(values[0]), Likeliest(ids[listed], values[listed]), settings)
    return tokens


def _entropies(logprobs: Tensor) -> Tensor:
    return -logprobs.exp().mul_(logprobs).nansum(1)  # A token that is ruled out gives 0 times infinity.


def _penalized(logits: Tensor, drafts: list[Draft], penalty: float) -> Tensor:
    if penalty == 1:
        return logits
    width = max(draft.length for draft in drafts)
    seen = np.stack([np.resize(draft.request.ids + draft.ids, width) for draft in drafts])  # Short rows repeat.
    seen = np.where(seen < 0, seen[:, :1].clip(min=0), seen)  # A picture's tokens are none of the vocabulary's.
    return RepetitionPenaltyLogitsProcessor(float(penalty))(on_device_of(logits, seen), logits)


def _truncated(scores: Tensor, settings: SamplingSettings) -> Tensor:
    if settings.top_k:
        scores = TopKLogitsWarper(settings.top_k)(None, scores)
    if settings.top_p < 1:
        scores = TopPLogitsWarper(settings.top_p)(None, scores)
    return scores


def _draw(scores: Tensor, drafts: list[Draft]) -> Tensor:
    """A token from the softmax of each row, by Gumbel's trick: first a block of the vocabulary, then one of its tokens.

    That needs few random numbers, which each draft draws for itself, on the host. So neither the batch nor the device
    changes a sample. Inverting the cumulative distribution needs only one, but there rounding often changes the token.
    """
    blocks = F.pad(scores, (0, -scores.shape[1] % _BLOCK), value=-torch.inf).unflatten(1, (-1, _BLOCK))
    rows, block_count, _ = blocks.shape
    noise = np.stack([draft.random.gumbel(size=block_count + _BLOCK) for draft in drafts], dtype=np.float32)
    for_blocks, for_tokens = on_device_of(scores, noise).split([block_count, _BLOCK], dim=1)
    block = (blocks.logsumexp(2) + for_blocks).argmax(1)
    in_block = blocks[torch.arange(rows, device=scores.device), block]
    return block * _BLOCK + (in_block + for_tokens).argmax(1)
