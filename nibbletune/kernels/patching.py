"""Giving modules another forward for a while, and a model another attention."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def forwards_replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """None of the modules may have been given one already."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def set_text_attention(model: Any, implementation: str) -> None:
    """A tower keeps its own."""
    config = model.config
    text_parts = [name for name in config.sub_configs if getattr(config, name) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *text_parts], implementation) if text_parts else implementation)
