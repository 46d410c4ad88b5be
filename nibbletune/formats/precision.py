"""The one precision policy.

Frozen weights, embeddings and the head are held in the compute type or quantized, and never upcast beyond it.
Everything that is trained, with its gradient and optimizer state, is float32. Products run in the compute type.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from nibbletune.config.options import ModelOptions, TrainConfig
from nibbletune.formats import registry
from nibbletune.formats.codec import Codec
from nibbletune.io import console

TRAINED = torch.float32
# Text models whose trained activations pass 65,504, the largest float16. No loss scale helps in the forward pass.
_OVERFLOWING_FLOAT16 = ("gemma3_text", "gemma3n_text", "gpt_oss")


@dataclass(frozen=True)
class Precision:
    """How the frozen weights are held. The default is unquantized float32."""

    dtype: torch.dtype = torch.float32
    bits: int = 16
    quant_type: str = "nf4"
    double_quant: bool = True
    qalora: bool = False
    quantizes_experts: bool = False  # bitsandbytes does not.
    quantizes_towers: bool = True  # bitsandbytes does. It matters only where an adapter reaches into one.

    @classmethod
    def of(cls, config: TrainConfig, dtype: torch.dtype, quantizes_experts: bool) -> "Precision":
        model = config.model
        adapter = config.adapter
        return cls(
            dtype,
            model.bits,
            model.quant_type,
            model.double_quant,
            adapter.qalora,
            quantizes_experts,
            quantizes_towers=not adapter.train_vision,
        )

    @property
    def codec(self) -> Codec:
        """The codec for the weights that are quantized as they load."""
        name_by_bits = {4: self.quant_type, 8: "int8", 16: "dense"}
        name = "grouped" if self.qalora else name_by_bits[self.bits]
        return registry.codec_class(name).for_run(self.double_quant)

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)


class BaseKind(NamedTuple):
    """What the choice of a compute type needs to know of a model."""

    model_type: str
    stored_dtype: torch.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def native_dtype(device: torch.device) -> torch.dtype:
    """The type that the device multiplies fastest."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    features = torch.cpu.get_capabilities()
    has_instructions = features.get("amx_bf16") or features.get("avx512_bf16")
    torch_uses_them = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if has_instructions and torch_uses_them else torch.float32


def overflows(dtype: torch.dtype, model_type: str) -> bool:
    return dtype == torch.float16 and model_type in _OVERFLOWING_FLOAT16


def wide_enough(dtype: torch.dtype, model_type: str) -> torch.dtype:
    """`dtype`, or float32 if the model's activations would overflow it."""
    if not overflows(dtype, model_type):
        return dtype
    console.notice("this model's activations overflow float16, so it computes in float32, which is slower.")
    return torch.float32


def compute_dtype(
    options: ModelOptions, device: torch.device, native: torch.dtype, base: BaseKind, resumed: torch.dtype | None = None
) -> torch.dtype:
    """The type that the flags ask for, or else that of the run which is resumed, or else the best that they allow."""
    # A flag that is False rules its type out, where None leaves the choice to us.
    flags = {torch.bfloat16: options.bf16, torch.float16: options.fp16}
    for dtype, flag in flags.items():
        if flag:
            _warn_if_unsuited(dtype, device, native, base.model_type)
            return dtype

    suitable = _suitable_half_types(device, native, base)
    best = next((dtype for dtype in suitable if flags[dtype] is None), torch.float32)
    if not resumed or flags.get(resumed) is False:
        return wide_enough(best, base.model_type)
    if resumed != (torch.float32 if overflows(best, base.model_type) else best):
        console.notice(
            f"the run goes on in {dtype_name(resumed)}, which is not the default here and may be far slower."
        )
    return resumed


def _suitable_half_types(device: torch.device, native: torch.dtype, base: BaseKind) -> list[torch.dtype]:
    """The best is first."""
    if device.type == "cuda":
        return [native, torch.float16]
    # A CPU gains too little to risk a model that may not bear bfloat16. Rounding swamps a small Pythia's gradient.
    return [native] if native == base.stored_dtype == torch.bfloat16 else []


def _warn_if_unsuited(asked: torch.dtype, device: torch.device, native: torch.dtype, model_type: str) -> None:
    if device.type != "cuda" and asked != native:
        console.notice(f"{dtype_name(asked)} is likely to be very slow on this CPU; leave out --bf16 and --fp16.")
    elif asked == torch.bfloat16 and native != torch.bfloat16:
        console.notice("this GPU only emulates bfloat16, which is very slow; leave out --bf16.")
    if overflows(asked, model_type):
        console.notice("this model's activations are known to overflow float16, which ends the run; leave out --fp16.")
