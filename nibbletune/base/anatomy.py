"""What a model is made of, read once from its skeleton, for the loader, the adapter, the plan and the export."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from nibbletune.formats.layers import dense_weight, is_plain_linear, is_transposed

_ACTIVE_EXPERTS = ("top_k", "num_experts_per_tok", "top_k_experts")
_FEED_FORWARD = "(?i)(mlp|moe|moeblock|feedforward|ffn)$"


class Stack(NamedTuple):
    """One projection of all the experts of a layer, which transformers holds as one parameter."""

    experts: int
    outputs: int
    inputs: int
    is_transposed: bool  # The parameter has the inputs before the outputs.


class Anatomy:
    """Modules and tensors go by the names that they have in stock transformers."""

    def __init__(self, skeleton: Any) -> None:
        name_of = {module: name for name, module in skeleton.named_modules()}
        self.modules = list(name_of.values())
        self.embedding, self.head = name_of[skeleton.get_input_embeddings()], name_of[skeleton.get_output_embeddings()]
        self.layers = [name_of[layer] for layer in _decoder_layers(skeleton)]
        linears = {name: module for module, name in name_of.items() if is_plain_linear(module) and name != self.head}
        self.linears = {name: dense_weight(module).shape for name, module in linears.items()}  # Outputs, inputs.
        self.transposed = {f"{name}.weight" for name, module in linears.items() if is_transposed(module)}

        self.towers: list[str] = skeleton.dropped_towers
        self.stacks = {f"{name}.{own}": stack for module, name in name_of.items() for own, stack in _stacks(module)}
        self.routers = {name for name in self.linears if self._is_router(name)}
        self.mixers = [name for module, name in name_of.items() if self._is_in_layer(name) and _is_mixer(module)]
        self.delta_nets = [name for name in self.mixers if _is_delta_net(skeleton.get_submodule(name))]
        # The parts of each layer that treat every token alone.
        self.feed_forwards, self.norms = (self._children(skeleton, kind) for kind in (_FEED_FORWARD, "Norm$"))
        self.active_experts = _largest(skeleton, _ACTIVE_EXPERTS) if self.stacks else 0
        self.head_size = _largest(skeleton, ["head_dim"])
        self.query_heads = _largest(skeleton, ["num_attention_heads", "num_heads", "n_head"]) or 1
        self.key_heads = _largest(skeleton, ["num_key_value_heads"]) or self.query_heads

        self.shapes: dict[str, torch.Size] = {name: tensor.shape for name, tensor in skeleton.state_dict().items()}
        self.buffers = {name for name, _ in skeleton.named_buffers(remove_duplicate=False)}
        self.tied = _tied_names(skeleton)
        self.units: dict[str, list[str]] = {}  # What is loaded at once: a decoder layer, or a module outside them.
        for name in self.shapes:
            layer = next((layer for layer in self.layers if name.startswith(f"{layer}.")), None)
            self.units.setdefault(layer or name.rpartition(".")[0], []).append(name)

        self.vocab_size: int = skeleton.config.get_text_config().vocab_size
        tables = {module.weight for module in name_of if isinstance(module, nn.Embedding)}
        self.token_tables = sum(len(table) == self.vocab_size for table in tables)
        self.hidden_size = self.shapes[f"{self.embedding}.weight"][1]
        self.weight_count = sum(shape.numel() for name, shape in self.shapes.items() if name not in self.tied)
        self._float32 = {dtype: list(skeleton._get_dtype_plan(dtype)) for dtype in (torch.float16, torch.bfloat16)}
        self._unquantized = list(skeleton._keep_in_fp32_modules or ())

    def needs_float32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the model's makers keep this in float32 when the rest is `dtype`."""
        return any(re.search(pattern, name) for pattern in self._float32.get(dtype, ()))

    def quantizable(self, dtype: torch.dtype, with_experts: bool) -> list[str]:
        """Weights. A router is tiny, and rounding it would send tokens elsewhere."""
        weights = [f"{name}.weight" for name in self.linears if not (with_experts and name in self.routers)]
        return [
            name
            for name in (*weights, *(self.stacks if with_experts else ()))
            if not (self.needs_float32(name, dtype) or any(re.search(kept, name) for kept in self._unquantized))
        ]

    def names_of(self, name: str) -> list[str]:
        """A tensor's name, and those of any that it is tied to."""
        first = self.tied.get(name, name)
        return list(dict.fromkeys([name, first, *(other for other in self.tied if self.tied[other] == first)]))

    def _children(self, skeleton: Any, kind: str) -> list[str]:
        return [
            f"{layer}.{name}"
            for layer in self.layers
            for name, child in skeleton.get_submodule(layer).named_children()
            if re.search(kind, type(child).__name__)
        ]

    def _is_in_layer(self, name: str) -> bool:
        return any(name.startswith(f"{layer}.") for layer in self.layers)

    def _is_router(self, linear: str) -> bool:
        has_an_output_an_expert = any(stack.experts == self.linears[linear][0] for stack in self.stacks.values())
        return has_an_output_an_expert and bool(re.search(r"\b(gate|router)\b", linear))


def _stacks(module: Any) -> list[tuple[str, Stack]]:
    """Of a module that runs through transformers' ExpertsInterface."""
    if not hasattr(module, "_apply_gate") or not hasattr(module, "has_gate"):
        return []
    found = []
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        experts, *sides = getattr(module, name).shape
        outputs, inputs = reversed(sides) if module.is_transposed else sides
        found.append((name, Stack(experts, outputs, inputs, module.is_transposed)))
    return found


def _is_mixer(module: nn.Module) -> bool:
    """It mixes tokens by other means than attention under a mask: DeltaNet, Mamba, convolutions, indexed attention."""
    is_recurrent = any(isinstance(child, nn.Conv1d) for child in module.children())
    return is_recurrent or isinstance(getattr(module, "indexer", None), nn.Module)


def _is_delta_net(mixer: nn.Module) -> bool:
    """Mamba decays its state too, and has a skip connection, D."""
    return (
        hasattr(mixer, "A_log") and not hasattr(mixer, "D") and "cache" in inspect.signature(mixer.forward).parameters
    )


def _largest(skeleton: Any, attributes: Sequence[str]) -> int:
    """Layers may differ in a setting, and families keep it in the config or in a module."""
    owners = (skeleton.config.get_text_config(), *skeleton.modules())
    values = (vars(owner).get(name) for owner in owners for name in attributes)
    return max((value for value in values if isinstance(value, int)), default=0)


def _tied_names(skeleton: Any) -> dict[str, str]:
    """Each further name of a parameter, with its first."""
    first_name = {parameter: name for name, parameter in skeleton.named_parameters()}
    every_name = skeleton.named_parameters(remove_duplicate=False)
    return {name: first_name[parameter] for name, parameter in every_name if name != first_name[parameter]}


def _decoder_layers(skeleton: Any) -> nn.ModuleList:
    """transformers marks them by their class. In a repository's own code, their number and then their size tell."""
    depth = getattr(skeleton.config.get_text_config(), "num_hidden_layers", None)

    def likelihood(layers: nn.ModuleList) -> tuple[bool, bool, int]:
        size = sum(parameter.numel() for parameter in layers.parameters())
        return isinstance(layers[0], GradientCheckpointingLayer), len(layers) == depth, size

    lists = {name: each for name, each in skeleton.named_modules() if isinstance(each, nn.ModuleList) and each}
    for_text = [each for name, each in lists.items() if not re.search("vision|visual|image|audio", name)]
    return max(for_text or lists.values(), key=likelihood)
