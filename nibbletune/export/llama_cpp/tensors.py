"""A GGUF file's tensors, written and read one at a time with the `gguf` package."""

import math
from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

Listing = dict[str, tuple[torch.Size, Type]]  # Each tensor's shape and type, by its name in the file.


def write(writer: gguf.GGUFWriter, listing: Listing, contents: Iterable[np.ndarray]) -> None:
    """Write the file. Its header lists every tensor, so `listing` comes first, and then `contents` in that order."""
    for name, (shape, kind) in listing.items():
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for content in contents:
            writer.write_tensor_data(np.ascontiguousarray(content))
    finally:
        writer.close()


class StoredTensors:
    """The tensors of a GGUF file, dequantized as they are read."""

    def __init__(self, path: Path) -> None:
        self.tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(self, name: str) -> Tensor:
        stored = self.tensors[name]
        values = gguf.dequantize(stored.data, stored.tensor_type)
        return torch.from_numpy(np.require(values, requirements="W"))  # torch wants an array that it may write to.
