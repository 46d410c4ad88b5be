"""How a checkpoint says that its weights are quantized, and whether we can read them."""

from pathlib import Path
from typing import Any

from nibbletune import files
from nibbletune.errors import UsageError

KEYS = ("quantization_config", "compression_config")  # The second is llm-compressor's older name.
FLOAT_FORMATS = ("fp8", "mxfp4")  # These are read as floating point. The others stay as they are stored.

Settings = dict[str, Any]


class _Unreadable(Exception):
    """Its text completes "the model is ..."."""


def take_from(config: Any, name: str) -> Settings:
    """The settings, empty if there are none. The config loses them, so that transformers builds plain layers."""
    found = [vars(part).pop(key, None) for part in (config, config.get_text_config()) for key in KEYS]
    stored: Settings = next(filter(None, found), {})
    older = Path(name, "quantize_config.json")
    if not stored and older.is_file():
        stored = {"quant_method": "gptq"} | files.read_json(older)
    try:
        _refuse_mlx(getattr(config, "quantization", None) or stored)
        return _understood(stored) if stored else {}
    except _Unreadable as what:
        raise UsageError(
            f"{name} is {what}, which nibbletune cannot read. "
            "Use the unquantized model, or a copy in bitsandbytes, 4- or 8-bit GPTQ, FP8 or MXFP4."
        ) from None


def _refuse_mlx(stored: Any) -> None:
    """MLX names no method. Nor did the first GPTQ configs, which have `desc_act`."""
    keys = stored.keys() if isinstance(stored, dict) else set()
    if keys >= {"bits", "group_size"} and not keys & {"quant_method", "desc_act"}:
        raise _Unreadable("quantized for MLX")


def _understood(stored: Settings) -> Settings:
    is_early_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    match stored.get("quant_method") or ("bitsandbytes" if is_early_bitsandbytes else None):
        case "bitsandbytes":
            return stored | {"quant_method": "bitsandbytes", "bits": 4 if stored.get("load_in_4bit") else 8}
        case "gptq":
            return _gptq(stored)
        case "fp8" | "mxfp4":
            return stored
        case "fbgemm_fp8":
            return {"quant_method": "fp8"}
        case "modelopt" if stored.get("quant_algo") == "FP8":
            return {"quant_method": "fp8"}
        case "compressed-tensors":
            return _compressed_tensors(stored)
        case None:
            raise _Unreadable("quantized in a way that its config does not name")
        case method:
            raise _Unreadable(f"quantized with {method}")


def _gptq(stored: Settings) -> Settings:
    layout = (
        "marlin" if stored.get("is_marlin_format") else stored.get("checkpoint_format", stored.get("format", "gptq"))
    )
    if layout not in ("gptq", "gptq_v2"):
        raise _Unreadable(f"GPTQ in the {layout} layout")
    if stored.get("bits") not in (4, 8):
        raise _Unreadable(f"{stored.get('bits')}-bit GPTQ")
    if stored.get("dynamic") or stored.get("lm_head"):
        raise _Unreadable("GPTQ with settings by layer or a quantized head")
    return stored | {"checkpoint_format": layout}


def _compressed_tensors(stored: Settings) -> Settings:
    """Of its many formats, plain FP8."""
    schemes = [group.get("weights") or {} for group in (stored.get("config_groups") or {}).values()]
    kinds = {(scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)) for scheme in schemes}
    if kinds != {("float", 8, True)} or any(scheme.get("strategy") == "group" for scheme in schemes):
        raise _Unreadable(f"in compressed-tensors' {stored.get('format')} format")
    is_sparse = (stored.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or stored.get("transform_config"):
        raise _Unreadable("in compressed-tensors, with sparse or rotated weights")
    blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
    return {"quant_method": "fp8", "weight_block_size": blocks[0] if blocks else None}
