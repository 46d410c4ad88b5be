"""The adapter alone as a GGUF file, which llama.cpp adds to any GGUF file of its base."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nibbletune.export.llama_cpp import layout, tensors
from nibbletune.export.llama_cpp.families import Family
from nibbletune.export.verify import Reader
from nibbletune.io.errors import UsageError
from nibbletune.model import adapters
from nibbletune.model.adapted import AdaptedModel
from nibbletune.model.adapters import NAME


class AdapterFile:
    """Creating one refuses what cannot be written."""

    def __init__(self, family: Family, model: AdaptedModel) -> None:
        self.family, self.model, self.places = family, model, layout.places(family, model.anatomy)
        config = model.lora_config
        adapted = {name for name in model.anatomy.shapes if isinstance(model.module_of(name), adapters.LoraLayer)}
        beyond_two_matrices = {
            "DoRA's lengths": config.use_dora,
            "the rows of tokens that were trained": config.trainable_token_indices,
            "biases, or tensors that were trained whole": model.weights.replacements or config.lora_bias,
            "layers outside the decoder's": not all(name.startswith(tuple(model.anatomy.layers)) for name in adapted),
        }
        if part := next((what for what, is_there in beyond_two_matrices.items() if is_there), None):
            raise UsageError(f"--gguf_adapter has no place for {part}. Export the merged model with --gguf.")

    def write(self, path: Path) -> None:
        writer, factors = gguf.GGUFWriter(path, self.family.name), dict(self._stored_factors())
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # No scale. Layers may differ in theirs, so B holds it.
        listing = {name: (factor.shape, Type.F32) for name, factor in factors.items()}
        tensors.write(writer, listing, (factor.detach().cpu().numpy() for factor in factors.values()))

    def reader(self, path: Path, base: Reader) -> Reader:
        """The base's tensors with the file's update, to measure it."""
        stored = tensors.Stored(path)

        def read(name: str) -> Tensor:
            weight = base(name).to("cpu", torch.float32, copy=True)
            for place in self.places.get(name, ()):
                if f"{place.name}.lora_a" in stored.tensors:
                    down, up = stored.read(f"{place.name}.lora_a"), stored.read(f"{place.name}.lora_b")
                    place.put_back(place.take(weight) + up @ down, weight)
            return weight

        return read

    def _stored_factors(self) -> Iterator[tuple[str, Tensor]]:
        for name, places in self.places.items():
            if factors := self._factors(name):
                for place in places:
                    yield f"{place.name}.lora_a", factors[0][..., place.columns]
                    yield f"{place.name}.lora_b", factors[1][..., place.rows, :]

    def _factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """A, and the scaled B."""
        if name in self.model.anatomy.stacks:
            if not (lora := self.model.lora_of_stack(name)):
                return None
            downs, ups = adapters.expert_factors(lora)
            return downs, ups.mT
        layer = self.model.module_of(name)
        if not isinstance(layer, adapters.LoraLayer) or not name.endswith(".weight"):
            return None
        down, up = layer.lora_A[NAME].weight, layer.lora_B[NAME].weight * layer.scaling[NAME]
        if group := adapters.qalora_group(layer):
            down = down.repeat_interleave(group, dim=1) * (down.shape[1] / group)
        return down, up
