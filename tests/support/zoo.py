"""Tiny random checkpoints of today's families, saved as their makers publish them: in bfloat16, with any tower."""

import copy
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import torch
import transformers

TEXT = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.05,
}  # fmt: skip
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
DELTA_NET = {
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
QWEN_HYBRID = TEXT | DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}
QWEN_EXPERTS = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 64}
QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
INDEXER = {"hc_lowrank": 64, "indexer_n_heads": 2, "indexer_head_dim": 32, "indexer_budget": 32}
# A block's score is a sum over the heads of a ReLU. With two heads a quarter are zero, and how top-k breaks
# those ties depends on the length of the row.
INDEXER_WITHOUT_TIES = {"indexer_n_heads": 32}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
SLIDING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 = TEXT | SLIDING | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
MAMBA = {"ssm_state_size": 16, "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "chunk_size": 32}


def without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


# Name: model type, the text model's settings, and the wrapper's if there is one.
FAMILIES: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "qwen3": ("qwen3", TEXT, None),
    "qwen3_moe": ("qwen3_moe", TEXT | EXPERTS | {"num_experts": 8}, None),
    "qwen3_vl": (
        "qwen3_vl",
        TEXT | {"rope_parameters": MROPE},
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        TEXT | EXPERTS | {"num_experts": 8, "rope_parameters": MROPE},
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen3_5": ("qwen3_5", QWEN_HYBRID, {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_HYBRID | QWEN_EXPERTS, {"vision_config": QWEN_TOWER}),
    "qwen4_moe": ("qwen4_moe", QWEN_HYBRID | QWEN_EXPERTS | INDEXER, {"vision_config": QWEN_TOWER}),
    "gemma3": ("gemma3", TEXT | SLIDING, {"vision_config": TOWER | {"image_size": 64}, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4",
        GEMMA4 | {"hidden_size_per_layer_input": 64, "num_kv_shared_layers": 2},
        {"vision_config": GEMMA4_TOWER},
    ),
    "gemma4_moe": (
        "gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
        {"vision_config": GEMMA4_TOWER},
    ),
    "mistral3": ("mistral3", TEXT | {"model_type": "mistral"}, {"vision_config": TOWER | {"model_type": "pixtral"}}),
    "muse_glimmer": (
        "muse_glimmer",
        TEXT | SLIDING,
        {"vision_config": TOWER, "out_hidden_size": 256, "projector_hidden_size": 64},
    ),
    "smolvlm": ("idefics3", TEXT | {"model_type": "llama"}, {"vision_config": TOWER | {"image_size": 64}}),
    # With eight experts, two of the random router's tie on a row of the tests, and rounding chooses between them.
    "gpt_oss": ("gpt_oss", TEXT | SLIDING | {"num_local_experts": 6, "num_experts_per_tok": 2}, None),
    "nemotron_h": (
        "nemotron_h",
        without(TEXT, "num_hidden_layers") | EXPERTS | MAMBA | {"moe_shared_expert_intermediate_size": 64},
        None,
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        without(TEXT, "head_dim") | EXPERTS | LATENT | {"num_key_value_heads": 4, "n_routed_experts": 8},
        None,
    ),
    "lfm2": ("lfm2", TEXT | {"layer_types": ["conv", "conv", "full_attention", "conv"]}, None),
}


def save(name: str, folder: Path, tokenizer: Any, **overrides: Any) -> Path:
    kind, text, wrapper = copy.deepcopy(FAMILIES[name])
    text |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": 1, "pad_token_id": 0}
    if text.get("hidden_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = len(tokenizer)
    text |= overrides
    torch.manual_seed(0)
    if wrapper is None:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **text))
    else:
        config = transformers.AutoConfig.for_model(kind, text_config=text, **wrapper)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Norms of exactly one and biases of zero would hide mistakes.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock(folder, bits=16):
    """The base's own class in float32. With 4 bits, the text model's matrices hold NF4's values."""
    own_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, loading = own_class.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not loading["missing_keys"]
    for name, module in model.get_decoder().named_modules() if bits == 4 else ():
        if type(module) is torch.nn.Linear and "router" not in name:
            module.weight.data = _rounded(module.weight.data)
        for stack in module.parameters(recurse=False) if name.endswith("experts") else ():
            if stack.ndim == 3:
                matrices = stack.data.mT if module.is_transposed else stack.data
                matrices.copy_(torch.stack([_rounded(matrix) for matrix in matrices]))
    return model.eval()


def _rounded(matrix):
    codes = bnb.quantize_4bit(matrix.flatten().contiguous(), quant_type="nf4", compress_statistics=True)
    return bnb.dequantize_4bit(*codes).reshape(matrix.shape)
