"""A model with its adapter, which starts empty and is filled a unit at a time.

It is quantized and sharded as it fills, so no rank ever holds the full-precision model.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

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
    """transformers' model with PEFT's layers in it. Its tensors are on the meta device until `load`."""

    def __init__(self, weights: FrozenWeights, lora_config: Any = None, narrow_tables: bool = False) -> None:
        """`narrow_tables` leaves a plain embedding and head in their stored type, where float32 would double them."""
        self.weights = weights
        self.source = weights.source
        self.anatomy = weights.anatomy
        self.precision = weights.precision
        self.lora_config = lora_config  # As it is saved. PEFT rewrites its own copy for the modules that it sees.

        self.module = _skeleton_with_quantized_linears(weights)
        # Noted before PEFT wraps and renames the modules.
        self.slots = {name: Slot(self.module_of(name), name.rpartition(".")[2]) for name in self.anatomy.shapes}
        self.peft: Any = adapters.attach(self.module, lora_config, self.source.name) if lora_config else None
        self.layers = [self.module.get_submodule(name) for name in self.anatomy.layers]
        self.can_offload_embedding = self._has_plain_untied_embedding()
        self.narrow = self._narrow_tables() if narrow_tables else set()

        self.experts: list[experts.Experts] = []  # Once loaded. Until then, PEFT and transformers run them.
        # Once loaded, the adapter's own values. They stay that while the policy runs as its reference.
        self.adapter_values: dict[str, Tensor] = {}

    def _has_plain_untied_embedding(self) -> bool:
        table = f"{self.anatomy.embedding}.weight"
        is_plain = type(self.slots[table].owner) is nn.Embedding
        is_adapted = isinstance(self.module.get_input_embeddings(), adapters.LoraLayer)
        is_tied = self.anatomy.names_of(table) != [table]
        return is_plain and not is_adapted and not is_tied

    def _narrow_tables(self) -> set[str]:
        """Let a plain embedding and head keep their stored type. Returns the names of the weights that will."""
        embedding = self.module.get_input_embeddings()
        head = self.module.get_output_embeddings()
        are_plain = type(embedding) is nn.Embedding and type(head) is nn.Linear
        quantization = self.source.quantization
        if (
            self.precision.dtype != torch.float32
            or not are_plain
            or (quantization and quantization.has_quantized_tables)
        ):
            return set()
        embedding.__class__ = NarrowEmbedding
        head.__class__ = NarrowHead
        return {f"{self.anatomy.embedding}.weight", f"{self.anatomy.head}.weight"}

    def text_modules(self) -> list[nn.Module]:
        """All but those of a vision tower, which runs as transformers and PEFT have it."""
        return [module for name, module in self.module.named_modules() if not self.anatomy.is_in_vision_tower(name)]

    def tower_layers(self) -> list[nn.Module]:
        towers = map(self.module.get_submodule, self.anatomy.vision_towers)
        return [layer for tower in towers for layer in tower.modules() if isinstance(layer, GradientCheckpointingLayer)]

    def module_of(self, tensor_name: str) -> Any:
        """The module that a tensor belongs to. If that is adapted, PEFT's layer around it."""
        module = self.module
        for name in tensor_name.split(".")[:-1]:
            if isinstance(module, adapters.ParamWrapper):  # Experts may have a norm of their own.
                module = module.get_base_layer()
            module = module.get_submodule(name)
        return module

    def lora_of_stack(self, name: str) -> Any:
        """The adapter of a stack, or None. PEFT wraps a module of experts once for each parameter that it adapts."""
        for wrapper in adapters.lora_layers(self.module_of(name)):
            if getattr(wrapper, "parameter_name", None) == self.slots[name].attribute:
                return wrapper
        return None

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
                _move_inputs(module, device)
            after_unit(unit)
        self._plug_in_experts()
        self.adapter_values = {key: parameter.detach() for key, parameter in adapters.parameters(self.module).items()}

    def frozen_matrices(self) -> dict[str, Tensor | Quantized]:
        """The base's matrices, with no reference to this model. Its layers must be neither offloaded nor sharded."""
        names = [name for layer in self.anatomy.layers for name in self.matrices(layer)]
        for table in (f"{self.anatomy.embedding}.weight", f"{self.anatomy.head}.weight"):
            is_offloaded = "forward" in vars(self.slots[table].owner)
            if not is_offloaded:
                names.append(table)

        matrices = {}
        for name in names:
            if name not in self.weights.replacements and name not in self.anatomy.tied:
                held = self.held(name)
                matrices[name] = held.bare_copy() if isinstance(held, Quantized) else held
        return matrices

    def held(self, name: str) -> Any:
        """A tensor, or the module that holds it quantized. A stack of experts is a module of its own."""
        slot = self.slots[name]
        is_quantized_linear = name in self.weights.quantized and name not in self.anatomy.stacks
        return slot.owner if is_quantized_linear else slot.get()

    def matrices(self, layer: str) -> list[str]:
        """The frozen tensors of a layer that are worth offloading."""
        anatomy = self.anatomy
        left_out = {*anatomy.buffers, *anatomy.tied, *anatomy.tied.values()}
        return [name for name in anatomy.units[layer] if len(anatomy.shapes[name]) > 1 and name not in left_out]

    def _plug_in_experts(self) -> None:
        names = list(self.anatomy.stacks)  # Each layer's up projection, and then its down projection.
        for up_name, down_name in zip(names[::2], names[1::2], strict=True):
            up = self._projection(up_name)
            down = self._projection(down_name)
            count, outputs, inputs, _ = self.anatomy.stacks[up_name]
            self.experts.append(experts.Experts(up, down, count, outputs * inputs, self.precision.dtype))
        experts.plug_in(self.experts)

    def _projection(self, stack: str) -> experts.Projection:
        slot = self.slots[stack]
        return experts.Projection(slot.owner, slot.attribute, self.lora_of_stack(stack))

    def _placement(self, devices: Sequence[torch.device]) -> dict[str, torch.device]:
        """Each unit's device. The devices take equal runs of layers.

        What follows the layers stays on the last device, but a tied head is with its embedding.
        """
        layers = self.anatomy.layers
        placement = {}
        device = devices[0]
        for unit, names in self.anatomy.units.items():
            if unit in layers:
                device = devices[layers.index(unit) * len(devices) // len(layers)]
            is_tied_head = unit == self.anatomy.head and any(name in self.anatomy.tied for name in names)
            placement[unit] = devices[0] if is_tied_head else device
        return placement

    def _fill(self, name: str, device: torch.device, cached: Any) -> None:
        """Give one tensor its values. `cached` is what an earlier run held for it, or None."""
        is_quantized = name in self.weights.quantized
        if is_quantized and name in self.anatomy.stacks:
            self._fill_quantized_stack(name, device, cached)
        elif is_quantized:
            self._fill_quantized_linear(name, device, cached)
        elif name in self.anatomy.buffers:
            self.slots[name].set(self._read(name, device))
        else:
            self._fill_parameter(name, device, cached)

    def _fill_quantized_stack(self, name: str, device: torch.device, cached: Quantized | None) -> None:
        """A module takes the place of transformers' parameter."""
        slot = self.slots[name]
        delattr(slot.owner, slot.attribute)
        if cached is None:
            stack = self.weights.quantized_stack(name, device)
        else:
            count, outputs, inputs, _ = self.anatomy.stacks[name]
            stack = QuantizedStack(count, outputs, inputs, self.precision.dtype).share(cached)
        slot.owner.add_module(slot.attribute, stack)

    def _fill_quantized_linear(self, name: str, device: torch.device, cached: Quantized | None) -> None:
        linear = self.slots[name].owner
        if cached is None:
            linear.hold(*self.weights.encoded(name, device))
        else:
            linear.share(cached)

    def _fill_parameter(self, name: str, device: torch.device, cached: Tensor | None) -> None:
        slot = self.slots[name]
        twin = self._loaded_twin(name, device)
        if twin is not None:
            slot.set(twin)
            return

        is_replaced = name in self.weights.replacements
        if cached is not None and not is_replaced and cached.dtype == self.dtype_of(name):
            tensor = cached.data
        else:
            tensor = self._read(name, device)

        is_trained = slot.get().requires_grad
        # A norm's kernel wants its weight in the type of its trained bias.
        if is_trained or _is_norm_with_trained_bias(slot.owner):
            tensor = tensor.to(TRAINED, copy=True)
        elif is_replaced and name not in self.narrow:
            tensor = tensor.to(self.weights.dtype_of(name))
        slot.set(nn.Parameter(tensor, requires_grad=is_trained))

    def dtype_of(self, name: str) -> torch.dtype:
        return self.source.dtype if name in self.narrow else self.weights.dtype_of(name)

    def _read(self, name: str, device: torch.device) -> Tensor:
        return self.weights.original(name).to(device) if name in self.narrow else self.weights.read(name, device)

    def _loaded_twin(self, name: str, device: torch.device) -> Tensor | None:
        """The parameter that this one is tied to, unless the checkpoint or an adapter gives them different values."""
        twin_name = self.anatomy.tied.get(name)
        if not twin_name:
            return None
        twin = self.slots[twin_name].get()
        if twin.device != device:
            return None
        replacements = self.weights.replacements
        may_differ = name in self.weights.stored.origins or name in replacements or twin_name in replacements
        if may_differ and not torch.equal(twin, self._read(name, device).to(twin.dtype)):
            return None
        return twin


def _skeleton_with_quantized_linears(weights: FrozenWeights) -> Any:
    dtype = weights.precision.dtype
    module = weights.source.skeleton(dtype, weights.anatomy.vocab_size)
    for name in weights.quantized - weights.anatomy.stacks.keys():
        linear = name.removesuffix(".weight")
        module.set_submodule(linear, QuantizedLinear(module.get_submodule(linear), dtype))
    return module


def _is_norm_with_trained_bias(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) and module.bias is not None and module.bias.requires_grad


def _move_inputs(module: nn.Module, device: torch.device) -> None:
    """Have each call of the module bring its arguments to `device` first."""
    module.register_forward_pre_hook(lambda _, *inputs: send_to_device(inputs, device), with_kwargs=True)


def move_buffers(module: nn.Module, device: torch.device) -> None:
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            if not buffer.is_meta:
                owner._buffers[name] = buffer.to(device)
