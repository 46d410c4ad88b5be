"""From a picture to its features: by the model's own tower if that is adapted, and otherwise once, into the cache."""

import inspect
import random
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from accelerate.utils import set_module_tensor_to_device
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.skeletons import View
from nibbletune.base.source import ModelSource
from nibbletune.devices import allocator
from nibbletune.formats.precision import Precision
from nibbletune.io import bars, console, files
from nibbletune.io.errors import Failure, UsageError
from nibbletune.model.adapted import move_buffers
from nibbletune.pictures.gallery import Picture, Processor


class Features(NamedTuple):
    """What the text model gets of one picture."""

    # (streams, tokens, width). The first takes the embeddings' place, and Qwen3-VL adds the others in its first layers.
    values: Tensor
    come_as_list: bool  # Whether the model wants a tensor for each picture, or one for all.


class Tower(Protocol):
    """A vision tower with its projector."""

    def features(self, pictures: Sequence[Picture]) -> list[Features]: ...


class RunningTower:
    """The tower in a loaded model. It sees one picture at a time, so features do not depend on the batch."""

    def __init__(self, module: Any, processor: Processor, device: torch.device, precision: Precision) -> None:
        self.wrapper = module.base_model
        self.processor = processor
        self.device = device
        self.precision = precision

    def features(self, pictures: Sequence[Picture]) -> list[Features]:
        return list(map(self._features_of, pictures))

    def _features_of(self, picture: Picture) -> Features:
        see = self.wrapper.get_image_features
        prepared = self.processor.prepare(picture.pixels())
        inputs = {
            name: prepared[name].to(self.device) for name in inspect.signature(see).parameters if name in prepared
        }
        with self.precision.autocast(self.device):
            output = see(**inputs, return_dict=True)
        streams = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        values = torch.stack([torch.cat(list(stream)).flatten(0, -2) for stream in streams])
        if values.shape[1] != picture.tokens:
            raise UsageError(
                f"the model's tower gives {values.shape[1]:,} features for {picture.path}, and its processor "
                f"{picture.tokens:,} tokens. Check that the processor's files belong to the model."
            )
        return Features(values.to(self.precision.dtype), not isinstance(output.pooler_output, Tensor))


class CachedTower:
    """A frozen tower. It is loaded only for pictures that the cache lacks, and leaves the device again after them."""

    def __init__(self, source: ModelSource, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        self.source = source
        self.processor = processor
        self.device = device
        self.precision = Precision(dtype)

    def features(self, pictures: Sequence[Picture]) -> list[Features]:
        self.fill(pictures)
        return list(map(self._read, pictures))

    def fill(self, pictures: Sequence[Picture], rank: int = 0) -> None:
        """Put the pictures' features into the cache. Ranks that share it share the work."""
        missing = [picture for picture in pictures if not self._is_cached(picture)]
        if not missing:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        self._require_disk(missing)
        random.Random(rank).shuffle(missing)  # So ranks seldom wait for each other's picture.
        if not allocator.fits(self._see, missing):
            raise Failure("out of memory in the vision tower. Lower --max_pixels, or free some memory.")
        allocator.return_freed_memory()

    @torch.no_grad()
    def _see(self, pictures: list[Picture]) -> None:
        tower = RunningTower(self._load(), self.processor, self.device, self.precision)
        with bars.counting("Looking at the pictures", len(pictures)) as count:
            for picture in pictures:
                with FileLock(self._folder / f"{picture.digest[:2]}.lock"):
                    if not self._is_cached(picture):
                        self._write(picture, *tower.features([picture]))
                count(1)

    def _load(self) -> Any:
        """The model with no weights but its tower's."""
        weights = self._weights
        module = weights.source.skeleton(self.precision.dtype)
        move_buffers(module, self.device)
        for name in self._names:
            value = weights.read(name, self.device)
            set_module_tensor_to_device(module, name, self.device, value, value.dtype)
        return module

    @cached_property
    def _weights(self) -> FrozenWeights:
        return FrozenWeights(ModelSource(self.source.repository, View.WHOLE), self.precision)

    @cached_property
    def _names(self) -> list[str]:
        anatomy = self._weights.anatomy
        return [name for names in self._weights.units.values() for name in names if anatomy.is_in_vision_tower(name)]

    @cached_property
    def _folder(self) -> Path:
        """It is named for all that decides the features, so an export shares it with its base."""
        tower = self._weights.stored.checksum_of(self._names)
        vision_config = {key: value for key, value in self.source.settings.items() if not _is_of_the_rest(key)}
        arithmetic = (self.precision.dtype, self.device.type, transformers.__version__)
        name = files.digest(tower, vision_config, self.processor.settings(), arithmetic)
        return files.cache_folder(self.source.repository.hub.cache_dir) / "features" / name

    def _path(self, picture: Picture) -> Path:
        return self._folder / f"{picture.digest}.safetensors"

    def _is_cached(self, picture: Picture) -> bool:
        try:
            with safe_open(self._path(picture), "pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def _write(self, picture: Picture, features: Features) -> None:
        if not features.values.isfinite().all():
            raise UsageError(
                f"the vision tower's output for {picture.path} is not finite. Try --bf16, or --fp16 False."
            )
        with files.staged(self._path(picture)) as staging:
            save_file({"values": features.values.cpu(), "come_as_list": torch.tensor(features.come_as_list)}, staging)

    def _read(self, picture: Picture) -> Features:
        with safe_open(self._path(picture), "pt") as file:
            return Features(file.get_tensor("values").to(self.device), bool(file.get_tensor("come_as_list")))

    def _require_disk(self, pictures: list[Picture]) -> None:
        needed = cached_bytes(self.source, pictures, self.precision.dtype)
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise UsageError(
                f"the pictures' features need {console.size(needed)} in {self._folder.parent}, and "
                f"{console.size(free)} is free. Name a larger disk with --cache_dir, or lower --max_pixels."
            )


def cached_bytes(source: ModelSource, pictures: Sequence[Picture], dtype: torch.dtype) -> int:
    streams = 1 + len(getattr(source.config.vision_config, "deepstack_visual_indexes", None) or ())
    return sum(picture.tokens for picture in pictures) * streams * source.anatomy.hidden_size * dtype.itemsize


def _is_of_the_rest(setting: str) -> bool:
    """Whether it is one that an export may change, and that the tower never reads."""
    return setting.startswith(("text_config.", "quantization_config")) or setting.endswith(("dtype", "embeddings"))
