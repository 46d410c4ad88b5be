"""What a weight format provides: a way from a matrix to a few named tensors, and a way back.

To add one, write `formats/NAME.py` with a subclass of `Codec` and the line `CODEC = ThatClass`, and add NAME to
`QuantType` in `config/options.py`. `--quant_type NAME` then trains, plans, exports and answers with it, and
`tests/formats/test_codecs.py` checks its round trip. `int8.py` shows the shortest form of such a file.

`--quant_type` chooses among the formats of `--bits 4`, the default. `Precision.codec` has the choice of the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from nibbletune.devices.fusion import Fuse, eager
from nibbletune.io.errors import UsageError

# A matrix in some format: its codes, its scales and so on, as tensors of any type under names of the codec's own.
Encoded = dict[str, Tensor]
Shape = tuple[int, int]  # Outputs, inputs.


@dataclass(frozen=True)
class Codec(ABC):
    """One way to store a weight. It holds settings and no tensors, so that equal codecs can share their work."""

    input_multiple: ClassVar[int] = 1  # `encode` needs a number of inputs that divides by this.
    kernel_rows: ClassVar[int] = 0  # For up to so many rows on a GPU, `linear` beats a product with a decoded copy.

    @classmethod
    def for_run(cls, double_quant: bool) -> Self:
        """The codec that a run's flags ask for."""
        return cls()

    @property
    @abstractmethod
    def description(self) -> str:
        """For the run's summary."""

    @property
    @abstractmethod
    def bytes_per_weight(self) -> float:
        """With its share of the scales, for the memory plan. It should be right to within 2%."""

    @abstractmethod
    def encode(self, weight: Tensor) -> Encoded:
        """`weight` is (outputs, inputs). It must always give the same result: the export encodes the base again."""

    @abstractmethod
    def decode(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        """The matrix, in `dtype`. `fuse(function)` makes an element-wise function one kernel on a GPU."""

    def decode_stack(self, stacked: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        """Several matrices of `shape`, as `stack` left them, one below the other. Override it to be faster."""
        matrices = [
            self.decode({name: tensor[index] for name, tensor in stacked.items()}, shape, dtype, fuse)
            for index in range(count_stacked(stacked))
        ]
        return torch.cat(matrices) if len(matrices) > 1 else matrices[0]

    def decode_in_pieces(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, rows: int) -> Iterator[Tensor]:
        """The matrix, so many rows at a time. Unless this is overridden, it comes whole."""
        yield self.decode(encoded, shape, dtype)

    def linear(self, x: Tensor, encoded: Encoded, shape: Shape) -> Tensor | None:
        """x W^T, if the format has a kernel of its own for that. Otherwise the layer decodes W."""
        return None


@dataclass(frozen=True)
class RowWiseCodec(Codec):
    """A codec whose tensors all have an entry for each row, so that stacked matrices decode as one tall matrix."""

    def decode_stack(self, stacked: Encoded, shape: Shape, dtype: torch.dtype, fuse: Fuse = eager) -> Tensor:
        outputs, inputs = shape
        tall = {name: tensor.flatten(0, 1) for name, tensor in stacked.items()}
        return self.decode(tall, (count_stacked(stacked) * outputs, inputs), dtype, fuse)

    def decode_in_pieces(self, encoded: Encoded, shape: Shape, dtype: torch.dtype, rows: int) -> Iterator[Tensor]:
        outputs, inputs = shape
        for start in range(0, outputs, rows):
            piece = {name: tensor[start : start + rows] for name, tensor in encoded.items()}
            yield self.decode(piece, (min(rows, outputs - start), inputs), dtype)


def stack(matrices: list[tuple[Codec, Encoded]]) -> tuple[Codec, Encoded]:
    """A layer's experts, which have one shape and one format, with a new first dimension on each tensor."""
    first_codec, first = matrices[0]
    if any(codec != first_codec or encoded.keys() != first.keys() for codec, encoded in matrices):
        raise UsageError("this base's experts are not all quantized alike. Use the unquantized model.")
    return first_codec, {name: torch.stack([encoded[name] for _, encoded in matrices]) for name in first}


def concatenated(pieces: Sequence[Encoded]) -> Encoded:
    """Runs of rows as one matrix, in a format whose tensors all have an entry for each row."""
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def count_stacked(stacked: Encoded) -> int:
    return len(next(iter(stacked.values())))
