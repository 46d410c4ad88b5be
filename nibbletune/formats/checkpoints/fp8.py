"""Checkpoints in FP8, with a scale for each block, each row or the whole tensor."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from nibbletune.formats.checkpoints.checkpoint_format import ExpandedFormat, Settings, Unreadable
from nibbletune.formats.checkpoints.compressed_tensors import weight_schemes

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # After the weight's name. Despite its own name, the first multiplies too.
# For kernels that also round the activations and the cache. A model in floating point has no place for them.
_ACTIVATION_SCALE = re.compile(r".*(activation_scale|[._]input_scale|\.(output|kv|[qkv])_scale)")


class FP8(ExpandedFormat):
    """As transformers, FBGEMM, ModelOpt and compressed-tensors write it."""

    name = "fp8"

    def __init__(self, block: Sequence[int] | None = None) -> None:
        self.block = block

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        match settings.get("quant_method"):
            case "fp8":
                return cls(settings.get("weight_block_size"))
            case "fbgemm_fp8":
                return cls()
            case "modelopt" if settings.get("quant_algo") == "FP8":
                return cls()
            case "compressed-tensors":
                return cls(_block_of_compressed_tensors(settings))
        return None

    def group(self, names: Collection[str]) -> dict[str, list[str]]:
        groups = {name: [name] for name in names if not _ACTIVATION_SCALE.fullmatch(name)}
        for name in names:
            for suffix in _SCALE_SUFFIXES:
                if name in groups and name + suffix in groups:
                    groups[name] += groups.pop(name + suffix)
        return groups

    def expand(self, stored: list[Tensor]) -> Tensor | None:
        if len(stored) == 1:  # Some of these checkpoints hold their experts as pairs of 4-bit codes, in integers.
            return None if stored[0].dtype == torch.int8 else stored[0]
        codes, scales, *_ = stored
        if not codes.is_floating_point():
            return None
        if self.block and _fits_blocks(codes, scales, self.block):
            return _by_blocks(codes, scales, self.block)
        return _by_broadcasting(codes, scales)


def _block_of_compressed_tensors(settings: Settings) -> Sequence[int] | None:
    """Of its formats in floating point, we read plain FP8."""
    schemes = weight_schemes(settings)
    kinds = {(scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)) for scheme in schemes}
    if kinds != {("float", 8, True)} or any(scheme.get("strategy") == "group" for scheme in schemes):
        raise Unreadable(f"in compressed-tensors' {settings.get('format')} format")
    return next((scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")), None)


def _fits_blocks(codes: Tensor, scales: Tensor, block: Sequence[int]) -> bool:
    counts = [math.ceil(side / size) for side, size in zip(codes.shape[-2:], block, strict=False)]
    return list(scales.shape[-2:]) == counts


def _by_blocks(codes: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    rows, columns = codes.shape[-2:]
    # transformers tells the blocks' size from their number, which needs the last ones whole.
    padded = F.pad(codes.float(), (0, -columns % block[1], 0, -rows % block[0]))
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[..., :rows, :columns].contiguous()


def _by_broadcasting(codes: Tensor, scales: Tensor) -> Tensor | None:
    """For one scale, or one for each row or each expert."""
    if not scales.is_floating_point() or scales.ndim > codes.ndim:
        return None
    scales = scales.reshape(*scales.shape, *[1] * (codes.ndim - scales.ndim))
    if any(count not in (1, side) for count, side in zip(scales.shape, codes.shape, strict=True)):
        return None
    return codes.float() * scales.float()
