"""Checkpoints that bitsandbytes saved in 4 or 8 bits."""

from typing import Any, Self

import bitsandbytes.functional as bnb
import torch
from torch import Tensor

from nibbletune.formats.checkpoints.checkpoint_format import KeptFormat, Settings
from nibbletune.formats.codec import Codec, Encoded
from nibbletune.formats.fp4 import FP4
from nibbletune.formats.int8 import Int8
from nibbletune.formats.nf4 import NF4, from_quant_state


class Bitsandbytes(KeptFormat):
    """An 8-bit layer has its scales in `SCB`. A 4-bit one has a `QuantState`, in several tensors."""

    name = "bitsandbytes"
    tensor_suffixes = r"SCB|weight_format|weight\..+"

    def __init__(self, settings: Settings) -> None:
        self.bits = 4 if settings.get("load_in_4bit") else 8
        usual_codec = NF4(bool(settings.get("bnb_4bit_use_double_quant"))) if self.bits == 4 else Int8()
        self.bytes_per_weight = usual_codec.bytes_per_weight

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        method = settings.get("quant_method")
        is_early = not method and (settings.get("load_in_4bit") or settings.get("load_in_8bit"))
        return cls(settings) if method == "bitsandbytes" or is_early else None

    def read(self, stored: Encoded) -> tuple[Codec, Encoded]:
        if "SCB" in stored:
            return Int8(), {"codes": stored["weight"], "absmax": stored["SCB"]}
        state = _quant_state(stored)
        kind = FP4 if state.quant_type == "fp4" else NF4
        return kind(state.nested, state.blocksize), from_quant_state(stored["weight"], state)

    def dequantize(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        codec, encoded = self.read(stored)
        outputs, inputs = stored["weight"].shape if "SCB" in stored else _quant_state(stored).shape
        return codec.decode(encoded, (outputs, inputs), dtype)


def _quant_state(stored: Encoded) -> Any:
    statistics = {name: tensor for name, tensor in stored.items() if name != "weight"}
    return bnb.QuantState.from_dict(statistics, stored["weight"].device)
