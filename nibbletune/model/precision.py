"""The one precision policy.

Frozen weights, embeddings and the head are held in the compute type or quantized, and never upcast beyond it.
Everything that is trained, with its gradient and optimizer state, is float32. Products run in the compute type.
"""

from dataclasses import dataclass
from typing import Any

import torch

from nibbletune import console
from nibbletune.options import ModelOptions

TRAINED = torch.float32


@dataclass(frozen=True)
class Precision:
    """How the frozen weights are held. The default is unquantized float32."""

    dtype: torch.dtype = torch.float32
    bits: int = 16
    quant_type: str = "nf4"
    double_quant: bool = True
    qalora: bool = False
    quantizes_experts: bool = False  # bitsandbytes does not.

    @classmethod
    def of(cls, options: dict[str, Any], dtype: torch.dtype, quantizes_experts: bool) -> "Precision":
        bits, quant_type, double_quant = (options[name] for name in ("bits", "quant_type", "double_quant"))
        return cls(dtype, bits, quant_type, double_quant, options["qalora"], quantizes_experts)

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def compute_dtype(options: ModelOptions, native: torch.dtype) -> torch.dtype:
    """`native` is the device's default."""
    if options.bf16 or options.fp16:
        if native == torch.float32:
            console.notice(
                "half-precision products are very slow on many CPUs; without --bf16 or --fp16 it is float32."
            )
        elif options.bf16 and native != torch.bfloat16:
            console.notice("this GPU only emulates bfloat16, which is very slow; without --bf16 it is float16.")
        return torch.bfloat16 if options.bf16 else torch.float16
    dtype = torch.float16 if native == torch.bfloat16 and options.bf16 is False else native
    return torch.float32 if dtype == torch.float16 and options.fp16 is False else dtype
