"""llama.cpp's block types, as GGUF files hold them.

A block has 32 or 256 neighbouring weights of a row. Its codes lie in one or two planes of bits, and its step `d` and
any offset `m` are float16. In a K type, each group of the block multiplies those two by small integers of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.formats import grids
from nibbletune.formats.codec import Encoded, RowWiseCodec, Shape
from nibbletune.formats.grids import Grid, GridFormat

INPUT_ORDER = "input_order"  # If a matrix has this tensor, it says which stored column each input has.
_HALVES = ("d", "m")
_EVERY_BYTE = 0x0101010101010101
_OWN_BIT_OF_EACH_BYTE = 0x8040201008040201 - 2**64  # As a signed word.
_HIGHEST_MULTIPLIER = 63  # In Q4_K and Q5_K.


class _Plane(NamedTuple):
    """Numbers of a few bits each. `width` of them fill the low bits of as many bytes, and the next lie above those."""

    bits: int
    width: int

    def unpack(self, packed: Tensor) -> Tensor:
        runs = packed.unflatten(-1, (-1, 1, self.width))
        shifts = self._shifts(packed.device)
        mask = 2**self.bits - 1
        if torch.compiler.is_compiling() or not packed.is_contiguous() or self.width == 4:
            return (runs >> shifts).bitwise_and_(mask).flatten(-3)
        # Uncompiled, such short runs are several times as fast in words of eight bytes.
        if self.width == 1:
            return (packed.long() * _EVERY_BYTE & _OWN_BIT_OF_EACH_BYTE).view(torch.uint8).clamp_(max=1)
        return (runs.view(torch.int64) >> shifts).flatten(-3).view(torch.uint8).bitwise_and_(mask)

    def pack(self, numbers: Tensor) -> Tensor:
        """Only their low `bits` are kept."""
        runs = (numbers & (2**self.bits - 1)).unflatten(-1, (-1, 8 // self.bits, self.width))
        return (runs << self._shifts(numbers.device)).sum(-2, dtype=torch.uint8).flatten(-2)

    def _shifts(self, device: torch.device) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=device)[:, None]


class _Layout(NamedTuple):
    fields: dict[str, int]  # Each one's bytes, in the block's order.
    low: _Plane  # The codes' low bits,
    high: _Plane | None = None  # and any others.
    group_size: int = 32


_LAYOUTS = {
    Type.Q4_0: _Layout({"d": 2, "low": 16}, _Plane(4, 16)),
    Type.Q4_1: _Layout({"d": 2, "m": 2, "low": 16}, _Plane(4, 16)),
    Type.Q5_0: _Layout({"d": 2, "high": 4, "low": 16}, _Plane(4, 16), _Plane(1, 1)),
    Type.Q5_1: _Layout({"d": 2, "m": 2, "high": 4, "low": 16}, _Plane(4, 16), _Plane(1, 1)),
    Type.Q8_0: _Layout({"d": 2, "low": 32}, _Plane(8, 32)),
    Type.Q2_K: _Layout({"multipliers": 16, "low": 64, "d": 2, "m": 2}, _Plane(2, 32), group_size=16),
    Type.Q3_K: _Layout({"high": 32, "low": 64, "multipliers": 12, "d": 2}, _Plane(2, 32), _Plane(1, 32), 16),
    Type.Q4_K: _Layout({"d": 2, "m": 2, "multipliers": 12, "low": 128}, _Plane(4, 32)),
    Type.Q5_K: _Layout({"d": 2, "m": 2, "multipliers": 12, "high": 32, "low": 128}, _Plane(4, 32), _Plane(1, 32)),
    Type.Q6_K: _Layout({"low": 128, "high": 64, "multipliers": 16, "d": 2}, _Plane(4, 64), _Plane(2, 32), 16),
}
TYPES = tuple(_LAYOUTS)


@dataclass(frozen=True)
class Blocks(RowWiseCodec, GridFormat):
    """One block type. Each field of the blocks is a tensor of (rows, blocks, its size), with the file's own bits."""

    type: Type

    @property
    def description(self) -> str:
        return self.type.name

    @property
    def bytes_per_weight(self) -> float:
        weights, size = GGML_QUANT_SIZES[self.type]
        return size / weights

    @property
    def group_size(self) -> int:
        return self._layout.group_size

    @property
    def highest_code(self) -> int:
        layout = self._layout
        return 2 ** (layout.low.bits + (layout.high.bits if layout.high else 0)) - 1

    def from_bytes(self, rows: Tensor) -> Encoded:
        """The fields of a matrix whose rows are bytes, as a file has them."""
        return {name: field.contiguous() for name, field in self._fields(rows).items()}

    def float_fields(self, rows: Tensor) -> list[Tensor]:
        """Of such a matrix, with no copy."""
        return [field for field in self._fields(rows).values() if field.is_floating_point()]

    def to_bytes(self, encoded: Encoded) -> Tensor:
        return torch.cat([encoded[name].view(torch.uint8) for name in self._layout.fields], -1).flatten(1)

    def encode(self, weight: Tensor) -> Encoded:
        return self.nearest(weight)

    def decode(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        fields = (encoded.get(name) for name in ("low", "high", "d", "m", "multipliers"))
        weight = fuse(decode_blocks)(*fields, self, dtype)
        return weight.index_select(1, encoded[INPUT_ORDER]) if INPUT_ORDER in encoded else weight

    def codes_of(self, low: Tensor, high: Tensor | None) -> Tensor:
        """A byte for each, as (rows, groups, group_size)."""
        layout = self._layout
        codes = layout.low.unpack(low)
        if layout.high and high is not None:
            codes.add_(layout.high.unpack(high), alpha=2**layout.low.bits)
        return self._unsigned(codes).view(len(codes), -1, layout.group_size)

    def pack(self, codes: Tensor) -> Encoded:
        layout = self._layout
        blocks = self._unsigned(codes).unflatten(1, (-1, GGML_QUANT_SIZES[self.type][0]))
        high = {"high": layout.high.pack(blocks >> layout.low.bits)} if layout.high else {}
        return {"low": layout.low.pack(blocks)} | high

    def grid(self, encoded: Encoded) -> Grid:
        return self.grid_of(encoded["d"], encoded.get("m"), encoded.get("multipliers"))

    def grid_of(self, d: Tensor, m: Tensor | None, multipliers: Tensor | None) -> Grid:
        steps = d.float()
        offsets = None if m is None else m.float()
        if multipliers is not None:
            multipliers = self._multipliers(multipliers).float()
            if offsets is not None:
                multipliers, of_offsets = multipliers.chunk(2, -1)
                offsets = -offsets * of_offsets
            steps = steps * multipliers
        if offsets is None:
            offsets = steps * -self._zero
        return Grid(steps.flatten(1), offsets.flatten(1))

    def fit(self, weight: Tensor, importance: Tensor | None) -> Encoded:
        assert self.type not in (Type.Q2_K, Type.Q3_K), "these come only from files"
        fields = self._layout.fields
        if "m" not in fields:
            steps = grids.centred_steps(weight, importance, self.group_size, self._zero, is_signed=True)
            return _in_signed_bytes(steps) if "multipliers" in fields else {"d": steps[..., None].half()}
        grid = grids.shifted_grid(weight, importance, self.group_size, self.highest_code)
        if "multipliers" in fields:
            return _in_six_bits(grid, self.highest_code)
        return {"d": grid.steps[..., None].half(), "m": grid.offsets[..., None].half()}

    @property
    def _layout(self) -> _Layout:
        return _LAYOUTS[self.type]

    def _fields(self, rows: Tensor) -> Encoded:
        sizes = self._layout.fields
        parts = rows.unflatten(1, (-1, sum(sizes.values()))).split(list(sizes.values()), -1)
        return {
            name: part.view(torch.float16) if name in _HALVES else part for name, part in zip(sizes, parts, strict=True)
        }

    @property
    def _zero(self) -> int:
        """The code that stands for 0, in a type with no `m`."""
        return (self.highest_code + 1) // 2

    def _unsigned(self, codes: Tensor) -> Tensor:
        """Q8_0 alone stores its codes with a sign. This also turns them back."""
        return codes ^ 0x80 if self.type == Type.Q8_0 else codes

    def _multipliers(self, packed: Tensor) -> Tensor:
        """For each block, those of its groups' steps, and then any of their offsets."""
        match self.type:
            case Type.Q2_K:
                return _Plane(4, 16).unpack(packed)
            case Type.Q3_K:
                unsigned = _Plane(4, 8).unpack(packed[..., :8]) | _Plane(2, 4).unpack(packed[..., 8:]) << 4
                return unsigned.view(torch.int8) - 32
            case Type.Q6_K:
                return packed.view(torch.int8)
        # Eight bytes hold the first four groups' in their low six bits. The others' have their low four bits in the
        # last four bytes, and their high two in the room left above the first.
        first = packed[..., :8]
        others = _Plane(4, 4).unpack(packed[..., 8:]) | first >> 6 << 4
        return torch.cat([(first & 63).unflatten(-1, (2, 4)), others.unflatten(-1, (2, 4))], -1).flatten(-2)


def decode_blocks(
    low: Tensor,
    high: Tensor | None,
    d: Tensor,
    m: Tensor | None,
    multipliers: Tensor | None,
    codec: Blocks,
    dtype: torch.dtype,
) -> Tensor:
    steps, offsets = codec.grid_of(d, m, multipliers)
    return codec.codes_of(low, high).float().mul_(steps[..., None]).add_(offsets[..., None]).flatten(1).to(dtype)


def _in_signed_bytes(steps: Tensor) -> Encoded:
    """Q6_K's fields for its groups' steps."""
    by_block = steps.unflatten(1, (-1, 16))
    d = (by_block.gather(-1, by_block.abs().argmax(-1, keepdim=True)) / -128).half()
    multipliers = (by_block * grids.inverse(d.float())).round_().clamp_(-128, 127)
    return {"d": d, "multipliers": multipliers.to(torch.int8).view(torch.uint8)}


def _in_six_bits(grid: Grid, highest_code: int) -> Encoded:
    """Q4_K's and Q5_K's fields for their groups' steps and offsets."""
    steps, offsets = (values.unflatten(1, (-1, 8)) for values in grid)
    d, of_steps = _as_multiples(steps)
    middles = offsets + steps * (highest_code / 2)  # They stay where they are, though the steps have been rounded.
    m, of_offsets = _as_multiples((d * of_steps.float() * (highest_code / 2) - middles).clamp_(min=0))
    first, others = (half.flatten(-2) for half in torch.stack([of_steps, of_offsets], -2).chunk(2, -1))
    return {"d": d, "m": m, "multipliers": torch.cat([first | others >> 4 << 6, _Plane(4, 4).pack(others)], -1)}


def _as_multiples(values: Tensor) -> tuple[Tensor, Tensor]:
    """A float16 for each block, and six bits for each of its values."""
    unit = (values.amax(-1, keepdim=True) / _HIGHEST_MULTIPLIER).half()
    return unit, (values * grids.inverse(unit.float())).round_().clamp_(0, _HIGHEST_MULTIPLIER).to(torch.uint8)
