"""The chat templates that ship with TRL, each in a tiny tokenizer that has its control tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# One of each way to write turns, reasoning and calls.
VARIED = ["gemma3", "gemma4_v10", "gptoss", "llama3_1", "mistral_medium_3_5", "qwen3", "qwen3_5_think", "smollm2"]
_CONTROL = re.compile(r"<[|｜][^<>\s'\"{}]*>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>|</s>")
_PLAIN = re.compile(r"</?(?:think|tool_call|tool_response)>")


@functools.cache
def tokenizer_for(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    control = sorted({*_CONTROL.findall(template), *(['<|"|>'] if '<|"|>' in template else [])})
    bos = "<bos>" if "bos_token" in template else None
    tokenizer = tiny.byte_level((*control, "<bos>", "<eos>"), tiny.split_by(tiny.QWEN_SPLITTING), bos, "<eos>")
    tokenizer.add_tokens(sorted(set(_PLAIN.findall(template))))
    tokenizer.chat_template = template
    return tokenizer
