"""What a reader of quantized checkpoints provides.

To add one, write a subclass of `KeptFormat` or of `ExpandedFormat` in a file of its own, and list it in
`CHECKPOINT_FORMATS` in `formats/registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from nibbletune.formats.codec import Codec, Encoded
from nibbletune.formats.grouped import Grouped

Settings = dict[str, Any]  # A config's `quantization_config`.


class Unreadable(Exception):
    """A variant of a format that we cannot read. The text completes "the model is ..."."""


class CheckpointFormat(ABC):
    """How a checkpoint's files hold their quantized weights."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def recognize(cls, settings: Settings) -> Self | None:
        """None if the settings are of another format. Raises `Unreadable` for a variant of this one that we lack."""


class KeptFormat(CheckpointFormat):
    """Its weights stay quantized as they are stored."""

    tensor_suffixes: ClassVar[str]  # A pattern for the names of a layer's tensors, after the layer's own.
    bits: int
    bytes_per_weight: float
    has_groups = False  # Of inputs, with a zero point each, into which a QA-LoRA adapter merges.
    group_size = 0  # 0 if it has none, or if a group is a whole row.
    has_scattered_groups = False  # A group's inputs are not neighbours.
    has_quantized_tables = False  # Its embedding and head then dequantize to more digits than its config's type has.

    @property
    def description(self) -> str:
        return f"{self.bits}-bit {self.name}"

    @abstractmethod
    def read(self, stored: Encoded) -> tuple[Codec, Encoded]:
        """A layer's tensors, by their suffixes, as a codec takes them."""

    @abstractmethod
    def dequantize(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        """The weight of a layer that is not held quantized. Only these tensors tell its shape."""


class GroupedFormat(KeptFormat):
    """Integers with a scale and a zero point for each group of inputs, which `read` lays out for one codec."""

    has_groups = True

    def __init__(self, bits: int, group_size: int) -> None:
        self.bits = bits
        self.codec = Grouped(bits)
        self.bytes_per_weight = self.codec.bytes_per_weight
        self.group_size = max(0, group_size)

    def dequantize(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        codec, encoded = self.read(stored)
        outputs, row_bytes = encoded["codes"].shape
        return codec.decode(encoded, (outputs, row_bytes * 8 // self.bits), dtype)


class ExpandedFormat(CheckpointFormat):
    """Its weights are read as floating point, and then treated like any base's."""

    @abstractmethod
    def group(self, names: Collection[str]) -> dict[str, list[str]]:
        """For each of the model's tensors, the stored ones that make it."""

    @abstractmethod
    def expand(self, stored: list[Tensor]) -> Tensor | None:
        """One such group as the model's tensor. None if it is laid out in a way that we do not know."""
