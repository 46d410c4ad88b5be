"""Cross-entropy from hidden states, a tile of the vocabulary at a time.

With z the label's logit and L the log-sum-exp of all other logits, the loss is softplus(L - z). L and its gradient,
the softmax-weighted mean of the other rows of the head, are gathered in one pass with a running maximum, as flash
attention does. No tokens-by-vocabulary tensor exists, and the backward pass does not touch the head. Keeping the
label out of L avoids subtracting two nearly equal vectors once a token is well learnt.
"""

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

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


class _OtherLogits(torch.autograd.Function):
    """The log-sum-exp and the maximum of each row's logits, without its label's and without the trained rows'."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Any, labels: Tensor, left_out: list[int], transform: LogitTransform
    ) -> tuple[Tensor, Tensor]:
        count, vocabulary = len(hidden), len(head.weight)
        width = max(256, min(vocabulary // 4, TILE_ELEMENTS[hidden.device.type] // max(1, count)) // 64 * 64)
        top, total = hidden.new_full((count, 1), -1e30, dtype=torch.float32), hidden.new_zeros(count, 1).float()
        mean_row = torch.zeros_like(hidden, dtype=torch.float32)
        for start in range(0, vocabulary, width):
            rows = head.weight[start : start + width].to(hidden.dtype)
            logits = transform(F.linear(hidden, rows, None if head.bias is None else head.bias[start : start + width]))
            slope = 1 - (logits / transform.cap).square() if transform.cap else None
            place = (labels - start)[:, None]
            inside = place.clamp(0, len(rows) - 1)
            logits.scatter_add_(1, inside, torch.where(place == inside, -torch.inf, 0.0))
            for token in left_out:
                if start <= token < start + width:
                    logits[:, token - start] = -torch.inf
            previous, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            weights, shrink = logits.sub_(top).exp_(), (previous - top).exp()
            total = total * shrink + weights.sum(1, keepdim=True)
            if ctx.needs_input_grad[0]:
                weights = weights if slope is None else weights.mul_(slope)
                mean_row.mul_(shrink).add_(weights.to(rows.dtype) @ rows)
        ctx.save_for_backward(mean_row.mul_(transform.scale / total))
        ctx.mark_non_differentiable(largest := top[:, 0].clone())
        return (top + total.log())[:, 0], largest

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None, None


def label_logprobs(
    hidden: Tensor, head: Any, labels: Any, transform: LogitTransform, tile_tokens: int
) -> tuple[Tensor, Tensor]:
    """Each label's log-probability, and whether it was the likeliest token."""
    count, labels = tiles.count(len(hidden), tile_tokens), on_device_of(hidden, labels)
    if count == 1:
        return _label_logprobs(hidden, head, labels, transform)
    sizes = [len(piece) for piece in labels.tensor_split(count)]  # `split` has one backward step for all pieces.
    pieces = zip(hidden.split(sizes), labels.split(sizes), strict=True)
    values, is_likeliest = zip(*(_label_logprobs(own, head, ids, transform) for own, ids in pieces), strict=True)
    return torch.cat(values), torch.cat(is_likeliest)


def _label_logprobs(hidden: Tensor, head: Any, labels: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    frozen, ids, rows = _plain_head(head)
    hidden = hidden.float() if isinstance(frozen, NarrowHead) else hidden.to(frozen.weight.dtype)
    others, top = _OtherLogits.apply(hidden, frozen, labels, ids, transform)
    own = (hidden.float() * frozen.weight[labels]).sum(1)
    own = transform(own if frozen.bias is None else own + frozen.bias[labels])
    if rows is not None:
        logits = chosen_logits(hidden, head, ids, transform)
        is_label = labels[:, None] == on_device_of(labels, ids)
        own = torch.where(is_label.any(1), (logits * is_label).sum(1), own)
        logits = logits.masked_fill(is_label, -torch.inf)
        others, top = torch.cat([others[:, None], logits], 1).logsumexp(1), torch.maximum(top, logits.amax(1))
    return -F.softplus(others - own), own > top


def chosen_logits(hidden: Tensor, head: Any, tokens: list[int], transform: LogitTransform) -> Tensor:
    frozen, ids, rows = _plain_head(head)
    weight = torch.stack(
        [rows[ids.index(t)] if rows is not None and t in ids else frozen.weight[t].float() for t in tokens]
    )
    logits = hidden.float() @ weight.T
    return transform(logits if frozen.bias is None else logits + frozen.bias[on_device_of(hidden, tokens)])


def _plain_head(head: Any) -> tuple[Any, list[int], Tensor | None]:
    frozen, ids, rows = trained_rows(head)
    if not (is_plain_linear(frozen) or isinstance(frozen, NarrowHead)) or any(
        parameter.requires_grad for parameter in frozen.parameters()
    ):
        raise NotImplementedError("the head is not a frozen linear layer")
    return frozen, ids, rows
