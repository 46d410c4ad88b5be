"""transformers' own models, with their parameters on the meta device."""

from enum import Enum, auto
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.initialization import no_init_weights


class View(Enum):
    """What to build of a multimodal checkpoint. For a text model, they are all the same."""

    TEXT_PART = auto()  # Its own class, without the towers.
    WHOLE = auto()  # For an adapter that reaches into a tower.
    CAUSAL_CLASS = auto()  # What AutoModelForCausalLM makes of it, whose tensors may have other names.


def auto_class(config: Any, view: View) -> Any:
    """The class of transformers that loads this view of a checkpoint."""
    causal = transformers.AutoModelForCausalLM
    if view == View.CAUSAL_CLASS or config.get_text_config() is config:
        return causal
    wrappers = transformers.AutoModelForImageTextToText, transformers.AutoModelForMultimodalLM
    for wrapper in wrappers:
        if type(config) in wrapper._model_mapping:
            return wrapper
    return causal


def build(config: Any, view: View, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """A frozen model with no weights. It still has its towers."""
    model_class = auto_class(config, view)
    # Drawing starting values is slow even on the meta device, and every parameter is loaded later.
    with init_empty_weights(include_buffers=False), no_init_weights():
        model = model_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model.requires_grad_(False).eval()


def towers_of(model: Any) -> list[str]:
    """The names of whatever has weights beside the text model, its embedding and its head."""
    if model.config.get_text_config() is model.config:
        return []
    return _towers(model, {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()})


def drop_towers(model: Any) -> list[str]:
    """Empty them, and return their names."""
    towers = towers_of(model)
    for name in towers:
        model.set_submodule(name, nn.Module())
    return towers


def _towers(module: nn.Module, needed: set[nn.Module], prefix: str = "") -> list[str]:
    """The outermost modules that have weights, and none of the `needed` modules in them."""
    if module in needed:
        return []
    towers = []
    for name, child in module.named_children():
        if needed.isdisjoint(child.modules()) and child.state_dict():
            towers.append(prefix + name)
        else:
            towers += _towers(child, needed, f"{prefix}{name}.")
    return towers
