"""Cross-entropy from hidden states, a tile of the vocabulary at a time.

With z the label's logit and L the log-sum-exp of all other logits, the loss is softplus(L - z). L and its gradient,
the softmax-weighted mean of the other rows of the head, are gathered in one pass with a running maximum, as flash
attention does. No tokens-by-vocabulary tensor exists, and the backward pass does not touch the head. Keeping the
label out of L avoids subtracting two nearly equal vectors once a token is well learnt.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nibbletune.devices.copies import on_device_of
from nibbletune.formats.layers import is_plain_linear
from nibbletune.kernels import tiles
from nibbletune.model.adapters import trained_rows
from nibbletune.model.tables import NarrowHead

TILE_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}
TRIAL_LOGITS = np.linspace(-200, 200, 9, dtype=np.float32)[None, None]  # Wide enough to show any cap or scale.
_LEAST_TILE_WIDTH = 256
_TILE_MULTIPLE = 64
_BELOW_ANY_LOGIT = -1e30  # Finite, since the difference of two infinities is NaN.


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        factor = getattr(config, "logit_scale", None) or getattr(config, "output_multiplier", None) or 1
        scale = factor / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def at_temperature(self, temperature: float) -> "LogitTransform":
        """This one, and then a division."""
        return LogitTransform(self.scale / temperature, self.cap / temperature if self.cap else None)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        return logits


class _OtherLogits(torch.autograd.Function):
    """The log-sum-exp and the maximum of each row's logits, without its own labels' and the trained rows'."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Any, labels: Tensor, left_out: list[int], transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        count = len(hidden)
        vocabulary = len(head.weight)
        width = tile_width(hidden, vocabulary)
        # Over the tiles so far: the largest logit, the sum of exp(logit - top), and the head's rows so weighted.
        top = hidden.new_full((count, 1), _BELOW_ANY_LOGIT, dtype=torch.float32)
        total = hidden.new_zeros(count, 1).float()
        mean_row = torch.zeros_like(hidden, dtype=torch.float32)
        for start in range(0, vocabulary, width):
            rows = head.weight[start : start + width].to(hidden.dtype)
            bias = None if head.bias is None else head.bias[start : start + width]
            logits = transform(F.linear(hidden, rows, bias))
            cap_slope = 1 - (logits / transform.cap).square() if transform.cap else None
            _leave_out(logits, start, labels, left_out)

            previous_top = top
            top = torch.maximum(top, logits.amax(1, keepdim=True))
            weights = logits.sub_(top).exp_()
            shrink = (previous_top - top).exp()
            total = total * shrink + weights.sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:
                if cap_slope is not None:
                    weights.mul_(cap_slope)
                mean_row.mul_(shrink).add_(weights.to(rows.dtype) @ rows)
        ctx.save_for_backward(mean_row.mul_(transform.scale / total))
        largest = top[:, 0].clone()
        ctx.mark_non_differentiable(largest)
        return (top + total.log())[:, 0], largest

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (mean_row,) = ctx.saved_tensors
        return grad[:, None] * mean_row, None, None, None, None


def tile_width(hidden: Tensor, vocabulary: int) -> int:
    """How many of the head's rows to take at once."""
    fitting = TILE_ELEMENTS[hidden.device.type] // max(1, len(hidden))
    width = min(vocabulary // 4, fitting)
    return max(_LEAST_TILE_WIDTH, width // _TILE_MULTIPLE * _TILE_MULTIPLE)


def _leave_out(logits: Tensor, start: int, labels: Tensor, tokens: list[int]) -> None:
    """Set each row's labels and these tokens to minus infinity, in a tile that begins at the token `start`."""
    width = logits.shape[1]
    column = labels - start
    inside = column.clamp(0, width - 1)  # A label in another tile adds zero.
    logits.scatter_add_(1, inside, torch.where(column == inside, -torch.inf, 0.0))
    for token in tokens:
        if start <= token < start + width:
            logits[:, token - start] = -torch.inf


def label_logprobs(
    hidden: Tensor, head: Any, labels: Any, transform: LogitTransform, tile_tokens: int
) -> tuple[Tensor, Tensor]:
    """Each label's log-probability, and whether it was the likeliest token."""
    labels = on_device_of(hidden, labels)
    count = tiles.count(len(hidden), tile_tokens)
    if count == 1:
        return _label_logprobs(hidden, head, labels, transform)
    sizes = [len(piece) for piece in labels.tensor_split(count)]  # `split` has one backward step for all pieces.
    pieces = zip(hidden.split(sizes), labels.split(sizes), strict=True)
    results = [_label_logprobs(piece, head, piece_labels, transform) for piece, piece_labels in pieces]
    values, is_likeliest = zip(*results, strict=True)
    return torch.cat(values), torch.cat(is_likeliest)


def _label_logprobs(hidden: Tensor, head: Any, labels: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    frozen, trained_ids, rows = _plain_head(head)
    hidden = _as_input_of(frozen, hidden)
    others, top = _OtherLogits.apply(hidden, frozen, labels[:, None], trained_ids, transform)
    label_logit = (hidden.float() * frozen.weight[labels]).sum(1)
    if frozen.bias is not None:
        label_logit = label_logit + frozen.bias[labels]
    label_logit = transform(label_logit)

    if rows is not None:  # The trained rows were left out. Each is a token's label, or one more of its others.
        logits = chosen_logits(hidden, head, trained_ids, transform)
        is_label = labels[:, None] == on_device_of(labels, trained_ids)
        label_logit = torch.where(is_label.any(1), (logits * is_label).sum(1), label_logit)
        logits = logits.masked_fill(is_label, -torch.inf)
        others = torch.cat([others[:, None], logits], 1).logsumexp(1)
        top = torch.maximum(top, logits.amax(1))
    return -F.softplus(others - label_logit), label_logit > top


def candidate_logprobs(hidden: Tensor, head: Any, candidates: np.ndarray, transform: LogitTransform) -> Tensor:
    """The log-probabilities of each row's candidates, and in a last column that of all other tokens together."""
    frozen, trained_ids, rows = _plain_head(head)
    hidden = _as_input_of(frozen, hidden)
    left_out = on_device_of(hidden, candidates)
    others, _ = _OtherLogits.apply(hidden, frozen, left_out, trained_ids, transform)
    if rows is not None:
        is_candidate = (left_out[:, :, None] == on_device_of(hidden, trained_ids)).any(1)
        trained = chosen_logits(hidden, head, trained_ids, transform).masked_fill(is_candidate, -torch.inf)
        others = torch.cat([others[:, None], trained], 1).logsumexp(1)

    tokens, columns = np.unique(candidates, return_inverse=True)
    logits = chosen_logits(hidden, head, tokens.tolist(), transform).gather(1, on_device_of(hidden, columns))
    return torch.cat([logits, others[:, None]], 1).log_softmax(1)


def chosen_logits(hidden: Tensor, head: Any, tokens: list[int], transform: LogitTransform) -> Tensor:
    """The logits of only these tokens, in float32."""
    frozen, trained_ids, rows = _plain_head(head)
    ids = on_device_of(hidden, np.array(tokens, np.int64))
    weight = frozen.weight[ids].float()
    if rows is not None:
        is_trained, places = (ids[:, None] == on_device_of(hidden, trained_ids)).max(1)
        weight = torch.where(is_trained[:, None], rows[places], weight)
    logits = hidden.float() @ weight.T
    if frozen.bias is not None:
        logits = logits + frozen.bias[ids]
    return transform(logits)


def logit_tiles(hidden: Tensor, head: Any, transform: LogitTransform) -> Callable[[slice], Tensor]:
    """A function that gives the logits of any slice of the vocabulary, in float32."""
    frozen, trained_ids, _ = _plain_head(head)
    weight = frozen.weight
    dtype = _as_input_of(frozen, hidden).dtype
    hidden = hidden.float()  # The tiles' gradients add up here.

    def tile(tokens: slice) -> Tensor:
        bias = None if frozen.bias is None else frozen.bias[tokens]
        logits = transform(F.linear(hidden.to(dtype), weight[tokens].to(dtype), bias))
        trained = [token for token in trained_ids if tokens.start <= token < tokens.stop]
        if not trained:
            return logits
        columns = on_device_of(logits, trained) - tokens.start
        return logits.index_copy(1, columns, chosen_logits(hidden, head, trained, transform))

    return tile


def _as_input_of(frozen: Any, hidden: Tensor) -> Tensor:
    return hidden.float() if isinstance(frozen, NarrowHead) else hidden.to(frozen.weight.dtype)


def _plain_head(head: Any) -> tuple[Any, list[int], Tensor | None]:
    """`trained_rows` of a head, after checking that the rest of it is a frozen linear layer."""
    frozen, ids, rows = trained_rows(head)
    is_linear = is_plain_linear(frozen) or isinstance(frozen, NarrowHead)
    if not is_linear or any(parameter.requires_grad for parameter in frozen.parameters()):
        raise NotImplementedError("the head is not a frozen linear layer")
    return frozen, ids, rows
