"""A generation prompt for a template that has none.

Such a template ends after the question. The model would have to write its turn's heading, which servers would show.
"""

import os
from collections.abc import Callable

from nibbletune.data.chat import reasoning
from nibbletune.data.chat.preambles import literal
from nibbletune.data.messages import Message

NOTICE = "the chat template has no generation prompt, so it gets one: the heading that it writes before an answer."

Render = Callable[..., str]  # Takes the turns, and as `ask` the value of `add_generation_prompt`.


def missing(render: Render, question: Message, answer: Message) -> str:
    """What the template writes before an answer, but not when it is asked for one. Empty for most."""
    prompt = render([question], ask=True)
    whole = render([question, answer], ask=False)
    if prompt != render([question], ask=False) or not whole.startswith(prompt):
        return ""
    heading, has_answer, _ = whole[len(prompt) :].partition(answer["content"])
    reasoned = render([question, answer | {"reasoning_content": "Well."}], ask=False)[len(prompt) :]
    if reasoned and not reasoned.startswith(heading):  # Whether to reason is left to the model.
        heading = os.path.commonprefix([heading, reasoned])  # noqa: RUF071 - these are texts, not paths.
    heading = heading.partition(reasoning.THINK.opening.strip())[0]
    if not has_answer or not heading.strip():
        return ""
    return heading.rstrip(" ")  # A space belongs to the word after it.


def added(template: str, heading: str) -> str:
    """The template with this generation prompt. Jinja drops a template's last line break, so that goes first."""
    if not heading:
        return template
    return template.removesuffix("\n") + f"{{{{ {literal(heading)} if add_generation_prompt else '' }}}}"
