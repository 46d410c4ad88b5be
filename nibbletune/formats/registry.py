"""Finding a format: a codec by its name, and a checkpoint's by its config."""

import importlib
from pathlib import Path
from typing import Any

from nibbletune.formats.checkpoints.awq import AWQ
from nibbletune.formats.checkpoints.bnb import Bitsandbytes
from nibbletune.formats.checkpoints.checkpoint_format import CheckpointFormat, Settings, Unreadable
from nibbletune.formats.checkpoints.compressed_tensors import CompressedTensors
from nibbletune.formats.checkpoints.fp8 import FP8
from nibbletune.formats.checkpoints.gguf import GGUF
from nibbletune.formats.checkpoints.gptq import GPTQ
from nibbletune.formats.checkpoints.mxfp4 import MXFP4
from nibbletune.formats.codec import Codec
from nibbletune.io import files
from nibbletune.io.errors import UsageError

CHECKPOINT_FORMATS: tuple[type[CheckpointFormat], ...] = (Bitsandbytes, GPTQ, AWQ, CompressedTensors, GGUF, FP8, MXFP4)
CONFIG_KEYS = ("quantization_config", "compression_config")  # The second is llm-compressor's older name.


def codec_class(name: str) -> type[Codec]:
    """The `CODEC` of formats/NAME.py."""
    return importlib.import_module(f"{__package__}.{name}").CODEC


def take_format(config: Any, model_name: str) -> CheckpointFormat | None:
    """None if the model is not quantized. The config loses the settings, so that transformers builds plain layers."""
    found = [vars(part).pop(key, None) for part in (config, config.get_text_config()) for key in CONFIG_KEYS]
    settings: Settings = next(filter(None, found), {})
    autogptq_config = Path(model_name, "quantize_config.json")
    if not settings and autogptq_config.is_file():
        settings = {"quant_method": "gptq"} | files.read_json(autogptq_config)
    try:
        _refuse_mlx(getattr(config, "quantization", None) or settings)
        return _recognize(settings) if settings else None
    except Unreadable as what:
        raise UsageError(
            f"{model_name} is {what}, which nibbletune cannot read. "
            "Use the unquantized model, or a copy in bitsandbytes, GGUF, AWQ, 4- or 8-bit GPTQ, FP8 or MXFP4."
        ) from None


def _recognize(settings: Settings) -> CheckpointFormat:
    for kind in CHECKPOINT_FORMATS:
        recognized = kind.recognize(settings)
        if recognized:
            return recognized
    method = settings.get("quant_method")
    raise Unreadable(f"quantized with {method}" if method else "quantized in a way that its config does not name")


def _refuse_mlx(settings: Any) -> None:
    """MLX names no method. Nor did the first GPTQ configs, which have `desc_act`."""
    keys = settings.keys() if isinstance(settings, dict) else set()
    if keys >= {"bits", "group_size"} and not keys & {"quant_method", "desc_act"}:
        raise Unreadable("quantized for MLX")
