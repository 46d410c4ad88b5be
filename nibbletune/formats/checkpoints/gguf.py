"""GGUF files whose weights are in llama.cpp's block types. `base/llama_cpp/` finds the tensors in them."""

from collections import Counter
from typing import Self

import torch
from gguf import GGML_QUANT_SIZES, quant_shape_from_byte_shape
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nibbletune.formats.checkpoints.checkpoint_format import KeptFormat, Settings
from nibbletune.formats.codec import Codec, Encoded
from nibbletune.formats.ggml import INPUT_ORDER, TYPES, Blocks

_ROWS_AT_ONCE = 4096


class GGUF(KeptFormat):
    """Each matrix has its own type. `blocks` has the bytes of each of its rows."""

    name = "gguf"
    tensor_suffixes = f"blocks|block_type|{INPUT_ORDER}"
    has_quantized_tables = True

    def __init__(self, block_types: str, bytes_per_weight: float) -> None:
        self.block_types = block_types
        self.bytes_per_weight = bytes_per_weight
        self.bits = 4 if bytes_per_weight < 1 else 8  # The nearer of those that --bits has.

    @classmethod
    def settings(cls, weights_by_type: Counter[Type]) -> Settings:
        """A config's `quantization_config`, for layers with so many weights in each type."""
        size = sum(
            count * GGML_QUANT_SIZES[kind][1] / GGML_QUANT_SIZES[kind][0] for kind, count in weights_by_type.items()
        )
        names = [kind.name for kind, _ in weights_by_type.most_common() if kind in TYPES]
        bytes_per_weight = round(size / weights_by_type.total(), 4)
        return {"quant_method": cls.name, "block_types": ", ".join(names), "bytes_per_weight": bytes_per_weight}

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        if settings.get("quant_method") != cls.name or "block_types" not in settings:
            return None
        return cls(settings["block_types"], settings["bytes_per_weight"])

    @property
    def description(self) -> str:
        return f"GGUF's {self.block_types}"

    def read(self, stored: Encoded) -> tuple[Codec, Encoded]:
        codec = Blocks(Type(int(stored["block_type"])))
        input_order = {INPUT_ORDER: stored[INPUT_ORDER]} if INPUT_ORDER in stored else {}
        return codec, codec.from_bytes(stored["blocks"]) | input_order

    def dequantize(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        """Some rows at a time, since a table's temporaries would be larger than a layer."""
        blocks = stored["blocks"]
        shape = quant_shape_from_byte_shape(blocks.shape, Type(int(stored["block_type"])))
        weight = blocks.new_empty(shape, dtype=dtype)
        for rows, its_blocks in zip(weight.split(_ROWS_AT_ONCE), blocks.split(_ROWS_AT_ONCE), strict=True):
            codec, encoded = self.read(stored | {"blocks": its_blocks})
            rows.copy_(codec.decode(encoded, (len(rows), shape[1]), dtype))
        return weight
