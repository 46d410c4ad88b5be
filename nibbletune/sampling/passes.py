"""A forward pass of the sampler. The model runs its own code, and hands attention and recurrence to the pass.

So the model holds no cache of its own, and no family needs code here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from nibbletune.kernels.attention import Scoring
from nibbletune.kernels.mixers import Carry
from nibbletune.kernels.patching import forwards_replaced, set_text_attention

_IMPLEMENTATION = "nibbletune_sampling"
_current: ContextVar["Pass"] = ContextVar("pass")


@dataclass(frozen=True)
class Window:
    """What the model gets when it asks for a mask. Its layers pass it on to attention."""

    rule: Callable[..., Tensor] | None  # The model's own, if the layer has a sliding window or chunks.

    def allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor | bool:
        return self.rule(0, 0, query_positions, key_positions) if self.rule else True  # It also takes a row and a head.

    def __getitem__(self, queries: object) -> "Window":
        """Gemma 4 cuts its mask to some of the queries. A rule holds for any."""
        return self


class Attention(NamedTuple):
    """One layer's call. Its query is (rows, heads, tokens, width)."""

    owner: nn.Module  # The layer whose keys and values it reads: itself, or in Gemma 4 an earlier one.
    query: Tensor
    window: Window
    scale: float
    cap: float | None
    sinks: Tensor | None

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, self.cap, window=None)


class Pass(ABC):
    """One run of the model, with what it does in place of the model's attention and its cache."""

    def __init__(self) -> None:
        self.owner_of_keys = WeakTensorKeyDictionary()

    def run(self, module: nn.Module, input_ids: Tensor, **inputs: Any) -> Tensor:
        """The logits of each row's last token. The inputs are the model's own, with its `position_ids`."""
        token = _current.set(self)
        try:
            # Given no mask, transformers would guess a pack's boundaries from its positions.
            mask = torch.ones_like(input_ids, dtype=torch.bool)
            return module(input_ids=input_ids, attention_mask=mask, use_cache=False, **inputs).logits[:, -1]
        finally:
            _current.reset(token)

    @abstractmethod
    def store(self, layer: nn.Module, keys: Tensor, values: Tensor) -> None:
        """Keep the new tokens' keys and values."""

    @abstractmethod
    def attend(self, call: Attention) -> Tensor:
        """The new tokens' attention over all that they see, as (rows, tokens, heads, width)."""

    @abstractmethod
    def recur(self, mixer: nn.Module, hidden: Tensor) -> Tensor:
        """A recurrent layer's output, from the state that earlier tokens left."""


def run_mixer(mixer: nn.Module, hidden: Tensor, carry: Carry) -> Tensor:
    """A recurrent layer's own forward, which moves `carry` on."""
    return type(mixer).forward(mixer, hidden, cache=carry)


@contextmanager
def plugged_into(module: Any, mixers: list[nn.Module]) -> Iterator[None]:
    """Within this block, the model can run only through `Pass.run`."""
    if any(hasattr(mixer, "indexer") for mixer in mixers):
        raise NotImplementedError("the model's attention chooses its keys with an indexer")
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _window)
    before = module.config._attn_implementation
    set_text_attention(module, _IMPLEMENTATION)
    head = module.get_output_embeddings()
    try:
        with (
            forwards_replaced({mixer: partial(_recur, mixer) for mixer in mixers}),
            head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]),
        ):
            if module.config.get_text_config()._attn_implementation != _IMPLEMENTATION:
                raise NotImplementedError("the model has attention of its own")
            yield
    finally:
        set_text_attention(module, before)


def _window(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> Window:
    if kwargs.get("use_vmap"):
        raise NotImplementedError("the model adds to its attention mask")
    return Window(mask_function if local_size else None)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Window):
        raise NotImplementedError("the model builds its own attention mask")
    sinks = kwargs.get("s_aux")
    if kwargs.get("position_bias") is not None or (sinks is not None and softcap):
        raise NotImplementedError("the model adds a bias to its attention scores")
    running = _current.get()
    owner = running.owner_of_keys.setdefault(key, module)
    if owner is module:
        running.store(module, key.to(value.dtype), value)
    scale = scaling or query.shape[-1] ** -0.5
    return running.attend(Attention(owner, query.to(value.dtype), attention_mask, scale, softcap, sinks)), None


def _recur(mixer: nn.Module, hidden_states: Tensor, **unused: Any) -> Tensor:
    return _current.get().recur(mixer, hidden_states)
