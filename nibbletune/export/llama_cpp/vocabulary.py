"""A tokenizer in GGUF's terms. llama.cpp has its splitting rules built in, so ours must be one that it knows."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from nibbletune.export.llama_cpp.families import Unsupported
from nibbletune.export.llama_cpp.prompting import Prompting
from nibbletune.io import files

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTING_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS_WITH_MARKS,): "qwen35",
    (_TEKKEN,): "tekken",
}
_QUOTE = '<|"|>'  # Around a call's arguments in Gemma 4. llama.cpp drops control tokens before it parses the call.


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        """Reads the raw tokenizer.json, since some tokenizer classes change the splitting rule as they load."""
        raw = files.read_json(folder / "tokenizer.json") if (folder / "tokenizer.json").is_file() else {}
        if raw.get("model", {}).get("type") != "BPE":
            raise Unsupported("tokenizers other than byte-level BPE and SentencePiece's BPE")
        self.merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in raw["model"]["merges"]]
        self.tokens, self.types = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
        steps = _steps(raw["pre_tokenizer"], "pretokenizers")
        normalizers = _steps(raw["normalizer"], "normalizers")
        self.byte_level = any(step["type"] == "ByteLevel" for step in steps)
        if self.byte_level:
            rule = _SPLITTING_RULES.get(tuple(filter(None, map(_describe, steps))))
            if rule is None or any(step["type"] != "NFC" for step in normalizers):
                raise Unsupported("this tokenizer's way of splitting text")
            self.rule = rule
        elif raw["model"].get("byte_fallback") and "\u2581" in json.dumps(steps + normalizers, ensure_ascii=False):
            self.rule = "default"
        else:
            raise Unsupported("a vocabulary that is neither byte-level nor SentencePiece's")

        for token, index in raw["model"]["vocab"].items():
            is_byte = not self.byte_level and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            self._put(index, token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)
        for added in raw["added_tokens"]:
            if not (self.byte_level or added["content"].strip("\u2581")):
                continue  # Gemma's runs of spaces. llama.cpp turns the mark back into a space only in a normal token.
            is_control = added["special"] and added["content"] != _QUOTE
            kind = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
            is_unknown = not self.byte_level and added["content"] == raw["model"].get("unk_token")
            self._put(added["id"], added["content"], gguf.TokenType.UNKNOWN if is_unknown else kind)

    def _put(self, index: int, token: str, kind: gguf.TokenType) -> None:
        if index < len(self.tokens):  # A token with no embedding row can never be read or written.
            self.tokens[index], self.types[index] = token, kind

    def write(self, writer: gguf.GGUFWriter, tokenizer: Any, stop_ids: list[int], prompting: Prompting) -> None:
        writer.add_tokenizer_model("gpt2" if self.byte_level else "llama")
        writer.add_tokenizer_pre(self.rule)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.byte_level:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # SentencePiece merges the pair with the best score, so a token's score is its merge's place in the list.
            place = {"".join(pair): index for index, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(place.get(token, len(self.merges))) for token in self.tokens])
            writer.add_add_space_prefix(prompting.spaces.are_added)
        for add, index in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            (writer.add_eos_token_id, tokenizer.eos_token_id),  # Templates write it as `eos_token`.
            (writer.add_eot_token_id, stop_ids[0]),
            (writer.add_eom_token_id, next((i for i in stop_ids[1:] if i != tokenizer.eos_token_id), None)),
        ):
            if index is not None and index < len(self.tokens):
                add(index)
        writer.add_add_bos_token(prompting.adds_bos)
        writer.add_add_eos_token(False)


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if component is None else component.get(key, [component])


def _describe(step: dict[str, Any]) -> str:
    """A splitting step's part of a key of the table above."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "ByteLevel" if step.get("use_regex", True) else ""
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated":
        return step["pattern"].get("Regex", "unknown")
    return "unknown"
