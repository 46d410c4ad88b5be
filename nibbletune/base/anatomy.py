"""What a model is made of, read once from its skeleton, for the loader, the adapter, the plan and the export."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from nibbletune.base import skeletons
from nibbletune.formats.layers import dense_weight, is_plain_linear, is_transposed

_ACTIVE_EXPERTS = ("top_k", "num_experts_per_tok", "top_k_experts")
# Patterns for the names of classes.
_FEED_FORWARD = "(?i)(mlp|moe|moeblock|feedforward|ffn)$"
_NORM = "Norm$"


class Stack(NamedTuple):
    """One projection of all the experts of a layer, which transformers holds as one parameter."""

    experts: int
    outputs: int
    inputs: int
    is_transposed: bool  # The parameter has the inputs before the outputs.


class Anatomy:
    """A model's modules, sizes and tensors, under the names that transformers gives them."""

    def __init__(self, skeleton: Any) -> None:
        self._find_modules(skeleton)
        self._find_linears(skeleton)
        self._list_tensors(skeleton)
        self._read_sizes(skeleton)
        self._float32 = {dtype: list(skeleton._get_dtype_plan(dtype)) for dtype in (torch.float16, torch.bfloat16)}
        self._unquantized = list(skeleton._keep_in_fp32_modules or ())

    def _find_modules(self, skeleton: Any) -> None:
        name_of = {module: name for name, module in skeleton.named_modules()}
        self.modules: list[str] = list(name_of.values())
        self.embedding: str = name_of[skeleton.get_input_embeddings()]
        self.head: str = name_of[skeleton.get_output_embeddings()]
        self.layers: list[str] = [name_of[layer] for layer in _decoder_layers(skeleton)]
        self.towers: list[str] = skeleton.dropped_towers
        # With their projectors. There are none unless the skeleton has kept its towers.
        self.vision_towers = [name for name in skeletons.towers_of(skeleton) if "audio" not in name]
        self.mixers = [name for module, name in name_of.items() if self._layer_of(name) and _is_mixer(module)]
        self.delta_nets = [name for name in self.mixers if _is_delta_net(skeleton.get_submodule(name))]
        # The modules of each layer that treat every token alone.
        self.feed_forwards = self._children_of_layers(skeleton, _FEED_FORWARD)
        self.norms = self._children_of_layers(skeleton, _NORM)

    def _find_linears(self, skeleton: Any) -> None:
        """The linear layers other than the head, and the stacks of experts."""
        self.linears: dict[str, torch.Size] = {}  # Outputs, inputs.
        self.transposed: set[str] = set()
        self.stacks: dict[str, Stack] = {}
        for name, module in skeleton.named_modules():
            if is_plain_linear(module) and name != self.head:
                self.linears[name] = dense_weight(module).shape
                if is_transposed(module):
                    self.transposed.add(f"{name}.weight")
            for projection, stack in _stacks(module).items():
                self.stacks[f"{name}.{projection}"] = stack
        self.routers = {name for name in self.linears if self._is_router(name)}

    def _list_tensors(self, skeleton: Any) -> None:
        self.shapes: dict[str, torch.Size] = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
        self.buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}
        self.tied = _tied_names(skeleton)
        self.units: dict[str, list[str]] = {}  # What is loaded at once: a decoder layer, or a module outside them.
        for name in self.shapes:
            unit = self._layer_of(name) or name.rpartition(".")[0]
            self.units.setdefault(unit, []).append(name)

    def _read_sizes(self, skeleton: Any) -> None:
        self.vocab_size: int = skeleton.config.get_text_config().vocab_size
        self.hidden_size = self.shapes[f"{self.embedding}.weight"][1]
        self.head_size = _largest(skeleton, ["head_dim"])
        self.query_heads = _largest(skeleton, ["num_attention_heads", "num_heads", "n_head"]) or 1
        self.key_heads = _largest(skeleton, ["num_key_value_heads"]) or self.query_heads
        self.state_size = _largest(skeleton, ["head_k_dim", "ssm_state_size"])  # Of a recurrent layer's channel.
        self.active_experts = _largest(skeleton, _ACTIVE_EXPERTS) if self.stacks else 0
        self.weight_count = sum(shape.numel() for name, shape in self.shapes.items() if name not in self.tied)
        tables = {module.weight for module in skeleton.modules() if isinstance(module, nn.Embedding)}
        self.token_tables = sum(len(table) == self.vocab_size for table in tables)

    def is_in_vision_tower(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{tower}.") for tower in self.vision_towers)

    def is_recurrent(self, mixer: str) -> bool:
        return f"{mixer}.A_log" in self.shapes

    def channels_of(self, mixer: str) -> int:
        """The width of what a mixer projects back to the hidden size."""
        linears = (shape for name, shape in self.linears.items() if name.startswith(f"{mixer}."))
        return max((inputs for outputs, inputs in linears if outputs == self.hidden_size), default=self.hidden_size)

    def needs_float32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the model's makers keep this in float32 when the rest is `dtype`."""
        return any(re.search(pattern, name) for pattern in self._float32.get(dtype, ()))

    def quantizable(self, dtype: torch.dtype, with_experts: bool) -> list[str]:
        """The names of the weights that may be quantized."""
        if with_experts:  # A router is tiny, and rounding it would send tokens elsewhere.
            weights = [f"{name}.weight" for name in self.linears if name not in self.routers]
            weights += self.stacks
        else:
            weights = [f"{name}.weight" for name in self.linears]
        return [name for name in weights if not self._stays_unquantized(name, dtype)]

    @property
    def projected_per_token(self) -> int:
        """The outputs of all linear layers and active experts."""
        in_linears = sum(outputs for outputs, _ in self.linears.values())
        return in_linears + self.active_experts * sum(stack.outputs for stack in self.stacks.values())

    def names_of(self, name: str) -> list[str]:
        """A tensor's name, and those of any that it is tied to."""
        first = self.tied.get(name, name)
        further = [other for other in self.tied if self.tied[other] == first]
        return list(dict.fromkeys([name, first, *further]))

    def _stays_unquantized(self, name: str, dtype: torch.dtype) -> bool:
        return self.needs_float32(name, dtype) or any(re.search(pattern, name) for pattern in self._unquantized)

    def _children_of_layers(self, skeleton: Any, class_pattern: str) -> list[str]:
        return [
            f"{layer}.{name}"
            for layer in self.layers
            for name, child in skeleton.get_submodule(layer).named_children()
            if re.search(class_pattern, type(child).__name__)
        ]

    def _layer_of(self, name: str) -> str | None:
        """The decoder layer that a module or a tensor is in, if any."""
        for layer in self.layers:
            if name.startswith(f"{layer}."):
                return layer
        return None

    def _is_router(self, linear: str) -> bool:
        outputs, _ = self.linears[linear]
        has_an_output_per_expert = any(stack.experts == outputs for stack in self.stacks.values())
        return has_an_output_per_expert and bool(re.search(r"\b(gate|router)\b", linear))


def _stacks(module: Any) -> dict[str, Stack]:
    """The two projections of a module that runs through transformers' ExpertsInterface. Other modules have none."""
    if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
        return {}
    up = "gate_up_proj" if module.has_gate else "up_proj"
    stacks = {}
    for name in (up, "down_proj"):
        experts, outputs, inputs = getattr(module, name).shape
        if module.is_transposed:
            outputs, inputs = inputs, outputs
        stacks[name] = Stack(experts, outputs, inputs, module.is_transposed)
    return stacks


def _is_mixer(module: nn.Module) -> bool:
    """Whether it mixes tokens other than by masked attention: DeltaNet, Mamba, convolutions, indexed attention."""
    is_recurrent = any(isinstance(child, nn.Conv1d) for child in module.children())
    return is_recurrent or isinstance(getattr(module, "indexer", None), nn.Module)


def _is_delta_net(mixer: nn.Module) -> bool:
    decays_its_state = hasattr(mixer, "A_log")
    is_mamba = hasattr(mixer, "D")  # Mamba decays its state too, and has this skip connection.
    return decays_its_state and not is_mamba and "cache" in inspect.signature(mixer.forward).parameters


def _largest(skeleton: Any, attributes: Sequence[str]) -> int:
    """A setting's largest value, or 0. Layers may differ in it, and families keep it in the config or in a module."""
    owners = (skeleton.config.get_text_config(), *skeleton.modules())
    values = (vars(owner).get(name) for owner in owners for name in attributes)
    return max((value for value in values if isinstance(value, int)), default=0)


def _tied_names(skeleton: Any) -> dict[str, str]:
    """Each further name of a parameter, with its first."""
    first_name = {parameter: name for name, parameter in skeleton.named_parameters()}
    every_name = skeleton.named_parameters(remove_duplicate=False)
    return {name: first_name[parameter] for name, parameter in every_name if name != first_name[parameter]}


def _decoder_layers(skeleton: Any) -> nn.ModuleList:
    """The likeliest list of decoder layers.

    transformers marks them by their class. In a repository's own code, their number and then their size tell.
    """
    depth = getattr(skeleton.config.get_text_config(), "num_hidden_layers", None)

    def likelihood(layers: nn.ModuleList) -> tuple[bool, bool, int]:
        size = sum(parameter.numel() for parameter in layers.parameters())
        return isinstance(layers[0], GradientCheckpointingLayer), len(layers) == depth, size

    lists = {name: module for name, module in skeleton.named_modules() if isinstance(module, nn.ModuleList) and module}
    for_text = [module for name, module in lists.items() if not re.search("vision|visual|image|audio", name)]
    return max(for_text or lists.values(), key=likelihood)
