"""What a GGUF file says of itself: its settings, and where its tensors lie. A split file reads as one."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import Keys

from nibbletune.io.errors import UsageError, brief

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")  # As llama-gguf-split names them.
_MAGIC = b"GGUF"


class StoredTensor(NamedTuple):
    """Where a tensor is, and its form."""

    part: int
    offset: int
    type: Type
    shape: tuple[int, ...]  # In torch's order.


class Header(NamedTuple):
    """Of all parts together."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def read(cls, parts: list[Path]) -> "Header":
        readers = list(map(_open, parts))
        metadata = {key: _value(field) for key, field in readers[0].fields.items()}
        tensors = {
            tensor.name: StoredTensor(part, tensor.data_offset, tensor.tensor_type, tuple(tensor.shape.tolist()[::-1]))
            for part, reader in enumerate(readers)
            for tensor in reader.tensors
        }
        count = metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or 1
        if count != len(parts):
            raise UsageError(
                f"{parts[0]} is one of {count} parts, and its name says otherwise. Give the parts the names that they "
                f"came with, which end as in -00001-of-{count:05d}.gguf."
            )
        return cls(metadata, tensors)


def part_names(name: str) -> list[str]:
    """Those of all parts of a file, given the name of any."""
    match = _PART.fullmatch(name)
    if not match:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05d}-of-{count}.gguf" for number in range(1, int(count) + 1)] or [name]


def damaged(path: Path | str, cause: str) -> UsageError:
    return UsageError(f"{path} is cut or damaged: {cause.rstrip('.')}. Download or copy it again.")


def _open(path: Path) -> gguf.GGUFReader:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise UsageError(
                f"{path} is no GGUF file, or only a pointer to one. Give a model's folder or its GGUF file."
            )
    try:
        reader = gguf.GGUFReader(path)
    except Exception as error:  # The reader checks nothing, and fails wherever it runs out of bytes.
        if Type.__name__ in str(error):
            raise UsageError(f"{path} has a type of tensor that we do not know: {brief(error)}. Use another.") from None
        raise damaged(path, f"it does not hold what its header lists ({brief(error)})") from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise UsageError(f"{path} is big-endian. Use the usual, little-endian file.")
    return reader


def _value(field: gguf.ReaderField) -> Any:
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(np.float32(field.contents())))  # 1e-05, and not 9.999999747e-06.
    return field.contents()
