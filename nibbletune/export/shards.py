"""Sharded safetensors, written as the tensors come. The library's writer wants a whole shard in memory."""

import itertools
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

SHARD_BYTES = 4 << 30
_HEADER_BYTES = 1 << 17  # Reserved at the start and filled in last. The format allows trailing spaces.
_ENTRY_BYTES = 4096  # The most that one tensor's entry in the header may take.
_HEADER_LENGTH = struct.Struct("<Q")  # The file's first field.
_TYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class _Shard(NamedTuple):
    path: Path
    names: list[str]
    tensor_bytes: int


def write(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write model.safetensors, or several shards and their index."""
    shards: list[_Shard] = []
    remaining = iter(tensors)
    for first in remaining:  # Each shard takes more of them from the same iterator.
        path = folder / f"{len(shards)}.safetensors"  # Its final name has the number of shards in it.
        shards.append(_write_shard(itertools.chain([first], remaining), path))
    if len(shards) == 1:
        shards[0].path.rename(folder / "model.safetensors")
    else:
        _rename_and_index(shards, folder)


def _write_shard(tensors: Iterator[tuple[str, Tensor]], path: Path) -> _Shard:
    """Write tensors until the shard or its header is full."""
    header = '{"__metadata__":{"format":"pt"}'  # JSON that still lacks its closing brace.
    names = []
    offset = 0
    with path.open("wb") as file:
        file.seek(_HEADER_LENGTH.size + _HEADER_BYTES)
        for name, tensor in tensors:
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            entry = {
                "dtype": _TYPE_NAMES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [offset, offset + tensor.nbytes],
            }
            header += f",{json.dumps(name)}:{json.dumps(entry)}"
            names.append(name)
            offset += tensor.nbytes
            if offset >= SHARD_BYTES or len(header) > _HEADER_BYTES - _ENTRY_BYTES:
                break
        header += "}"
        file.seek(0)
        file.write(_HEADER_LENGTH.pack(_HEADER_BYTES) + header.ljust(_HEADER_BYTES).encode())
    return _Shard(path, names, offset)


def _rename_and_index(shards: list[_Shard], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        shard.path.rename(folder / file_name)
        weight_map |= dict.fromkeys(shard.names, file_name)
    total_size = sum(shard.tensor_bytes for shard in shards)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
