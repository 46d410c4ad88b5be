"""--bits 8: a byte for each weight, and a scale for each row."""

from dataclasses import dataclass

import bitsandbytes.functional as bnb
import torch
from torch import Tensor

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.formats.codec import Encoded, RowWiseCodec, Shape


@dataclass(frozen=True)
class Int8(RowWiseCodec):
    """bitsandbytes' int8 storage. Its int8 product is not used: that picks outliers across a batch's examples."""

    description = "8-bit"
    bytes_per_weight = 1

    def encode(self, weight: Tensor) -> Encoded:
        codes, absmax, _ = bnb.int8_vectorwise_quant(weight.half())
        return {"codes": codes, "absmax": absmax}

    def decode(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        return fuse(decode_int8)(encoded["codes"], encoded["absmax"][:, None], dtype)


def decode_int8(codes: Tensor, absmax: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.float().mul_(absmax / 127).to(dtype)


CODEC = Int8
