"""Helpers for your own training scripts. Installed from a wheel, they are in `nibbletune.utils`."""

from typing import Any

import torch

from nibbletune.config import flags
from nibbletune.io.errors import Failure, UsageError

__all__ = [
    "CastOutputToFloat",
    "Failure",
    "UsageError",
    "print_trainable_parameters",
    "smart_tokenizer_and_embedding_resize",
    "str_or_bool",
]


def smart_tokenizer_and_embedding_resize(special_tokens_dict: dict[str, Any], tokenizer: Any, model: Any) -> None:
    """Add special tokens, and start their embedding and head rows at the mean of the old tokens' rows.

    A model that has spare rows keeps its size.
    """
    old_size = len(tokenizer)
    tokenizer.add_special_tokens(special_tokens_dict)
    new_size = len(tokenizer)
    if new_size > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(new_size, mean_resizing=False)
    with torch.no_grad():
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            if table is None:
                continue
            for tensor in table.parameters():
                tensor[old_size:new_size] = tensor[:old_size].mean(0, dtype=torch.float32)


def print_trainable_parameters(args: Any, model: torch.nn.Module) -> None:
    """Print how many parameters are trained. A packed 4-bit weight knows its true shape, so `args` is not needed."""
    trainable = total = 0
    for parameter in model.parameters():
        quant_state = getattr(parameter, "quant_state", None)
        count = parameter.numel() if quant_state is None else torch.Size(quant_state.shape).numel()
        total += count
        if parameter.requires_grad:
            trainable += count
    print(f"trainable params: {trainable} || all params: {total} || trainable%: {100 * trainable / max(total, 1):.4f}")


def str_or_bool(value: str | bool) -> str | bool:
    """An argparse type for flags such as --use_auth_token: a boolean if it spells one, otherwise the text itself."""
    if not isinstance(value, str):
        return value
    return flags.BOOLEANS.get(value.lower(), value)


class CastOutputToFloat(torch.nn.Sequential):
    """Wrap a module, usually the head, so that it returns float32."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).float()
