"""A weight that is not quantized, in a layer that could hold one that is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.formats.codec import Encoded, RowWiseCodec, Shape


@dataclass(frozen=True)
class Dense(RowWiseCodec):
    """The weight as it is. A quantized checkpoint may leave some of its layers so."""

    description = "unquantized"
    bytes_per_weight = 2

    def encode(self, weight: Tensor) -> Encoded:
        return {"weight": weight}

    def decode(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        return encoded["weight"].to(dtype)


CODEC = Dense
