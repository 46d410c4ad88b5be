"""The one place where conversations become tokens, for training, evaluation and generation."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from nibbletune.data.chat import generation_prompt, preambles, reasoning
from nibbletune.data.chat.control import ControlTokens, has_quotes
from nibbletune.data.chat.encoder import Encoder, automatic_bos
from nibbletune.data.chat.layouts import LAYOUTS
from nibbletune.data.chat.rendering import Piece, Renderer, last_sequence
from nibbletune.data.chat.template import ANSWER, ANSWER_TURN, CALL_TURN, REASONED_TURN, TOOLS, USER_TURN, ChatTemplate
from nibbletune.data.chat.verbatim import Framing
from nibbletune.data.messages import Conversation
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.runs.record import PromptFormat

_UNLIMITED = 2**31
_H2OGPT_LAYOUTS = ("plain", "instruct", "human_bot", "raw")


class Span(NamedTuple):
    ids: list[int]
    is_answer: bool
    opens_sequence: bool = False
    text: str = ""  # All of it, also where the ids lack its middle.


class ChatFormat:
    def __init__(self, tokenizer: Any, settings: PromptFormat) -> None:
        if settings.prompt_type == "auto":
            settings = replace(settings, prompt_type="chat" if tokenizer.chat_template else "alpaca")
        self.tokenizer, self.settings, self.bos = tokenizer, settings, automatic_bos(tokenizer)
        self._renderers: dict[tuple[str, bool], Renderer] = {}
        frame = self.renderer().template.render([USER_TURN, ANSWER_TURN, USER_TURN], None, {}, ask=True)
        reasoning_tags = [tag.removesuffix("thought") for tag in reasoning.TAGS]
        self.control = ControlTokens(tokenizer, frame, kept=[*reasoning_tags, *settings.added_tokens])
        self.visible_tokens = self._visible_tokens(frame, reasoning_tags)
        self.encoder = Encoder(tokenizer, self.control, self.visible_tokens)

    @cached_property
    def framing(self) -> Framing:
        is_raw = self.settings.prompt_type == "raw"
        return Framing(self.renderer().template, self.control.pattern, self.stop_tokens, is_raw)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Those that a row may end in. The usual one is first."""
        tokens = [*self.tokenizer.convert_ids_to_tokens(self.stop_ids()), self.tokenizer.pad_token]
        return [token for token in dict.fromkeys(tokens) if token]

    @property
    def is_served_as_chat(self) -> bool:
        """If not, a server is sent bare text."""
        return self.settings.prompt_type != "raw" and bool(self.tokenizer.chat_template)

    def variant(self, **changes: Any) -> "ChatFormat":
        settings = replace(self.settings, **changes)
        return self if settings == self.settings else ChatFormat(self.tokenizer, settings)

    def renderer(self, prompt_type: str | None = None, has_tools: bool = False) -> Renderer:
        """A tokenizer may have a second template for rows with tools."""
        name, own = prompt_type or self.settings.prompt_type, self.tokenizer.chat_template
        key = name, has_tools and name == "chat" and isinstance(own, dict) and "tool_use" in own
        if key not in self._renderers:
            self._renderers[key] = self._new_renderer(*key)
        return self._renderers[key]

    def renderer_of(self, row: Conversation) -> Renderer:
        return self.renderer(row.prompt_type, bool(row.tools))

    def example(self, row: Conversation, notes: set[str] | None = None, keep: int = _UNLIMITED) -> Iterator[Span]:
        """Lazily. Of a span that is longer than `keep` tokens, only that many at each end are sure to be there."""
        notes = set() if notes is None else notes
        row = self._prepared(row)
        pieces = self._as_written(row) if row.is_verbatim else self.renderer_of(row).example(row, notes)
        return self._spans(self._as_served(pieces, notes), row.context, keep, notes)

    def document(self, row: Conversation, notes: set[str] | None = None) -> Iterator[Span]:
        """A row that is trained whole."""
        text, context = str(row.text), row.context
        bos = "" if (context + text).startswith(self.bos) else self.bos
        if not row.is_verbatim:
            text, context = self.control.quoted(text) + self.tokenizer.eos_token, self.control.quoted(context)
        if notes is not None and has_quotes(context + text):
            notes.add("quotes_tokens")
        before, text = (bos + context, text) if context else ("", bos + text)
        yield from (Span(ids, False) for ids in self.encoder.chunks(before, ""))
        yield from (Span(ids, True) for ids in self.encoder.chunks(text, before))

    def prompt(self, row: Conversation, keep: int = _UNLIMITED, notes: set[str] | None = None) -> list[int]:
        """One of more than `keep` tokens may lack its middle."""
        row = self._prepared(row)
        pieces = self._as_written(row) if row.is_verbatim else self.renderer_of(row).prompt(row)
        pieces = last_sequence(list(self._as_served(pieces, set())))
        spans = self._spans(pieces, row.context, keep, set() if notes is None else notes)
        return [token for span in spans for token in span.ids] or [self.tokenizer.eos_token_id]

    def prompt_text(self, row: Conversation) -> str:
        """As a server has it, which cannot tell a quoted control token from a real one."""
        return "".join(piece.text for piece in self.renderer_of(row).prompt(row))

    def stop_ids(self) -> list[int]:
        """The token that ends an answer first; then the one that ends a call, the EOS, and any that a run recorded."""
        ends = [spans[-1].ids[-1] for spans in self._trials(ANSWER_TURN, CALL_TURN)]
        added = self.tokenizer.added_tokens_decoder
        calls = [token for token in ends[1:] if token in added]
        return list(dict.fromkeys([ends[0], *calls, self.tokenizer.eos_token_id, *self.settings.stop_ids]))

    def stop_strings(self) -> list[str]:
        ending = self.renderer().ending
        marker = [ending.before_stop.strip()] if ending.before_stop and not ending.has_stop else []
        return marker + (["<human>:"] if self.settings.prompt_type == "human_bot" else [])

    def template_token_ids(self) -> list[int]:
        """The added tokens that frame a turn."""
        trials = self._trials(ANSWER_TURN, REASONED_TURN, CALL_TURN)
        used = {token for spans in trials for span in spans for token in span.ids}
        return sorted(used & {index for token, index in self.tokenizer.get_added_vocab().items() if token.strip()})

    def tokenizer_to_save(self, with_tools: bool) -> Any:
        """With this format as its chat template. Training on bare text leaves a model's own alone."""
        own, template = self.tokenizer.chat_template, self.renderer().template
        if self.settings.prompt_type == "raw" and own:
            return self.tokenizer
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template.text if with_tools else template.text_without_tools
        if self.settings.prompt_type == "chat" and isinstance(own, dict):
            for_tools = {"tool_use": self.renderer(has_tools=True).template.text} if "tool_use" in own else {}
            tokenizer.chat_template = own | {"default": tokenizer.chat_template} | for_tools
        return tokenizer

    def complete_template(self) -> None:
        """Give the tokenizer's own template the generation prompt that this format has added, if any."""
        own = self.tokenizer.chat_template
        if not own or not self.renderer().template.added_heading:
            return
        console.notice(generation_prompt.NOTICE)

        def completed(text: str, has_tools: bool) -> str:
            return generation_prompt.added(text, self.renderer(has_tools=has_tools).template.added_heading)

        if isinstance(own, str):
            self.tokenizer.chat_template = completed(own, has_tools=False)
        else:
            used = own.keys() & {"default", "tool_use"}
            self.tokenizer.chat_template = own | {name: completed(own[name], name == "tool_use") for name in used}

    def warn_of_unread(self, variables: Iterable[str]) -> None:
        sources = "".join(renderer.template.source for renderer in self._renderers.values())
        for name in variables:
            if name not in sources:
                console.notice(f"{name} in chat_template_kwargs has no effect: the template never reads it.")

    def _visible_tokens(self, frame: str, reasoning_tags: list[str]) -> list[str]:
        """Of the user's own tokens, those that an answer may hold: all but the marks that begin and end one."""
        before, _, after = frame.partition(ANSWER)
        ending = self.renderer().ending.before_stop
        stop = after.removeprefix(ending)
        reserved = self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token

        def is_mark(token: str) -> bool:
            return token in reserved or before.rstrip().endswith(token) or token in ending or stop.startswith(token)

        return [token for token in self.settings.added_tokens if token in reasoning_tags or not is_mark(token)]

    def _new_renderer(self, prompt_type: str, needs_tools: bool) -> Renderer:
        settings, own = self.settings, self.tokenizer.chat_template
        source = own.get("tool_use" if needs_tools else "default") if isinstance(own, dict) else own
        if prompt_type != "chat":
            source = ("{{ bos_token }}" if self.bos else "") + LAYOUTS[prompt_type]
        elif not source:
            raise UsageError("this tokenizer has no chat template. Give --chat_template FILE or another --prompt_type.")
        try:
            template = ChatTemplate(self.tokenizer, source, _defaults(settings), settings.day, needs_tools)
            return Renderer(template, settings.variables, reads_input=prompt_type != "chat")
        except BadRow as fault:
            raise UsageError(
                f"{fault}. Mend --chat_template or --chat_template_kwargs, or choose a --prompt_type such as alpaca."
            ) from None

    def _trials(self, *answers: dict[str, Any]) -> list[list[Span]]:
        rows = [Conversation([USER_TURN, answer], TOOLS if answer is CALL_TURN else None) for answer in answers]
        return [list(self.example(row)) for row in rows]

    def _prepared(self, row: Conversation) -> Conversation:
        """With its context in place, and the control tokens in its text quoted."""
        row = self._with_context_placed(row)
        if row.is_verbatim or self.settings.prompt_type == "raw":
            return row
        quoted = self.control.quoted
        messages = [turn if turn.get("is_generated") else quoted(turn) for turn in row.messages]
        variables = quoted(row.variables)
        return replace(
            row, messages=messages, tools=quoted(row.tools), context=quoted(row.context), variables=variables
        )

    def _as_written(self, row: Conversation) -> list[Piece]:
        """A prompt that is in the template's form already, and any answer to it."""
        prompt, *answers = (turn["content"] for turn in row.messages)
        own_start = self.renderer().template.render([USER_TURN], None, {}, ask=True)
        bos = self.bos if own_start.startswith(self.bos) and not prompt.startswith(self.bos) else ""
        return [Piece(bos + prompt, opens_sequence=True), *(Piece(answer, is_answer=True) for answer in answers)]

    def _with_context_placed(self, row: Conversation) -> Conversation:
        """In h2ogpt's layouts, `context` is earlier text and goes before everything. Elsewhere the user says it."""
        is_verbatim = (row.prompt_type or self.settings.prompt_type) in (
            LAYOUTS if row.prompt_type else _H2OGPT_LAYOUTS
        )
        first = next((index for index, turn in enumerate(row.messages) if turn["role"] == "user"), None)
        if not row.context or is_verbatim or first is None:
            return row
        messages = list(row.messages)
        messages[first] = messages[first] | {
            "input": "\n\n".join(filter(None, (messages[first].get("input"), row.context)))
        }
        return replace(row, messages=messages, context="")

    def _as_served(self, pieces: Iterable[Piece], notes: set[str]) -> Iterator[Piece]:
        """A server tokenizes earlier answers as part of the prompt. Where their ids then change, a sequence begins."""
        history: list[Piece] = []
        for piece in pieces:
            if piece.opens_sequence:
                history = []
            elif history[-1].is_answer and self.encoder.differs_in_a_prompt(history[-1].text):
                notes.add("respaced")
                piece = Piece("".join(each.text for each in (*history, piece)), opens_sequence=True)
                history = []
            history.append(piece)
            yield piece

    def _spans(self, pieces: Iterable[Piece], context: str, keep: int, notes: set[str]) -> Iterator[Span]:
        """Each piece is tokenized apart, so no token straddles a prompt and its answer."""
        previous, bos = "", self.bos
        for text, is_answer, opens_sequence in pieces:
            if opens_sequence:
                start = bos if text.startswith(bos) else ""
                previous, text = "", start + context + text.removeprefix(start)
            if has_quotes(text):
                notes.add("quotes_tokens")
            ids = self.encoder.ends(text, previous, keep, is_answer)
            yield Span(ids, is_answer, opens_sequence, self.control.unquoted(text))
            previous = text or previous


def remove_defaults(tokenizer: Any, trained: PromptFormat) -> None:
    """Take a run's system prompt and variables out of its saved templates again, so that flags can replace them."""
    own, defaults = tokenizer.chat_template, _defaults(trained)
    if isinstance(own, dict):
        tokenizer.chat_template = {name: text.removeprefix(defaults) for name, text in own.items()}
    elif own:
        tokenizer.chat_template = own.removeprefix(defaults)


def _defaults(settings: PromptFormat) -> str:
    return preambles.default_system(settings.system_prompt) + preambles.default_variables(settings.variables)
