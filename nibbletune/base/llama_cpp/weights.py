"""A GGUF file's tensors, under the names and in the order that a checkpoint of transformers would have them.

A quantized matrix keeps its blocks, and reads as the tensors that `formats/checkpoints/gguf.py` takes.
"""

import math
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nibbletune.base.anatomy import Anatomy
from nibbletune.base.llama_cpp import layout
from nibbletune.base.llama_cpp.families import Family
from nibbletune.base.llama_cpp.header import StoredTensor, damaged
from nibbletune.base.llama_cpp.layout import Place
from nibbletune.base.llama_cpp.repository import FLOAT_TYPES, ROPE_FACTORS, GGUFRepository
from nibbletune.formats.ggml import INPUT_ORDER, Blocks
from nibbletune.io import console
from nibbletune.io.errors import UsageError

_SAMPLED_BYTES = 512
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # Of each expert of a stack.


class GGUFWeights:
    """It serves as a `TensorFile`. Creating one refuses a file whose tensors are not those of its settings."""

    def __init__(self, repository: GGUFRepository, family: Family, anatomy: Anatomy) -> None:
        self._repository = repository
        self._readers: dict[str, Callable[[], Tensor]] = {}
        self._stored: dict[str, StoredTensor] = {}
        places = {name: each for name, each in layout.places(family, anatomy).items() if name not in anatomy.tied}
        self._refuse_others({place.name for its_places in places.values() for place in its_places}, anatomy)
        for name, its_places in places.items():
            if name in anatomy.stacks:
                self._add_experts(name, its_places, anatomy.shapes[name])
            else:
                self._add(name, its_places[0], anatomy.shapes[name])
        self.names = list(self._readers)

    def read(self, name: str) -> Tensor:
        return self._readers[name]()

    def peek(self, name: str) -> Tensor:
        return self.read(name)

    def first_values(self) -> dict[str, bytes]:
        """A little of every tensor. A stack's experts all have the stack's."""
        samples = {stored: self._first_bytes(stored) for stored in set(self._stored.values())}
        return {name: samples[self._stored[name]] for name in self.names}

    def _first_bytes(self, stored: StoredTensor) -> bytes:
        return self._repository.read(stored._replace(shape=stored.shape[-1:])).tobytes()[:_SAMPLED_BYTES]

    def _refuse_others(self, needed: set[str], anatomy: Anatomy) -> None:
        repository = self._repository
        missing = sorted(needed - repository.tensors.keys())
        if missing:
            raise damaged(repository.name, f"it lacks {console.counted(len(missing), 'tensor')}, such as {missing[0]}")
        for name in sorted(repository.tensors.keys() - needed - {ROPE_FACTORS}):
            layer = re.match(r"blk\.(\d+)\.", name)
            only_drafts = layer and int(layer[1]) >= len(anatomy.layers)  # Further tokens, for a server to guess at.
            if not only_drafts:
                raise UsageError(
                    f"{repository.name} has {name}, which we have no place for. Use the model's own folder."
                )

    def _add_experts(self, stack: str, places: list[Place], shape: torch.Size) -> None:
        module, _, parameter = stack.rpartition(".")
        experts, outputs, inputs = shape
        for place, projection in zip(places, _PROJECTIONS[parameter], strict=True):
            matrix = torch.Size([outputs // len(places), inputs])
            self._require_shape(place.name, (experts, *matrix))
            for expert in range(experts):
                self._add(f"{module}.{expert}.{projection}.weight", Place(place.name), matrix, expert)

    def _add(self, name: str, place: Place, shape: torch.Size, expert: int | None = None) -> None:
        stored = self._repository.tensors[place.name]
        if expert is None:
            self._require_shape(place.name, shape)
        readers: dict[str, Callable[[], Tensor]]
        if stored.type in FLOAT_TYPES:
            readers = {name: partial(self._read_floats, place, shape, expert)}
        else:
            module = name.removesuffix(".weight")
            readers = {
                f"{module}.blocks": partial(self._read_blocks, place, expert),
                f"{module}.block_type": partial(torch.tensor, stored.type.value),
            }
            if isinstance(place.columns, Tensor):
                readers[f"{module}.{INPUT_ORDER}"] = place.columns.argsort().int().clone
        self._readers |= readers
        self._stored |= dict.fromkeys(readers, stored)

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Files leave out some dimensions of one."""
        stored = self._repository.tensors[name].shape
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            raise damaged(self._repository.name, f"{name} has the shape {stored}, and its settings say {tuple(shape)}")

    def _read_floats(self, place: Place, shape: torch.Size, expert: int | None) -> Tensor:
        stored = self._repository.tensors[place.name]
        values = torch.from_numpy(self._repository.read(stored, expert)).view(getattr(torch, FLOAT_TYPES[stored.type]))
        tensor = values.new_empty(shape)
        place.put_back(values.view(place.shape_of(shape)), tensor)
        self._require_values(place, values, may_be_zero=expert is not None or not place.name.endswith(".weight"))
        return tensor

    def _read_blocks(self, place: Place, expert: int | None) -> Tensor:
        stored = self._repository.tensors[place.name]
        rows = torch.from_numpy(self._repository.read(stored, expert))
        steps, *offsets = Blocks(stored.type).float_fields(rows)
        self._require_values(place, steps, may_be_zero=expert is not None)
        for values in offsets:
            self._require_values(place, values, may_be_zero=True)
        return rows[place.rows.argsort()] if isinstance(place.rows, Tensor) else rows

    def _require_values(self, place: Place, values: Tensor, may_be_zero: bool) -> None:
        """A download that has stopped may have its full size, and zeros at its end."""
        extremes = [float(extreme) for extreme in values.aminmax()]
        if not all(map(math.isfinite, extremes)):
            raise damaged(self._repository.name, f"{place.name} has values that are no numbers")
        if not may_be_zero and not any(extremes):
            raise damaged(self._repository.name, f"{place.name} is all zeros")
