"""What every weight format must do."""

import typing

import bitsandbytes.functional as bnb
import pytest
import torch

from nibbletune.config.options import QuantType
from nibbletune.formats import nf4
from nibbletune.formats.codec import stack
from nibbletune.formats.registry import codec_class

SHAPE = (48, 256)


@pytest.fixture(params=[*typing.get_args(QuantType), "int8", "grouped"])
def codec(request):
    return codec_class(request.param).for_run(double_quant=True)


def weights(count):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(0)) / 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_comes_back_in_its_shape_and_type_and_near_its_values(codec, dtype):
    (weight,) = weights(1).to(dtype)
    decoded = codec.decode(codec.encode(weight), SHAPE, dtype)
    assert (decoded.shape, decoded.dtype) == (weight.shape, dtype)
    bits = 8 * codec.bytes_per_weight
    assert (decoded - weight).norm() / weight.norm() < (0.2 if bits >= 4 else 0.7)


def test_a_stack_decodes_as_its_matrices_do(codec):
    encoded = [codec.encode(weight) for weight in weights(3)]
    _, stacked = stack([(codec, each) for each in encoded])
    one_by_one = torch.cat([codec.decode(each, SHAPE, torch.float32) for each in encoded])
    torch.testing.assert_close(codec.decode_stack(stacked, SHAPE, torch.float32), one_by_one)


def test_a_matrix_decodes_in_pieces_as_it_does_whole(codec):
    encoded = codec.encode(*weights(1))
    pieces = list(codec.decode_in_pieces(encoded, SHAPE, torch.float32, rows=20))
    assert [len(piece) for piece in pieces] == [20, 20, 8]
    assert torch.equal(torch.cat(pieces), codec.decode(encoded, SHAPE, torch.float32))


def test_the_plan_knows_its_size(codec):
    weight = torch.randn(512, 1024)
    size = sum(tensor.nbytes for tensor in codec.encode(weight).values())
    assert size == pytest.approx(weight.numel() * codec.bytes_per_weight, rel=0.02)


@pytest.mark.parametrize(("dtype", "double_quant"), [(torch.float32, True), (torch.bfloat16, False)])
def test_nf4_has_the_bytes_that_bitsandbytes_gives(dtype, double_quant):
    weight = torch.randn(2200, 512, generator=torch.Generator().manual_seed(0))
    levels = bnb.get_4bit_type("nf4", device="cpu")
    weight[0] = 0
    weight[1, :64] = torch.cat([levels, (levels[:-1] + levels[1:]) / 2, torch.zeros(33)])  # Ties.
    weight = weight.to(dtype)
    ours = nf4.NF4(double_quant).encode(weight)
    theirs = nf4.from_quant_state(*bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=double_quant))
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
