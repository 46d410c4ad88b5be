"""Tiny models of the families that GGUF covers, with tokenizers like the real ones'."""

import json
import subprocess
from pathlib import Path

import llama_cpp
import tiny
import torch
import transformers
import zoo
from tokenizers import AddedToken, pre_tokenizers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN_3_5_SPLITTING

from nibbletune.base.frozen import FrozenWeights
from nibbletune.base.llama_cpp.repository import open_repository
from nibbletune.base.source import ModelSource
from nibbletune.config.options import HubOptions
from nibbletune.formats.precision import Precision
from nibbletune.model.adapted import AdaptedModel

TEXTS = [
    "It's  12345",
    "What is the sum of these numbers?\n\n  WE'LL see: naïve café 日本語 🙂",
    "a\tb  c...",
    "the end",
]
ROWS = [
    {"question": "What is it?", "answer": "It is the quick fox."},
    {"question": "And so?", "answer": "12 lazy dogs"},
]
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 288,
    "initializer_range": 0.05,
}  # For K types, and for their fallbacks.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
TODAYS = {  # As the real ones differ from the zoo's.
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": None,
        "query_pre_attn_scalar": 32,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "qwen3_moe": {"norm_topk_prob": True},
    "ministral3": {
        "model_type": "ministral3",
        "max_position_embeddings": 512,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    "qwen3_5": {"rope_parameters": zoo.MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
}


def make_base(kind, **overrides):
    if kind == "mistral":
        return tiny.save_model("base", "mistral", tiny.sentencepiece(Path("pieces")), sliding_window=None, **overrides)
    if kind == "llama3":
        splitter = tiny.split_by(tiny.QWEN_SPLITTING.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))
        tokenizer = tiny.byte_level(("<|begin_of_text|>", "<|eot_id|>"), splitter, bos="<|begin_of_text|>")
        return tiny.save_model(
            "base",
            "llama",
            tokenizer,
            rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 32},
            **overrides,
        )
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])
    family, splitter = {"gpt2 splitting": ("llama", None), "smollm": ("llama_tied", digits)}.get(kind) or (
        kind,
        tiny.split_by(tiny.QWEN_SPLITTING),
    )
    tokenizer = tiny.byte_level(splitter=splitter)
    tokenizer.chat_template = tiny.CHATML
    base = tiny.save_model("base", family, tokenizer, vocab_size=384, **overrides)
    if kind == "smollm":  # As in the real model, a class that drops the digit rule when it loads.
        settings = tiny.read_json("base/tokenizer_config.json") | {"tokenizer_class": "GPT2Tokenizer"}
        tiny.write_rows("base/tokenizer_config.json", [settings])
    return base


def make_todays_base(family, **overrides):
    folder, splitting = Path("base"), QWEN_3_5_SPLITTING if family.startswith("qwen3_5") else tiny.QWEN_SPLITTING
    tokenizer = gemma_tokenizer() if family == "gemma3" else tiny.byte_level(splitter=tiny.split_by(splitting))
    tokenizer.chat_template = tiny.CHATML.replace("<|im_end|>", tokenizer.eos_token)
    return zoo.save(family.replace("ministral3", "mistral3"), folder, tokenizer, **TODAYS.get(family, {}) | overrides)


def gemma_tokenizer():
    pieces = json.loads(tiny.sentencepiece(Path("pieces")).backend_tokenizer.to_str())["model"]
    vocabulary = pieces["vocab"] | {"▁▁": pieces["vocab"].get("▁▁", len(pieces["vocab"]))}
    merges = [tuple(pair) for pair in pieces["merges"] if pair != ["▁", "▁"]] + [("▁", "▁")]
    tokenizer = transformers.GemmaTokenizer(vocabulary, merges, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    return tokenizer


def by_llama_quantize(source, kind, target=None):
    llama_cpp.require("llama-quantize")
    target = target or f"{kind}.gguf"
    subprocess.run(["llama-quantize", source, target, kind, "1"], check=True, capture_output=True)
    return target


def load(path):
    """A file or a folder as a base, held as it is stored."""
    model = AdaptedModel(FrozenWeights(ModelSource(open_repository(str(path), HubOptions())), Precision()))
    model.load([torch.device("cpu")])
    return model
