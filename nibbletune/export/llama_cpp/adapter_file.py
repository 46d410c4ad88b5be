"""The adapter alone as a GGUF file, which llama.cpp adds to any GGUF file of its base."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nibbletune.base.llama_cpp import layout
from nibbletune.base.llama_cpp.families import Family
from nibbletune.export.llama_cpp import tensors
from nibbletune.export.streaming import Reader
from nibbletune.io.errors import UsageError
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapters import NAME


class AdapterFile:
    """Writes an adapter as GGUF, and reads it back. Creating one refuses what cannot be written."""

    def __init__(self, family: Family, model: AdaptedModel) -> None:
        self.family = family
        self.model = model
        self.places = layout.places(family, model.anatomy)
        unsupported = _beyond_two_matrices(model)
        if unsupported:
            raise UsageError(f"--gguf_adapter has no place for {unsupported}. Export the merged model with --gguf.")

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.family.name)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # No scale. Layers may differ in theirs, so B holds it.
        factors = dict(self._stored_factors())
        listing = {name: (factor.shape, Type.F32) for name, factor in factors.items()}
        tensors.write(writer, listing, (factor.detach().cpu().numpy() for factor in factors.values()))

    def reader(self, path: Path, read_base: Reader) -> Reader:
        """The base's tensors with the file's update, to measure it."""
        stored = tensors.StoredTensors(path)

        def read(name: str) -> Tensor:
            weight = read_base(name).to("cpu", torch.float32, copy=True)
            for place in self.places.get(name, ()):
                if f"{place.name}.lora_a" in stored.tensors:
                    down = stored.read(f"{place.name}.lora_a")
                    up = stored.read(f"{place.name}.lora_b")
                    place.put_back(place.take(weight) + up @ down, weight)
            return weight

        return read

    def _stored_factors(self) -> Iterator[tuple[str, Tensor]]:
        """Every factor under its name in the file, with its rows and columns in the file's order."""
        for name, places in self.places.items():
            factors = self._factors(name)
            if factors is None:
                continue
            down, up = factors
            for place in places:
                yield f"{place.name}.lora_a", down[..., place.columns]
                yield f"{place.name}.lora_b", up[..., place.rows, :]

    def _factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """A tensor's A and its scaled B, or None if it is not adapted."""
        if name in self.model.anatomy.stacks:
            lora = self.model.lora_of_stack(name)
            if not lora:
                return None
            downs, ups = adapters.expert_factors(lora)
            return downs, ups.mT
        layer = self.model.module_of(name)
        if not isinstance(layer, adapters.LoraLayer) or not name.endswith(".weight"):
            return None
        down = layer.lora_A[NAME].weight
        up = layer.lora_B[NAME].weight * layer.scaling[NAME]
        group_size = adapters.qalora_group(layer)
        if group_size:  # QA-LoRA's A has a column for each group of inputs, and the file needs one for each input.
            down = down.repeat_interleave(group_size, dim=1) * (down.shape[1] / group_size)
        return down, up


def _beyond_two_matrices(model: AdaptedModel) -> str | None:
    """What the adapter has, if anything, besides A and B on the decoder's layers."""
    config = model.lora_config
    if config.use_dora:
        return "DoRA's lengths"
    if config.trainable_token_indices:
        return "the rows of tokens that were trained"
    if model.weights.replacements or config.lora_bias:
        return "biases, or tensors that were trained whole"
    adapted = [name for name in model.anatomy.shapes if isinstance(model.module_of(name), adapters.LoraLayer)]
    if not all(name.startswith(tuple(model.anatomy.layers)) for name in adapted):
        return "layers outside the decoder's"
    return None
