"""Layers that keep only their input, and run again in the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nibbletune.devices.copies import Copier
from nibbletune.memory.offload import saving_in_host


def recompute_first(layers: Sequence[nn.Module], count: int, to_host: Copier | None) -> None:
    """Recompute the first `count` layers, and no others. With `to_host`, their inputs wait in host memory.

    The first are chosen, since their turn comes when the later ones have freed their memory.
    """
    for index, layer in enumerate(layers):
        vars(layer).pop("forward", None)  # Undoes an earlier plan.
        if index < count:
            layer.forward = partial(_recomputed, layer.forward, to_host)


def _recomputed(forward: Callable[..., Any], to_host: Copier | None, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    saving_input = saving_in_host(to_host, args[0]) if to_host and args else nullcontext()
    with saving_input:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
