"""Checkpoints in compressed-tensors whose weights are integers of 4 or 8 bits. `fp8.py` reads its floats."""

from typing import Self

import torch

from nibbletune.formats import grouped
from nibbletune.formats.checkpoints.checkpoint_format import GroupedFormat, Settings, Unreadable
from nibbletune.formats.codec import Codec, Encoded

METHOD = "compressed-tensors"
PACKED = "pack-quantized"
_AS_BYTES = ("int-quantized", "naive-quantized")


class CompressedTensors(GroupedFormat):
    """Packed, a row's bytes are its codes in order, each with half the range added. Activations stay unrounded."""

    name = METHOD
    tensor_suffixes = "weight_(?:packed|scale|shape|zero_point|g_idx)|(?:input|output)_(?:scale|zero_point)"

    def __init__(self, schemes: list[Settings]) -> None:
        scheme, *others = schemes
        if any(other["num_bits"] != scheme["num_bits"] for other in others) or scheme["num_bits"] not in (4, 8):
            raise Unreadable(f"in {METHOD}, with other integers than of 4 bits or of 8 throughout")
        if any(each.get("strategy") not in ("group", "channel") for each in schemes):
            raise Unreadable(f"in {METHOD}, with scales for neither groups nor rows")
        super().__init__(scheme["num_bits"], min(each.get("group_size") or 0 for each in schemes))
        self.has_scattered_groups = any(each.get("actorder") in ("group", "dynamic", True) for each in schemes)

    @classmethod
    def recognize(cls, settings: Settings) -> Self | None:
        schemes = weight_schemes(settings) if settings.get("quant_method") == METHOD else []
        if not schemes or any(scheme.get("type") != "int" for scheme in schemes):
            return None
        layout = settings.get("format")
        is_bytes = layout in _AS_BYTES and all(scheme.get("num_bits") == 8 for scheme in schemes)
        if layout != PACKED and not is_bytes:
            raise Unreadable(f"in compressed-tensors' {layout} format")
        return cls(schemes)

    def read(self, stored: Encoded) -> tuple[Codec, Encoded]:
        scales = stored["weight_scale"]
        zeros = stored.get("weight_zero_point")
        middle = 2 ** (self.bits - 1)
        if "weight_packed" in stored:
            _, inputs = stored["weight_shape"].tolist()
            codes = stored["weight_packed"].view(torch.uint8)[:, : inputs * self.bits // 8]
        else:
            codes = stored["weight"].view(torch.uint8) ^ middle

        if zeros is None:
            zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        elif zeros.dtype == torch.int32:  # Packed down the columns.
            zeros = grouped.unpack(zeros.T.contiguous().view(torch.uint8), self.bits).T[: len(scales)]
        else:
            zeros = (zeros.int() + middle).to(torch.uint8)
        encoded = {"codes": codes, "scales": scales, "zeros": zeros}
        group_of_input = stored.get("weight_g_idx")
        if group_of_input is not None and (group_of_input >= 0).all():  # -1 is for none.
            encoded["group_of_input"] = group_of_input.int()
        return self.codec, encoded


def weight_schemes(settings: Settings) -> list[Settings]:
    """How each group of layers is quantized. It refuses weights that are more than that."""
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or settings.get("transform_config"):
        raise Unreadable(f"in {METHOD}, with sparse or rotated weights")
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
