"""The one place where conversations become tokens, for training, evaluation and generation.

`control.py` first quotes the control tokens that a row only mentions. `rendering.py` then applies the template, which
`template.py` has tried out, and cuts its text into pieces of prompt and answer. `encoder.py` tokenizes each piece.
"""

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
from nibbletune.data.notes import Note
from nibbletune.io import console
from nibbletune.io.errors import BadRow, UsageError
from nibbletune.pictures import marks
from nibbletune.pictures.gallery import Gallery
from nibbletune.runs.record import PromptFormat

UNLIMITED = 2**31  # As a number of tokens.
_H2OGPT_LAYOUTS = ("plain", "instruct", "human_bot", "raw")


class Span(NamedTuple):
    """The tokens of one piece of prompt, or of one answer."""

    ids: list[int]
    is_answer: bool
    opens_sequence: bool = False
    text: str = ""  # All of it, also where the ids lack its middle.


class ChatFormat:
    """A tokenizer with a prompt format. `example` and `document` give what is trained, and `prompt` what is asked."""

    def __init__(self, tokenizer: Any, settings: PromptFormat, gallery: Gallery | None = None) -> None:
        """With a `gallery`, turns may have the marks of its pictures."""
        if settings.prompt_type == "auto":
            settings = replace(settings, prompt_type="chat" if tokenizer.chat_template else "alpaca")
        self.tokenizer = tokenizer
        self.settings = settings
        self.gallery = gallery
        self.bos = automatic_bos(tokenizer)
        self._renderers: dict[tuple[str, bool], Renderer] = {}
        sample_chat = self.renderer().template.render([USER_TURN, ANSWER_TURN, USER_TURN], None, {}, ask=True)
        reasoning_tags = [tag.removesuffix("thought") for tag in reasoning.TAGS]
        self.control = ControlTokens(tokenizer, sample_chat, kept=[*reasoning_tags, *settings.added_tokens])
        self.visible_tokens = self._visible_tokens(sample_chat, reasoning_tags)
        self.encoder = Encoder(tokenizer, self.control, self.visible_tokens)

    @cached_property
    def framing(self) -> Framing:
        is_raw = self.settings.prompt_type == "raw"
        return Framing(self.renderer().template, self.control.pattern, self.stop_tokens, is_raw)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that a row may end in. The usual one is first."""
        tokens = [*self.tokenizer.convert_ids_to_tokens(self.stop_ids()), self.tokenizer.pad_token]
        return [token for token in dict.fromkeys(tokens) if token]

    @property
    def is_served_as_chat(self) -> bool:
        """Whether a server is sent turns, and not bare text."""
        return self.settings.prompt_type != "raw" and bool(self.tokenizer.chat_template)

    def variant(self, **changes: Any) -> "ChatFormat":
        settings = replace(self.settings, **changes)
        return self if settings == self.settings else ChatFormat(self.tokenizer, settings, self.gallery)

    def renderer(self, prompt_type: str | None = None, has_tools: bool = False) -> Renderer:
        """The renderer for a prompt type. A tokenizer may have a second template for rows with tools."""
        prompt_type = prompt_type or self.settings.prompt_type
        templates = self.tokenizer.chat_template
        has_tool_template = prompt_type == "chat" and isinstance(templates, dict) and "tool_use" in templates
        key = (prompt_type, has_tools and has_tool_template)
        if key not in self._renderers:
            self._renderers[key] = self._new_renderer(*key)
        return self._renderers[key]

    def renderer_of(self, row: Conversation) -> Renderer:
        return self.renderer(row.prompt_type, bool(row.tools))

    def example(self, row: Conversation, notes: set[str] | None = None, keep: int = UNLIMITED) -> Iterator[Span]:
        """The spans of a conversation that ends in an answer, lazily. `notes` gets what the user should be told.

        Of a span that is longer than `keep` tokens, only that many at each end are sure to be there.
        """
        notes = set() if notes is None else notes
        row = self._prepared(row)
        pieces = self._as_written(row) if row.is_verbatim else self.renderer_of(row).example(row, notes)
        return self._spans(self._as_served(pieces, notes), row.context, keep, notes)

    def document(self, row: Conversation, notes: set[str] | None = None) -> Iterator[Span]:
        """The spans of a row that is trained whole. Only its context is not trained."""
        text = str(row.text)
        context = row.context
        bos = "" if (context + text).startswith(self.bos) else self.bos
        if not row.is_verbatim:
            text = self.control.quoted(text) + self.tokenizer.eos_token
            context = self.control.quoted(context)
        if notes is not None and has_quotes(context + text):
            notes.add(Note.QUOTES_TOKENS)
        if context:
            context = bos + context
        else:
            text = bos + text
        for ids in self.encoder.chunks(context, previous=""):
            yield Span(ids, is_answer=False)
        for ids in self.encoder.chunks(text, previous=context):
            yield Span(ids, is_answer=True)

    def prompt(self, row: Conversation, keep: int = UNLIMITED, notes: set[str] | None = None) -> list[int]:
        """The ids that ask for the next answer. A prompt of more than `keep` tokens may lack its middle."""
        spans = self.prompt_spans(row, keep, set() if notes is None else notes)
        return [token for span in spans for token in span.ids] or [self.tokenizer.eos_token_id]

    def prompt_spans(self, row: Conversation, keep: int, notes: set[str]) -> list[Span]:
        row = self._prepared(row)
        pieces = self._as_written(row) if row.is_verbatim else self.renderer_of(row).prompt(row)
        pieces = last_sequence(list(self._as_served(pieces, set())))
        return list(self._spans(pieces, row.context, keep, notes))

    def prompt_text(self, row: Conversation) -> str:
        """The prompt as a server has it, which cannot tell a quoted control token from a real one."""
        return "".join(piece.text for piece in self.renderer_of(row).prompt(row))

    def with_placeholders(self, ids: Iterable[int]) -> list[int]:
        """The ids as the model's processor would give them, with its one placeholder for all pictures' tokens."""
        placeholder = self.gallery.processor.placeholder_id if self.gallery else 0
        return [int(token) if token >= 0 else placeholder for token in ids]

    def paths_of_pictures(self, row: Conversation) -> tuple[str, ...]:
        return self.gallery.paths_in(row.messages) if self.gallery else ()

    def stop_ids(self) -> list[int]:
        """The token that ends an answer first; then the one that ends a call, the EOS, and any that a run recorded."""
        answer_end, call_end = (spans[-1].ids[-1] for spans in self._trials(ANSWER_TURN, CALL_TURN))
        stops = [answer_end]
        if call_end in self.tokenizer.added_tokens_decoder:
            stops.append(call_end)
        return list(dict.fromkeys([*stops, self.tokenizer.eos_token_id, *self.settings.stop_ids]))

    def stop_strings(self) -> list[str]:
        """Texts that end an answer, where no one token does."""
        ending = self.renderer().ending
        strings = []
        if ending.before_stop and not ending.has_stop:
            strings.append(ending.before_stop.strip())
        if self.settings.prompt_type == "human_bot":
            strings.append("<human>:")
        return strings

    def template_token_ids(self) -> list[int]:
        """The added tokens that frame a turn."""
        trials = self._trials(ANSWER_TURN, REASONED_TURN, CALL_TURN)
        used = {token for spans in trials for span in spans for token in span.ids}
        added = {index for token, index in self.tokenizer.get_added_vocab().items() if token.strip()}
        return sorted(used & added)

    def tokenizer_to_save(self, with_tools: bool) -> Any:
        """The tokenizer with this format as its chat template. Training on bare text leaves a model's own alone."""
        original = self.tokenizer.chat_template
        if self.settings.prompt_type == "raw" and original:
            return self.tokenizer
        template = self.renderer().template
        text = template.text if with_tools else template.text_without_tools
        tokenizer = copy.copy(self.tokenizer)
        if self.settings.prompt_type == "chat" and isinstance(original, dict):
            templates = original | {"default": text}
            if "tool_use" in original:
                templates["tool_use"] = self.renderer(has_tools=True).template.text
            tokenizer.chat_template = templates
        else:
            tokenizer.chat_template = text
        return tokenizer

    def complete_template(self) -> None:
        """Give the tokenizer's own template the generation prompt that this format has added, if any."""
        original = self.tokenizer.chat_template
        if not original or not self.renderer().template.added_heading:
            return
        console.notice(generation_prompt.NOTICE)

        def completed(text: str, has_tools: bool) -> str:
            return generation_prompt.added(text, self.renderer(has_tools=has_tools).template.added_heading)

        if isinstance(original, str):
            self.tokenizer.chat_template = completed(original, has_tools=False)
        else:
            used = original.keys() & {"default", "tool_use"}
            changed = {name: completed(original[name], has_tools=name == "tool_use") for name in used}
            self.tokenizer.chat_template = original | changed

    def warn_of_unread(self, variables: Iterable[str]) -> None:
        sources = "".join(renderer.template.source for renderer in self._renderers.values())
        for name in variables:
            if name not in sources:
                console.notice(f"{name} in chat_template_kwargs has no effect: the template never reads it.")

    def _visible_tokens(self, sample_chat: str, reasoning_tags: list[str]) -> list[str]:
        """Of the user's own tokens, those that an answer may hold: all but the marks that begin and end one."""
        before, _, after = sample_chat.partition(ANSWER)
        ending = self.renderer().ending.before_stop
        stop = after.removeprefix(ending)
        reserved = self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token

        def is_mark(token: str) -> bool:
            return token in reserved or before.rstrip().endswith(token) or token in ending or stop.startswith(token)

        return [token for token in self.settings.added_tokens if token in reasoning_tags or not is_mark(token)]

    def _new_renderer(self, prompt_type: str, needs_tools: bool) -> Renderer:
        settings = self.settings
        source = self._template_source(prompt_type, needs_tools)
        try:
            template = ChatTemplate(
                self.tokenizer, source, _defaults(settings), settings.day, needs_tools, self.gallery
            )
            return Renderer(template, settings.variables, reads_input=prompt_type != "chat")
        except BadRow as fault:
            raise UsageError(
                f"{fault}. Mend --chat_template or --chat_template_kwargs, or choose a --prompt_type such as alpaca."
            ) from None

    def _template_source(self, prompt_type: str, needs_tools: bool) -> str:
        """The Jinja of a prompt type: the tokenizer's own for `chat`, and otherwise one of our layouts."""
        if prompt_type != "chat":
            return ("{{ bos_token }}" if self.bos else "") + LAYOUTS[prompt_type]
        source = self.tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("tool_use" if needs_tools else "default")
        if not source:
            raise UsageError("this tokenizer has no chat template. Give --chat_template FILE or another --prompt_type.")
        return source

    def _trials(self, *answers: dict[str, Any]) -> list[list[Span]]:
        """For each of these answers, the spans of a chat in which it follows one question."""
        rows = [Conversation([USER_TURN, answer], TOOLS if answer is CALL_TURN else None) for answer in answers]
        return [list(self.example(row)) for row in rows]

    def _prepared(self, row: Conversation) -> Conversation:
        """The row with its context in place, and the control tokens in its text quoted."""
        row = self._with_context_placed(row)
        if row.is_verbatim or self.settings.prompt_type == "raw":
            return row
        quoted = self.control.quoted
        messages = [turn if turn.get("is_generated") else quoted(turn) for turn in row.messages]
        return replace(
            row,
            messages=messages,
            tools=quoted(row.tools),
            context=quoted(row.context),
            variables=quoted(row.variables),
        )

    def _as_written(self, row: Conversation) -> list[Piece]:
        """The pieces of a prompt that is in the template's form already, and of any answer to it."""
        prompt, *answers = (turn["content"] for turn in row.messages)
        usual_prompt = self.renderer().template.render([USER_TURN], None, {}, ask=True)
        if usual_prompt.startswith(self.bos) and not prompt.startswith(self.bos):
            prompt = self.bos + prompt
        return [Piece(prompt, opens_sequence=True), *(Piece(answer, is_answer=True) for answer in answers)]

    def _with_context_placed(self, row: Conversation) -> Conversation:
        """The row with its `context` in the first question, except in h2ogpt's layouts.

        There it is earlier text, and `_spans` puts it before everything. So it is in any layout that a row names.
        """
        is_earlier_text = (
            row.prompt_type in LAYOUTS if row.prompt_type else self.settings.prompt_type in _H2OGPT_LAYOUTS
        )
        if not row.context or is_earlier_text:
            return row
        messages = list(row.messages)
        for index, turn in enumerate(messages):
            if turn["role"] == "user":
                input_text = f"{turn['input']}\n\n{row.context}" if turn.get("input") else row.context
                messages[index] = turn | {"input": input_text}
                return replace(row, messages=messages, context="")
        return row

    def _as_served(self, pieces: Iterable[Piece], notes: set[str]) -> Iterator[Piece]:
        """The pieces, with a new sequence after each answer whose ids change once it is part of a prompt.

        A server tokenizes earlier answers as part of the prompt.
        """
        history: list[Piece] = []
        for piece in pieces:
            if piece.opens_sequence:
                history = []
            elif history[-1].is_answer and self.encoder.differs_in_a_prompt(history[-1].text):
                notes.add(Note.RESPACED)
                piece = Piece("".join(earlier.text for earlier in history) + piece.text, opens_sequence=True)
                history = []
            history.append(piece)
            yield piece

    def _spans(self, pieces: Iterable[Piece], context: str, keep: int, notes: set[str]) -> Iterator[Span]:
        """A span for each piece. They are tokenized apart, so no token straddles a prompt and its answer."""
        previous = ""
        for text, is_answer, opens_sequence in pieces:
            if opens_sequence:
                bos = self.bos if text.startswith(self.bos) else ""
                text = bos + context + text.removeprefix(bos)
                previous = ""
            if has_quotes(text):
                notes.add(Note.QUOTES_TOKENS)
            if self.gallery and marks.are_in(text):
                expanded = self.gallery.expanded(text)
                ids = self.gallery.with_own_ids(self.encoder.encode(expanded, previous), text)
                text = expanded
            else:
                ids = self.encoder.ends(text, previous, keep, is_answer)
            yield Span(ids, is_answer, opens_sequence, self.control.unquoted(text))
            previous = text or previous


def remove_defaults(tokenizer: Any, trained: PromptFormat) -> None:
    """Take a run's system prompt and variables out of its saved templates again, so that flags can replace them."""
    saved = tokenizer.chat_template
    defaults = _defaults(trained)
    if isinstance(saved, dict):
        tokenizer.chat_template = {name: text.removeprefix(defaults) for name, text in saved.items()}
    elif saved:
        tokenizer.chat_template = saved.removeprefix(defaults)


def _defaults(settings: PromptFormat) -> str:
    """The preamble that gives a template the run's system prompt and variables."""
    return preambles.default_system(settings.system_prompt) + preambles.default_variables(settings.variables)
