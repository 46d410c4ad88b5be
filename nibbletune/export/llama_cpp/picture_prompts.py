"""A chat template that places pictures in llama-server as it does in transformers.

transformers gives a template a turn's parts, and the template writes a placeholder for each picture. llama-server
gives it text with a marker for each picture, and wants the markers back. Templates treat the two differently:
SmolVLM's writes "User: " before text, and "User:" before a picture.
"""

from typing import Any, NamedTuple

from jinja2 import TemplateError

from nibbletune.data.chat.preambles import literal

# The marker is <__media__>, or has a random word in it that the server draws as it starts.
_MARKERS_AS_PARTS = (
    "{% set media = namespace(marker='', turns=[], text='', parts=[]) %}"
    "{% for m in messages %}"
    "{% set media.text = m.content if m.content is string else '' %}"
    "{% if m.content and m.content is not string %}"
    "{% for part in m.content %}{% set media.text = media.text + (part.text or '') %}{% endfor %}"
    "{% endif %}"
    "{% if '<__media' in media.text %}"
    "{% set media.marker = '<__media' + media.text.split('<__media')[1].split('>')[0] + '>' %}"
    "{% set media.parts = [] %}"
    "{% for text in media.text.split(media.marker) %}"
    "{% if not loop.first %}{% set media.parts = media.parts + [{'type': 'image'}] %}{% endif %}"
    "{% if text %}{% set media.parts = media.parts + [{'type': 'text', 'text': text}] %}{% endif %}"
    "{% endfor %}"
    "{% set media.turns = media.turns + [{'role': m.role, 'content': media.parts}] %}"
    "{% else %}{% set media.turns = media.turns + [m] %}"
    "{% endif %}"
    "{% endfor %}"
    "{% set messages = media.turns %}"
)
_PICTURE = {"type": "image"}
_WORDS = {"type": "text", "text": " What is this? "}
_SAMPLE_TURNS = ([_PICTURE, _WORDS], [_WORDS, _PICTURE])


class Placeholder(NamedTuple):
    """What a family's template writes for a picture."""

    text: str
    margin: str = ""  # What transformers' processor puts on each side of a picture, and llama.cpp does not.
    lead: str = ""  # What llama.cpp puts before a picture, and that processor does not. A template may write it.


def template(source: str, placeholder: Placeholder, tokenizer: Any) -> str:
    """The template, wrapped if it needs that: it gets parts for markers, and its placeholders become markers again."""
    if not _needs_parts(source, placeholder, tokenizer):
        return source
    body = source.removesuffix("\n")  # As Jinja does.
    margin = literal(placeholder.margin)
    text = literal(placeholder.text)
    marked = "with_placeholders"
    if placeholder.lead:  # Or it would be there twice.
        marked += f" | replace({literal(placeholder.lead + placeholder.text)}, {text})"
    marked += f" | replace({text}, {margin} + media.marker + {margin})"
    return (
        f"{_MARKERS_AS_PARTS}{{% set with_placeholders %}}{body}{{{{ '' }}}}{{% endset %}}"
        f"{{% if media.marker %}}{{{{ {marked} }}}}{{% else %}}{{{{ with_placeholders }}}}{{% endif %}}"
    )


def writes_lead(placeholder: Placeholder, tokenizer: Any) -> bool:
    """Whether the trained prompts have all that llama.cpp puts before a picture."""
    if not placeholder.lead:
        return True
    return placeholder.lead + placeholder.text in _rendered([_PICTURE, _WORDS], None, tokenizer)


def _needs_parts(source: str, placeholder: Placeholder, tokenizer: Any) -> bool:
    """Whether the template knows pictures, and a marker in a turn's text would give another prompt than theirs."""
    texts = ["".join(part.get("text", placeholder.text) for part in parts) for parts in _SAMPLE_TURNS]
    from_parts = [_rendered(parts, source, tokenizer) for parts in _SAMPLE_TURNS]
    from_text = [_rendered(text, source, tokenizer) for text in texts]
    knows_pictures = all(prompt.count(placeholder.text) == 1 for prompt in from_parts)
    return knows_pictures and (from_parts != from_text or bool(placeholder.margin))


def _rendered(content: Any, source: str | None, tokenizer: Any) -> str:
    """A user's turn in this template, or else in the tokenizer's. It is empty if the template cannot read it."""
    turn = {"role": "user", "content": content}
    try:
        return tokenizer.apply_chat_template([turn], chat_template=source, tokenize=False)
    except (TemplateError, TypeError, ValueError):
        return ""
