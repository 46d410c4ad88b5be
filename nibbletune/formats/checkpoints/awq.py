"""AWQ checkpoints, as AutoAWQ writes them for its GEMM kernel."""

from typing import Self

import torch
from torch import Tensor

from nibbletune.formats import grouped
from nibbletune.formats.checkpoints.checkpoint_format import GroupedFormat, Settings, Unreadable
from nibbletune.formats.codec import Codec, Encoded

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # A word holds eight outputs' codes, the even ones first.


class AWQ(GroupedFormat):
    """Its tensors have the inputs before the outputs, and pack the outputs into words."""

    name = "awq"
    tensor_suffixes = "qweight|qzeros|scales"

    def __init__(self, settings: Settings) -> None:
        layout = str(settings.get("format") or settings.get("version") or "gemm").lower()
        bits = settings.get("bits", 4)
        if layout != "gemm" or settings.get("backend") == "llm-awq":
            raise Unreadable(f"AWQ in the {layout} layout")
        if bits != 4 or not settings.get("zero_point", True):
            raise Unreadable(f"{bits}-bit AWQ" if bits != 4 else "AWQ without zero points")
        super().__init__(bits, settings.get("group_size", 128))

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        return cls(settings) if settings.get("quant_method") == "awq" else None

    def read(self, stored: Encoded) -> tuple[Codec, Encoded]:
        codes = grouped.pack(_by_output(stored["qweight"]))
        return self.codec, {"codes": codes, "scales": stored["scales"].T, "zeros": _by_output(stored["qzeros"])}


def _by_output(words: Tensor) -> Tensor:
    """A byte for each code, with a row for each output."""
    nibbles = grouped.unpack(words.contiguous().view(torch.uint8), bits=4).unflatten(1, (-1, 8))
    return nibbles[..., _NIBBLE_OF_OUTPUT].flatten(1).T.contiguous()
