"""A model with its adapter, which starts empty and is filled a unit at a time.

It is quantized and sharded as it fills, so no rank ever holds the full-precision model.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from nibbletune.base.frozen import FrozenWeights
from nibbletune.formats.layers import Quantized, QuantizedLinear, QuantizedStack
from nibbletune.formats.precision import TRAINED
from nibbletune.io import bars
from nibbletune.model import adapters, experts
from nibbletune.model.tables import NarrowEmbedding, NarrowHead


class Slot(NamedTuple):
    """Where in the model a tensor goes."""

    owner: Any
    attribute: str

    def get(self) -> Tensor:
        return getattr(self.owner, self.attribute)

    def set(self, tensor: Tensor) -> None:
        setattr(self.owner, self.attribute, tensor)


class AdaptedModel:
    def __init__(self, weights: FrozenWeights, lora_config: Any = None, narrow_tables: bool = False) -> None:
        """`narrow_tables` leaves a plain embedding and head in their stored type, where float32 would double them."""
        self.weights, self.source, self.anatomy = weights, weights.source, weights.anatomy
        self.precision, dtype = weights.precision, weights.precision.dtype
        self.module = self.source.skeleton(dtype, self.anatomy.vocab_size)
        for layer in (name.removesuffix(".weight") for name in weights.quantized - self.anatomy.stacks.keys()):
            self.module.set_submodule(layer, QuantizedLinear(self.module.get_submodule(layer), dtype))
        # Noted before PEFT wraps and renames the modules.
        self.slots = {name: Slot(self.module_of(name), name.rpartition(".")[2]) for name in self.anatomy.shapes}
        self.lora_config = lora_config  # As it is saved. PEFT rewrites its own copy for the modules that it sees.
        self.peft: Any = adapters.attach(self.module, lora_config, self.source.name) if lora_config else None
        self.layers = [self.module.get_submodule(name) for name in self.anatomy.layers]
        self.experts: list[experts.Experts] = []  # Once loaded. Until then, PEFT and transformers run them.
        # Once loaded, the adapter's own values. They stay that while the policy runs as its reference.
        self.adapter_values: dict[str, Tensor] = {}

        self.narrow: set[str] = set()
        embedding, head = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        table = f"{self.anatomy.embedding}.weight"
        is_plain = type(self.slots[table].owner) is nn.Embedding and not isinstance(embedding, adapters.LoraLayer)
        self.can_offload_embedding = is_plain and self.anatomy.names_of(table) == [table]
        if narrow_tables and dtype == torch.float32 and (type(embedding), type(head)) == (nn.Embedding, nn.Linear):
            embedding.__class__, head.__class__ = NarrowEmbedding, NarrowHead
            self.narrow = {f"{self.anatomy.embedding}.weight", f"{self.anatomy.head}.weight"}

    def module_of(self, tensor_name: str) -> Any:
        """PEFT's layer, if the tensor's own is adapted."""
        module = self.module
        for name in tensor_name.split(".")[:-1]:
            is_wrapped = isinstance(module, adapters.ParamWrapper)  # Experts may have a norm of their own.
            module = (module.get_base_layer() if is_wrapped else module).get_submodule(name)
        return module

    def lora_of_stack(self, name: str) -> Any:
        """PEFT wraps a module of experts once for each parameter that it adapts."""
        wrappers = adapters.lora_layers(self.module_of(name))
        return next(
            (own for own in wrappers if getattr(own, "parameter_name", None) == self.slots[name].attribute), None
        )

    def load(
        self,
        devices: Sequence[torch.device],
        seed: int = 0,
        after_unit: Callable[[str], None] = lambda unit: None,
        cached: dict[str, Tensor | Quantized] | None = None,
    ) -> None:
        """Read the base, and start the adapter. `after_unit` may shard or offload each unit.

        Tensors in `cached` are taken out of it, and not read again.
        """
        generator = torch.Generator().manual_seed(seed)
        move_buffers(self.module, devices[0])
        for unit, device in bars.over(self._placement(devices).items(), "Loading the weights"):
            for name in self.weights.units[unit]:
                self._fill(name, device, cached.pop(name, None) if cached else None)
            module = self.module.get_submodule(unit)
            adapters.allocate(module, device)
            adapters.initialize(module, generator)
            if len(devices) > 1:
                move_buffers(module, device)
                module.register_forward_pre_hook(
                    lambda _, *inputs, device=device: send_to_device(inputs, device), with_kwargs=True
                )
            after_unit(unit)
        self._plug_in_experts()
        self.adapter_values = {key: parameter.detach() for key, parameter in adapters.parameters(self.module).items()}

    def frozen(self) -> dict[str, Tensor | Quantized]:
        """The base's matrices, with no reference to this model. Its layers must be neither offloaded nor sharded."""
        names = [name for unit in self.anatomy.layers for name in self.matrices(unit)]
        tables = [f"{unit}.weight" for unit in (self.anatomy.embedding, self.anatomy.head)]
        names += [name for name in tables if "forward" not in vars(self.slots[name].owner)]
        held = {name: self.held(name) for name in names if name not in {*self.weights.replacements, *self.anatomy.tied}}
        return {name: each.bare_copy() if isinstance(each, Quantized) else each for name, each in held.items()}

    def held(self, name: str) -> Any:
        """A tensor, or the module that holds it quantized. A stack of experts is a module of its own."""
        slot = self.slots[name]
        return slot.owner if name in self.weights.quantized and name not in self.anatomy.stacks else slot.get()

    def matrices(self, layer: str) -> list[str]:
        """The frozen tensors of a layer that are worth offloading."""
        anatomy, tied = self.anatomy, {*self.anatomy.tied, *self.anatomy.tied.values()}
        return [
            name
            for name in anatomy.units[layer]
            if len(anatomy.shapes[name]) > 1 and name not in anatomy.buffers | tied
        ]

    def _plug_in_experts(self) -> None:
        names = list(self.anatomy.stacks)
        for pair in zip(names[::2], names[1::2], strict=True):
            up, down = (experts.Projection(*self.slots[name], self.lora_of_stack(name)) for name in pair)
            count, outputs, inputs, _ = self.anatomy.stacks[pair[0]]
            self.experts.append(experts.Experts(up, down, count, outputs * inputs, self.precision.dtype))
        experts.plug_in(self.experts)

    def _placement(self, devices: Sequence[torch.device]) -> dict[str, torch.device]:
        """Equal runs of layers. What follows them stays on the last device, but a tied head is with its embedding."""
        anatomy, placement, device = self.anatomy, {}, devices[0]
        for unit, names in anatomy.units.items():
            if unit in anatomy.layers:
                device = devices[anatomy.layers.index(unit) * len(devices) // len(anatomy.layers)]
            placement[unit] = devices[0] if unit == anatomy.head and anatomy.tied.keys() & names else device
        return placement

    def _fill(self, name: str, device: torch.device, loaded: Any) -> None:
        slot = self.slots[name]
        owner = slot.owner
        if name in self.weights.quantized and name in self.anatomy.stacks:
            delattr(owner, slot.attribute)
            stack = QuantizedStack(*self.anatomy.stacks[name][:3], self.precision.dtype)
            owner.add_module(
                slot.attribute, stack.share(loaded) if loaded else self.weights.quantized_stack(name, device)
            )
        elif name in self.weights.quantized and loaded:
            owner.share(loaded)
        elif name in self.weights.quantized:
            owner.hold(*self.weights.encoded(name, device))
        elif name in self.anatomy.buffers:
            slot.set(self._read(name, device))
        elif (twin := self._loaded_twin(name, device)) is not None:
            slot.set(twin)
        else:
            is_reused = (
                loaded is not None and name not in self.weights.replacements and loaded.dtype == self.dtype_of(name)
            )
            tensor, is_trained = loaded.data if is_reused else self._read(name, device), slot.get().requires_grad
            # A norm's kernel wants its weight in the type of its trained bias.
            if is_trained or (isinstance(owner, nn.LayerNorm) and owner.bias is not None and owner.bias.requires_grad):
                tensor = tensor.to(TRAINED, copy=True)
            elif name in self.weights.replacements and name not in self.narrow:
                tensor = tensor.to(self.weights.dtype_of(name))
            slot.set(nn.Parameter(tensor, is_trained))

    def dtype_of(self, name: str) -> torch.dtype:
        return self.source.dtype if name in self.narrow else self.weights.dtype_of(name)

    def _read(self, name: str, device: torch.device) -> Tensor:
        return self.weights.original(name).to(device) if name in self.narrow else self.weights.read(name, device)

    def _loaded_twin(self, name: str, device: torch.device) -> Tensor | None:
        """The parameter that this one is tied to, unless the checkpoint or an adapter gives them different values."""
        twin_name = self.anatomy.tied.get(name)
        if not twin_name or (twin := self.slots[twin_name].get()).device != device:
            return None
        may_differ = name in self.weights.stored.origins or self.weights.replacements.keys() & {name, twin_name}
        if may_differ and not torch.equal(twin, self._read(name, device).to(twin.dtype)):
            return None
        return twin


def move_buffers(module: nn.Module, device: torch.device) -> None:
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            if not buffer.is_meta:
                owner._buffers[name] = buffer.to(device)
