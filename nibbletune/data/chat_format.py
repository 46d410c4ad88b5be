"""The one place where conversations become tokens, for training, evaluation and generation."""

import copy
import re
from functools import cached_property
from typing import Any

from nibbletune.data import templates
from nibbletune.data.messages import Conversation
from nibbletune.data.rendering import Piece, Renderer
from nibbletune.errors import BadRow, UsageError

Span = tuple[list[int], bool]  # Token ids, and whether they are an answer.


class ChatFormat:
    def __init__(self, tokenizer: Any, prompt_type: str = "auto", system_prompt: str | None = None) -> None:
        self.tokenizer, self.system_prompt = tokenizer, system_prompt
        if prompt_type == "auto":
            prompt_type = "chat" if tokenizer.chat_template else "alpaca"
        self.prompt_type = prompt_type
        self._renderers: dict[str, Renderer] = {}
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        first = tokenizer("a").input_ids[0]
        self.bos = tokenizer.bos_token if first == tokenizer.bos_token_id else ""
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
        self.renderer()

    def variant(self, prompt_type: str, system_prompt: str | None) -> "ChatFormat":
        is_same = (prompt_type, system_prompt) == (self.prompt_type, self.system_prompt)
        return self if is_same else ChatFormat(self.tokenizer, prompt_type, system_prompt)

    def renderer(self, prompt_type: str | None = None) -> Renderer:
        name = prompt_type or self.prompt_type
        if name not in self._renderers:
            if name != "chat":
                template = ("{{ bos_token }}" if self.bos else "") + templates.LAYOUTS[name]
            elif self.tokenizer.chat_template:
                template = self.tokenizer.get_chat_template()
            else:
                raise UsageError(
                    "this tokenizer has no chat template. Give --chat_template FILE or another --prompt_type."
                )
            self._renderers[name] = Renderer(self.tokenizer, template, self.system_prompt, reads_input=name != "chat")
        return self._renderers[name]

    def example(self, row: Conversation) -> list[Span]:
        if row.text is None:
            return self._spans(self.renderer(row.prompt_type).example(row), row.context)
        eos = "" if row.text.endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
        bos = "" if row.text.startswith(self.bos) else self.bos
        pieces = [Piece(bos + row.context, False), Piece(row.text + eos, True)]
        return self._spans(pieces if row.context else [Piece(bos + row.text + eos, True)])

    def prompt(self, row: Conversation) -> list[int]:
        spans = self._spans(self.renderer(row.prompt_type).prompt(row), row.context)
        return [token for ids, _ in spans for token in ids] or [self.tokenizer.eos_token_id]

    def stop_ids(self) -> list[int]:
        """The trained stop token first, then the tokenizer's EOS."""
        renderer = self.renderer()
        return list(dict.fromkeys([self._encode(renderer.stop + renderer.closing)[-1], self.tokenizer.eos_token_id]))

    def stop_strings(self) -> list[str]:
        renderer = self.renderer()
        marker = [renderer.stop.strip()] if renderer.closing and renderer.stop else []
        return marker + (["<human>:"] if self.prompt_type == "human_bot" else [])

    def tokenizer_to_save(self, with_tools: bool) -> Any:
        """With this format as its chat template. Training on bare text leaves a model's own alone."""
        if self.prompt_type == "raw" and self.tokenizer.chat_template:
            return self.tokenizer
        tokenizer, renderer = copy.copy(self.tokenizer), self.renderer()
        tokenizer.chat_template = renderer.template if with_tools else renderer.template_without_tools
        return tokenizer

    def template_token_ids(self) -> list[int]:
        """The added tokens that frame a turn."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        used = {token for ids, _ in self.example(Conversation(turns)) for token in ids}
        return sorted(used & {index for token, index in self.tokenizer.get_added_vocab().items() if token.strip()})

    def has_control_tokens(self, row: Conversation) -> bool:
        texts = [row.text or "", *(turn["content"] + turn.get("input", "") for turn in row.messages)]
        return any(self._control_tokens.search(text) for text in texts)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, [self.tokenizer.eos_token, *special])))

    @cached_property
    def _adds_leading_space(self) -> bool:
        return self.tokenizer.convert_ids_to_tokens(self._encode("a"))[0][0] in "\u2581\u0120"

    def _spans(self, pieces: list[Piece], context: str = "") -> list[Span]:
        """Each piece is tokenized apart, so no token straddles a prompt and its answer."""
        if context:
            start = self.bos if pieces[0].text.startswith(self.bos) else ""
            pieces = [Piece(start + context + pieces[0].text.removeprefix(start), False), *pieces[1:]]
        spans, previous = [], ""
        for text, is_answer in pieces:
            spans.append((self._encode_after(previous, text), is_answer))
            previous = text or previous
        return spans

    def _encode_after(self, previous: str, text: str) -> list[int]:
        """SentencePiece puts a space before every text. Behind an anchor, a piece gets none that is not there."""
        if previous and self._adds_leading_space:
            control = [match[0] for match in self._control_tokens.finditer(previous[-64:])]
            anchor = control[-1] if control and previous.endswith(control[-1]) else "\n"
            anchor_ids, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"it holds half of a Unicode character ({text[error.start]!a})") from None
        if self._backend:
            return self._backend.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False)
