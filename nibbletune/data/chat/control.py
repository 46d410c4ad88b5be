"""Control tokens that a row only quotes. They must reach the model as text, or a user's words could forge a turn.

A template joins its own tokens and the row's text into one string. So each quoted token is first replaced by a
stand-in, which the template passes on and the encoder spells out.
"""

import re
import uuid
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import tokenizers

# No text can hold these by chance or by design, and no filter of a template changes them.
_QUOTED = uuid.uuid4().hex
_ALIAS = uuid.uuid4().hex
_STAND_IN = re.compile(rf"{_QUOTED}(\d+)x")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the texts, the longest first. With no texts, it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def has_quotes(text: str) -> bool:
    return _QUOTED in text


class ControlTokens:
    """A tokenizer's control tokens: the special ones, and the added ones that its template frames a chat with."""

    def __init__(self, tokenizer: Any, sample_chat: str, kept: Collection[str]) -> None:
        """`sample_chat` is one that the template has rendered. The tokens in `kept` are never quoted."""
        self.tokenizer = tokenizer
        self._added = dict(tokenizer.added_tokens_decoder)
        self._special = {
            token.content: index
            for index, token in self._added.items()
            if token.special or (token.content.startswith(("<", "[")) and token.content in sample_chat)
        }
        self.pattern = any_of(token for token in self._special if token not in kept and token.strip())

    def quoted(self, value: Any) -> Any:
        """A text, or lists and dicts of them, with a stand-in for each control token."""
        if isinstance(value, str):
            return self.pattern.sub(lambda token: f"{_QUOTED}{self._special[token[0]]}x", value)
        if isinstance(value, dict):
            return {self.quoted(key): self.quoted(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.quoted(item) for item in value]
        return value

    def unquoted(self, text: str) -> str:
        return _STAND_IN.sub(lambda stand_in: self._added[int(stand_in[1])].content, text)

    def encode(self, text: str) -> list[int]:
        """The ids of a text with stand-ins."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return self._encode_in_parts(text)
        backend, real_ids = self._spelling_backend
        aliased = self._any_special.sub(lambda token: _alias(self._special[token[0]]), text)
        ids = backend.encode(self.unquoted(aliased), add_special_tokens=False).ids
        return [real_ids.get(index, index) for index in ids]

    @cached_property
    def _any_special(self) -> re.Pattern[str]:
        return any_of(self._special)

    @cached_property
    def _spelling_backend(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the special tokens by an alias alone, and the real id for each alias's id.

        Encoding the stretches between them apart would be simpler, but gives other spaces at their ends.
        """
        backend: Any = tokenizers.Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.add_special_tokens(list(self._special))
        backend.encode_special_tokens = True
        originals = {index: self._added[index] for index in self._special.values()}
        aliases = [
            tokenizers.AddedToken(_alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in originals.items()
        ]
        backend.add_tokens(aliases)
        return backend, {backend.token_to_id(_alias(index)): index for index in originals}

    def _encode_in_parts(self, text: str) -> list[int]:
        """The ids from a tokenizer with no backend to copy: the stretches between special tokens are encoded apart."""
        ids = []
        for part in re.split(f"({self._any_special.pattern})", text):
            if part in self._special:
                ids.append(self._special[part])
            else:
                ids += self.tokenizer.encode(self.unquoted(part), add_special_tokens=False, split_special_tokens=True)
        return ids


def _alias(index: int) -> str:
    return f"{_ALIAS}{index}x"
