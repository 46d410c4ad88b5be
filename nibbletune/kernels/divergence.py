"""The KL divergence between two models' next tokens, a tile of the vocabulary at a time.

With logits a and b, KL(a, b) = E[a - b] - logsumexp(a) + logsumexp(b), where E is the mean under softmax(a). Each tile
gives those three for its own tokens, and they are joined by the share of softmax(a) that the tile holds. The backward
pass computes a tile's logits again, so no tokens-by-vocabulary tensor exists.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LogitTiles = Callable[[slice], Tensor]  # From a slice of the vocabulary to its logits, with a row for each place.


def kl_divergence(first: LogitTiles, second: LogitTiles, vocabulary: int, width: int) -> Tensor:
    """KL(first, second) at each place, over the first `vocabulary` tokens, in tiles of `width`."""

    def summarize(tokens: slice) -> Tensor:
        a = first(tokens)
        b = second(tokens)
        return torch.stack([(a.softmax(1) * (a - b)).sum(1), a.logsumexp(1), b.logsumexp(1)])

    tiles = [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]
    summaries = [checkpoint(summarize, tile, use_reentrant=False, preserve_rng_state=False) for tile in tiles]
    gaps, totals_of_first, totals_of_second = torch.stack(summaries, dim=2)  # Each is (places, tiles).
    mean_gap = (totals_of_first.softmax(1) * gaps).sum(1)
    return mean_gap - totals_of_first.logsumexp(1) + totals_of_second.logsumexp(1)
