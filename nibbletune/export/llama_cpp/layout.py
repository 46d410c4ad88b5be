"""Where each of a model's tensors stands in a GGUF file. Writing it, reading it back and adapters all follow this."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from nibbletune.base.anatomy import Anatomy
from nibbletune.export.llama_cpp.families import Family, Unsupported

Index = Tensor | slice
_ALL = slice(None)


class Coding(NamedTuple):
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


_AS_IT_IS = Coding(lambda x: x, lambda x: x)
_PLUS_ONE = Coding(lambda x: x + 1, lambda x: x - 1)  # For norms that multiply by one more than their weight.
_DECAY_RATE = Coding(lambda x: -x.exp(), lambda x: (-x).log())


class Place(NamedTuple):
    """Of a tensor, or of some of its rows. Rows and columns are never both reordered."""

    name: str
    rows: Index = _ALL
    columns: Index = _ALL
    coding: Coding = _AS_IT_IS

    def take(self, tensor: Tensor) -> Tensor:
        tensor = _as_stored(tensor)
        return self.coding.encode(tensor[self._index(tensor)])

    def put_back(self, values: Tensor, tensor: Tensor) -> None:
        tensor = _as_stored(tensor)
        tensor[self._index(tensor)] = self.coding.decode(values)

    def _index(self, tensor: Tensor) -> tuple[Index, ...]:
        return (self.rows,) if tensor.ndim == 1 else (*[_ALL] * (tensor.ndim - 2), self.rows, self.columns)


def _as_stored(tensor: Tensor) -> Tensor:
    """A convolution has a filter for each channel, and no dimension for its one input."""
    return tensor.squeeze(1) if tensor.ndim == 3 else tensor


def places(family: Family, anatomy: Anatomy) -> dict[str, list[Place]]:
    """Of the text model's tensors. Experts' gates and up-projections are one here, and two in the file."""
    names, body = (
        gguf.get_tensor_name_map(family.architecture, len(anatomy.layers)),
        anatomy.layers[0].rsplit(".", 2)[0],
    )

    def gguf_name(name: str) -> str:
        usual = name.replace(body, "model", 1).replace("dt_bias", "dt_proj.bias")
        if not (found := names.get_name(usual, try_suffixes=(".weight", ".bias"))):
            raise Unsupported(f"a model with {name}")
        return found

    layout = {f"{anatomy.head}.weight": [Place("output.weight")]}
    for name, shape in anatomy.shapes.items():
        if name in anatomy.stacks and name.endswith("gate_up_proj"):
            halves = {"gate_proj": slice(shape[1] // 2), "up_proj": slice(shape[1] // 2, None)}
            layout[name] = [
                Place(gguf_name(name.replace("gate_up_proj", f"{half}.weight")), rows) for half, rows in halves.items()
            ]
        elif name in anatomy.stacks:
            layout[name] = [Place(gguf_name(f"{name}.weight"))]
        elif name.startswith(f"{body}."):
            layout[name] = [Place(gguf_name(name), *_order(family, name, shape), _coding(family, name))]
    return layout


def _coding(family: Family, name: str) -> Coding:
    if name.endswith("A_log"):
        return _DECAY_RATE
    is_centred = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return _PLUS_ONE if is_centred and (family.is_gemma or family.has_delta_net) else _AS_IT_IS


def _order(family: Family, name: str, shape: torch.Size) -> tuple[Index, Index]:
    """Of the rows, and of the columns."""
    if family.rotates_neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
        # llama.cpp rotates neighbouring dimensions here, where transformers pairs the two halves of a head.
        return torch.arange(shape[0]).view(-1, 2, family.head_size // 2).mT.flatten(), _ALL
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return _ALL, _ALL
    # transformers has each key head's value heads side by side. llama.cpp has every key head's first, then the next.
    config = family.config
    heads = torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1).T.flatten()
    values = torch.arange(len(heads) * config.linear_value_head_dim).view(len(heads), -1)[heads].flatten()
    if name.endswith("out_proj.weight"):
        return _ALL, values
    if shape[0] == len(heads):
        return heads, _ALL
    queries_and_keys = shape[0] - len(values)
    return torch.cat([torch.arange(queries_and_keys), queries_and_keys + values]), _ALL
