"""Putting a PEFT adapter on an empty model, and giving it its values."""

import copy
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.variants import QALoraLinearVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from nibbletune.errors import UsageError, brief
from nibbletune.model.codecs import QALORA_GROUP
from nibbletune.model.devices import on_device_of
from nibbletune.model.precision import TRAINED
from nibbletune.model.quantized import dense_weight
from nibbletune.model.source import ModelSource
from nibbletune.options import AdapterOptions

NAME = "default"  # PEFT's name for a model's only adapter.
KEY_PREFIX = "base_model.model."


def new_config(options: AdapterOptions, source: ModelSource, token_ids: list[int]) -> Any:
    """`token_ids` are the embedding rows to train."""
    anatomy, stored_group = source.anatomy, source.quantization.get("group_size", -1)
    tables = [anatomy.embedding] if f"{anatomy.head}.weight" in anatomy.tied else [anatomy.embedding, anatomy.head]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=int(options.lora_alpha) if options.lora_alpha.is_integer() else options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=_targets(source, options.lora_target_modules),
        bias=options.lora_bias,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        use_qalora=options.qalora,
        qalora_group_size=stored_group if stored_group > 0 else QALORA_GROUP,
        trainable_token_indices=dict.fromkeys(tables, token_ids) if token_ids else None,
    )


def attach(module: nn.Module, config: Any, base_name: str) -> Any:
    """Changes `module` in place, and returns PEFT's wrapper of it."""
    try:
        peft = get_peft_model(module, copy.deepcopy(config))
        if config.use_qalora:  # PEFT has the method, but applies it only to gptqmodel's layers.
            for layer in lora_layers(module):
                QALoraLinearVariant.init(layer, NAME, config)
                layer.lora_variant[NAME] = QALoraLinearVariant()
    except ValueError as error:
        raise UsageError(f"the adapter does not fit {base_name}: {brief(error)} Check --base_model.") from None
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


def trained_rows(table: Any) -> tuple[nn.Module, list[int], Tensor | None]:
    """An embedding or a head as its frozen layer, the ids of its trained rows, and those rows."""
    if (adapter := getattr(table, "token_adapter", None)) is None:
        return table, [], None
    if adapter.disable_adapters:
        return adapter.base_layer, [], None
    return adapter.base_layer, adapter.token_indices[NAME], adapter.trainable_tokens_delta[NAME]


def _targets(source: ModelSource, wanted: Sequence[str]) -> list[str]:
    anatomy = source.anatomy
    decoder = anatomy.layers[0].rpartition(".")[0].rpartition(".")[0]  # Leaves out a vision tower.
    linear = [name for name in anatomy.linears if name.startswith(decoder)]
    kinds = sorted({name.rpartition(".")[2] for name in linear})

    def matching(names: Sequence[str], targets: Sequence[str]) -> list[str]:
        return [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]

    for target in wanted:
        if not matching(linear, [target]):
            raise UsageError(
                f"--lora_target_modules {target} matches no linear layer in the body of {source.name}. "
                f"Choose from: {', '.join(kinds)}."
            )
    short = list(wanted or kinds)
    chosen = matching(linear, short)
    return short if matching(anatomy.modules, short) == chosen else chosen
