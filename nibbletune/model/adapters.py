"""Putting a PEFT adapter on an empty model, and giving it its values."""

import copy
import math
import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.lora.variants import QALoraLinearVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from nibbletune.devices.copies import on_device_of
from nibbletune.formats.layers import dense_weight
from nibbletune.formats.precision import TRAINED
from nibbletune.io.errors import UsageError, brief

NAME = "default"  # PEFT's name for a model's only adapter.
KEY_PREFIX = "base_model.model."


def attach(module: nn.Module, config: Any, base_name: str) -> Any:
    """Changes `module` in place, and returns PEFT's wrapper of it."""
    own, dropout = copy.deepcopy(config), config.lora_dropout
    own.lora_dropout = 0.0  # PEFT refuses it wherever experts are adapted. The linear layers get it below.
    try:
        with no_init_weights():  # `initialize` gives the values.
            peft = get_peft_model(module, own)
        if config.use_qalora:  # PEFT has the method, but applies it only to gptqmodel's layers.
            for layer in lora_layers(module):
                QALoraLinearVariant.init(layer, NAME, config)
                layer.lora_variant[NAME] = QALoraLinearVariant()
    except ValueError as error:
        raise UsageError(f"the adapter does not fit {base_name}: {brief(error)} Check --base_model.") from None
    for layer in lora_layers(module):
        if dropout and not isinstance(layer, ParamWrapper):
            layer.lora_dropout[NAME] = nn.Dropout(dropout)
    for table in module.modules():
        if isinstance(table, TrainableTokensLayer):
            table.forward = partial(_with_trained_rows, table)
    return peft.eval()


def _with_trained_rows(table: Any, x: Tensor) -> Tensor:
    """PEFT's result, without its copy of the whole embedding or head at every call."""
    frozen = table.base_layer
    if table.disable_adapters:
        return frozen(x)
    rows, ids = table.trainable_tokens_delta[NAME].to(frozen.weight.dtype), on_device_of(x, table.token_indices[NAME])
    if isinstance(frozen, nn.Linear):
        logits = frozen(x)
        own = F.linear(x, rows, None if frozen.bias is None else frozen.bias[ids])
        return logits.index_copy(-1, ids, own.to(logits.dtype))
    is_trained, place = (x[..., None] == ids).max(-1)
    own = F.embedding(place, rows)
    if (scale := getattr(frozen, "embed_scale", None)) is not None:  # Gemma's.
        own = own * torch.as_tensor(scale, dtype=own.dtype)
    return torch.where(is_trained[..., None], own, frozen(x))


def lora_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, LoraLayer)]


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """What is trained, under the keys of PEFT's adapter file."""
    return {
        KEY_PREFIX + re.sub(rf"(?<=magnitude_vector)\.{NAME}\.weight|\.{NAME}\b", "", name): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def allocate(module: nn.Module, device: torch.device) -> None:
    """Swapping in place keeps a parameter shared between a tied embedding and head."""
    for name, parameter in module.named_parameters():
        if parameter.is_meta and f".{NAME}" in name:
            zeros = torch.zeros(parameter.shape, dtype=TRAINED, device=device)
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros))


@torch.no_grad()
def initialize(module: nn.Module, generator: torch.Generator) -> None:
    """PEFT's starting values, drawn on the CPU so that every rank and device gets the same."""
    for layer in lora_layers(module):
        if NAME not in layer.lora_A:  # An embedding's adapter, which only ever comes from a file.
            continue
        down = layer.lora_A[NAME].weight
        bound = 1 / math.sqrt(down.shape[1])
        if group := qalora_group(layer):  # Undo the convention's factor, so that a rate means what it does for LoRA.
            bound *= math.sqrt(group) / down.shape[1]
        down.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
        if layer.use_dora[NAME]:
            layer.lora_magnitude_vector[NAME].weight.copy_(dense_weight(layer.base_layer).float().norm(dim=1))
    for table in module.modules():
        if isinstance(table, TrainableTokensLayer) and not table.tied_adapter:
            table.trainable_tokens_delta[NAME].copy_(table.base_layer.weight[table.token_indices[NAME]])


def qalora_group(layer: Any) -> int:
    return getattr(layer, "qalora_group_size", {}).get(NAME, 0)


def expert_factors(lora: Any) -> tuple[Tensor, Tensor]:
    """A and the scaled B of each expert, as (experts, rank, width). PEFT lays them side by side, each its own way."""
    count, down, up = lora.num_experts, lora.lora_A[NAME].weight, lora.lora_B[NAME].weight
    ups = up.unflatten(1, (-1, count)).permute(2, 1, 0) * lora.scaling[NAME]
    return down.unflatten(0, (count, -1)), ups.contiguous()


def trained_rows(table: Any) -> tuple[nn.Module, list[int], Tensor | None]:
    """An embedding or a head as its frozen layer, the ids of its trained rows, and those rows."""
    if (adapter := getattr(table, "token_adapter", None)) is None:
        return table, [], None
    if adapter.disable_adapters:
        return adapter.base_layer, [], None
    return adapter.base_layer, adapter.token_indices[NAME], adapter.trainable_tokens_delta[NAME]
