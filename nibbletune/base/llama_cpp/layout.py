"""Where each of a model's tensors stands in a GGUF file. Writing it, reading it back and adapters all follow this."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from nibbletune.base.anatomy import Anatomy
from nibbletune.base.llama_cpp.families import Family, Unsupported

Index = Tensor | slice
_ALL = slice(None)


class Coding(NamedTuple):
    """How a tensor's values change on their way into the file, and back."""

    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


_AS_IT_IS = Coding(lambda x: x, lambda x: x)
_PLUS_ONE = Coding(lambda x: x + 1, lambda x: x - 1)  # For norms that multiply by one more than their weight.
_DECAY_RATE = Coding(lambda x: -x.exp(), lambda x: (-x).log())


class Place(NamedTuple):
    """Where the file has a tensor, or some of its rows. Its rows or its columns may be reordered, but never both."""

    name: str
    rows: Index = _ALL
    columns: Index = _ALL
    coding: Coding = _AS_IT_IS

    def take(self, tensor: Tensor) -> Tensor:
        """What the file holds here, from transformers' tensor."""
        tensor = _as_stored(tensor)
        return self.coding.encode(tensor[self._index(tensor)])

    def shape_of(self, shape: torch.Size) -> torch.Size:
        """That of what the file holds here, given that of transformers' tensor."""
        return self.take(torch.empty(shape, device="meta")).shape

    def put_back(self, values: Tensor, tensor: Tensor) -> None:
        """Write what the file holds here into transformers' tensor."""
        tensor = _as_stored(tensor)
        tensor[self._index(tensor)] = self.coding.decode(values)

    def _index(self, tensor: Tensor) -> tuple[Index, ...]:
        if tensor.ndim == 1:
            return (self.rows,)
        leading = [_ALL] * (tensor.ndim - 2)  # A stack's experts.
        return (*leading, self.rows, self.columns)


def _as_stored(tensor: Tensor) -> Tensor:
    """A view in the file's shape, where a convolution has a filter a channel and no dimension for its one input."""
    return tensor.squeeze(1) if tensor.ndim == 3 else tensor


def places(family: Family, anatomy: Anatomy) -> dict[str, list[Place]]:
    """The places of each of the text model's tensors, by its name in transformers."""
    name_map = gguf.get_tensor_name_map(family.architecture, len(anatomy.layers))
    decoder = anatomy.layers[0].rsplit(".", 2)[0]  # Such as "model", of "model.layers.0".

    def gguf_name(name: str) -> str:
        usual_name = name.replace(decoder, "model", 1).replace("dt_bias", "dt_proj.bias")
        mapped = name_map.get_name(usual_name, try_suffixes=(".weight", ".bias"))
        if not mapped:
            raise Unsupported(f"a model with {name}")
        return mapped

    layout = {f"{anatomy.head}.weight": [Place("output.weight")]}
    for name, shape in anatomy.shapes.items():
        if name in anatomy.stacks and name.endswith("gate_up_proj"):
            # Experts' gates and up-projections are one tensor here, and two in the file.
            half = shape[1] // 2
            gate = Place(gguf_name(name.replace("gate_up_proj", "gate_proj.weight")), rows=slice(half))
            up = Place(gguf_name(name.replace("gate_up_proj", "up_proj.weight")), rows=slice(half, None))
            layout[name] = [gate, up]
        elif name in anatomy.stacks:
            layout[name] = [Place(gguf_name(f"{name}.weight"))]
        elif name.startswith(f"{decoder}."):
            layout[name] = [Place(gguf_name(name), *_order(family, name, shape), _coding(family, name))]
    return layout


def _coding(family: Family, name: str) -> Coding:
    if name.endswith("A_log"):
        return _DECAY_RATE
    is_centred = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    if is_centred and (family.is_gemma or family.has_delta_net):
        return _PLUS_ONE
    return _AS_IT_IS


def _order(family: Family, name: str, shape: torch.Size) -> tuple[Index, Index]:
    """The order of a tensor's rows in the file, and that of its columns."""
    if family.rotates_neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
        # llama.cpp rotates neighbouring dimensions here, where transformers pairs the two halves of a head.
        return torch.arange(shape[0]).view(-1, 2, family.head_size // 2).mT.flatten(), _ALL
    if ".linear_attn." in name and not name.endswith("norm.weight"):
        return _delta_net_order(family, name, shape)
    return _ALL, _ALL


def _delta_net_order(family: Family, name: str, shape: torch.Size) -> tuple[Index, Index]:
    # transformers has each key head's value heads side by side. llama.cpp has every key head's first, then the next.
    config = family.config
    heads = torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1).T.flatten()
    values = torch.arange(len(heads) * config.linear_value_head_dim).view(len(heads), -1)[heads].flatten()
    if name.endswith("out_proj.weight"):
        return _ALL, values
    if shape[0] == len(heads):
        return heads, _ALL
    queries_and_keys = shape[0] - len(values)  # Their rows, if any, come first and keep their order.
    return torch.cat([torch.arange(queries_and_keys), queries_and_keys + values]), _ALL
