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
    """Put the adapter's layers into `module`, in place. Returns PEFT's wrapper of it."""
    peft_config = copy.deepcopy(config)
    peft_config.lora_dropout = 0.0  # PEFT refuses it wherever experts are adapted. The linear layers get it below.
    try:
        with no_init_weights():  # `initialize` gives the values.
            peft = get_peft_model(module, peft_config)
        if config.use_qalora:  # PEFT has the method, but applies it only to gptqmodel's layers.
            for layer in lora_layers(module):
                QALoraLinearVariant.init(layer, NAME, config)
                layer.lora_variant[NAME] = QALoraLinearVariant()
    except ValueError as error:
        raise UsageError(f"the adapter does not fit {base_name}: {brief(error)} Check --base_model.") from None
    for layer in lora_layers(module):
        if config.lora_dropout and not isinstance(layer, ParamWrapper):
            layer.lora_dropout[NAME] = nn.Dropout(config.lora_dropout)
    for table in module.modules():
        if isinstance(table, TrainableTokensLayer):
            table.forward = partial(_with_trained_rows, table)
    return peft.eval()


def _with_trained_rows(table: Any, x: Tensor) -> Tensor:
    """PEFT's result, without its copy of the whole embedding or head at every call."""
    frozen = table.base_layer
    if table.disable_adapters:
        return frozen(x)
    rows = table.trainable_tokens_delta[NAME].to(frozen.weight.dtype)
    ids = on_device_of(x, table.token_indices[NAME])
    if isinstance(frozen, nn.Linear):
        return _head_with_rows(frozen, ids, rows, x)
    return _embedding_with_rows(frozen, ids, rows, x)


def _head_with_rows(head: nn.Linear, ids: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:
    logits = head(hidden)
    trained_logits = F.linear(hidden, rows, None if head.bias is None else head.bias[ids])
    return logits.index_copy(-1, ids, trained_logits.to(logits.dtype))


def _embedding_with_rows(embedding: nn.Module, ids: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    is_trained, row_index = (tokens[..., None] == ids).max(-1)
    trained = F.embedding(row_index, rows)
    scale = getattr(embedding, "embed_scale", None)  # Gemma's.
    if scale is not None:
        trained = trained * torch.as_tensor(scale, dtype=trained.dtype)
    return torch.where(is_trained[..., None], trained, embedding(tokens))


def lora_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, LoraLayer)]


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """What is trained, under the keys of PEFT's adapter file."""
    return {_file_key(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _file_key(parameter_name: str) -> str:
    """PEFT's file leaves out the adapter's name, and the `.weight` of DoRA's magnitude."""
    return KEY_PREFIX + re.sub(rf"(?<=magnitude_vector)\.{NAME}\.weight|\.{NAME}\b", "", parameter_name)


def allocate(module: nn.Module, device: torch.device) -> None:
    """Give the adapter's parameters memory, as zeros."""
    for name, parameter in module.named_parameters():
        if parameter.is_meta and f".{NAME}" in name:
            zeros = torch.zeros(parameter.shape, dtype=TRAINED, device=device)
            # Swapping in place keeps a parameter shared between a tied embedding and head.
            torch.utils.swap_tensors(parameter, nn.Parameter(zeros))


@torch.no_grad()
def initialize(module: nn.Module, generator: torch.Generator) -> None:
    """PEFT's starting values, drawn on the CPU so that every rank and device gets the same."""
    for layer in lora_layers(module):
        if NAME not in layer.lora_A:  # An embedding's adapter, which only ever comes from a file.
            continue
        down = layer.lora_A[NAME].weight
        bound = 1 / math.sqrt(down.shape[1])
        group = qalora_group(layer)
        if group:  # Undo the convention's factor, so that a rate means what it does for LoRA.
            bound *= math.sqrt(group) / down.shape[1]
        down.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
        if layer.use_dora[NAME]:
            layer.lora_magnitude_vector[NAME].weight.copy_(dense_weight(layer.base_layer).float().norm(dim=1))
    for table in module.modules():
        if isinstance(table, TrainableTokensLayer) and not table.tied_adapter:
            table.trainable_tokens_delta[NAME].copy_(table.base_layer.weight[table.token_indices[NAME]])


def qalora_group(layer: Any) -> int:
    """How many inputs QA-LoRA pools into one. 0 for a layer without it."""
    return getattr(layer, "qalora_group_size", {}).get(NAME, 0)


def expert_factors(lora: Any) -> tuple[Tensor, Tensor]:
    """A and the scaled B of each expert, as (experts, rank, width). PEFT lays them side by side, each its own way."""
    count = lora.num_experts
    down = lora.lora_A[NAME].weight
    up = lora.lora_B[NAME].weight
    ups = up.unflatten(1, (-1, count)).permute(2, 1, 0) * lora.scaling[NAME]
    return down.unflatten(0, (count, -1)), ups.contiguous()


def trained_rows(table: Any) -> tuple[nn.Module, list[int], Tensor | None]:
    """An embedding or a head as its frozen layer, the ids of its trained rows, and those rows."""
    adapter = getattr(table, "token_adapter", None)
    if adapter is None:
        return table, [], None
    if adapter.disable_adapters:
        return adapter.base_layer, [], None
    return adapter.base_layer, adapter.token_indices[NAME], adapter.trainable_tokens_delta[NAME]
