"""The merged model, one tensor at a time, in floating point."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.export import base_files, shards
from nibbletune.formats.precision import Precision
from nibbletune.io import bars
from nibbletune.io.errors import Failure
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapters import NAME


class Merge:
    """The base's tensors with the adapter added. Each is computed when it is asked for."""

    def __init__(self, model: AdaptedModel, device: torch.device) -> None:
        """`model` has the adapter's values, and the weights to merge into still on disk."""
        self.model, self.weights, self.anatomy, self.device = model, model.weights, model.anatomy, device

    def write(self, folder: Path, dtype: torch.dtype) -> FrozenWeights:
        """Write the weights to a folder that has their config. Returns them as they are read back from there."""
        shards.write(self.stored_tensors(dtype), folder)
        if self.unties:
            base_files.untie(folder)
        base = self.model.source
        return FrozenWeights(ModelSource(Repository(str(folder), base.repository.hub), base.view), Precision())

    @torch.no_grad()
    def tensor(self, name: str) -> Tensor:
        value, layer = self.weights.read(name, self.device), self.model.module_of(name)
        if isinstance(layer, adapters.ParamWrapper):
            lora = self.model.lora_of_stack(name)
            return value if lora is None else self._merged_stack(name, value, lora)
        _, ids, rows = adapters.trained_rows(layer)
        if rows is not None and name.endswith(".weight"):
            value[ids] = rows.to(value)
        if not isinstance(layer, adapters.LoraLayer):
            return value
        if name.endswith(".bias"):
            return value + layer.lora_B[NAME].bias * layer.scaling[NAME] if layer.lora_bias[NAME] else value
        if NAME in layer.lora_embedding_A:
            return value.float() + layer.get_delta_weight(NAME)
        transposed = name in self.anatomy.transposed
        weight = value.float().T if transposed else value.float()
        if group := adapters.qalora_group(layer):
            weight += group_offsets(layer).repeat_interleave(group, dim=1)
        else:
            up, down = (factor[NAME].weight for factor in (layer.lora_B, layer.lora_A))
            weight.addmm_(up, down, alpha=layer.scaling[NAME])
        if layer.use_dora[NAME]:
            weight *= (layer.lora_magnitude_vector[NAME].weight / weight.norm(dim=1))[:, None]
        return weight.T if transposed else weight

    @cached_property
    def still_tied(self) -> set[str]:
        """The tensors that equal their twin after the merge, and so are not written."""
        return {
            name
            for name, twin in self.anatomy.tied.items()
            if not (self._is_adapted(name) or self._is_adapted(twin) or name in self.weights.stored.origins)
            or torch.equal(self.tensor(name), self.tensor(twin))
        }

    @property
    def unties(self) -> bool:
        return self.still_tied != self.anatomy.tied.keys()

    def stored_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Under the base checkpoint's own names. What the model has no use for passes through as it is."""
        stored = self.weights.stored
        for name in bars.over(list(itertools.chain(*self.weights.units.values())), "Merging"):
            if origin := stored.origins.get(name):
                together = [other for other, own in stored.origins.items() if own is origin]
                if name == together[0]:
                    yield from stored.as_stored({other: self._cast(other, dtype) for other in together})
            elif name not in self.still_tied:
                yield name, self._cast(name, dtype)
        for key in stored.passthrough():
            yield key, self._passed_through(key, dtype)

    def _passed_through(self, key: str, dtype: torch.dtype) -> Tensor:
        """In floating point, since the export's config declares no quantization."""
        stored = self.weights.stored
        quantization = self.weights.source.quantization
        tensors = stored.read_stored(key)
        if quantization and len(tensors) > 1:
            return quantization.dequantize(tensors, dtype)
        (tensor,) = tensors.values()
        return tensor.to(dtype) if stored.is_expanded(key) else tensor

    def _cast(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = self.tensor(name)
        if not tensor.is_floating_point():
            return tensor.cpu()
        tensor = tensor.to("cpu", torch.float32 if self.anatomy.needs_float32(name, dtype) else dtype)
        if tensor.numel() and name not in self.anatomy.buffers and not torch.stack(tensor.aminmax()).isfinite().all():
            raise Failure(f"{name} is not finite in {tensor.dtype}. Export with --dtype bfloat16 or float32.")
        return tensor

    def _merged_stack(self, name: str, weights: Tensor, lora: Any) -> Tensor:
        stack, merged = self.anatomy.stacks[name], weights.float()
        downs, ups = adapters.expert_factors(lora)
        (merged.mT if stack.is_transposed else merged).baddbmm_(ups.mT, downs)
        return merged

    def _is_adapted(self, name: str) -> bool:
        return name in self.weights.replacements or self.model.module_of(name) is not self.model.slots[name].owner


def group_offsets(layer: Any) -> Tensor:
    """QA-LoRA's update, which is one number for each group of a row's inputs."""
    up, down = layer.lora_B[NAME].weight.detach(), layer.lora_A[NAME].weight.detach()
    return up @ down * (layer.scaling[NAME] * down.shape[1] / adapters.qalora_group(layer))
