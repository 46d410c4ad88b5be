"""Text to token ids, a piece at a time, in memory that follows the tokens which are kept."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from nibbletune.data.chat.control import ControlTokens, any_of, has_quotes
from nibbletune.data.readers.text import BAD_BYTE
from nibbletune.io.errors import BadRow

_MARGIN_TOKENS = 256  # This far from where a text is cut, its tokens are those of the whole.
_CHARACTERS_PER_TOKEN = 8  # A first guess, on the high side.
_LONGEST_TOKEN = 64  # In characters.
_CHUNK_CHARACTERS = 1 << 18
_LEADING_SPACES = "\u2581\u0120"  # As SentencePiece and byte-level BPE spell a space in a token.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


def automatic_bos(tokenizer: Any) -> str:
    """What the tokenizer puts before every text, if anything."""
    return tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""


class Encoder:
    """Tokenizes the pieces of a text one by one. Each method takes the `previous` piece, which is empty at first."""

    def __init__(self, tokenizer: Any, control: ControlTokens, visible_tokens: list[str]) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._control = control
        self._visible_tokens = visible_tokens
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return any_of({self.tokenizer.eos_token, *special} - set(self._visible_tokens))

    def encode(self, text: str, previous: str = "") -> list[int]:
        """A piece's ids. SentencePiece puts a space before every text, so a later piece is encoded behind an anchor."""
        if previous and self.adds_leading_space:
            anchor = self._anchor_after(previous)
            anchor_ids = self._ids(anchor)
            ids = self._ids(anchor + text)
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self._ids(text)

    def _anchor_after(self, previous: str) -> str:
        """The special token that the previous piece ends in, or else a line break."""
        special = self._special_tokens.findall(previous[-_LONGEST_TOKEN:])
        return special[-1] if special and previous.endswith(special[-1]) else "\n"

    def encode_answer(self, text: str, previous: str = "") -> list[int]:
        """An answer's ids. Some tokenizers put a space after every added token, which would show if it were trained."""
        if not (self._visible_tokens and self.adds_leading_space):
            return self.encode(text, previous)
        ids = []
        for stretch in re.split(f"({any_of(self._visible_tokens).pattern})", text):
            if stretch:
                ids += self.encode(stretch, previous)
                previous = stretch
        return ids

    def differs_in_a_prompt(self, answer: str) -> bool:
        """Whether an answer gets such a space once it is part of a later prompt."""
        if not self.adds_leading_space or not any(token in answer for token in self._visible_tokens):
            return False
        return self.encode(answer, previous="\n") != self.encode_answer(answer, previous="\n")

    def ends(self, text: str, previous: str, count: int, is_answer: bool = False) -> list[int]:
        """The first and the last `count` ids or more. Of a much longer text, the middle is never tokenized."""
        encode = self.encode_answer if is_answer else self.encode
        size = _CHARACTERS_PER_TOKEN * (count + _MARGIN_TOKENS)
        while 2 * size < len(text):
            head = encode(text[:size], previous)
            tail = encode(text[-size:])
            if min(len(head), len(tail)) > count + _MARGIN_TOKENS:
                return head + tail
            size *= 2
        return encode(text, previous)

    def chunks(self, text: str, previous: str) -> Iterator[list[int]]:
        """All its ids. The tokenizer needs a hundred bytes a character, so a long text is cut between words."""
        start = 0
        while len(text) - start > 2 * _CHUNK_CHARACTERS:
            words = _UP_TO_LAST_WORD.match(text, start, start + _CHUNK_CHARACTERS)
            end = words.end() if words else start + _CHUNK_CHARACTERS
            yield self.encode(text[start:end], previous)
            previous = text[start:end]
            start = end
        yield self.encode(text[start:], previous)

    @cached_property
    def adds_leading_space(self) -> bool:
        first_token = self.tokenizer.convert_ids_to_tokens(self._ids("a"))[0]
        return first_token[0] in _LEADING_SPACES

    def _ids(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if BAD_BYTE.match(text, error.start):
                raise BadRow("it holds a byte that is not of its file's encoding; see --encoding") from None
            raise BadRow(f"it holds half of a Unicode character ({text[error.start]!a})") from None
        if has_quotes(text):
            return self._control.encode(text)
        if self._backend:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False)
