"""What llama.cpp has to be told, to build the ids that were trained.

It adds a BOS whatever the template writes, composes no Unicode, and gives the template other variables than
transformers does. And it has one switch for SentencePiece's space: on, it puts one before all text that follows an
added token. Tokenizers have more rules than that, so the template makes up the difference.
"""

import re
import unicodedata
from dataclasses import dataclass

from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.chat.preambles import literal
from nibbletune.data.chat.template import USER_TURN
from nibbletune.data.messages import Conversation

_SPACE = "\u2581"
# llama-server passes today's date unasked, where Llama 3.1 was trained with its template's own.
_WITHOUT_TODAY = "{% if date_string == strftime_now('%d %b %Y') %}{% set date_string = no_such_variable %}{% endif %}"
# For a request without tools, transformers passes None, and llama-server leaves the variable undefined.
_TOOLS_AS_NONE = "{% if tools is not defined %}{% set tools = none %}{% endif %}"


@dataclass(frozen=True)
class Spaces:
    """SentencePiece's spaces, in llama.cpp's terms. The default is a tokenizer that adds none."""

    are_added: bool = False  # llama.cpp's switch, add_space_prefix.
    opening: str = ""  # The space that the tokenizer puts only before the whole text.
    absorbing: tuple[str, ...] = ()  # Tokens after which the tokenizer adds a space only if there is none.

    @classmethod
    def of(cls, chat: ChatFormat, prompt: str) -> "Spaces":
        """The trained tokenizer's rule, found by trying it. `prompt` is any prompt in the trained format."""
        tokenizer = chat.tokenizer
        eos = tokenizer.eos_token

        def spelling(text: str) -> str:
            return "".join(tokenizer.convert_ids_to_tokens(chat.encoder.encode(text)))

        if not spelling("a").startswith(_SPACE):  # It never adds one.
            return cls()
        if spelling(f"{eos} a").endswith(f"{_SPACE * 2}a"):  # It adds one after every added token, as llama.cpp does.
            return cls(are_added=True)
        if spelling(f"{eos}a").endswith(f"{_SPACE}a"):  # It adds one there only if the text has none.
            used = [*tokenizer.convert_ids_to_tokens(chat.template_token_ids()), *chat.settings.added_tokens]
            return cls(are_added=True, absorbing=tuple(dict.fromkeys(used)))

        # It adds one only before the whole text, and not before a space or an added token.
        if prompt.startswith((" ", *tokenizer.get_added_vocab())):
            return cls()
        if chat.settings.prompt_type == "raw":  # Bare text meets no template that could write the space.
            return cls(are_added=True)
        return cls(opening=" ")


@dataclass(frozen=True)
class Prompting:
    """How the trained format turns text into ids, where llama.cpp has to be told or worked around."""

    adds_bos: bool
    composes: bool  # Whether the tokenizer brings text into Unicode's form NFC.
    spaces: Spaces

    @classmethod
    def of(cls, chat: ChatFormat) -> "Prompting":
        prompt = chat.prompt_text(Conversation([USER_TURN]))
        adds_bos = bool(chat.bos) and prompt.startswith(chat.bos)
        composes = chat.encoder.encode("e\u0301") == chat.encoder.encode("\u00e9")
        return cls(adds_bos, composes, Spaces.of(chat, prompt))

    def template(self, source: str) -> str:
        """A chat template as llama.cpp needs it."""
        source = self._composed(source)
        if "date_string" in source:
            source = _WITHOUT_TODAY + source
        if re.search(r"\btools is (not )?none", source):
            source = _TOOLS_AS_NONE + source
        if self.spaces.opening:
            return f"{{{{ {literal(self.spaces.opening)} }}}}{source}"
        if self.spaces.absorbing:
            return self._without_absorbed_spaces(source)
        return source

    def text(self, fixed: str) -> str:
        """A fixed part of a prompt, with the changes that `template` makes to it."""
        for token in self.spaces.absorbing:
            fixed = fixed.replace(f"{token} ", token)
        return self._composed(fixed)

    def _without_absorbed_spaces(self, source: str) -> str:
        """The template, wrapped so that it drops the space after each absorbing token. llama.cpp puts it back."""
        filters = "".join(f" | replace({literal(f'{token} ')}, {literal(token)})" for token in self.spaces.absorbing)
        body = source.removesuffix("\n")  # As Jinja does.
        return f"{{% set whole_prompt %}}{body}{{{{ '' }}}}{{% endset %}}{{{{ whole_prompt{filters} }}}}"

    def _composed(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.composes else text
