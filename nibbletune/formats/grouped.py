"""Integers with a scale and a zero point for each group of a row's inputs: --qalora's format, and many checkpoints'."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.formats.codec import Codec, Encoded, RowWiseCodec, Shape

GROUP_SIZE = 32  # Of what we encode. It is that of llama.cpp's Q4_1, into which a QA-LoRA adapter merges.
_WEIGHTS_AT_ONCE = 2**18  # Few enough to stay in the CPU's cache through the search.


@dataclass(frozen=True)
class Grouped(RowWiseCodec):
    """`scale * (code - zero)`. If a group's inputs are not neighbours, `group_of_input` says which they are."""

    bits: int = 4
    input_multiple = GROUP_SIZE

    @property
    def description(self) -> str:
        return f"{self.bits}-bit groups of {GROUP_SIZE}"

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 3 / GROUP_SIZE  # A scale takes two bytes, and a zero point one.

    def encode(self, weight: Tensor) -> Encoded:
        """Round to the nearest of 16 levels, over the clipping range with the least squared error. No calibration."""
        assert self.bits == 4, "8-bit groups come only from checkpoints"
        rows_at_once = max(1, _WEIGHTS_AT_ONCE // weight.shape[1])
        pieces = [_round_to_best_range(rows) for rows in weight.split(rows_at_once)]
        codes, scales, zeros = map(torch.cat, zip(*pieces, strict=True))
        return {"codes": pack(codes), "scales": scales, "zeros": zeros}

    def decode(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        tensors = encoded["codes"], encoded["scales"], encoded["zeros"], encoded.get("group_of_input")
        return fuse(decode_groups)(*tensors, self.bits, dtype)

    def decode_stack(self, stacked: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        if "group_of_input" in stacked:  # Each matrix has an order of its own.
            return Codec.decode_stack(self, stacked, shape, dtype, fuse)
        return super().decode_stack(stacked, shape, dtype, fuse)

    def decode_in_pieces(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, rows: int) -> Iterator[Tensor]:
        if "group_of_input" in encoded:  # It has no entry for each row.
            return Codec.decode_in_pieces(self, encoded, shape, dtype, rows)
        return super().decode_in_pieces(encoded, shape, dtype, rows)


def pack(codes: Tensor) -> Tensor:
    """Two 4-bit codes to a byte, the first in its low bits."""
    return codes[:, ::2] | codes[:, 1::2] << 4


def unpack(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code."""
    if bits == 8:
        return packed
    if torch.compiler.is_compiling():  # A change of type by `view` would be a kernel of its own.
        shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=packed.device)
        return (packed[..., None] >> shifts & 15).flatten(1)
    wide = packed.to(torch.int16)  # Spreading each byte over two is much faster than interleaving two tensors.
    return (wide | wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def decode_groups(
    packed: Tensor, scales: Tensor, zeros: Tensor, group_of_input: Tensor | None, bits: int, dtype: torch.dtype
) -> Tensor:
    codes = unpack(packed, bits).float()
    scales = scales.float()
    zeros = zeros.float()
    if group_of_input is not None:
        return codes.sub_(zeros.index_select(1, group_of_input)).mul_(scales.index_select(1, group_of_input)).to(dtype)
    return codes.view(*scales.shape, -1).sub_(zeros[..., None]).mul_(scales[..., None]).flatten(1).to(dtype)


def _round_to_best_range(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points of these rows."""
    groups = rows.float().reshape(len(rows), -1, GROUP_SIZE)
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)

    def codes(scale: Tensor, zero: Tensor) -> Tensor:
        return (groups / scale).round_().add_(zero).clamp_(0, 15)

    least_error = torch.full_like(low, torch.inf)
    scales = torch.ones_like(low)
    zeros = torch.zeros_like(low)
    for percent in range(100, 78, -2):
        kept = percent / 100
        scale = ((high - low) * kept / 15).clamp(min=1e-7).half().float()  # Q4_1 stores a scale as float16.
        zero = (-low * kept / scale).round_().clamp_(0, 15)
        error = codes(scale, zero).sub_(zero).mul_(scale).sub_(groups).square_().sum(-1, keepdim=True)
        is_better = error < least_error
        least_error = error.where(is_better, least_error)
        scales = scale.where(is_better, scales)
        zeros = zero.where(is_better, zeros)
    return codes(scales, zeros).to(torch.uint8).flatten(1), scales[..., 0].half(), zeros[..., 0].to(torch.uint8)


CODEC = Grouped
