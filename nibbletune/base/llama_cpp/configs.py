"""A GGUF file's settings as config.json and generation_config.json: the way back from `families.py`.

They are spelt as transformers 4 reads them too, since an export copies them.
"""

import copy
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, Keys
from transformers import AutoConfig
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nibbletune.base.llama_cpp.families import ARCHITECTURES, GEMMA_27B_LAYERS, Family, Unsupported
from nibbletune.base.llama_cpp.header import Header
from nibbletune.base.llama_cpp.vocabulary import ENDS_OF_TURNS

Settings = dict[str, Any]

_MODEL_TYPES = {MODEL_ARCH_NAMES[architecture]: name for name, architecture in reversed(ARCHITECTURES.items())}
_USUAL_THETA = 10_000.0
_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}


def model_config(header: Header, rope_factors: np.ndarray | None) -> Settings:
    """It may raise Unsupported, or KeyError for a setting that the file lacks."""
    metadata = header.metadata
    architecture = metadata[Keys.General.ARCHITECTURE]
    if architecture not in _MODEL_TYPES:
        raise Unsupported(f"a {architecture} model")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if _is_ollamas_own(own, header):
        raise Unsupported("a model in Ollama's own layout, and not in llama.cpp's")
    model_type = _MODEL_TYPES[architecture]
    if model_type == "ministral3" and own.get("rope.scaling.type") != "yarn":
        model_type = "llama"  # Mistral Small has that architecture's name, and Llama's layers.

    if architecture not in GGUF_CONFIG_ARCHS:
        config = _sizes(own) | _rope(own) | _of_family(model_type, own, header)
    elif "rope_scaling" in _rope(own):  # transformers would leave that out.
        raise Unsupported(f"a {model_type} model with scaled rotary positions")
    else:
        config = GGUF_CONFIG_ARCHS[architecture](metadata, tuple(header.tensors))
    config |= {
        "model_type": model_type,
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]],
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": metadata.get(Keys.Tokenizer.BOS_ID),
        "eos_token_id": metadata.get(Keys.Tokenizer.EOS_ID),
        "pad_token_id": None,
    }
    if rope_factors is not None:
        config["rope_scaling"] = _llama3_scaling(config, rope_factors)
    _family(config)
    return config


def generation_config(metadata: Settings) -> Settings:
    tokens = metadata[Keys.Tokenizer.LIST]
    template = metadata.get(Keys.Tokenizer.CHAT_TEMPLATE, "")
    stop_ids = [metadata.get(key) for key in (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)]
    stop_ids += [tokens.index(token) for token in ENDS_OF_TURNS if token in template and token in tokens]
    stopping = {"eos_token_id": [index for index in dict.fromkeys(stop_ids) if index is not None]}
    sampling = {name: metadata[key] for name, key in _SAMPLING.items() if key in metadata}
    return stopping | sampling | {"do_sample": True} if sampling.get("temperature") else stopping


def _is_ollamas_own(own: Settings, header: Header) -> bool:
    """For the families that Ollama runs itself, its library's files have towers, and leave out or rename settings."""
    has_towers = any(name.startswith(("v.", "mm.", "mtp.")) for name in header.tensors)
    only_its_names = "rope.scaling_beta" in own and "attention.temperature_scale" not in own
    return has_towers or only_its_names or "rope.global.freq_base" in own


def _sizes(own: Settings) -> Settings:
    heads = own["attention.head_count"]
    head_size = own.get("attention.key_length", own["embedding_length"] // heads)
    if own.get("rope.dimension_count", head_size) != head_size:
        raise Unsupported("a model that rotates only a part of each head")
    widths = {"intermediate_size": own["feed_forward_length"]} if "feed_forward_length" in own else {}
    return widths | {
        "max_position_embeddings": own["context_length"],
        "num_hidden_layers": own["block_count"],
        "hidden_size": own["embedding_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
    }


def _rope(own: Settings) -> Settings:
    theta = {"rope_theta": own.get("rope.freq_base", _USUAL_THETA)}
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    kind = own.get("rope.scaling.type", "linear")
    if not factor or kind == "none":
        return theta
    return theta | {"rope_scaling": {"rope_type": kind, "factor": factor}}


def _of_family(model_type: str, own: Settings, header: Header) -> Settings:
    """The settings that only this family has."""
    if model_type == "qwen3_moe":
        return {
            "num_experts": own["expert_count"],
            "num_experts_per_tok": own["expert_used_count"],
            "moe_intermediate_size": own["expert_feed_forward_length"],
            "norm_topk_prob": True,
        }
    if own.get("expert_count"):
        raise Unsupported(f"a {model_type} model with experts")
    if model_type == "gemma3_text":
        return _of_gemma(own)
    if model_type == "ministral3":
        return _of_ministral(own)
    if model_type == "qwen2":
        return {}
    return {"attention_bias": "blk.0.attn_q.bias" in header.tensors}


def _of_gemma(own: Settings) -> Settings:
    is_largest = own["block_count"] == GEMMA_27B_LAYERS
    scalar = own["embedding_length"] // own["attention.head_count"] if is_largest else own["attention.key_length"]
    return {
        "sliding_window": own["attention.sliding_window"],
        "rope_local_base_freq": own.get("rope.freq_base_swa", _USUAL_THETA),
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _of_ministral(own: Settings) -> Settings:
    yarn = {
        "original_max_position_embeddings": own["rope.scaling.original_context_length"],
        "beta_fast": own.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": own.get("rope.scaling.yarn_beta_slow", 1.0),
        "mscale": 1.0,
        "mscale_all_dim": own.get("rope.scaling.yarn_log_multiplier", 0.0),
        "llama_4_scaling_beta": own.get("attention.temperature_scale", 0.0),
    }
    return {"rope_scaling": _rope(own)["rope_scaling"] | yarn}


def _llama3_scaling(config: Settings, factors: np.ndarray) -> Settings:
    """The file has only what the settings make of each frequency, so those are found by trying."""
    usual = {"rope_type": "llama3", "factor": float(f"{factors.max():.5g}"), "low_freq_factor": 1.0}
    for power in range(17, 3, -1):
        scaling = usual | {"high_freq_factor": 4.0, "original_max_position_embeddings": 2**power}
        found = _family(config | {"rope_scaling": scaling}).rope_factors()
        if found is not None and found.shape == factors.shape and np.allclose(found, factors, rtol=1e-4):
            return scaling
    raise Unsupported("a model with rotary frequencies of its own")


def _family(config: Settings) -> Family:
    return Family(AutoConfig.for_model(**copy.deepcopy(config)))
