"""The one precision policy.

Frozen weights, embeddings and the head are held in the compute type or quantized, and never upcast beyond it.
Everything that is trained, with its gradient and optimizer state, is float32. Products run in the compute type.
"""

from dataclasses import dataclass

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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def overflows(dtype: torch.dtype, model_type: str) -> bool:
    return dtype == torch.float16 and model_type in _OVERFLOWING_FLOAT16


def wide_enough(dtype: torch.dtype, model_type: str) -> torch.dtype:
    """`dtype`, or float32 if the model's activations would overflow it."""
    if not overflows(dtype, model_type):
        return dtype
    console.notice("this model's activations overflow float16, so it computes in float32, which is slower.")
    return torch.float32


def compute_dtype(options: ModelOptions, native: torch.dtype, model_type: str) -> torch.dtype:
    """The type that the flags ask for, or else the best for the model on a device whose default is `native`."""
    if options.bf16 or options.fp16:
        asked = torch.bfloat16 if options.bf16 else torch.float16
        _warn_if_unsuited(asked, native, model_type)
        return asked
    # A flag that is False rules its type out, where None leaves the choice to us.
    dtype = native
    if dtype == torch.bfloat16 and options.bf16 is False:
        dtype = torch.float16
    if dtype == torch.float16 and options.fp16 is False:
        return torch.float32
    return wide_enough(dtype, model_type)


def _warn_if_unsuited(asked: torch.dtype, native: torch.dtype, model_type: str) -> None:
    if native == torch.float32:
        console.notice("half-precision products are very slow on many CPUs; without --bf16 or --fp16 it is float32.")
    elif asked == torch.bfloat16 and native != torch.bfloat16:
        console.notice("this GPU only emulates bfloat16, which is very slow; leave out --bf16.")
    if overflows(asked, model_type):
        console.notice("this model's activations are known to overflow float16, which ends the run; leave out --fp16.")
