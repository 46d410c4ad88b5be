"""GPTQ checkpoints, in 4 or 8 bits."""

from typing import Self

import torch

from nibbletune.formats import grouped
from nibbletune.formats.checkpoints.checkpoint_format import GroupedFormat, Settings, Unreadable
from nibbletune.formats.codec import Codec, Encoded


class GPTQ(GroupedFormat):
    """It packs codes into words from the low bits up, so a row's bytes are already its codes in order."""

    name = "gptq"
    tensor_suffixes = "qweight|qzeros|scales|g_idx"

    def __init__(self, settings: Settings) -> None:
        self.layout = settings.get("checkpoint_format", settings.get("format", "gptq"))
        if settings.get("is_marlin_format"):
            self.layout = "marlin"
        if self.layout not in ("gptq", "gptq_v2"):
            raise Unreadable(f"GPTQ in the {self.layout} layout")
        if settings.get("bits") not in (4, 8):
            raise Unreadable(f"{settings.get('bits')}-bit GPTQ")
        if settings.get("dynamic") or settings.get("lm_head"):
            raise Unreadable("GPTQ with settings by layer or a quantized head")
        super().__init__(settings["bits"], settings.get("group_size", 0))
        self.has_scattered_groups = bool(settings.get("desc_act") and not settings.get("static_groups"))

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        return cls(settings) if settings.get("quant_method") == "gptq" else None

    def read(self, stored: Encoded) -> tuple[Codec, Encoded]:
        codes = stored["qweight"].T.contiguous().view(torch.uint8)
        scales = stored["scales"]
        groups, outputs = scales.shape
        zeros = grouped.unpack(stored["qzeros"].contiguous().view(torch.uint8), self.bits)[:, :outputs]
        if self.layout == "gptq":  # Version 1 stores each zero point less one.
            zeros = (zeros + 1) & (2**self.bits - 1)
        encoded = {"codes": codes, "scales": scales.T, "zeros": zeros.T}

        inputs = codes.shape[1] * 8 // self.bits
        group_size = self.group_size or inputs
        in_order = torch.arange(inputs, device=scales.device) // group_size
        group_of_input = stored.get("g_idx", in_order).long()
        if group_size * groups != inputs or not torch.equal(group_of_input, in_order):
            encoded["group_of_input"] = group_of_input.int()
        return self.codec, encoded
