"""Running a model from disk, in float32. It holds a layer's weights only while that layer runs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.source import ModelSource
from nibbletune.engine.policy import Policy
from nibbletune.export.job import ExportJob
from nibbletune.formats.precision import Precision
from nibbletune.kernels.fast_path import Optimization
from nibbletune.model.adapted import AdaptedModel, move_buffers
from nibbletune.pictures.gallery import Gallery
from nibbletune.vision.sight import Sight

Reader = Callable[[str], Tensor]  # Returns a model's tensor by its name.

_FEWEST_STREAMED_WEIGHTS = 1 << 20  # A unit with fewer weights than this is not worth streaming.


@dataclass(frozen=True)
class StreamedModel:
    """An empty model, and where its frozen tensors come from."""

    model: AdaptedModel
    units: dict[str, list[str]]
    read: Reader
    device: torch.device
    stored_as: ModelSource  # It has any frozen tower.

    @classmethod
    def of(cls, weights: FrozenWeights, device: torch.device, read: Reader | None = None) -> "StreamedModel":
        """With no adapter. With `read`, the tensors come from there, and not from the weights' own files."""
        model = AdaptedModel(FrozenWeights(weights.source.dequantized(), Precision()))
        return cls(model, weights.units, read or partial(weights.read, device=device), device, weights.source)

    @classmethod
    def unmerged(cls, job: ExportJob, weight_type: torch.dtype = torch.float32) -> "StreamedModel":
        """The adapter in PEFT's own layers, on the weights that it was trained against, rounded to `weight_type`."""
        weights = job.trained_weights
        model = job.adapter.load_without_base(weights.source.dequantized(), Precision(), job.device)

        def read(name: str) -> Tensor:
            return weights.read(name, job.device).to(weight_type)

        return cls(model, weights.units, read, job.device, weights.source)

    def sight(self, gallery: Gallery | None) -> Sight | None:
        return Sight(self.model, gallery, self.device, self.stored_as) if gallery and gallery.pictures else None

    @contextmanager
    def running(self) -> Iterator[AdaptedModel]:
        model = self.model
        self._prepare()
        with ExitStack() as hooks, torch.no_grad():
            for unit, names in self.units.items():
                if self._is_held(unit):
                    self._load(names)  # The model reads some such units' tensors without running them.
                    continue
                module = model.module.get_submodule(unit)
                hooks.enter_context(module.register_forward_pre_hook(partial(self._load, names)))
                hooks.enter_context(module.register_forward_hook(partial(self._release, names)))
            yield model

    @contextmanager
    def as_policy(self, optimizations: Collection[Optimization], gallery: Gallery | None) -> Iterator[Policy]:
        """For thousands of tokens in one batch, so that each layer is read once. Its widest parts run in tiles."""
        with self.running() as model:
            policy = Policy(model, self.device, sight=self.sight(gallery))
            with policy.fast_path.using({*optimizations, Optimization.TILES}):
                yield policy

    def _prepare(self) -> None:
        module = self.model.module
        move_buffers(module, self.device)
        if self.model.anatomy.stacks:  # transformers' own loop needs no kernel that a card may lack for float32.
            module.set_experts_implementation("eager")
        for part in module.modules():
            if isinstance(part, PreTrainedModel):
                # It reports its first parameter's device and type as its own, even while that parameter is released.
                part.register_parameter("anchor", _frozen(torch.empty(0, device=self.device)))

    def _is_held(self, unit: str) -> bool:
        """Whether it is too small to be worth streaming, or of a tower, which runs again for each picture."""
        anatomy = self.model.anatomy
        weights = sum(anatomy.shapes[name].numel() for name in self.units[unit])
        is_few = weights < _FEWEST_STREAMED_WEIGHTS
        return unit not in anatomy.layers and (is_few or anatomy.is_in_vision_tower(unit))

    def _load(self, names: list[str], *_: object) -> None:
        for name in names:
            tensor = self.read(name)
            tensor = tensor.to(self.device, torch.float32 if tensor.is_floating_point() else None)
            self.model.slots[name].set(tensor if name in self.model.anatomy.buffers else _frozen(tensor))

    def _release(self, names: list[str], *_: object) -> None:
        for name in set(names) - self.model.anatomy.buffers:
            slot = self.model.slots[name]
            slot.set(_frozen(slot.get().to("meta")))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
