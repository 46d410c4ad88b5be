"""--quant_type fp4: bitsandbytes' 4-bit blocks, with the 16 levels of a tiny float."""

from dataclasses import dataclass

from nibbletune.formats.nf4 import NF4


@dataclass(frozen=True)
class FP4(NF4):
    """It differs from NF4 in its table of levels alone."""

    quant_type = "fp4"


CODEC = FP4
