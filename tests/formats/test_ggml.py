"""llama.cpp's block types, against the `gguf` package's own reading and rounding."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from nibbletune.formats import ggml
from nibbletune.formats.ggml import Blocks

WRITTEN = [kind for kind in ggml.TYPES if kind not in (Type.Q2_K, Type.Q3_K)]


def as_gguf_reads(rows, kind):
    return torch.from_numpy(gguf.dequantize(rows.numpy(), kind))


@pytest.mark.parametrize("kind", ggml.TYPES, ids=lambda kind: kind.name)
def test_any_bytes_read_as_gguf_reads_them(kind):
    codec = Blocks(kind)
    shape = (6, 512)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(256, gguf.quant_shape_to_byte_shape(shape, kind), dtype=torch.uint8, generator=generator)
    for field in codec.float_fields(rows):
        field.normal_(generator=generator)
    encoded = codec.from_bytes(rows)

    torch.testing.assert_close(codec.decode(encoded, shape, torch.float32), as_gguf_reads(rows, kind))
    assert sum(tensor.nbytes for tensor in encoded.values()) == rows.nbytes
    assert torch.equal(codec.to_bytes(encoded), rows)


@pytest.mark.parametrize("kind", WRITTEN, ids=lambda kind: kind.name)
def test_a_weight_is_rounded_as_closely_as_its_bits_allow(kind):
    codec = Blocks(kind)
    weight = 0.02 * torch.randn(16, 512, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    weight[1] = weight[1].abs()
    read = as_gguf_reads(codec.to_bytes(codec.encode(weight)), kind)

    assert not read[0].any()
    # 32 normal values span about four deviations, and an even step's error is its size over the root of 12.
    assert (read - weight).norm() / weight.norm() < 1.1 * 4.2 / codec.highest_code / 12**0.5 + 0.001
    if not kind.name.endswith("_K"):
        plainly = as_gguf_reads(torch.from_numpy(gguf.quantize(weight.numpy(), kind)), kind)
        assert (read - weight)[2:].norm() < (plainly - weight)[2:].norm()
