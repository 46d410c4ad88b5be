"""The GPUs that --plan_for knows."""

import re
from typing import NamedTuple

from nibbletune.io.errors import UsageError


class Card(NamedTuple):
    """One model of GPU."""

    gib: float  # As CUDA reports it, which is less than the box says.
    teraflops: float  # NVIDIA's figure for dense 16-bit products that are summed in float32.
    is_ampere_or_later: bool = True  # Earlier ones have neither bfloat16 nor FlashAttention.


CARDS = {
    "3060": Card(11.6, 25),
    "3090": Card(23.5, 71),
    "4080": Card(15.5, 97),
    "4090": Card(23.5, 165),
    "5090": Card(31.3, 209),
    "T4": Card(14.5, 65, is_ampere_or_later=False),
    "V100": Card(15.7, 125, is_ampere_or_later=False),
    "L4": Card(22.0, 121),
    "A10": Card(22.0, 125),
    "A6000": Card(47.4, 155),
    "L40S": Card(44.3, 362),
    "A100-40GB": Card(39.3, 312),
    "A100": Card(79.1, 312),
    "H100": Card(79.1, 989),
    "H200": Card(139.7, 989),
    "B200": Card(178.3, 2250),
}
_MACHINE_NAME = re.compile(r"(?:(?P<count>[1-9]\d{0,3})X)?(?:RTX-?)?(?P<card>.*?)(?:-80GB)?")


class Machine(NamedTuple):
    """Some GPUs of one model, such as 2x4090."""

    cards: int
    name: str
    card: Card

    @classmethod
    def named(cls, text: str) -> "Machine":
        match = _MACHINE_NAME.fullmatch(text.upper().replace(" ", ""))
        if not match or match["card"] not in CARDS:
            raise UsageError(
                f"--plan_for takes a card and their number, as in 2x4090, not {text!r}. The cards: {', '.join(CARDS)}. "
                "For another, name the nearest and add --max_memory."
            )
        return cls(cards=int(match["count"] or 1), name=match["card"], card=CARDS[match["card"]])

    def ranks(self, split_layers: bool) -> int:
        return 1 if split_layers else self.cards
