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
        self.model = model
        self.weights = model.weights
        self.anatomy = model.anatomy
        self.device = device

    def write(self, folder: Path, dtype: torch.dtype) -> FrozenWeights:
        """Write the weights to a folder that has their config. Returns them as they are read back from there."""
        shards.write(self._stored_tensors(dtype), folder)
        if self._still_tied != self.anatomy.tied.keys():
            base_files.untie(folder)
        base = self.model.source
        written = ModelSource(Repository(str(folder), base.repository.hub), base.view)
        return FrozenWeights(written, Precision())

    @torch.no_grad()
    def tensor(self, name: str) -> Tensor:
        """A merged tensor, before it is cast to the export's type."""
        value = self.weights.read(name, self.device)
        layer = self.model.module_of(name)
        if isinstance(layer, adapters.ParamWrapper):
            lora = self.model.lora_of_stack(name)
            return value if lora is None else self._merged_stack(name, value, lora)
        _, token_ids, trained_rows = adapters.trained_rows(layer)
        if trained_rows is not None and name.endswith(".weight"):
            value[token_ids] = trained_rows.to(value)
        if not isinstance(layer, adapters.LoraLayer):
            return value
        if name.endswith(".bias"):
            return _merged_bias(value, layer)
        if NAME in layer.lora_embedding_A:
            return value.float() + layer.get_delta_weight(NAME)
        if name in self.anatomy.transposed:
            return _add_update(value.float().T, layer).T
        return _add_update(value.float(), layer)

    @cached_property
    def _still_tied(self) -> set[str]:
        """The tensors that equal their twin after the merge, and so are not written."""
        return {name for name, twin in self.anatomy.tied.items() if self._equals_twin(name, twin)}

    def _equals_twin(self, name: str, twin: str) -> bool:
        is_stored_apart = name in self.weights.stored.origins
        may_differ = is_stored_apart or self._is_adapted(name) or self._is_adapted(twin)
        return not may_differ or torch.equal(self.tensor(name), self.tensor(twin))

    def _stored_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Every tensor to write, under the base checkpoint's own names. What the model does not use passes through."""
        stored = self.weights.stored
        names = list(itertools.chain.from_iterable(self.weights.units.values()))
        for name in bars.over(names, "Merging"):
            origin = stored.origins.get(name)
            if origin:  # The checkpoint may store several tensors as one. They are written when the first comes.
                siblings = [other for other, other_origin in stored.origins.items() if other_origin is origin]
                if name == siblings[0]:
                    yield from stored.as_stored({sibling: self._cast(sibling, dtype) for sibling in siblings})
            elif name not in self._still_tied:
                yield name, self._cast(name, dtype)
        for key in stored.passthrough():
            yield key, self._passed_through(key, dtype)

    def _passed_through(self, key: str, dtype: torch.dtype) -> Tensor:
        """A tensor that the model does not use. It is dequantized, since the export declares no quantization."""
        stored = self.weights.stored
        quantization = self.weights.source.quantization
        tensors = stored.read_stored(key)
        if quantization and len(tensors) > 1:
            return quantization.dequantize(tensors, dtype)
        (tensor,) = tensors.values()
        return tensor.to(dtype) if stored.is_expanded(key) else tensor

    def _cast(self, name: str, dtype: torch.dtype) -> Tensor:
        """A merged tensor in the export's type, on the CPU."""
        tensor = self.tensor(name)
        if not tensor.is_floating_point():
            return tensor.cpu()
        tensor = tensor.to("cpu", torch.float32 if self.anatomy.needs_float32(name, dtype) else dtype)
        if name not in self.anatomy.buffers and not _is_finite(tensor):
            raise Failure(f"{name} is not finite in {tensor.dtype}. Export with --dtype bfloat16 or float32.")
        return tensor

    def _merged_stack(self, name: str, weights: Tensor, lora: Any) -> Tensor:
        merged = weights.float()
        matrices = merged.mT if self.anatomy.stacks[name].is_transposed else merged
        downs, ups = adapters.expert_factors(lora)
        matrices.baddbmm_(ups.mT, downs)
        return merged

    def _is_adapted(self, name: str) -> bool:
        is_wrapped = self.model.module_of(name) is not self.model.slots[name].owner
        return is_wrapped or name in self.weights.replacements


def group_offsets(layer: Any) -> Tensor:
    """QA-LoRA's update, which is one number for each group of a row's inputs."""
    up = layer.lora_B[NAME].weight.detach()
    down = layer.lora_A[NAME].weight.detach()
    scale = layer.scaling[NAME] * down.shape[1] / adapters.qalora_group(layer)
    return up @ down * scale


def _add_update(weight: Tensor, layer: Any) -> Tensor:
    """Add a linear layer's LoRA, QA-LoRA or DoRA update to its weight, in place."""
    group_size = adapters.qalora_group(layer)
    if group_size:
        weight += group_offsets(layer).repeat_interleave(group_size, dim=1)
    else:
        weight.addmm_(layer.lora_B[NAME].weight, layer.lora_A[NAME].weight, alpha=layer.scaling[NAME])
    if layer.use_dora[NAME]:
        magnitudes = layer.lora_magnitude_vector[NAME].weight
        weight *= (magnitudes / weight.norm(dim=1))[:, None]
    return weight


def _merged_bias(bias: Tensor, layer: Any) -> Tensor:
    if not layer.lora_bias[NAME]:
        return bias
    return bias + layer.lora_B[NAME].bias * layer.scaling[NAME]


def _is_finite(tensor: Tensor) -> bool:
    """Whether every value is finite. The two extremes tell, with no temporary of the tensor's size."""
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())
