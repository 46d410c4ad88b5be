"""A checkpoint's files, and the tensors in them under their stored names."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from xxhash import xxh3_128_hexdigest

from nibbletune import console, files
from nibbletune.errors import UsageError, brief
from nibbletune.model import fp8
from nibbletune.model.repository import Repository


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
            cause = "it holds more than tensors" if "eights only" in str(error) else brief(error)
            raise UsageError(f"cannot read {path}: {cause}. Restore the file, or download it again.") from None

    def read(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name) if self._mapped is None else self._mapped[name].clone()

    def mapped(self) -> dict[str, Tensor]:
        """Every tensor, of which only the pages that are looked at get read."""
        if self._mapped is not None:
            return self._mapped
        file = safe_open(self.path, "pt")
        return {name: file.get_tensor(name) for name in self.names}

    def first_values(self) -> dict[str, bytes]:
        """A little of every tensor, at the cost of a page each."""
        tensors = self.mapped()
        return {name: tensors[name].reshape(-1)[:256].float().numpy().tobytes() for name in self.names}


class WeightFiles:
    """A weight in FP8 or MXFP4 reads as one tensor in floating point, and its scales have no name of their own."""

    def __init__(self, base: Repository, float_format: dict[str, Any]) -> None:
        self.files = [TensorFile(path) for path in _weight_files(base)]
        self._file_of = {name: file for file in self.files for name in file.names}
        self._method, self._block = float_format.get("quant_method"), float_format.get("weight_block_size")
        self._hashes: dict[str, str] = {}
        self.parts = {name: [name] for name in self._file_of}  # What is stored of each tensor.
        if self._method == "fp8":
            self._attach_fp8_scales()
        if self._method == "mxfp4":
            self._attach_mxfp4_scales()

    def read(self, name: str) -> Tensor:
        tensor, *scales = map(self._read_hashing, self.parts[name])
        if scales and self._method == "mxfp4":
            return convert_moe_packed_tensors(tensor, scales[0])
        weight = fp8.dequantize(tensor, scales[0], self._block) if scales else tensor
        if weight is None or self._is_unscaled(weight):
            raise UsageError(f"{name} is in 8 bits, with scales in a layout that we cannot read. Use a 16-bit copy.")
        return weight

    def shape(self, name: str) -> torch.Size:
        stored = self.parts[name][0]
        return self._file_of[stored].mapped()[stored].shape

    def size(self, names: set[str]) -> int:
        stored = {part for name in names for part in self.parts[name]}
        return sum(tensor.nbytes for file in self.files for name, tensor in file.mapped().items() if name in stored)

    def hashes(self, names: set[str]) -> dict[str, str]:
        """Of every byte of these, however they are sharded. Tensors are hashed as they are loaded."""
        stored = {part for name in names for part in self.parts[name]}
        for name in stored - self._hashes.keys():
            self._read_hashing(name)
        return {name: self._hashes[name] for name in stored}

    def _is_unscaled(self, weight: Tensor) -> bool:
        """Some FP8 checkpoints hold their experts as pairs of 4-bit codes, in integers."""
        is_fp8 = weight.element_size() == 1 and weight.is_floating_point()
        return is_fp8 or (self._method == "fp8" and weight.dtype == torch.int8)

    def _attach_fp8_scales(self) -> None:
        for name in self._file_of:
            if fp8.ACTIVATION_SCALE.fullmatch(name):
                del self.parts[name]
            for suffix in fp8.SCALE_SUFFIXES:
                if name + suffix in self._file_of:
                    self.parts[name] += self.parts.pop(name + suffix)

    def _attach_mxfp4_scales(self) -> None:
        for name in self._file_of:
            if name.endswith("_blocks"):
                weight = name.removesuffix("_blocks")
                self.parts[weight] = self.parts.pop(name) + self.parts.pop(f"{weight}_scales")

    def _read_hashing(self, name: str) -> Tensor:
        tensor = self._file_of[name].read(name)
        if name not in self._hashes:
            self._hashes[name] = xxh3_128_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return tensor


def _weight_files(base: Repository) -> list[Path]:
    lacking = "model.safetensors"
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := base.file(name):
            return [single]
        if index := base.file(f"{name}.index.json"):
            weight_map = files.read_json(index, needs=["weight_map"])["weight_map"]
            shards = {shard: base.file(shard) for shard in sorted(set(weight_map.values()))}
            if not (missing := [shard for shard, path in shards.items() if path is None]):
                return [path for path in shards.values() if path]
            lacking = f"{missing[0]}, which its index lists"
            break
    else:
        if len(only := list(Path(base.name).glob("*.safetensors"))) == 1:  # AutoGPTQ names it after its settings.
            return only
    if cached := base.commits_with_weights():
        raise UsageError(
            f"{base.name} has no {lacking} at this commit. The cache has weights for --revision {cached[0]}."
        )
    raise UsageError(f"{base.name} has no {lacking}. Download it, or give --base_model a model with all its weights.")
