"""An embedding and a head that stay in their 16-bit checkpoint type while the model computes in float32.

Widening is exact, so doing it as the rows are used changes no result, and saves half of the two largest tensors.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class NarrowEmbedding(nn.Embedding):
    """A 16-bit embedding whose output is float32."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class NarrowHead(nn.Linear):
    """A 16-bit head that computes in float32."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.float(), self.weight.float(), self.bias)
