"""A model that starts empty and is filled from disk a layer at a time.

Training fills every layer, quantizing and sharding as it goes, so no rank ever holds the full-precision model.
The export fills a layer, uses it and lets it go.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from nibbletune.errors import UsageError, brief
from nibbletune.model.base import Base
from nibbletune.model.codecs import QALORA_GROUP, Codec, Dense, EightBit, FourBit, Grouped, Parts
from nibbletune.model.precision import TRAINED, Precision
from nibbletune.model.quantized import QuantizedLinear, is_plain_linear
from nibbletune.model.tables import NarrowEmbedding, NarrowHead
from nibbletune.model.weights import Weights


class LazyModel:
    def __init__(self, base: Base, precision: Precision, vocab_size: int = 0) -> None:
        self.base, self.precision = base, precision
        self.vocab_size = max(vocab_size, base.text_config.vocab_size)
        self.model = self._skeleton()
        self.peft: Any = None
        self.replacements: dict[str, Tensor] = {}  # Base tensors that an adapter brings its own values for.
        self.reader: Callable[[str], Tensor] | None = None  # Stands in for the checkpoint.

        modules = dict(self.model.named_modules())
        name_of = {module: name for name, module in modules.items()}
        self.embedding_name = name_of[self.model.get_input_embeddings()]
        self.head_name = name_of[self.model.get_output_embeddings()]
        self.layer_names = [name_of[layer] for layer in _decoder_layers(self.model)]
        self.shapes = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
        first_name: dict[Tensor, str] = {}
        self.twin_of = {
            name: first_name[tensor]
            for name, tensor in self.model.named_parameters(remove_duplicate=False)
            if first_name.setdefault(tensor, name) != name
        }
        self._narrow: set[str] = set()
        self._float32 = list(self.model._get_dtype_plan(precision.dtype))
        if base.quantization or precision.bits < 16:
            self._quantize_layers(modules)

        # A unit is a decoder layer, or a module outside them. Tensors keep their modules when PEFT renames them.
        self.owners = {name: self.model.get_submodule(name.rpartition(".")[0]) for name in self.shapes}
        self.units: dict[str, list[str]] = {}
        for name in self.shapes:
            layer = next((layer for layer in self.layer_names if name.startswith(f"{layer}.")), None)
            self.units.setdefault(layer or name.rpartition(".")[0], []).append(name)

    @cached_property
    def weights(self) -> Weights:
        """The first use downloads the checkpoint."""
        weights = Weights(self.base, self._skeleton())
        found = weights.origins.keys() | {
            n for pair in self.twin_of.items() if weights.origins.keys() & pair for n in pair
        }
        needed = [name for name in self.shapes if name.rpartition(".")[2] not in self.owners[name]._buffers]
        if missing := [name for name in needed if name not in found]:
            raise UsageError(
                f"{self.base.name} lacks {len(missing)} tensors of a causal language model, such as {missing[0]}. "
                "Check that its config.json belongs to its weights."
            )
        return weights

    @property
    def layers(self) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self.layer_names]

    def keep_tables_narrow(self) -> None:
        """Where the embedding and the head are plain and frozen, and computing in float32 would double their size."""
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if self.precision.dtype == torch.float32 and (type(embedding), type(head)) == (nn.Embedding, nn.Linear):
            embedding.__class__, head.__class__ = NarrowEmbedding, NarrowHead
            self._narrow = {f"{self.embedding_name}.weight", f"{self.head_name}.weight"}

    def is_quantized(self, name: str) -> bool:
        return isinstance(self.owners[name], QuantizedLinear) and name.endswith(".weight")

    def encoded(self, name: str, device: torch.device) -> tuple[Codec, Parts]:
        """A quantized layer's weight, as training holds it."""
        stored = {part: tensor.to(device) for part, tensor in self.weights.read(name).items()}
        if "qweight" in stored:
            return Grouped.from_gptq(stored, self.base.quantization)
        if "SCB" in stored:
            return EightBit(), {"codes": stored["weight"], "absmax": stored["SCB"]}
        if len(stored) > 1:
            return FourBit.from_checkpoint(stored)
        weight = self._fitted(name, stored.pop("weight")).to(self.precision.dtype)
        weight = weight.T.contiguous() if self.owners[name].was_transposed else weight
        if self.base.quantization:
            return Dense(), {"weight": weight}
        if self.precision.qalora:
            return Grouped.encode(weight)
        if self.precision.bits == 8:
            return EightBit.encode(weight)
        return FourBit.encode(weight, self.precision.quant_type, self.precision.double_quant)

    def frozen(self, name: str, device: torch.device) -> Tensor:
        """The values that the model computes with, in the checkpoint's layout."""
        if self.reader:
            tensor = self.reader(name)
        elif name in self.replacements:
            return self._fitted(name, self.replacements[name]).to(device, copy=True)
        elif self.is_quantized(name):
            layer, (codec, parts) = self.owners[name], self.encoded(name, device)
            tensor = codec.decode(parts, (layer.out_features, layer.in_features), self.precision.dtype)
            return tensor.T if layer.was_transposed else tensor
        else:
            twins = (other for pair in self.twin_of.items() if name in pair for other in pair)
            stored = next(other for other in (name, *twins) if other in self.weights.origins)
            tensor = self._fitted(name, self.weights.read(stored)["weight"])
            if tensor.dtype != self.base.dtype:  # The config's word for the type is wrong, and narrowing would round.
                self._narrow.discard(name)
        return tensor.to(device, self.dtype_of(name) if tensor.is_floating_point() else None)

    def dtype_of(self, name: str) -> torch.dtype:
        if name in self._narrow:
            return self.base.dtype
        return torch.float32 if any(re.search(pattern, name) for pattern in self._float32) else self.precision.dtype

    def stored_names(self, unit: str) -> list[str]:
        """A unit's tensors, without the buffers that the model computes for itself."""
        buffers = [name for name in self.units[unit] if name.rpartition(".")[2] in self.owners[name]._buffers]
        return [name for name in self.units[unit] if name not in buffers or name in self.weights.origins]

    def fill(self, unit: str, device: torch.device) -> None:
        for name in self.stored_names(unit):
            owner, attribute = self.owners[name], name.rpartition(".")[2]
            if self.is_quantized(name):
                owner.hold(*self.encoded(name, device))
            elif attribute in owner._buffers:
                setattr(owner, attribute, self.frozen(name, device))
            else:
                setattr(owner, attribute, self._parameter(name, device))

    def move_buffers(self, module: nn.Module, device: torch.device) -> None:
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                if not buffer.is_meta:
                    owner._buffers[name] = buffer.to(device)

    def run_on(self, unit: str, device: torch.device) -> None:
        """Send a unit's inputs to its device, for a model that is spread over several."""
        self.model.get_submodule(unit).register_forward_pre_hook(
            lambda _, args, kwargs: send_to_device((args, kwargs), device), with_kwargs=True
        )

    @contextmanager
    def streaming(self, device: torch.device) -> Iterator[Any]:
        """The model, holding the frozen weights of a unit only while that unit runs."""

        def release(unit: str) -> None:
            for name in self.units[unit]:
                owner, attribute = self.owners[name], "qweight" if self.is_quantized(name) else name.rpartition(".")[2]
                if attribute in owner._parameters:
                    setattr(owner, attribute, nn.Parameter(getattr(owner, attribute).to("meta"), requires_grad=False))

        self.move_buffers(self.model, device)
        hooks = []
        for unit in self.units:
            module = self.model.get_submodule(unit)
            hooks.append(module.register_forward_pre_hook(lambda *_, unit=unit: self.fill(unit, device)))
            hooks.append(module.register_forward_hook(lambda *_, unit=unit: release(unit)))
        try:
            yield self.model
        finally:
            for hook in hooks:
                hook.remove()

    def _skeleton(self) -> Any:
        config = copy.deepcopy(self.base.config)
        config.get_text_config().vocab_size = self.vocab_size
        try:
            with init_empty_weights(include_buffers=False):
                model = AutoModelForCausalLM.from_config(
                    config, dtype=self.precision.dtype, trust_remote_code=self.base.options.trust_remote_code
                )
        except ValueError as error:
            raise UsageError(f"{self.base.name} is no causal language model: {brief(error)} Choose another.") from None
        model.tie_weights()
        return model.requires_grad_(False).eval()

    def _quantize_layers(self, modules: dict[str, nn.Module]) -> None:
        kept = [*self._float32, *(self.model._keep_in_fp32_modules or ())]
        for name, module in modules.items():
            if is_plain_linear(module) and name != self.head_name and not any(re.search(k, name) for k in kept):
                layer = QuantizedLinear(module, self.precision.dtype)
                if self.precision.qalora and layer.in_features % QALORA_GROUP:
                    raise UsageError(
                        f"--qalora needs layer widths that divide by {QALORA_GROUP}, and {name} has "
                        f"{layer.in_features} inputs. Train this model without --qalora."
                    )
                self.model.set_submodule(name, layer)

    def _fitted(self, name: str, tensor: Tensor) -> Tensor:
        """Check the shape. The rows of added tokens start at the mean of the others."""
        shape = self.shapes[name]
        grown = name.rpartition(".")[0] in (self.embedding_name, self.head_name)
        if grown and len(tensor) == self.base.text_config.vocab_size < shape[0]:
            mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
            tensor = torch.cat([tensor, mean.expand(shape[0] - len(tensor), *shape[1:])])
        if tensor.shape != shape:
            raise UsageError(
                f"{name} has the shape {tuple(tensor.shape)}, and the config of {self.base.name} says {tuple(shape)}. "
                "Check that the config, the weights and any adapter belong together."
            )
        return tensor

    def _parameter(self, name: str, device: torch.device) -> nn.Parameter:
        owner, attribute = self.owners[name], name.rpartition(".")[2]
        if twin_name := self.twin_of.get(name):
            twin = getattr(self.owners[twin_name], twin_name.rpartition(".")[2])
            alike = name not in self.weights.origins and not self.replacements.keys() & {name, twin_name}
            if twin.device == device and (alike or torch.equal(twin, self.frozen(name, device).to(twin.dtype))):
                return twin
        trained = getattr(owner, attribute).requires_grad
        # A norm's kernel wants its weight in the type of its trained bias.
        beside_trained = isinstance(owner, nn.LayerNorm) and owner.bias is not None and owner.bias.requires_grad
        tensor = self.frozen(name, device)
        dtype = TRAINED if trained or beside_trained else self.dtype_of(name)
        return nn.Parameter(tensor.to(dtype, copy=trained) if tensor.is_floating_point() else tensor, trained)


def _decoder_layers(model: Any) -> nn.ModuleList:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))
