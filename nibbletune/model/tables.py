"""An embedding and a head that stay in their 16-bit checkpoint type while the model computes in float32.

Widening is exact, so doing it as the rows are used changes no result, and saves half of the two largest tensors.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nibbletune.formats.layers import weight_in_pieces


class NarrowEmbedding(nn.Embedding):
    """A 16-bit embedding whose output is float32."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class NarrowHead(nn.Linear):
    """A 16-bit head that computes in float32."""

    def forward(self, input: Tensor) -> Tensor:
        logits = _WidenedProduct.apply(input.float(), self)
        return logits if self.bias is None else logits + self.bias


class _WidenedProduct(torch.autograd.Function):
    """x W^T, a piece of W at a time. Widened whole, a large vocabulary's head would be the peak of a run's memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: NarrowHead) -> Tensor:
        ctx.head = head
        logits = x.new_empty(*x.shape[:-1], len(head.weight))
        for tokens, piece in _pieces(head):
            logits[..., tokens] = F.linear(x, piece)
        return logits

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor) -> tuple[Any, None]:
        return sum(dlogits[..., tokens] @ piece for tokens, piece in _pieces(ctx.head)), None


def _pieces(head: NarrowHead) -> Iterator[tuple[slice, Tensor]]:
    start = 0
    for piece in weight_in_pieces(head, torch.float32):
        yield slice(start, start + len(piece)), piece
        start += len(piece)
