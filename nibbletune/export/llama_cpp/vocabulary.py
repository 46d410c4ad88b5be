"""A tokenizer in GGUF's terms. llama.cpp has its splitting rules built in, so ours must be one that it knows."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from nibbletune.base.llama_cpp.families import Unsupported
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
_SPLITTING_RULES = {  # llama.cpp's name for each sequence of pre-tokenizer steps.
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS_WITH_MARKS,): "qwen35",
    (_TEKKEN,): "tekken",
}
_QUOTE = '<|"|>'  # Around a call's arguments in Gemma 4. llama.cpp drops control tokens before it parses the call.
_SPACE = "\u2581"  # SentencePiece's mark for a space.


class Vocabulary:
    """A tokenizer's tokens, merges and splitting rule. Creating one may raise Unsupported."""

    def __init__(self, folder: Path, size: int) -> None:
        """`size` is the number of the embedding's rows."""
        # The file itself is read, since some tokenizer classes change the splitting rule as they load.
        path = folder / "tokenizer.json"
        raw = files.read_json(path) if path.is_file() else {}
        if raw.get("model", {}).get("type") != "BPE":
            raise Unsupported("tokenizers other than byte-level BPE and SentencePiece's BPE")
        self.merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in raw["model"]["merges"]]

        steps = _steps(raw["pre_tokenizer"], "pretokenizers")
        normalizers = _steps(raw["normalizer"], "normalizers")
        self.is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        if self.is_byte_level:
            self.splitting_rule = _byte_level_rule(steps, normalizers)
        elif raw["model"].get("byte_fallback") and _SPACE in json.dumps(steps + normalizers, ensure_ascii=False):
            self.splitting_rule = "default"
        else:
            raise Unsupported("a vocabulary that is neither byte-level nor SentencePiece's")

        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [gguf.TokenType.UNUSED] * size
        self._put_learnt_tokens(raw["model"]["vocab"])
        self._put_added_tokens(raw["added_tokens"], raw["model"].get("unk_token"))

    def write(self, writer: gguf.GGUFWriter, tokenizer: Any, stop_ids: list[int], prompting: Prompting) -> None:
        writer.add_tokenizer_model("gpt2" if self.is_byte_level else "llama")
        writer.add_tokenizer_pre(self.splitting_rule)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.is_byte_level:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(prompting.spaces.are_added)
        self._write_special_ids(writer, tokenizer, stop_ids)
        writer.add_add_bos_token(prompting.adds_bos)
        writer.add_add_eos_token(False)

    def _put_learnt_tokens(self, ids: dict[str, int]) -> None:
        for token, index in ids.items():
            is_byte = not self.is_byte_level and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
            self._put(index, token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)

    def _put_added_tokens(self, added_tokens: list[dict[str, Any]], unknown_token: str | None) -> None:
        is_sentencepiece = not self.is_byte_level
        for added in added_tokens:
            token = added["content"]
            if is_sentencepiece and not token.strip(_SPACE):
                continue  # Gemma's runs of spaces. llama.cpp turns the mark back into a space only in a normal token.
            if is_sentencepiece and token == unknown_token:
                kind = gguf.TokenType.UNKNOWN
            elif added["special"] and token != _QUOTE:
                kind = gguf.TokenType.CONTROL
            else:
                kind = gguf.TokenType.USER_DEFINED
            self._put(added["id"], token, kind)

    def _put(self, index: int, token: str, kind: gguf.TokenType) -> None:
        if index < len(self.tokens):  # A token with no embedding row can never be read or written.
            self.tokens[index] = token
            self.types[index] = kind

    def _scores(self) -> list[float]:
        """Each token's score: minus the rank of its first merge. SentencePiece merges the pair that scores best."""
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(self.merges):
            ranks.setdefault("".join(pair), rank)
        return [-float(ranks.get(token, len(self.merges))) for token in self.tokens]

    def _write_special_ids(self, writer: gguf.GGUFWriter, tokenizer: Any, stop_ids: list[int]) -> None:
        other_stop_ids = [index for index in stop_ids[1:] if index != tokenizer.eos_token_id]
        for add, index in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            (writer.add_eos_token_id, tokenizer.eos_token_id),  # Templates write it as `eos_token`.
            (writer.add_eot_token_id, stop_ids[0]),
            (writer.add_eom_token_id, other_stop_ids[0] if other_stop_ids else None),
        ):
            if index is not None and index < len(self.tokens):
                add(index)


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A component of tokenizer.json as a list. It may be missing, one step, or a sequence of steps under `key`."""
    return [] if component is None else component.get(key, [component])


def _byte_level_rule(steps: list[dict[str, Any]], normalizers: list[dict[str, Any]]) -> str:
    """llama.cpp's name for this way of splitting text."""
    descriptions = [_describe(step) for step in steps]
    rule = _SPLITTING_RULES.get(tuple(description for description in descriptions if description))
    if rule is None or any(normalizer["type"] != "NFC" for normalizer in normalizers):
        raise Unsupported("this tokenizer's way of splitting text")
    return rule


def _describe(step: dict[str, Any]) -> str:
    """A step as the keys of _SPLITTING_RULES spell it. It is empty for a step that splits nothing."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "ByteLevel" if step.get("use_regex", True) else ""
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated":
        return step["pattern"].get("Regex", "unknown")
    return "unknown"
