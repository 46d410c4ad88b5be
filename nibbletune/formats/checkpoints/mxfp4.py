"""Checkpoints whose experts are in MXFP4, as gpt-oss's are."""

from collections.abc import Collection
from typing import Self

from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from nibbletune.formats.checkpoints.checkpoint_format import ExpandedFormat, Settings


class MXFP4(ExpandedFormat):
    """A stack of experts is stored as NAME_blocks and NAME_scales."""

    name = "mxfp4"

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        return cls() if settings.get("quant_method") == "mxfp4" else None

    def group(self, names: Collection[str]) -> dict[str, list[str]]:
        groups = {name: [name] for name in names}
        for name in names:
            if name.endswith("_blocks"):
                weight = name.removesuffix("_blocks")
                groups[weight] = groups.pop(name) + groups.pop(f"{weight}_scales")
        return groups

    def expand(self, stored: list[Tensor]) -> Tensor:
        return stored[0] if len(stored) == 1 else convert_moe_packed_tensors(*stored)
