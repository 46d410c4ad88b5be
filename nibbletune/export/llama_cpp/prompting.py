"""What llama.cpp has to be told, to build the ids that were trained.

It adds a BOS whatever the template writes, and gives the template other variables than transformers does. And it has
one switch for SentencePiece's space: on, it puts one before all text that follows an added token. Tokenizers have more
rules than that, so the template makes up the difference.
"""

from dataclasses import dataclass

from nibbletune.data.chat import preambles
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.chat.template import USER_TURN
from nibbletune.data.messages import Conversation

_SPACE = "\u2581"
_AS_IN_TRANSFORMERS = {  # For a template with this text, what sets its variables right.
    "date_string": "{% set date_string = no_such_variable %}",  # Llama 3.1 would write the day of the request.
    "tools is no": "{% if tools is not defined %}{% set tools = none %}{% endif %}",
}


@dataclass(frozen=True)
class Prompting:
    adds_bos: bool
    is_sentencepiece: bool = True  # Whether the tokenizer adds any space.
    adds_space: bool = False
    opening: str = ""  # The space that the tokenizer puts only before the whole text.
    absorbing: tuple[str, ...] = ()  # Tokens after which the tokenizer adds a space only if there is none.

    @classmethod
    def of(cls, chat: ChatFormat) -> "Prompting":
        """Found by trying the trained tokenizer."""
        tokenizer, eos = chat.tokenizer, chat.tokenizer.eos_token
        prompt = chat.prompt_text(Conversation([USER_TURN]))
        adds_bos = bool(chat.bos) and prompt.startswith(chat.bos)

        def spelling(text: str) -> str:
            return "".join(tokenizer.convert_ids_to_tokens(chat.encoder.encode(text)))

        if not spelling("a").startswith(_SPACE):
            return cls(adds_bos, is_sentencepiece=False)
        if spelling(f"{eos} a").endswith(f"{_SPACE * 2}a"):
            return cls(adds_bos, adds_space=True)
        if spelling(f"{eos}a").endswith(f"{_SPACE}a"):
            used = [*tokenizer.convert_ids_to_tokens(chat.template_token_ids()), *chat.settings.added_tokens]
            return cls(adds_bos, adds_space=True, absorbing=tuple(dict.fromkeys(used)))
        if prompt.startswith((" ", *tokenizer.get_added_vocab())):
            return cls(adds_bos)
        # Bare text meets no template that could write the space.
        return cls(adds_bos, adds_space=True) if chat.settings.prompt_type == "raw" else cls(adds_bos, opening=" ")

    def template(self, source: str) -> str:
        """A chat template as llama.cpp needs it."""
        source = "".join(fix for text, fix in _AS_IN_TRANSFORMERS.items() if text in source) + source
        if self.opening:
            return f"{{{{ {preambles.literal(self.opening)} }}}}{source}"
        if not self.absorbing:
            return source
        literals = [(preambles.literal(f"{token} "), preambles.literal(token)) for token in self.absorbing]
        filters = "".join(f" | replace({spaced}, {bare})" for spaced, bare in literals)
        body = source.removesuffix("\n")  # As Jinja does.
        return f"{{% set whole_prompt %}}{body}{{{{ '' }}}}{{% endset %}}{{{{ whole_prompt{filters} }}}}"

    def text(self, fixed: str) -> str:
        """The same change to a fixed part of a prompt."""
        for token in self.absorbing:
            fixed = fixed.replace(f"{token} ", token)
        return fixed
