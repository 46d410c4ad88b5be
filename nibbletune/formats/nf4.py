"""--quant_type nf4, the default: bitsandbytes' 4-bit blocks, with 16 levels that suit normally distributed weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import bitsandbytes
import bitsandbytes.functional as bnb
import torch
from torch import Tensor

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.formats.codec import Codec, Encoded, Shape, count_stacked

_SCALES_PER_BLOCK = 256  # Double quantization's blocks.
_BLOCKS_AT_ONCE = 16384  # 4 MiB in float32, which a CPU's cache holds.


@dataclass(frozen=True)
class NF4(Codec):
    """Each block of weights has a scale, `absmax`. Double quantization stores those scales in 8 bits."""

    quant_type: ClassVar[str] = "nf4"
    kernel_rows: ClassVar[int] = 8  # With more, bitsandbytes itself dequantizes first on many cards.
    double_quant: bool = True
    blocksize: int = 64

    @classmethod
    def for_run(cls, double_quant: bool) -> Self:
        return cls(double_quant)

    @property
    def description(self) -> str:
        return f"{self.quant_type} with double quantization" if self.double_quant else self.quant_type

    @property
    def bytes_per_weight(self) -> float:
        bytes_per_scale = 1 + 4 / _SCALES_PER_BLOCK if self.double_quant else 4
        return 1 / 2 + bytes_per_scale / self.blocksize

    def encode(self, weight: Tensor) -> Encoded:
        if weight.device.type == "cpu" and self.quant_type == "nf4" and weight.numel() % self.blocksize == 0:
            return self._encode_on_cpu(weight)
        packed, state = bnb.quantize_4bit(
            weight, blocksize=self.blocksize, quant_type=self.quant_type, compress_statistics=self.double_quant
        )
        return from_quant_state(packed, state)

    def decode(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        if self._has_whole_blocks_in_a_row(shape):
            return bnb.dequantize_4bit(encoded["codes"], self._quant_state(encoded, shape, dtype))
        one_row = (1, shape[0] * shape[1])
        return bnb.dequantize_4bit(encoded["codes"], self._quant_state(encoded, one_row, dtype)).reshape(shape)

    def decode_stack(self, stacked: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        """In one call. Each matrix has an offset of its own for its scales, so those are decoded first."""
        outputs, inputs = shape
        count = count_stacked(stacked)
        if count == 1 or outputs * inputs % self.blocksize:
            return super().decode_stack(stacked, shape, dtype, fuse)
        absmax = stacked["absmax"]
        if "offset" in stacked:
            scales = stacked["absmax2"].repeat_interleave(_SCALES_PER_BLOCK, dim=1)[:, : absmax.shape[1]]
            absmax = stacked["code2"][0][absmax.int()] * scales + stacked["offset"][:, None]
        tall = {"codes": stacked["codes"].view(-1, 1), "absmax": absmax.flatten(), "code": stacked["code"][0]}
        return self.decode(tall, (count * outputs, inputs), dtype)

    def decode_in_pieces(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, rows: int) -> Iterator[Tensor]:
        outputs, inputs = shape
        if rows >= outputs or not self._has_whole_blocks_in_a_row(shape):
            yield self.decode(encoded, shape, dtype)
            return
        state = self._quant_state(encoded, shape, dtype)
        absmax = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        by_row = encoded["codes"].view(outputs, -1), absmax.view(outputs, -1)
        for codes, scales in zip(*(tensor.split(rows) for tensor in by_row), strict=True):
            piece = {"codes": codes.view(-1, 1), "absmax": scales.flatten(), "code": encoded["code"]}
            yield self.decode(piece, (len(codes), inputs), dtype)

    def linear(self, x: Tensor, encoded: Encoded, shape: Shape) -> Tensor | None:
        if not self._has_whole_blocks_in_a_row(shape):
            return None
        return bitsandbytes.matmul_4bit(x, encoded["codes"], self._quant_state(encoded, shape, x.dtype))

    def _encode_on_cpu(self, weight: Tensor) -> Encoded:
        """The bytes that bitsandbytes gives. It has no kernel for this on a CPU, and takes five times as long."""
        levels = bnb.get_4bit_type("nf4", device="cpu")
        pieces = [
            _nearest_levels(blocks, levels) for blocks in weight.reshape(-1, self.blocksize).split(_BLOCKS_AT_ONCE)
        ]
        codes, absmax = map(torch.cat, zip(*pieces, strict=True))
        encoded = {"codes": codes, "absmax": absmax, "code": levels}
        if not self.double_quant:
            return encoded
        offset = absmax.mean()
        rounded, of_the_scales = bnb.quantize_blockwise(absmax - offset, blocksize=_SCALES_PER_BLOCK)
        return encoded | {
            "absmax": rounded,
            "offset": offset,
            "absmax2": of_the_scales.absmax,
            "code2": of_the_scales.code,
        }

    def _has_whole_blocks_in_a_row(self, shape: Shape) -> bool:
        """Where a block spans two rows, bitsandbytes' AVX-512 kernel takes the wrong scales."""
        return shape[1] % self.blocksize == 0

    def _quant_state(self, encoded: Encoded, shape: Shape, dtype: torch.dtype) -> Any:
        of_the_scales = None
        if "offset" in encoded:
            of_the_scales = bnb.QuantState(
                encoded["absmax2"], code=encoded["code2"], blocksize=_SCALES_PER_BLOCK, dtype=torch.float32
            )
        return bnb.QuantState(
            encoded["absmax"],
            shape=shape,
            code=encoded["code"],
            blocksize=self.blocksize,
            quant_type=self.quant_type,
            dtype=dtype,
            offset=encoded.get("offset"),
            state2=of_the_scales,
        )


def _nearest_levels(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, two to a byte, and each block's scale. Counting the midpoints below a weight beats searching them."""
    blocks = blocks.float()
    absmax = blocks.abs().amax(1)
    scaled = blocks * (1 / absmax.clamp(min=1e-38))[:, None]
    codes = torch.zeros_like(scaled)
    is_above = torch.empty_like(scaled)
    for midpoint in ((levels[:-1] + levels[1:]) / 2).tolist():
        codes += torch.gt(scaled, midpoint, out=is_above)
    high, low = codes.view(-1, 2).split(1, dim=1)
    return low.add(high, alpha=16).to(torch.uint8), absmax


def from_quant_state(packed: Tensor, state: Any) -> Encoded:
    """The tensors of bitsandbytes' codes and its `QuantState`."""
    encoded = {"codes": packed.view(torch.uint8).view(-1, 1), "absmax": state.absmax, "code": state.code}
    if state.nested:
        encoded |= {"offset": state.offset, "absmax2": state.state2.absmax, "code2": state.state2.code}
    return encoded


CODEC = NF4
