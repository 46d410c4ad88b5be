"""The merged model, one tensor at a time, in floating point."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from nibbletune.model import adapters
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.adapters import NAME
from nibbletune.model.loader import LazyModel


class Merge:
    def __init__(self, adapter: SavedAdapter, lazy: LazyModel, device: torch.device) -> None:
        """`lazy` holds the weights to merge into, and has the adapter's layers attached."""
        self.lazy, self.device = lazy, device
        adapter.load_alone(lazy, device)

    def wrapper(self, name: str) -> Any:
        """The module in the place of a tensor's owner: PEFT's, if it is adapted."""
        return self.lazy.model.get_submodule(name.rpartition(".")[0])

    @torch.no_grad()
    def tensor(self, name: str) -> Tensor:
        value, layer = self.lazy.frozen(name, self.device), self.wrapper(name)
        _, ids, rows = adapters.trained_rows(layer)
        if rows is not None and name.endswith(".weight"):
            value[ids] = rows.to(value)
        if not isinstance(layer, adapters.LoraLayer):
            return value
        if name.endswith(".bias"):
            return value + layer.lora_B[NAME].bias * layer.scaling[NAME] if layer.lora_bias[NAME] else value
        if NAME in layer.lora_embedding_A:
            return value.float() + layer.get_delta_weight(NAME)
        transposed = isinstance(layer.base_layer, Conv1D) or getattr(layer.base_layer, "was_transposed", False)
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
            for name, twin in self.lazy.twin_of.items()
            if not (self._is_adapted(name) or self._is_adapted(twin) or name in self.lazy.weights.origins)
            or torch.equal(self.tensor(name), self.tensor(twin))
        }

    def stored_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Under the base checkpoint's own names where there are such, since other programs know only those."""
        lazy, weights, copied = self.lazy, self.lazy.weights, set[str]()
        for name in (name for unit in lazy.units for name in lazy.stored_names(unit) if name not in self.still_tied):
            origin = weights.origins.get(name)
            if origin and origin.converter:
                if not any(
                    self._is_adapted(n) or lazy.is_quantized(n) for n, o in weights.origins.items() if o is origin
                ):
                    for stored in sorted(origin.stored.keys() - copied):
                        yield stored, _cast(weights.read_stored(stored).to(lazy.dtype_of(name)), dtype)
                    copied |= origin.stored.keys()
                    continue
            elif origin:
                stored, part = next(iter(origin.stored.items()))
                yield (
                    stored if part == "weight" else f"{stored.removesuffix(part)}weight",
                    _cast(self.tensor(name), dtype),
                )
                continue
            yield name, _cast(self.tensor(name), dtype)

    def _is_adapted(self, name: str) -> bool:
        return name in self.lazy.replacements or self.wrapper(name) is not self.lazy.owners[name]


def group_offsets(layer: Any) -> Tensor:
    """QA-LoRA's update, which is one number for each group of a row's inputs."""
    up, down = layer.lora_B[NAME].weight.detach(), layer.lora_A[NAME].weight.detach()
    return up @ down * (layer.scaling[NAME] * down.shape[1] / adapters.qalora_group(layer))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to("cpu", dtype if tensor.is_floating_point() else None).contiguous()
