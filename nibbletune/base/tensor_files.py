"""A checkpoint's files, and the tensors in them under their stored names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from nibbletune.base.repository import Repository
from nibbletune.formats.checkpoints.checkpoint_format import ExpandedFormat
from nibbletune.io import console, files
from nibbletune.io.errors import UsageError, brief

_SAMPLED_VALUES = 256


class Tensors(Protocol):
    """What `WeightFiles` needs of a file."""

    names: list[str]

    def read(self, name: str) -> Tensor: ...

    def peek(self, name: str) -> Tensor: ...

    def first_values(self) -> dict[str, bytes]: ...


class TensorFile:
    """A safetensors file, or an old torch file opened as weights only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped: dict[str, torch.Tensor] | None = None
        try:
            if path.suffix == ".safetensors":
                self._file = safe_open(path, "pt", backend="pread")  # Mapped pages would stay in the resident set.
                self.names = list(self._file.keys())
            else:
                with path.open("rb") as file:
                    is_zip = file.read(2) == b"PK"
                self._mapped = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
                self.names = [name for name, tensor in self._mapped.items() if isinstance(tensor, torch.Tensor)]
                console.notice(f"{path.name} is a pickle. Only its tensors are read, and no code in it runs.")
        except Exception as error:  # A damaged pickle can raise anything.
            holds_objects = re.search("[Ww]eights only", str(error))
            cause = "it holds more than tensors" if holds_objects else brief(error)
            raise UsageError(f"cannot read {path}: {cause}. Restore the file, or download it again.") from None

    def read(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name) if self._mapped is None else self._mapped[name].clone()

    def peek(self, name: str) -> Tensor:
        """A tensor, for its shape and its size. None of it is read."""
        return safe_open(self.path, "pt").get_tensor(name) if self._mapped is None else self._mapped[name]

    def mapped(self) -> dict[str, Tensor]:
        """Every tensor, of which only the pages that are looked at get read."""
        if self._mapped is not None:
            return self._mapped
        file = safe_open(self.path, "pt")
        return {name: file.get_tensor(name) for name in self.names}

    def first_values(self) -> dict[str, bytes]:
        """A little of every tensor, at the cost of a page each."""
        tensors = self.mapped()
        return {name: tensors[name].reshape(-1)[:_SAMPLED_VALUES].float().numpy().tobytes() for name in self.names}


class WeightFiles:
    """All the files of a checkpoint's weights, read as one.

    A weight in FP8 or MXFP4 reads as one tensor in floating point, and its scales have no name of their own.
    """

    def __init__(self, files: Sequence[Tensors], float_format: ExpandedFormat | None) -> None:
        self.files = files
        self._file_of = {name: file for file in self.files for name in file.names}
        self._format = float_format
        self._hashes: dict[str, str] = {}
        # What is stored of each tensor: itself, or its codes and their scales.
        if float_format:
            self.components = float_format.group(self._file_of)
        else:
            self.components = {name: [name] for name in self._file_of}

    def read(self, name: str) -> Tensor:
        stored = [self._read_hashing(component) for component in self.components[name]]
        weight = self._format.expand(stored) if self._format else stored[0]
        if weight is None or (weight.element_size() == 1 and weight.is_floating_point()):
            raise UsageError(f"{name} is in 8 bits, with scales in a layout that we cannot read. Use a 16-bit copy.")
        return weight

    def shape(self, name: str) -> torch.Size:
        stored = self.components[name][0]
        return self._file_of[stored].peek(stored).shape

    def size(self, names: set[str]) -> int:
        """The bytes that these tensors take in the files."""
        return sum(self._file_of[name].peek(name).nbytes for name in self._components_of(names))

    def hashes(self, names: set[str]) -> dict[str, str]:
        """Hashes of every byte of these tensors, however they are sharded. Those that were read are hashed already."""
        stored = self._components_of(names)
        for name in stored - self._hashes.keys():
            self._read_hashing(name)
        return {name: self._hashes[name] for name in stored}

    def _components_of(self, names: set[str]) -> set[str]:
        return {component for name in names for component in self.components[name]}

    def _read_hashing(self, name: str) -> Tensor:
        tensor = self._file_of[name].read(name)
        if name not in self._hashes:
            self._hashes[name] = xxh3_128_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return tensor


def weight_paths(base: Repository) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        single = base.file(name)
        if single:
            return [single]
        index = base.file(f"{name}.index.json")
        if index:
            return _shards(base, index)
    others = list(Path(base.name).glob("*.safetensors"))
    if len(others) == 1:  # AutoGPTQ names its file after its settings.
        return others
    raise _missing(base, "model.safetensors")


def _shards(base: Repository, index: Path) -> list[Path]:
    weight_map = files.read_json(index, needs=["weight_map"])["weight_map"]
    paths = {shard: base.file(shard) for shard in sorted(set(weight_map.values()))}
    for shard, path in paths.items():
        if path is None:
            raise _missing(base, f"{shard}, which its index lists")
    return [path for path in paths.values() if path]


def _missing(base: Repository, file: str) -> UsageError:
    cached = base.commits_with_weights()
    if cached:
        return UsageError(
            f"{base.name} has no {file} at this commit. The cache has weights for --revision {cached[0]}."
        )
    return UsageError(f"{base.name} has no {file}. Download it, or give --base_model a model with all its weights.")
