"""Weights that are stored in FP8, with a scale for each block, each row or the whole tensor."""

import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # After the weight's name. Despite its own name, the first multiplies too.
# For kernels that also round the activations and the cache. A model in floating point has no place for them.
ACTIVATION_SCALE = re.compile(r".*(activation_scale|[._]input_scale|\.(output|kv|[qkv])_scale)")


def dequantize(codes: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor | None:
    """The weight in float32, or None if the scales are laid out in a way that we do not know."""
    if not codes.is_floating_point():
        return None
    if block and _fits_blocks(codes, scales, block):
        return _by_blocks(codes, scales, block)
    if not scales.is_floating_point() or scales.ndim > codes.ndim:
        return None
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    if any(count not in (1, side) for count, side in zip(scales.shape, codes.shape, strict=True)):
        return None
    return codes.float() * scales.float()


def _fits_blocks(codes: Tensor, scales: Tensor, block: Sequence[int]) -> bool:
    counts = [-(-side // size) for side, size in zip(codes.shape[-2:], block, strict=False)]
    return list(scales.shape[-2:]) == counts


def _by_blocks(codes: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """transformers tells the blocks' size from their number, which needs the last ones whole."""
    rows, columns = codes.shape[-2:]
    padded = F.pad(codes.float(), (0, -columns % block[1], 0, -rows % block[0]))
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[..., :rows, :columns].contiguous()
